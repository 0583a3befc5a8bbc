"""A predictor that runs by a plan gives what the stock operators give, and follows every change to its network."""

import copy
import pickle

import mindspore as ms
import numpy as np
import pytest
from beside_stock import Operators, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from mindspore import Parameter, Tensor, nn, ops

from stepcell.kernels.fastpath import accelerate, plan_ahead, stock_operators
from stepcell.kernels.operators import has_bfloat16
from stepcell.kernels.planned.routine import Routine
from stepcell.kernels.planned.views import View
from stepcell.nets.attention import Attention
from stepcell.nets.face.mobilefacenet import MobileFaceNet
from stepcell.nets.restoration.imdn import IMDN, DistillationBlock
from stepcell.nets.restoration.nafnet import NAFNet
from stepcell.nets.restoration.swinir import SwinIR
from stepcell.runtime.predictor import PLANS, Predictor

quick = settings(max_examples=25, deadline=None, derandomize=True)
sides, channels = st.integers(1, 19), st.sampled_from([1, 3, 8, 16, 17, 40])
batches, threads = st.integers(1, 5), st.integers(1, 3)


def planned(network, threads=2, bfloat16=False):
    for seed, (path, weight) in enumerate(network.parameters_and_names()):
        values = noise(weight.shape, seed) / np.float32(np.prod(weight.shape[1:]) ** 0.5)
        weight.set_data(Tensor(np.abs(values) + 0.5 if "variance" in path else values))
    accelerate(network, threads)
    plan_ahead(network, threads, bfloat16)
    return Predictor(network)


def operators(predictor, *inputs):
    """Those that a call leaves to MindSpore, once it is planned."""
    predictor.forward(*inputs)
    return Operators(predictor.forward, *inputs).names


def assert_as_stock(predictor, *inputs, tolerance=1e-4):
    found = predictor.forward(*inputs)
    with stock_operators(predictor.network):
        expected = predictor.forward(*inputs)
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))


def assert_wholly_planned(predictor, *inputs):
    """Planned on other values than it is run on."""
    assert operators(predictor, *(x[::-1] / 2 for x in inputs)) == []
    assert_as_stock(predictor, *inputs)


@st.composite
def convolutions(draw):
    inputs, outputs, kind = (
        draw(channels),
        draw(channels),
        draw(st.sampled_from([nn.Conv2d, nn.Conv2dTranspose])),
    )
    size, stride = draw(
        st.sampled_from([(1, 1), (3, 1), (3, 1), (3, 2), (2, 2), (4, 2), ((3, 5), (1, 2)), (7, 3)])
    )
    padding = draw(
        st.sampled_from(
            [{"pad_mode": "same"}, *({"pad_mode": "pad", "padding": p} for p in (1, (1, 0, 2, 1)))]
        )
    )
    options = {"has_bias": draw(st.booleans()), "group": draw(st.sampled_from([1, 1, inputs]))}
    options["dilation"] = draw(st.integers(1, 2)) if kind is nn.Conv2d and stride == 1 else 1
    outputs = inputs if options["group"] > 1 else outputs
    after = [
        nn.BatchNorm2d(outputs),
        nn.PReLU(outputs),
        nn.LeakyReLU(0.3),
        nn.ReLU6(),
        nn.HSwish(),
        nn.Sigmoid(),
    ]
    layers = draw(st.lists(st.sampled_from(after), max_size=3, unique_by=id))
    return inputs, nn.SequentialCell([kind(inputs, outputs, size, stride, **padding, **options), *layers])


@settings(quick, max_examples=120)
@given(convolutions(), batches, sides, sides, threads)
def test_convolutions(layers, batch, height, width, threads):
    inputs, network = layers
    assert_wholly_planned(planned(network, threads), noise((batch, inputs, height + 6, width + 6)))


@pytest.mark.parametrize(
    ("inputs", "outputs", "size"), [(300, 70, 1), (600, 260, 1), (100, 100, 3), (40, 40, 3)]
)
@pytest.mark.parametrize("shape", [(1, 5, 7), (1, 90, 131), (4, 9, 9)])
def test_products_past_each_size_of_block(inputs, outputs, size, shape):
    network = nn.SequentialCell(nn.Conv2d(inputs, outputs, size, has_bias=True), nn.ReLU())
    assert_wholly_planned(planned(network), noise((shape[0], inputs, *shape[1:])))


