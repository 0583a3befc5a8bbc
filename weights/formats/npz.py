"""Zip files of arrays, read without taking far more memory than their size, whatever their headers claim."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.weights.formats.raw import Arrays, require_plausible


def read_npz(content: bytes) -> Arrays:
    """In place of `np.load`, which inflates and allocates whatever the file asks for. The arrays are read-only."""
    with open_zip(content) as archive:
        return {
            member.filename.removesuffix(".npy"): _array(member.filename, read_member(archive, member))
            for member in archive.infolist()
        }


@contextmanager
def open_zip(content: bytes) -> Iterator[zipfile.ZipFile]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        require_plausible(sum(member.file_size for member in members), len(content))
        # `zipfile` cannot stop the other methods at the size that a member states.
        if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise InputError("is a zip archive that neither NumPy nor PyTorch wrote. Unpack it.")
        yield archive


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """`ZipFile.read` inflates a gigabyte before it notices that the member has stated less."""
    with archive.open(member) as file:
        return file.read(member.file_size)


def _array(name: str, data: bytes) -> NDArray[Any]:
    stream, formats = io.BytesIO(data), np.lib.format
    header = (
        formats.read_array_header_1_0
        if formats.read_magic(stream) == (1, 0)
        else formats.read_array_header_2_0
    )
    shape, column_major, kind = header(stream)
    if kind.hasobject:
        raise InputError(
            f"{name} holds pickled objects, which are not read. Save plain arrays, one for each name."
        )
    if math.prod(shape) * max(kind.itemsize, 1) > len(data):
        raise InputError(f"claims more data for {name} than it holds, so it is damaged. Get another copy.")
    return np.frombuffer(data, kind, offset=stream.tell()).reshape(shape, order="F" if column_major else "C")
