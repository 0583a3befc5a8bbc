"""Weights in the order in which the steps' kernels read them."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.layouts import Kind

Floats = NDArray[np.float32]
CACHE_LINE = 16  # floats
_LEAST_ROUNDED = 64  # outputs, and products in each


def aligned(size: int, allocate: Callable[[int], Floats] = lambda size: np.empty(size, np.float32)) -> Floats:
    """Floats that start on a cache line."""
    memory = allocate(size + CACHE_LINE)
    return memory[-memory.ctypes.data // 4 % CACHE_LINE :][:size]


class Packer:
    """Packs each array once for each use. The plans of all shapes share the result.

    Args:
        library: The kernels.
        bfloat16: Whether products round their factors to it.
    """

    def __init__(self, library: ctypes.CDLL, bfloat16: bool = False) -> None:
        self.library, self.bfloat16, self.lanes = library, bfloat16, int(library.vector_lanes())
        self._packed: dict[Any, tuple[Floats, Floats]] = {}

    def rounds(self, kind: Kind, filters: Floats) -> bool:
        """Whether the step is in bfloat16. Narrow layers gain nothing, and those at a network's ends lose most."""
        return (
            self.bfloat16
            and kind != Kind.DEPTHWISE
            and len(filters) >= _LEAST_ROUNDED <= filters[0].size
            and filters.shape[1] > 4
        )

    def rounds_attention(self, depth: int) -> bool:
        """The same for attention with heads of this depth, whose channels must come in pairs."""
        return self.bfloat16 and depth >= _LEAST_ROUNDED and depth % 2 == 0

    def packed(self, kind: Kind, filters: Floats) -> Floats:
        """From (outputs, inputs, height, width), which must not change afterwards."""
        key = kind, filters.ctypes.data, filters.shape, filters.strides
        if key not in self._packed:
            pack = {
                Kind.PRODUCT: self._product,
                Kind.WINOGRAD: self._winograd,
                Kind.DEPTHWISE: self._depthwise,
            }
            self._packed[key] = pack[kind](filters), filters  # which keeps its address taken
        return self._packed[key][0]

    def _product(self, filters: Floats) -> Floats:
        matrix = _by_tap(filters)
        return _columns(_paired(matrix) if self.rounds(Kind.PRODUCT, filters) else matrix, 2 * self.lanes)

    def _winograd(self, filters: Floats) -> Floats:
        panels = _columns(_by_tap(filters), 2 * self.lanes)
        points = aligned(4 * panels.size)
        count, channels = (ctypes.c_int64(number) for number in (len(panels), filters.shape[1]))
        self.library.transform_filters(panels.ctypes, count, channels, points.ctypes)
        if not self.rounds(Kind.WINOGRAD, filters):
            return points
        pairs = _paired(points.reshape(-1, filters.shape[1], 2 * self.lanes).swapaxes(1, 2))
        return _columns(pairs.reshape(-1, pairs.shape[2]), 2 * self.lanes)

    def _depthwise(self, filters: Floats) -> Floats:
        return _columns(filters.reshape(len(filters), -1), len(filters) + -len(filters) % self.lanes)


def _by_tap(filters: Floats) -> Floats:
    """A row for each output, with the input channels of each tap side by side."""
    return filters.transpose(0, 2, 3, 1).reshape(len(filters), -1)


def _columns(matrix: Floats, width: int) -> Floats:
    """(rows, depth) -> (panels, depth, width): each `width` rows, transposed. Zeros fill the last panel."""
    if missing := -len(matrix) % width:
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    panels = aligned(matrix.size).reshape(len(matrix) // width, -1, width)
    panels[:] = matrix.reshape(len(panels), width, -1).transpose(0, 2, 1)
    return panels


def _paired(matrix: Floats) -> Floats:
    """Each two neighbours of a row as bfloat16 in one float, as native/pairs.h has them."""
    words = np.pad(
        np.ascontiguousarray(matrix), [(0, 0)] * (matrix.ndim - 1) + [(0, matrix.shape[-1] % 2)]
    ).view(np.uint32)
    np.add(words, 0x8000, words, where=~np.isnan(words.view(np.float32)))
    return np.ascontiguousarray(words.view(np.uint16)[..., 1::2]).view(np.float32)
