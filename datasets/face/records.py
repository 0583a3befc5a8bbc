"""InsightFace's training sets: MXNet RecordIO files, `train.rec` with `train.idx`."""

import os
import struct
import warnings
from pathlib import Path
from typing import BinaryIO

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.face.index import Faces, Images, Indices
from stepcell.datasets.imaging.images import read_image
from stepcell.runtime.errors import InputError

MAGIC = 0xCED7230A
_FRAME = struct.Struct("<II")  # the magic, then the part's kind in 3 bits and its length in 29
_HEADER = struct.Struct("<IfQQ")  # the number of labels that follow, the label if none do, two ids
_WHOLE, _LAST = 0, 3
_LABELS_END = _HEADER.size + 8  # Only the first two labels mean anything here.
_EXACT_FLOATS = 2**24


@attrs.frozen(eq=False)
class Records(Images):
    """The pictures in a `.rec` file, by their line in the index."""

    path: Path
    keys: Indices
    offsets: Indices
    bit_depth: int | None = None

    def read(self, row: int) -> NDArray[np.uint8]:
        with self.path.open("rb") as file:
            payload = self.payload(file, row)
        start = _HEADER.size + 4 * _HEADER.unpack_from(payload)[0]
        return read_image(payload[start:], name=self.source(row), bit_depth=self.bit_depth)

    def at_depth(self, bit_depth: int | None) -> Images:
        return attrs.evolve(self, bit_depth=bit_depth)

    def source(self, row: int) -> str:
        return f"{self.path}, record {self.keys[row]}"

    def labels(self, file: BinaryIO, row: int) -> tuple[float, ...]:
        """A record's label, or the first two of several."""
        payload = self.payload(file, row, _LABELS_END)
        count, label, _, _ = _HEADER.unpack_from(payload)
        if len(payload) < _HEADER.size + 4 * min(count, 2):
            raise self.damaged(row)
        return struct.unpack_from(f"<{min(count, 2)}f", payload, _HEADER.size) if count else (label,)

    def payload(self, file: BinaryIO, row: int, most: int = 1 << 29) -> bytes:
        """A record, or `most` bytes of each of its parts. The writer splits it wherever it holds the magic."""
        offset, parts = int(self.offsets[row]), []
        while True:
            frame = os.pread(file.fileno(), _FRAME.size, offset)
            if len(frame) < _FRAME.size:
                raise self.truncated(row)
            magic, word = _FRAME.unpack(frame)
            if magic != MAGIC:
                raise self.damaged(row)
            kind, length = divmod(word, 1 << 29)
            parts.append(os.pread(file.fileno(), min(length, most), offset + _FRAME.size))
            if len(parts[-1]) < min(length, most):
                raise self.truncated(row)
            if kind in (_WHOLE, _LAST):
                break
            offset += _FRAME.size + length + -length % 4
        if len(payload := MAGIC.to_bytes(4, "little").join(parts)) < _HEADER.size:
            raise self.damaged(row)
        return payload

    def truncated(self, row: int) -> InputError:
        return InputError(
            f"{self.path}: is truncated: it ends at byte {self.path.stat().st_size:,}, before the end of "
            f"record {self.keys[row]}, which starts at byte {self.offsets[row]:,}. Copy or download it again."
        )

    def damaged(self, row: int) -> InputError:
        return InputError(
            f"{self.source(row)}: no record starts at byte {self.offsets[row]:,}. "
            "The file is damaged, or the .idx belongs to another one. Copy both again."
        )


def read_records(path: Path) -> Faces:
    """Index a `.rec` file through the `.idx` beside it. No picture is decoded."""
    records = Records(path, *_read_index(path.with_suffix(".idx")))
    try:
        with path.open("rb") as file:
            records.payload(file, int(records.offsets.argmax()))
            rows, values = _labelled_rows(records, file)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(odd := np.flatnonzero(~np.isfinite(values) | (values < 0) | (values != np.floor(values)))):
        raise InputError(
            f"{records.source(rows[odd[0]])}: its label {values[odd[0]]:g} is not the number of an identity."
        )
    names, labels = np.unique(values, return_inverse=True)
    return Faces(records, rows, labels, names.astype(np.int64))


def _read_index(path: Path) -> tuple[Indices, Indices]:
    """The keys of an `.idx` file in rising order, and their byte offsets."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. A .rec file needs its index beside it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy only warns of an empty file.
            table = np.loadtxt(path, np.int64, usecols=(0, 1), ndmin=2, encoding="utf-8-sig")
    except (ValueError, OSError, Warning) as error:
        raise InputError(
            f"{path}: is not an index with a key and an offset on each line ({error})."
        ) from None
    order = np.argsort(table[:, 0], kind="stable")
    keys, offsets = table[order, 0], table[order, 1]
    if table.min() < 0 or (keys[1:] == keys[:-1]).any():
        raise InputError(f"{path}: has a negative number or a repeated key. Copy it again.")
    return keys, offsets


def _labelled_rows(records: Records, file: BinaryIO) -> tuple[Indices, NDArray[np.float32]]:
    """The rows that hold pictures, and their labels."""
    rows = np.arange(len(records.keys))
    first = records.payload(file, 0)
    count = _HEADER.unpack_from(first)[0]
    # Record 0 describes the file only if it has no picture: some sets give every picture several labels.
    if records.keys[0] == 0 and count and len(first) <= _HEADER.size + 4 * count:
        bounds = records.labels(file, 0)
        if not 1 < bounds[0] <= np.float32(len(rows)) or records.keys[-1] != len(rows) - 1:
            raise InputError(
                f"{records.path.with_suffix('.idx')}: lists {len(rows) - 1:,} records, and the .rec file "
                f"declares {bounds[0] - 1:,.0f} pictures. It is truncated or belongs to another file."
            )
        rows = rows[1 : int(bounds[0])]
        if (labels := _labels_by_identity(records, file, len(rows))) is not None:
            return rows, labels
    return rows, np.fromiter((records.labels(file, row)[0] for row in rows), np.float32, len(rows))


def _labels_by_identity(records: Records, file: BinaryIO, pictures: int) -> NDArray[np.float32] | None:
    """Labels from the records after the pictures, each a range of keys, which spare a pass over the file.

    Gives None unless the ranges cover the pictures exactly. They are float32, so not beyond 2^24.
    """
    ranges = [records.labels(file, row) for row in range(pictures + 1, len(records.keys))]
    if not ranges or pictures >= _EXACT_FLOATS or any(len(pair) != 2 for pair in ranges):
        return None
    starts, stops = np.array(ranges).T
    if not np.array_equal([1, *stops], [*starts, pictures + 1]) or (stops <= starts).any():
        return None
    labels = np.array([records.labels(file, int(start))[0] for start in starts], np.float32)
    return np.repeat(labels, (stops - starts).astype(np.int64))