@quick
@given(batches, st.sampled_from([4, 10, 64]), sides, sides, st.booleans(), threads)
def test_joined_and_gated_channels(batch, width, height, across, attention, threads):
    assert_wholly_planned(
        planned(DistillationBlock(width, attention), threads), noise((batch, width, height, across))
    )


@quick
@given(batches, st.integers(1, 70), st.integers(1, 70), channels, threads)
def test_attention(batch, queries, keys, depth, threads):
    inputs = [noise((batch, count, 2 * depth), i) for i, count in enumerate((queries, keys, keys))]
    assert_wholly_planned(planned(Attention(2 * depth, 2), threads), *inputs, noise((batch, 1, 1, keys)))


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize(
    "make",
    [
        lambda: MobileFaceNet((32, 48), 8, 16),
        lambda: IMDN(width=16, depth=2, residual=True),
        lambda: NAFNet(width=8, depth=1, levels=2),
        lambda: SwinIR(width=12, depth=1, blocks=2, heads=2, upsampler="lightweight"),
    ],
)
def test_whole_networks(make, batch):
    predictor = planned(make())
    assert not {"Custom", "Conv2D"} & set(operators(predictor, noise((batch, 3, 32, 48), 1)))
    assert_as_stock(predictor, noise((batch, 3, 32, 48)))


def test_a_sample_gives_the_same_bits_alone_and_in_any_batch(monkeypatch):
    predictor, x, groups, run = (
        planned(MobileFaceNet((32, 32), 8, 16)),
        noise((21, 3, 32, 32)),
        set(),
        Routine.run,
    )
    monkeypatch.setattr(
        Routine, "run", lambda self, *given: (groups.add(bool(self.group)), run(self, *given))
    )
    [together] = predictor.forward(x)
    np.testing.assert_array_equal(together, np.vstack([predictor.forward(one[None])[0] for one in x]))
    assert groups == {True, False}


def test_a_result_outlives_the_next_call():
    predictor = planned(IMDN(width=8, depth=1))
    [first] = predictor.forward(noise((1, 3, 9, 9)))
    kept = first.copy()
    predictor.forward(noise((1, 3, 9, 9), 1))
    np.testing.assert_array_equal(first, kept)


def write_one_value(block):
    block.last.weight.asnumpy()[1, 2, 1, 1] += 1


@pytest.mark.parametrize(
    "change",
    [
        write_one_value,
        lambda block: ops.assign(block.merge.weight, -block.merge.weight),
        lambda block: block.merge.bias.set_data(block.merge.bias + 1),
        lambda block: setattr(block.merge, "weight", Parameter(block.merge.weight * 2)),
        lambda block: setattr(block.refine[0][1], "alpha", 0.9),
        lambda block: block.refine[1].__setitem__(1, nn.Tanh()),
        lambda block: block.refine[0].append(nn.BatchNorm2d(8, gamma_init=3)),
        lambda block: block.last.register_forward_hook(lambda cell, x, y: 9 * y),
        lambda block: setattr(block, "merge", nn.SequentialCell([block.merge, nn.ReLU()])),
        lambda block: setattr(block, "attention", None),
        lambda block: setattr(block.last, "construct", lambda x: x[:, :2]),
    ],
)
def test_a_plan_follows_a_change_to_its_network(change):
    predictor, x = planned(DistillationBlock(8, True)), noise((2, 8, 5, 6))
    [before] = predictor.forward(x)
    change(predictor.network)
    assert np.abs(predictor.forward(x)[0] - before).max() > 0.01
    assert_as_stock(predictor, x)


class RoundABlock(nn.Cell):
    """A user's cell that holds one of the library's."""

    def __init__(self):
        super().__init__()
        self.block = DistillationBlock(8, False)


