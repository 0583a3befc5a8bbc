"""Tensors that have no memory yet, and the operations on them that only change strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.stages import Shape

FLOAT32 = np.dtype(np.float32)


@attrs.frozen(eq=False)
class Buffer:
    """`size` elements. Those of a constant are in `array`."""

    size: int
    dtype: Any = FLOAT32
    array: NDArray[Any] | None = None


class View(NamedTuple):
    """As in NumPy, but the offset and the strides count elements. An axis of length 1 may have any stride."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def new(cls, shape: Sequence[int], dtype: Any = FLOAT32, array: NDArray[Any] | None = None) -> "View":
        """All of a new buffer, in row-major order."""
        shape = tuple(shape)
        return cls(Buffer(math.prod(shape), dtype, array), 0, shape, _row_major(shape))

    @classmethod
    def constant(cls, values: Any) -> "View":
        array = np.require(values, np.float32, "C")
        return cls.new(array.shape, array=array.reshape(-1))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.has_strides(_row_major(self.shape))

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element of its buffer once."""
        return self.size == self.buffer.size and self.transposed(self.memory_order).is_row_major

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the slowest to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1, -self.strides[axis]))

    def has_strides(self, strides: Shape) -> bool:
        return all(
            a == b or length == 1 for length, a, b in zip(self.shape, self.strides, strides, strict=True)
        )

    def like(self) -> "View":
        """A new buffer of this shape, with its axes in the same order in memory."""
        order = self.memory_order
        return View.new([self.shape[axis] for axis in order]).transposed(np.argsort(order).tolist())

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, step * strides[axis]
        return View(self.buffer, self.offset + start * self.strides[axis], tuple(shape), tuple(strides))

    def broadcast(self, shape: Shape) -> "View":
        own = zip(self.shape, self.strides, strict=True)
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(
            0 if length == 1 else step for length, step in own
        )
        return View(self.buffer, self.offset, shape, strides)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None where that would take a copy."""
        runs = [(length, step) for length, (step,) in merged_axes(self.shape, [self.strides])]
        strides, left, step = [], 1, 1
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, step = runs.pop()
            if left % length:
                return None
            strides.append(step)
            left, step = left // length, step * length
        return View(self.buffer, self.offset, tuple(shape), tuple(reversed(strides)))


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Each axis's length and its stride in each of some views. Neighbours that all of them run through are one."""
    axes: list[tuple[int, Shape]] = []
    for length, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if (
            axes
            and length > 1
            and all(outer == length * step for outer, step in zip(axes[-1][1], steps, strict=True))
        ):
            axes[-1] = axes[-1][0] * length, steps
        elif length > 1:
            axes.append((length, steps))
    return axes


def _row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
