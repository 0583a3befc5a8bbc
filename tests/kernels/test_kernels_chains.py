"""Many layers as one operator, against the stock cells, and their bfloat16 products against NumPy's rounding."""

import mindspore as ms
import numpy as np
import pytest
from beside_stock import Operators, assert_same_as_stock, noise, results
from hypothesis import example, given
from hypothesis import strategies as st
from mindspore import Tensor, nn

from stepcell.kernels.fastpath import accelerate, multiply_in_bfloat16
from stepcell.nets.restoration.nafnet import ChannelAttention, ChannelNorm, Gate, NAFBlock
from stepcell.runtime.blocks import Gelu, Shortcut

LAYERS = {
    "winograd": lambda: nn.Conv2d(9, 9, 3),
    "direct": lambda: nn.Conv2d(9, 9, 2, has_bias=True),
    "pointwise": lambda: nn.Conv2d(9, 9, 1),
    "depthwise": lambda: nn.Conv2d(9, 9, 3, group=9),
    "transposed": lambda: nn.Conv2dTranspose(9, 9, 3),
    "norm": lambda: nn.BatchNorm2d(9),
    "frozen norm": lambda: nn.BatchNorm2d(9, use_batch_statistics=False),
    "leaky": lambda: nn.LeakyReLU(0.4),
    "prelu": lambda: nn.PReLU(9),
}
UNARY = {
    "gelu": Gelu,
    "channel norm": lambda: ChannelNorm(9),
    "attention": lambda: ChannelAttention(9),
    "gate": lambda: nn.SequentialCell(nn.Conv2d(9, 18, 1), Gate()),
}
paths = st.lists(st.sampled_from(sorted(LAYERS)), max_size=3)
# A live BatchNorm would cancel a ChannelNorm's gradients, and leave only their rounding to compare.
unary_paths = st.lists(st.sampled_from([*UNARY, "pointwise", "frozen norm", "leaky"]), max_size=3)


class Block(Shortcut):
    def __init__(self, branch, shortcut, after):
        super().__init__()
        self.branch, self.shortcut, self.after = (
            nn.CellList([(LAYERS | UNARY)[name]() for name in names]) for names in (branch, shortcut, after)
        )

    def paths(self):
        return tuple(self.branch), tuple(self.shortcut), tuple(self.after)


@given(st.lists(st.tuples(paths, paths, paths), min_size=1, max_size=2), st.booleans(), st.integers(1, 3))
@example([(["norm", "winograd", "norm"], ["pointwise", "norm"], ["prelu", "norm", "direct"])], True, 2)
@example([(["winograd", "prelu", "pointwise"], [], ["norm", "norm", "winograd"])] * 2, True, 3)
def test_residual_blocks_of_any_layers(blocks, training, threads):
    x = noise((2, 9, 4, 8 + threads % 2))  # planes of whole vectors, and not
    assert_same_as_stock(lambda: nn.SequentialCell([Block(*block) for block in blocks]), x, threads, training)


@pytest.mark.parametrize("size", [(2, 2), (7, 10)])
def test_a_strided_shortcut_reads_a_norm(size):
    def make():
        return nn.SequentialCell(nn.BatchNorm2d(9), nn.LeakyReLU(0.4), nn.Conv2d(9, 20, 1, 2))

    assert_same_as_stock(make, noise((3, 9, *size)), 2)


def test_a_stack_of_blocks_is_one_operator():
    stack = nn.SequentialCell([Block(["winograd", "norm"], ["pointwise"], ["leaky"]) for _ in range(3)])
    accelerate(stack, 1)
    assert Operators(stack, Tensor(noise((1, 9, 5, 5)))).names == ["Custom"]


@given(unary_paths, unary_paths, unary_paths, st.booleans(), st.integers(1, 3))
@example(["norm", "gelu", "leaky"], ["channel norm"], ["attention", "gate", "frozen norm"], True, 2)
def test_kernels_of_their_own_anywhere_in_a_block(branch, shortcut, after, training, threads):
    assert_same_as_stock(lambda: Block(branch, shortcut, after), noise((2, 9, 4, 9)), threads, training)


def nafnet_blocks(width=9):
    return nn.SequentialCell([NAFBlock(width) for _ in range(2)])


@given(st.sampled_from([2, 9, 16]), st.booleans(), st.integers(1, 3))
def test_nafnet_blocks(width, training, threads):
    assert_same_as_stock(lambda: nafnet_blocks(width), noise((2, width, 5, 7)), threads, training)


def test_nafnet_blocks_are_one_operator_until_a_part_has_a_hook():
    blocks, x, seen = nafnet_blocks(), Tensor(noise((1, 9, 5, 5))), []
    accelerate(blocks, 1)
    assert Operators(blocks, x).names == ["Custom"]
    blocks[1].spatial[4].weigh.register_forward_hook(lambda cell, inputs, output: seen.append(output.shape))
    blocks(x)
    assert seen == [(1, 9, 1, 1)]


