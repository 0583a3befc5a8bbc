"""Writing files so that a crash or a full disk leaves the old one whole."""

import csv
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from stepcell.runtime.errors import RunError
from stepcell.runtime.process import signals

# Where a spreadsheet would start a formula. In many locales a semicolon, a tab or a new line starts a cell.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[-+=@])""")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write, such as on a full disk, in a sentence."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path} could not be written: {error.strerror or error}. What was written before is whole: "
            "free some space or fix the cause, and go on with --resume."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new name to write to. It takes the place of `path` once it is on the disk."""
    partial = path.with_name(f".partial-{path.name}")
    signals.unfinished.add(partial)
    try:
        with writing(path):
            yield partial
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        signals.unfinished.discard(partial)
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return path


def write_table(path: Path, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
    """Named rows as CSV, in the UTF-8 that spreadsheets recognise. A text never becomes a formula there."""
    table = [(name, _plain(row)) for name, row in rows]
    columns = list(dict.fromkeys(column for _, row in table for column in row))
    lines = [["name", *columns], *([name, *map(row.get, columns)] for name, row in table)]
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(_cell, line) for line in lines)


def write_tensors(
    path: Path, arrays: Mapping[str, NDArray[Any]], header: dict[str, str] | None = None
) -> str:
    """Write a safetensors file, and return its SHA-256."""
    content = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()}, header)
    if header:
        content = _with_sorted_header(content)
    with replacing(path) as partial:
        partial.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    """`value` as strict JSON, in which NumPy's numbers are plain ones, and NaN and infinity are null."""
    return json.dumps(_plain(value), indent=indent)


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, Real) else _FORMULA.sub("'", str(value))


def _with_sorted_header(content: bytes) -> bytes:
    """The file with its header sorted. safetensors' random order would give equal models unequal bytes."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join((len(header).to_bytes(8, "little"), header, memoryview(content)[end:]))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
