"""Text files that people save or type."""

import csv
import io
from pathlib import Path

from stepcell.runtime.errors import InputError

MAX_TEXT_BYTES = 2 << 30


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark, and with any kind of line end turned into `\\n`."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: exceeds the limit of {MAX_TEXT_BYTES >> 30} GB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number counted from 1."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def split_cells(text: str, separator: str, path: Path) -> list[tuple[int, list[str]]]:
    """The rows of the CSV `text` from `path` that are not blank, as stripped cells, each with its line number."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: cannot be read as CSV ({error}).") from None
    return [(number, cells) for number, cells in rows if any(cells)]
