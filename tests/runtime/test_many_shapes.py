"""MindSpore's kernels for old shapes are dropped, and nothing else is."""

import mindspore as ms
import numpy as np
import psutil
from mindspore import nn

from stepcell.runtime.internals import forget_kernels
from stepcell.runtime.predictor import KEPT_SHAPES, Predictor


def test_memory_does_not_grow_with_the_number_of_sizes():
    predictor = Predictor(nn.SequentialCell(*(nn.Conv2d(n, n + 1, 3) for n in range(1, 4))))

    def held_after(heights):
        for height in heights:
            for width in range(KEPT_SHAPES):
                predictor(np.zeros((1, height, 4 + width)))
        return psutil.Process().memory_info().rss

    before = held_after(range(4, 6))
    assert held_after(range(6, 10)) - before < 12e6  # it would be 26 MB


def test_gradients_survive_it():
    def cube(x):
        square = x * x
        forget_kernels()
        return square * x

    compiled, x = ms.jit(ms.grad(ms.ops.square)), ms.Tensor(2.0)
    assert (compiled(x), ms.grad(cube)(x)) == (4, 12)
    forget_kernels()
    assert (compiled(x), ms.grad(cube)(x)) == (4, 12)
