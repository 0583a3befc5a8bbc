"""The rows of text files about faces, as people save them, and the folder that their paths start from."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from stepcell.datasets.imaging.images import SUFFIXES, list_folders, list_images
from stepcell.datasets.text import read_text
from stepcell.runtime.errors import InputError

PROBES = 20  # lines that are tried, to find a file's form and the folder that its paths start from
MAX_LINE = 10_000

Line = tuple[int, str]

_SUFFIX = "|".join(map(re.escape, sorted(SUFFIXES)))
# A path ends with an image suffix, which tells the spaces in it from the separator after it.
FILE = rf'"?([^"\t]+?(?:{_SUFFIX}))"?'
GAP = r"[\s,;|]+"
LISTED = re.compile(rf"{FILE}(?:{GAP}(.+))?", re.IGNORECASE)
BLANK = re.compile(r"#(?:N/A|[A-Z/0]+[!?])|(?:NaN|nan|N/A|n/a|NULL|null|inf)$")  # a cell that has no value
_MENTION = re.compile(rf"(?:{_SUFFIX})(?![a-z0-9])", re.IGNORECASE)
_SPACED = re.compile(
    rf'"([^"]*)"|(-?[0-9.]+|true|false)(?=\s)|([^"\s][^"\t]*?(?:{_SUFFIX}))(?=\s|$)|(\S+)', re.IGNORECASE
)
_NUMBER = re.compile(r"(\d{1,18})(?:\.0+)?")
_ENDINGS = tuple(SUFFIXES)


def lines(path: Path) -> Iterator[Line]:
    """Numbered lines without comments or a spreadsheet's empty cells, one at a time: there may be millions."""
    for number, match in enumerate(re.finditer(r"^.*$", read_text(path), re.MULTILINE), 1):
        text = match[0].replace("\xa0", " ").strip(" \t,;").replace("\\", "/")
        if len(text) > MAX_LINE:
            raise InputError(
                f"{path}, line {number}: is longer than {MAX_LINE:,} characters. Put a row on a line."
            )
        if text[:1] == '"' == text[-1:] and text.count('"') == 2:  # a whole row in one cell
            text = text[1:-1]
        if text.strip('" \t,;|`') and (text[0] != "#" or BLANK.match(text)):
            yield number, text


def names_image(text: str) -> bool:
    """Whether a line mentions an image file. Such a line is never a title."""
    return _MENTION.search(text) is not None


def is_path(cell: str) -> bool:
    return cell.lower().endswith(_ENDINGS)


def split(text: str, delimiter: str) -> list[str]:
    cells = text.split(delimiter)
    if '"' in text or delimiter == " ":
        cells = next(csv.reader([text.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def cells_of(text: str) -> list[str]:
    """The cells of a row with paths, or of the header above it."""
    for delimiter in "\t;,|":
        if delimiter in text:
            cells = split(text, delimiter)
            if sum(map(is_path, cells)) == len(_MENTION.findall(text)):
                return cells
    return [next(filter(None, groups), "") for groups in _SPACED.findall(text)]


def column_named(header: str | None, table: Sequence[Sequence[str]], names: Sequence[str]) -> int | None:
    """The column of the first of these `names`. An index at either end may have no name."""
    cells = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells_of(header or "")]
    if len(cells) == len(table[0]) - 1:
        cells = ["", *cells] if is_index(table, 0) else [*cells, ""] if is_index(table, -1) else []
    return next((cells.index(name) for name in names if name in cells and len(cells) == len(table[0])), None)


def is_index(table: Sequence[Sequence[str]], column: int) -> bool:
    """Whether each of the first rows has a number of its own there."""
    numbers = {number_in(cells[column]) for cells in table}
    return None not in numbers and len(numbers) == len(table)


def number_in(text: str) -> int | None:
    return int(match[1]) if (match := _NUMBER.fullmatch(text)) else None


def unwrapped(folder: Path) -> Path:
    """The folder inside any that only wrap another, as unpacking leaves them: `lfw/lfw/<identity>`."""
    for _ in range(3):
        inner = list_folders(folder)
        if len(inner) != 1 or not list_folders(inner[0]) or list_images(folder, recursive=False):
            break
        folder = inner[0]
    return folder


def find_root(path: Path, firsts: Sequence[str], *likely: Sequence[Path]) -> Path | None:
    """The folder that a list's paths start from."""

    def guesses() -> Iterator[Iterable[Path]]:
        yield from ([path.parent], [path.with_suffix("")], *likely)
        near = [folder for folder in (path.parent, *chain(*likely)) if folder.is_dir()]
        yield from map(list_folders, near)
        yield from ([folder] for folder in path.absolute().parent.parents)
        for folder in near:
            yield [unwrapped(inner) for inner in list_folders(folder) if os.access(inner, os.R_OK | os.X_OK)]

    for folders in guesses():
        hits = {folder: sum(os.path.exists(folder / name) for name in firsts) for folder in folders}  # noqa: PTH110
        if most := max(hits.values(), default=0):
            best = [folder for folder, count in hits.items() if count == most]
            if len(best) > 1:
                raise InputError(
                    f"{path}: its images could be those in {best[0]} or in {best[1]}. "
                    "Move the file into the folder that it is about."
                )
            return best[0]
    return None
