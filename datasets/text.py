"""Text files that people save or type."""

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
