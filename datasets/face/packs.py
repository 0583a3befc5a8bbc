"""InsightFace's verification packs, such as `lfw.bin`: pickles, read without running anything."""

import io
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.face.index import Images, Trial
from stepcell.datasets.imaging.images import read_image
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.pickles import Record, Unpickler

MAX_PACK_BYTES = 4 << 30


@attrs.frozen(eq=False)
class Pack(Images):
    """Encoded pictures in memory."""

    path: Path
    encoded: list[bytes]
    bit_depth: int | None = None

    def read(self, row: int) -> NDArray[np.uint8]:
        return read_image(self.encoded[row], name=self.source(row), bit_depth=self.bit_depth)

    def at_depth(self, bit_depth: int | None) -> Images:
        return attrs.evolve(self, bit_depth=bit_depth)

    def source(self, row: int) -> str:
        return f"{self.path}, image {row}"


def read_pack(path: Path) -> Trial:
    """Read a pickle of (2P encoded images, P flags). Pair i is images 2i and 2i + 1."""
    try:
        if path.stat().st_size > MAX_PACK_BYTES:
            raise InputError(f"exceeds the limit of {MAX_PACK_BYTES >> 30} GB. Use fewer pairs.")
        # Python 2 wrote the public ones.
        images, flags = Unpickler(io.BytesIO(path.read_bytes()), encoding="bytes").load()
        encoded, same = [_bytes(image) for image in images], _flags(flags, len(images) // 2)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path}: is damaged, or not a pack of images and flags ({error}).") from None
    if len(encoded) != 2 * len(same):
        raise InputError(f"{path}: has {len(encoded):,} images for {len(same):,} pairs, not two for each.")
    rows = np.arange(len(encoded))
    return Trial(Pack(path, encoded), rows, rows.reshape(-1, 2), same, path.name)


def _bytes(value: Any) -> bytes:
    """The content of pickled bytes, or of a pickled NumPy array or scalar."""
    if not isinstance(value, Record):
        return bytes(memoryview(value))
    match value.name.replace("numpy._core", "numpy.core"):
        case "_codecs.encode":  # bytes, before protocol 3
            return str.encode(value.args[0], "latin-1")
        case "numpy.core.multiarray._reconstruct":
            return _bytes(value.state[-1])
        case "numpy.core.multiarray.scalar":
            return _bytes(value.args[1])
        case "numpy.core.numeric._frombuffer":
            return _bytes(value.args[0])
    raise InputError(f"asks to run {value.name!r}, and was refused. A pack holds only images and flags.")


def _flags(flags: Any, count: int) -> NDArray[np.bool_]:
    if not isinstance(flags, list | tuple):  # an array of any width, in which only false is all zeros
        return np.frombuffer(_bytes(flags), np.uint8).reshape(count, -1).any(axis=1)
    flags = [any(_bytes(flag)) if isinstance(flag, Record) else flag for flag in flags]
    if any(flag not in (0, 1) for flag in flags):
        raise ValueError("a flag is neither true nor false")
    return np.array(flags, bool)
