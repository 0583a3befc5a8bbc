"""With and without the fast path, a network computes the same and looks the same to its own code."""

import copy

import mindspore as ms
import numpy as np
import pytest
from beside_stock import Operators, without_and_with
from mindspore import Parameter, Tensor, nn, ops

from stepcell.kernels.comparison import compare_outputs
from stepcell.kernels.fastpath import accelerate, stock_operators
from stepcell.kernels.layers import is_fast
from stepcell.runtime.errors import InputError

X = Tensor(np.random.default_rng(0).standard_normal((2, 3, 8, 10)), ms.float32)


def layers():
    activation, norm = nn.LeakyReLU(0.1), nn.BatchNorm2d(3)
    cells = [nn.Conv2d(3, 3, 3, has_bias=True), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2dTranspose(3, 3, 3)]
    cells += [norm, activation, nn.MaxPool2d(2, 1, "same"), norm, nn.PReLU(3), activation]
    sequence = nn.SequentialCell(cells)
    for seed, weight in enumerate(sequence.trainable_params()):
        weight.set_data(Tensor(np.random.default_rng(seed).normal(0, 0.5, weight.shape), ms.float32))
    return sequence.set_train()


class Walker(nn.Cell):
    def __init__(self):
        super().__init__()
        self.seq = layers()

    def construct(self, x):
        total = self.seq(x).square().mean() + self.seq.cell_list[1](x).square().mean()
        for cell in self.seq.cell_list:
            x = cell(x)
            total = total + x.square().mean()
        return total


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * max(1, np.abs(theirs).max()))


def results(network, compiled=False):
    """The loss, gradients and running statistics of a second call."""
    step = ms.value_and_grad(lambda x: network(x).mean(), None, network.trainable_params())
    if compiled:
        step = Compiled(network)
    loss, grads = [step(X) for _ in range(2)][-1]
    return [tensor.asnumpy().copy() for tensor in (loss, *grads, *network.untrainable_params())]


