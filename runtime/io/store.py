"""Tuples of arrays by key: in memory up to a budget, and beyond it in a file without a name."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.io.downloads import reporting_full_disk

Arrays = tuple[NDArray[Any], ...]

_SPARED = 2 * 10**9  # bytes of the disk, for checkpoints and other programs


class _OnDisk(NamedTuple):
    offset: int
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ArrayStore:
    """The system deletes the file however the process ends. Threads and forked workers may read together."""

    def __init__(self, memory: float, folder: Path) -> None:
        self.folder, self._memory_left = folder, memory
        self._entries: dict[Hashable, tuple[NDArray[Any] | _OnDisk, ...]] = {}
        self._file: IO[bytes] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Arrays:
        return tuple(self._read(part) if isinstance(part, _OnDisk) else part for part in self._entries[key])

    def __setitem__(self, key: Hashable, arrays: Sequence[NDArray[Any]]) -> None:
        self._entries[key] = tuple(map(self._kept, arrays))

    def alias(self, key: Hashable, same: Hashable) -> None:
        """Let `key` give the arrays of `same`, which takes no room."""
        self._entries[key] = self._entries[same]

    def on_disk(self, size: int) -> float:
        """How many of `size` more bytes would go to the disk."""
        return max(size - self._memory_left, 0)

    def has_room(self, size: int, sharers: int = 1) -> bool:
        """Whether `size` more bytes fit, if each of `sharers` processes writes as much to this disk."""
        existing = next(place for place in (self.folder, *self.folder.parents) if place.exists())
        return (
            not self.on_disk(size)
            or sharers * self.on_disk(size) + _SPARED < shutil.disk_usage(existing).free
        )

    def _kept(self, array: NDArray[Any]) -> NDArray[Any] | _OnDisk:
        if array.nbytes <= self._memory_left:
            self._memory_left -= array.nbytes
            return np.array(array, order="C")
        with reporting_full_disk("--cache.memory", self.folder):
            if self._file is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 - it lives as long as the store
                weakref.finalize(self, self._file.close)
            place = _OnDisk(self._file.tell(), array.nbytes, array.dtype, array.shape)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return place

    def _read(self, place: _OnDisk) -> NDArray[Any]:
        assert self._file is not None
        content = os.pread(self._file.fileno(), place.size, place.offset)
        return np.frombuffer(content, place.dtype).reshape(place.shape)
