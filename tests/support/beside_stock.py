"""A cell on the fast path beside the same cell on the stock operators."""

import mindspore as ms
import numpy as np
from mindspore import Tensor

from stepcell.kernels.cells import STOCK, FastPath
from stepcell.kernels.fastpath import accelerate, stock_operators
from stepcell.kernels.layers import kind_of


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def results(cell, x):
    """The output, the gradients of a random projection of it, and the running statistics."""

    def project(x):
        y = cell(x)
        return (y * Tensor(noise(y.shape, 1))).sum(), y

    weights = cell.trainable_params()
    (_, y), grads = ms.value_and_grad(project, 0, weights or None, has_aux=True)(Tensor(x))
    grads = [grads[0], *grads[1]] if weights else [grads]
    return [tensor.asnumpy().copy() for tensor in (y, *grads, *cell.untrainable_params())]


def is_leaf(cell):
    return kind_of(cell) and not cell.cells()


def assert_same_as_stock(make, x, threads, training=True):
    stock, fast = make(), make()
    for cell in (stock, fast):
        cell.set_train(training)
        for seed, (path, parameter) in enumerate(cell.parameters_and_names(), 2):
            values = noise(parameter.shape, seed)
            parameter.set_data(Tensor(np.abs(values) + 0.1 if "variance" in path else values))
    accelerate(fast, threads)
    assert all(FastPath(c, kind_of(c)).plan is not STOCK for _, c in fast.cells_and_names() if is_leaf(c))
    due = results(stock, x)
    least = max(1, *(np.abs(array).max() / 20 for array in due))  # some gradients are sums that cancel
    for expected, found in zip(due, results(fast, x), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * max(np.abs(expected).max(), least))


def without_and_with(cell, threads, run):
    """What the uncompiled `run` returns with `cell` on the stock operators, and then on the fast path."""
    with stock_operators(cell):
        stock = run()
        accelerate(cell, threads)
        return stock, run()


class Operators(ms.MsDispatchMode):
    """The names of the operators that a call runs."""

    def __init__(self, cell, *inputs):
        self.names = []
        with self:
            self.output = cell(*inputs)

    def __ms_dispatch__(self, func, args, kwargs=None):
        self.names.append(func.name)
        return func(*args)