class Compiled(nn.Cell):
    def __init__(self, network):
        super().__init__(auto_prefix=False)
        self.network = network
        self.step = ms.value_and_grad(network, None, network.trainable_params())

    @ms.jit
    def construct(self, x):
        return self.step(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_that_walks_its_sequence_trains_the_same(compiled):
    stock, fast = Walker(), Walker()
    accelerate(fast, 1)
    assert_close(results(fast, compiled), results(stock))


def looks(seq):
    cells = [seq, *seq.cell_list, *seq, *seq[1:4], seq[2], *seq.cells(), *seq.name_cells().values()]
    public = [{k: id(v) for k, v in vars(cell).items() if k[0] != "_" and k != "construct"} for cell in seq]
    tree = [(name, id(cell)) for name, cell in seq.cells_and_names()]
    return len(seq), repr(seq), [type(cell) for cell in cells], public, tree, list(seq.state_dict())


def test_a_network_looks_the_same_and_keeps_its_own_attributes():
    seq = layers()
    for cell in seq:
        cell.kernel = cell.settings = "mine"
    seq[5].w = "mine"
    seq[1:4], seq(X)  # slicing renames parameters, and a first call sets attributes
    before = looks(seq)
    accelerate(seq, 1)
    seq(X)
    assert looks(seq) == before


def put(index, **values):
    def change(seq):
        for name, value in values.items():
            setattr(seq[index], name, value() if callable(value) else value)

    return change


def double(cell, inputs, output):
    return 2 * output


CHANGES = {
    "replace a norm": lambda seq: seq.__setitem__(1, nn.Tanh()),
    "replace an activation": lambda seq: seq.__setitem__(2, nn.LeakyReLU(0.7)),
    "delete": lambda seq: seq.__delitem__(2),
    "append": lambda seq: seq.append(nn.Sigmoid()),
    "edit the list": lambda seq: seq.cell_list.reverse(),
    "freeze": put(1, use_batch_statistics=False),
    "evaluate one": lambda seq: seq[4].set_train(False),
    "alpha": put(5, alpha=0.6),
    "steep alpha": put(5, alpha=3.0),
    "slopes": put(8, w=lambda: Parameter(np.float32([0.9, -0.5, 2]), "slopes")),
    "no bias": put(0, has_bias=False),
    "ignored by the stock norm": put(1, eps=0.5, momentum=0.5),
    "ignored by the stock convolution": put(0, stride=(2, 2), dilation=(2, 2)),
    "ignored by the stock pooling": put(6, kernel_size=3, stride=2),
    "another operator": put(0, conv2d=lambda: ops.Conv2D(3, 3, pad_mode="same", dilation=2)),
    "another function": put(2, relu=ops.Tanh),
    "own construct": put(2, construct=lambda: ops.tanh),
    "hook on a norm": lambda seq: seq[1].register_forward_hook(double),
    "hook before an activation": lambda seq: seq[2].register_forward_pre_hook(lambda _, x: (x[0] - 1,)),
    "backward hook": lambda seq: seq[1].register_backward_hook(lambda _, dx, dy: (3 * dx[0],)),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_the_stock_effect(change, when):
    stock, fast = layers(), layers()
    if when == "after":
        accelerate(fast, 1)
        stock(X), fast(X)
    CHANGES[change](stock), CHANGES[change](fast)
    if when == "before":
        accelerate(fast, 1)
    assert_close(results(fast), results(stock))


def test_the_compiler_sees_later_changes_and_hooks():
    stock, fast = (nn.SequentialCell(layers(), nn.Flatten()) for _ in range(2))
    accelerate(fast, 1)
    for network in (stock, fast):
        for change in ("hook on a norm", "alpha", "freeze", "append", "slopes"):
            CHANGES[change](network[0])
    assert_close(results(fast, compiled=True), results(stock, compiled=True))


def test_a_copy_runs_on_its_own_weights():
    original = layers()
    accelerate(original, 1)
    expected = original(X).asnumpy()
    copied = copy.deepcopy(original)
    for weight in original.trainable_params():
        weight.set_data(ops.zeros_like(weight))
    assert_close([copied(X).asnumpy()], [expected])


def test_folded_layers_have_the_stock_gradients_when_compiled():
    def twice(fast):
        seq = layers().set_train(False)
        if fast:
            accelerate(seq, 1)
        gradients = ms.jit(ms.grad(seq, None, seq.trainable_params()))
        return [grad.asnumpy().copy() for _ in range(2) for grad in gradients(X)]

    for found, expected in zip(twice(True), twice(False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_a_sequence_that_is_simply_called_is_fused():
    seq = layers().set_train(False)
    accelerate(seq, 1)
    assert Operators(seq, X).names == ["Custom"] * 3  # of ten cells: the pooling, and a chain on each side


@pytest.mark.parametrize("fast", [False, True])
def test_comparing_leaves_a_network_as_it_was(fast):
    seq = layers()
    if fast:
        accelerate(seq, 1)
    before = [is_fast(cell) for cell in seq]
    assert without_and_with(seq, 1, lambda: "Custom" in Operators(seq, X).names) == (False, True)
    with stock_operators(seq):
        assert "Custom" not in Operators(seq, X).names
    assert [is_fast(cell) for cell in seq] == before


def test_a_free_size_in_a_compiled_graph_runs_on_the_stock_operators():
    class Free(nn.Cell):
        def __init__(self):
            super().__init__()
            self.seq = layers()[:3].set_train(False)

        @ms.jit
        def construct(self, x):
            return self.seq(x)

    network = Free()
    expected = network.seq(X).asnumpy()
    accelerate(network, 1)
    network.set_inputs(Tensor(shape=[None, 3, None, None], dtype=ms.float32))
    assert_close([network(X).asnumpy()], [expected])


def test_a_network_that_the_fast_path_changes_is_refused():
    class Nosy(nn.Cell):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3)

        def construct(self, x):
            return self.conv(x) + len(vars(self.conv))

    assert compare_outputs(layers().set_train(False), [X.asnumpy()], 1) < 1e-4
    with pytest.raises(InputError, match="Nosy gives outputs that differ by 2 with and without"):
        compare_outputs(Nosy(), [X.asnumpy()], 1)
