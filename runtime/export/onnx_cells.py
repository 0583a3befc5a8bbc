"""Stock cells that MindSpore cannot write as ONNX, restated in operators that it can."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.runtime.export.onnx_functions import grid_sample, interpolate
from stepcell.runtime.internals import children, replace_child


@contextmanager
def restated(network: nn.Cell) -> Iterator[nn.Cell]:
    """The network with such cells and functions swapped for the length of the block."""
    root = _Root(network)
    swaps = [
        (parent, name, child, substitute)
        for _, parent in root.cells_and_names()
        for name, child in children(parent).items()
        if (substitute := _substitute(child)) is not None
    ]
    for parent, name, _, substitute in swaps:
        replace_child(parent, name, substitute)
    try:
        with mock.patch.multiple(ops, interpolate=interpolate, grid_sample=grid_sample):
            yield root
    finally:
        for parent, name, child, _ in swaps:
            replace_child(parent, name, child)


def _substitute(cell: Any) -> nn.Cell | None:
    kind = type(cell)
    if kind is nn.MaxPool2d and cell.use_pad and not (cell.max_pool.ceil_mode or cell.return_indices):
        return _PaddedMaxPool(cell)
    if kind is nn.GroupNorm:
        return _GroupNorm(cell)
    if kind is nn.ZeroPad2d:
        left, right, top, bottom = cell.padding if isinstance(cell.padding, tuple) else [cell.padding] * 4
        return nn.Pad(((0, 0), (0, 0), (top, bottom), (left, right)))
    if kind is nn.AdaptiveAvgPool2d:
        return nn.Upsample(cell.adaptive_avgpool2d.output_size, mode="area")
    return None


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value[-2:]) if isinstance(value, tuple | list) else (value, value)


class _Root(nn.Cell):
    """Turns a list of outputs, which the exporter refuses, into a tuple."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, *inputs: Tensor) -> Any:
        outputs = self.network(*inputs)
        return tuple(outputs) if isinstance(outputs, list) else outputs


class _PaddedMaxPool(nn.Cell):
    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.pad = ops.Pad(((0, 0), (0, 0), *((side, side) for side in _pair(pool.padding))))
        self.pool = nn.MaxPool2d(_pair(pool.kernel_size), _pair(pool.stride))

    def construct(self, x: Tensor) -> Tensor:
        border = self.pad(_ones(x.shape[2], x.shape[3])) - 1  # -1 in the padding, which must never win
        return self.pool(self.pad(x) + border * 1e30)


class _GroupNorm(nn.Cell):
    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.groups, self.eps = norm.num_groups, norm.eps
        self.scale, self.shift = (Tensor(p.asnumpy().reshape(1, -1, 1)) for p in (norm.gamma, norm.beta))
        self.mean = ops.ReduceMean(keep_dims=True)

    def construct(self, x: Tensor) -> Tensor:
        groups = x.reshape(x.shape[0], self.groups, -1)
        centred = groups - self.mean(groups, 2)
        unit = centred / ops.sqrt(self.mean(centred * centred, 2) + self.eps)
        return (unit.reshape(x.shape[0], x.shape[1], -1) * self.scale + self.shift).reshape(x.shape)


@ms.constexpr
def _ones(height: int, width: int) -> Tensor:
    return Tensor(np.ones((1, 1, height, width), np.float32))
