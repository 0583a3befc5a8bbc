"""Tells whether anything that a cell computes from has changed: its tree, their attributes and classes, or a weight."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops


class Snapshot:
    """The weights are read whole at each check: `asnumpy` lets anybody write to them, and leaves no other trace."""

    def __init__(self, cell: nn.Cell, library: ctypes.CDLL) -> None:
        self.checksum = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64)(
            ("checksum", library)
        )
        cells = [child for _, child in cell.cells_and_names()]
        classes = gc.get_referents(
            *map(vars, set(map(type, cells)))
        )  # the dicts behind their read-only views
        self.holders = [*classes, *(holder for child in cells for holder in _holders(child))]
        self.values = gc.get_referents(*self.holders)
        self.places = [place for place, value in enumerate(self.values) if isinstance(value, Tensor)]
        self.tensors = list({id(x): x for x in map(self.values.__getitem__, self.places)}.values())
        self.arrays = [tensor.asnumpy() for tensor in self.tensors]  # They keep the memory that is summed.
        self.addresses = self._addresses()
        self.spans = np.array([(array.ctypes.data, array.nbytes // 4) for array in self.arrays], np.int64)
        self.sum = self._sum()

    def is_current(self) -> bool:
        values = gc.get_referents(*self.holders)  # what they hold, five times as fast as by iterating
        if len(values) != len(self.values) or any(values[i] is not self.values[i] for i in self.places):
            return False
        with suppress(ValueError, TypeError):  # An array has come or gone, and has no truth value.
            return values == self.values and self._addresses() == self.addresses and self._sum() == self.sum
        return False

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors]

    def _sum(self) -> int:
        return int(self.checksum(self.spans.ctypes.data, len(self.spans)))


def _holders(cell: nn.Cell) -> Iterator[Any]:
    """A cell's attributes, its containers, and its operators' attributes."""
    yield vars(cell)
    for value in vars(cell).values():
        if isinstance(value, dict | list | ops.Primitive):
            yield vars(value) if isinstance(value, ops.Primitive) else value