@pytest.mark.parametrize("last", [lambda: nn.LayerNorm((6,)), lambda: ChannelNorm(4), Gate])
def test_a_kernel_after_a_dense_layer_sees_its_true_shape(last):
    def make():
        return nn.SequentialCell(nn.LayerNorm((7,)), nn.Dense(7, 20), Gelu(), nn.Dense(20, 6), last())

    assert_same_as_stock(make, noise((2, 4, 3, 7)), 2)


@pytest.mark.parametrize("stride", [1, 2])
def test_small_layers_take_many_images_in_groups(stride):
    def make():
        first = nn.Conv2d(3, 17, 3, has_bias=True), nn.BatchNorm2d(17), nn.LeakyReLU(0.9)
        return nn.SequentialCell(*first, nn.Conv2d(17, 9, 1, 2), nn.Conv2dTranspose(9, 9, 2, stride))

    assert_same_as_stock(make, noise((19, 3, 61, 61)), 1)


def test_a_large_batch_goes_through_in_groups():
    assert_same_as_stock(lambda: Block(["winograd", "norm"], [], ["prelu"]), noise((19, 9, 61, 61)), 2, False)


def test_frozen_layers_pass_the_gradient_on():
    def make():
        block = Block(["winograd", "leaky"], ["pointwise", "attention"], ["channel norm", "direct"])
        for weight in block.trainable_params():
            weight.requires_grad = False
        return block

    assert_same_as_stock(make, noise((2, 9, 6, 7)), 2)


def bfloat16(array):
    """To 8 significant bits."""
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(np.trunc(fraction * 256 + np.copysign(0.5, fraction)) / 256, exponent).astype(np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def passes(make, x, weight, dy, narrow):
    """A product's output and its two gradients."""
    cell = make().set_train()
    cell.weight.set_data(Tensor(weight))
    if narrow:
        accelerate(cell, 3)
        multiply_in_bfloat16(cell)
    dx, (dw,) = ms.grad(lambda x: (cell(x) * Tensor(dy)).sum(), 0, [cell.weight])(Tensor(x))
    return [tensor.asnumpy() for tensor in (cell(Tensor(x)), dx, dw)]


def operands(make, shape):
    cell = make()
    return noise(shape), noise(cell.weight.shape, 1), noise(cell(Tensor(noise(shape))).shape, 2)


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda c: nn.Conv2d(c, c + 20, 1), (2, 21, 19)),
        (lambda c: nn.Conv2d(c, c + 20, 1, 2), (2, 41, 38)),
        (lambda c: nn.Conv2d(c, c - 20, 3, 2), (4, 17, 18)),
        (lambda c: nn.Conv2dTranspose(c, c - 20, 4, 2), (2, 9, 10)),
        (lambda c: nn.Dense(c, c + 20, has_bias=False), (300,)),
    ],
)
def test_bfloat16_rounds_the_factors_and_nothing_else(make, shape, odd):
    given = operands(lambda: make(90 + odd), (shape[0] + odd, 90 + odd, *shape[1:]))
    expected = passes(lambda: make(90 + odd), *map(bfloat16, given), narrow=False)
    for found, due in zip(passes(lambda: make(90 + odd), *given, narrow=True), expected, strict=True):
        assert error(found, due) < 1e-5


@pytest.mark.parametrize(("channels", "shape"), [((40, 83), (3, 33, 21)), ((130, 150), (1, 11, 10))])
def test_winograd_uses_bfloat16_for_its_gradients_only(channels, shape):
    def make():
        return nn.Conv2d(*channels, 3)

    given = operands(make, (shape[0], channels[0], *shape[1:]))
    y, dx, dw = map(error, passes(make, *given, narrow=True), passes(make, *given, narrow=False))
    assert y < 1e-5 and 1e-3 < dx < 0.03 and 1e-3 < dw < 0.03


def test_bfloat16_is_for_training_and_keeps_a_nan():
    exact, cell, x = nn.Conv2d(90, 90, 1).to_float(ms.float32), nn.Conv2d(90, 90, 1), noise((2, 90, 20, 20))
    both = nn.CellList([exact, cell])
    accelerate(both, 1)
    before = [results(each, x)[0] for each in both]
    multiply_in_bfloat16(both)
    np.testing.assert_array_equal(results(cell, x)[0], before[1])
    both.set_train()
    np.testing.assert_array_equal(results(exact, x)[0], before[0])
    assert 1e-4 < error(results(cell, x)[0], before[1]) < 1e-2
    x.view(np.uint32)[0, 0, 0, 0] = 0xFFFFFFFF
    assert np.isnan(results(cell, x)[0]).sum() == 90
