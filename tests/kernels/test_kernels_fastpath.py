"""What `accelerate` changes in a network, and what it keeps."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from stepcell.kernels.cells import STOCK, FastPath
from stepcell.kernels.fastpath import accelerate
from stepcell.kernels.layers import is_fast, kind_of
from stepcell.nets.blocks import conv, conv_bn

X = np.random.default_rng(0).standard_normal((4, 3, 14, 18)).astype(np.float32)


class Loss(nn.Cell):
    """Uses one block twice, so its running statistics change twice in a step."""

    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 8, 5, 2, act=nn.PReLU(8))
        self.block = conv_bn(8, 8, act=nn.ReLU())
        self.head = nn.SequentialCell([nn.MaxPool2d(2, 2), nn.Conv2dTranspose(8, 2, 4, 2), nn.LeakyReLU()])
        for seed, weight in enumerate(self.trainable_params()):
            weight.set_data(Tensor(np.random.default_rng(seed).normal(0, 0.3, weight.shape), ms.float32))

    def construct(self, x):
        return self.head(self.block(self.block(self.stem(x)))).square().mean()


class JitStep(nn.TrainOneStepCell):
    @ms.jit
    def construct(self, x):
        return super().construct(x)


def train(fast, step_class):
    loss = Loss()
    if fast:
        accelerate(loss, 2)
    step = step_class(loss, nn.SGD(loss.trainable_params(), 0.1)).set_train()
    losses = [float(step(Tensor(X))) for _ in range(3)] + [float(loss.set_train(False)(Tensor(X)))]
    return {"losses": losses, **{path: value.asnumpy() for path, value in loss.state_dict().items()}}


@pytest.mark.parametrize("mode", ["jit", "graph"])
def test_compiled_training_follows_stock(mode):
    expected = train(False, nn.TrainOneStepCell)
    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
    try:
        found = train(True, nn.TrainOneStepCell if mode == "graph" else JitStep)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], atol=1e-4, err_msg=path)


def test_parameters_and_classes_survive_two_calls():
    loss = Loss()
    before = [(path, id(p), p.name) for path, p in loss.parameters_and_names()]
    classes = {path: type(cell) for path, cell in loss.cells_and_names()}
    accelerate(loss, 1)
    once = float(loss(Tensor(X)))
    accelerate(loss, 1)
    assert float(loss(Tensor(X))) == once
    assert [(path, id(p), p.name) for path, p in loss.parameters_and_names()] == before
    assert [path for path, _ in loss.cells_and_names()] == list(classes)
    assert all(isinstance(cell, classes[path]) for path, cell in loss.cells_and_names())


def test_fused_cells_still_work_alone():
    block = conv_bn(3, 4, act=nn.ReLU())
    accelerate(block, 1)
    before_relu = block[:2](Tensor(X)).asnumpy()
    assert before_relu.min() < 0
    np.testing.assert_array_equal(block(Tensor(X)).asnumpy(), np.maximum(before_relu, 0))


def test_a_hook_on_an_activation_still_runs():
    block, seen = conv_bn(3, 4, act=nn.ReLU()), []
    block[2].register_forward_hook(lambda cell, inputs, output: seen.append(output.shape))
    accelerate(block, 1)
    block(Tensor(X))
    assert seen == [(4, 4, 14, 18)]


class Doubled(nn.Conv2d):
    def construct(self, x):
        return 2 * super().construct(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubled(3, 3, 3),
        lambda: conv(4, 4, group=2),
        lambda: conv(4, 8, group=4),
        lambda: conv(3, 3).to_float(ms.float16),
        lambda: conv(3, 3, dtype=ms.float16),
        lambda: nn.Conv2dTranspose(3, 3, 3, 2, "pad", 1, output_padding=1),
        lambda: nn.MaxPool2d(3, 2, "pad", ceil_mode=True),
        lambda: nn.MaxPool2d(3, 2, "pad", dilation=2),
        lambda: nn.MaxPool2d(3, 2, "pad", return_indices=True),
    ],
)
def test_cells_without_a_kernel_are_left_alone(make):
    cell = make()
    accelerate(cell, 1)
    assert not (is_fast(cell) and FastPath(cell, kind_of(cell)).plan is not STOCK)


def test_other_inputs_go_to_the_stock_operator():
    cell = nn.SequentialCell([nn.LeakyReLU(), nn.MaxPool2d(2, 2)])
    inputs = [Tensor(X, ms.float16), Tensor(X[0])]
    expected = [cell(x).asnumpy() for x in inputs]
    accelerate(cell, 1)
    for x, y in zip(inputs, expected, strict=True):
        np.testing.assert_array_equal(cell(x).asnumpy(), y)


def outcome(cell, x):
    try:
        return cell(x).asnumpy().tolist()
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error).splitlines()[0]


@pytest.mark.parametrize("x", [X.astype(np.float64), X[0], X[:, :2]], ids=["dtype", "rank", "channels"])
def test_an_unfit_input_gets_the_stock_answer(x):
    fused = nn.SequentialCell([nn.BatchNorm2d(3), nn.ReLU()])
    for cell in (conv(3, 4), nn.Conv2dTranspose(3, 4, 2), nn.BatchNorm2d(3), fused):
        expected = outcome(cell, Tensor(x))
        accelerate(cell, 1)
        assert outcome(cell, Tensor(x)) == expected


def test_an_unfit_input_gets_the_stock_message_when_compiled():
    cell = conv(5, 4)
    accelerate(cell, 1)

    @ms.jit
    def run(x):
        return cell(x)

    with pytest.raises((RuntimeError, ValueError), match="For 'Conv2D'"):
        run(Tensor(X))


def test_a_transposed_view_is_read_as_it_looks():
    cell = conv(3, 4)
    accelerate(cell, 1)
    copied = Tensor(np.ascontiguousarray(X.transpose(0, 1, 3, 2)))
    np.testing.assert_array_equal(cell(Tensor(X).transpose(0, 1, 3, 2)).asnumpy(), cell(copied).asnumpy())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Conv2d(3, 4, 15, pad_mode="valid"), "too small"),
        (lambda: nn.PReLU(5), "5 channels"),
    ],
)
def test_a_wrong_shape_is_named(make, cause):
    cell = make()
    accelerate(cell, 1)
    with pytest.raises(ValueError, match=cause):
        cell(Tensor(X)).asnumpy()


def test_a_second_derivative_is_refused_with_the_way_out():
    cell = conv(3, 1)
    accelerate(cell, 1)
    slope = ms.grad(lambda x: cell(x).square().sum())
    with pytest.raises(ValueError, match="no second derivatives: turn them off"):
        ms.grad(lambda x: slope(x).square().sum())(Tensor(X))
