"""What the readers of all formats share: numbers from bytes, and a limit on what a file may claim to hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError

Arrays = dict[str, NDArray[Any]]


class Tensors(dict[str, NDArray[Any]]):
    """A file's arrays, and what its container says of them."""

    def __init__(
        self, arrays: Arrays, metadata: dict[str, str] | None = None, by_mindspore: bool = False
    ) -> None:
        super().__init__(arrays)
        self.metadata = metadata or {}
        self.by_mindspore = by_mindspore  # Then they are a port's, if they bear the names of PyTorch code.


def numbers(data: bytes | memoryview, kind: str) -> NDArray[Any]:
    """Little-endian `data` as a flat array. `kind` is a NumPy type's name, or `bfloat16`."""
    if kind == "bfloat16":  # NumPy has none; it is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, np.dtype(kind).newbyteorder("<"))


def item_size(kind: str) -> int:
    return 2 if kind == "bfloat16" else np.dtype(kind).itemsize


def require_plausible(claimed: int, size: int) -> None:
    """Call before allocating. Compression and tied weights make a file smaller than its tensors, but not by much."""
    if claimed > max(20 * size, 64 << 20):
        raise InputError(
            f"claims far more data than its {size:,} bytes can hold, so it is damaged or forged. Get another copy."
        )