def test_a_users_cell_runs_at_every_call_round_its_planned_parts():
    class Counting(nn.Cell):
        def __init__(self):
            super().__init__()
            self.block, self.calls = DistillationBlock(8, True), []

        def construct(self, x):
            self.calls.append(float(x.sum()))
            return self.block(x) * len(self.calls)

    predictor, x = planned(Counting()), noise((1, 8, 5, 6))
    [first], [second] = predictor.forward(x), predictor.forward(x)
    np.testing.assert_array_equal(second, 2 * first)
    assert len(operators(predictor, x)) == 2


def test_a_change_between_two_calls_within_one_prediction_is_followed():
    class Twice(RoundABlock):
        def construct(self, x):
            first = self.block(x)
            self.block.merge.bias.set_data(self.block.merge.bias + 1)
            return self.block(x) - first

    np.testing.assert_allclose(planned(Twice()).forward(noise((1, 8, 5, 6)))[0], 1, atol=1e-5)


def test_a_change_to_a_class_is_followed(monkeypatch):
    predictor, x = planned(DistillationBlock(8, False)), noise((1, 8, 5, 6))
    predictor.forward(x)
    monkeypatch.setattr(DistillationBlock, "construct", lambda self, x: -x)
    np.testing.assert_array_equal(predictor.forward(x)[0], -x)


def test_a_users_compiled_cell_may_hold_planned_parts():
    class Compiled(RoundABlock):
        @ms.jit
        def construct(self, x):
            return 2 * self.block(x)

    assert_as_stock(planned(Compiled()), noise((1, 8, 5, 6)))


def test_a_gradient_within_a_prediction_is_right():
    class Saliency(RoundABlock):
        def construct(self, x):
            return ms.grad(self.block)(x)

    assert_as_stock(planned(Saliency()), noise((1, 8, 5, 6)))


def test_a_wrong_input_gets_mindspores_own_error():
    with pytest.raises((ValueError, RuntimeError), match="Conv2D"):
        planned(IMDN(width=8, depth=1)).forward(noise((1, 2, 9, 9)))


def test_nan_passes_through():
    x = noise((1, 8, 20, 20))
    x[0, 0, 0, 0] = np.nan
    network = nn.SequentialCell(
        nn.Conv2d(8, 8, 1), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Conv2d(8, 8, 3, group=8), nn.ReLU6()
    )
    assert np.isnan(planned(network).forward(x)[0]).sum() == 8 * 2 * 2


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda predictor: pickle.loads(pickle.dumps(predictor))]
)
def test_a_copy_has_plans_of_its_own(duplicate):
    predictor, x = planned(IMDN(width=8, depth=1)), noise((1, 3, 9, 9))
    [expected], other = predictor.forward(x), duplicate(predictor)
    assert vars(other.network)[PLANS].network is other.network
    assert operators(other, x) == []
    np.testing.assert_array_equal(other.forward(x)[0], expected)


def test_bfloat16_rounds_the_factors_of_wide_layers_alone():
    def rounded(x):
        return ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32).astype(float)

    x = noise((3, 5, 65))
    wide, narrow = (
        planned(nn.SequentialCell(nn.Dense(65, n, has_bias=False)), bfloat16=True) for n in (70, 40)
    )
    expected = rounded(x) @ rounded(wide.network[0].weight.asnumpy()).T
    np.testing.assert_allclose(wide.forward(x)[0], expected, atol=1e-5 if has_bfloat16() else 2e-5)
    assert_as_stock(narrow, x, tolerance=1e-6)


@settings(quick, max_examples=300)
@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_a_view_is_reshaped_where_numpy_needs_no_copy(data, shape):
    order, memory = data.draw(st.permutations(range(len(shape)))), np.arange(np.prod(shape))
    step = data.draw(st.integers(1, 2))
    array = memory.reshape(shape).transpose(order)[::step]
    view = View.new(shape).transposed(order).sliced(0, 0, len(array), step)
    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
    expected, found = array.reshape(first, -1), view.reshaped((first, array.size // first))
    assert (found is not None) == np.shares_memory(expected, memory)
    if found:
        np.testing.assert_array_equal(np.indices(found.shape).T.dot(found.strides).T, expected)
