"""Lists of labelled faces, as people and tools save them, and the model zoo's identification lists."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from stepcell.datasets.face import rows
from stepcell.datasets.face.index import Faces, ImageFiles, Trial, numbered
from stepcell.datasets.face.rows import LISTED, PROBES
from stepcell.runtime.errors import InputError

IDENTIFICATION_LISTS = ("zj_list.txt", "jk_list.txt", "dis_list.txt")
_COLUMNS = re.compile(r"[\t,;|]|^-?[0-9.]+ +-?[0-9]")
_IDENTITY_COLUMNS = (
    *("identity", "identityid", "person", "personid", "subject", "subjectid"),
    *("label", "class", "classid"),
    *("name", "id"),  # these two may also be the file's
)

LineParser = Callable[[str], tuple[str, str] | None]  # a line's file, and its identity or ""


def read_list(path: Path) -> Faces:
    """Read lines of `file identity`, a table with such columns, or files alone, each in its identity's folder."""
    return numbered(_entries(path, labelled=True))


def read_identification(lists: Path) -> Trial:
    """Read the model zoo's lists: each zj and jk image of one identity make a pair, to tell from distractors."""
    tests, strangers = [lists.parent / "test_dataset"], [lists.parent / "dis_dataset"]
    zj, jk = (list(_entries(lists / name, tests, labelled=True)) for name in IDENTIFICATION_LISTS[:2])
    distractors = _entries(lists / IDENTIFICATION_LISTS[2], strangers, labelled=False)
    partners: dict[str, list[int]] = {}
    for place, (_, name) in enumerate(jk, len(zj)):
        partners.setdefault(name, []).append(place)
    pairs = [(place, other) for place, (_, name) in enumerate(zj) for other in partners.get(name, ())]
    if not pairs:
        raise InputError(
            f"{lists}: zj_list.txt and jk_list.txt have no identity in common. Check the labels."
        )
    images = ImageFiles(file for file, _ in chain(zj, jk, distractors))
    count = len(images) - len(zj) - len(jk)
    return Trial(
        images, np.arange(len(images)), np.array(pairs), np.ones(len(pairs), bool), "zj and jk lists", count
    )


def _entries(path: Path, elsewhere: Sequence[Path] = (), *, labelled: bool) -> Iterator[tuple[str, str]]:
    """A list's files and labels."""
    lines, header = rows.lines(path), None
    for line in lines:
        if rows.names_image(line[1]):
            break
        header = line[1]  # a title, or the names of the columns
    else:
        raise InputError(f"{path}: lists no images. Each line is a path, then a space and the identity.")
    firsts = [line, *islice(lines, PROBES - 1)]
    form, root = _choose_parser(path, [text for _, text in firsts], header, elsewhere)
    prefix = f"{root}/"
    for number, text in chain(firsts, lines):
        if (entry := form(text)) is None or (labelled and not entry[1]):
            wanted = "an image's path and one identity" if labelled else "an image's path"
            raise InputError(
                f"{path}, line {number}: {text[:100]!r} is not {wanted}. Fix or remove the line; "
                "of several columns, call one `identity` in a header."
            )
        yield entry if entry[0].startswith("/") else (prefix + entry[0], entry[1])


def _choose_parser(
    path: Path, texts: Sequence[str], header: str | None, elsewhere: Sequence[Path]
) -> tuple[LineParser, Path]:
    """The first line parser whose files exist, and their folder. If none exist, the folder is the list's own."""
    label_of = cache(_label)

    def plain(text: str) -> tuple[str, str] | None:
        match = LISTED.fullmatch(text)
        return match and (match[1], label_of(match[2]) if match[2] else "")

    def by_folder(text: str) -> tuple[str, str] | None:
        match = LISTED.fullmatch(text)
        return (match[1], match[1].rpartition("/")[0].rpartition("/")[2]) if match and not match[2] else None

    # Where the header promises identities, the folders' names do not stand in for them.
    titles = rows.cells_of(header or "")
    promised = len(titles) > 1 and rows.column_named(header, [titles], _IDENTITY_COLUMNS[:-2]) is not None
    fitting = [
        form
        for form in (plain, _table(path, texts, header), None if promised else by_folder)
        if form
        and (entry := form(texts[0]))
        and entry[1]
        and (form is not by_folder or all(map(form, texts)))
    ]
    for form in fitting or [plain]:
        if root := rows.find_root(path, [entry[0] for entry in map(form, texts) if entry], elsewhere):
            return form, root
    return (fitting or [plain])[0], path.parent


def _table(path: Path, texts: Sequence[str], header: str | None) -> LineParser | None:
    """The line parser for a table, by the columns that its header names, or by the order in MXNet's `.lst`."""
    table = [rows.cells_of(text) for text in texts]
    count, files = len(table[0]), [place for place, cell in enumerate(table[0]) if rows.is_path(cell)]
    if len(files) != 1:
        return None
    filled = [place for place in range(count) if any(place < len(cells) and cells[place] for cells in table)]
    others = [place for place in filled if place != files[0]]
    names = [name for name in _IDENTITY_COLUMNS if rows.column_named(header, table, [name]) != files[0]]
    label = rows.column_named(header, table, names)
    if label is None and files[0] > 0:
        indexed, flags = rows.is_index(table, 0), {rows.number_in(cells[0]) for cells in table}
        # InsightFace's starts with a flag, and may have a box and landmarks after the identity.
        flagged = files[0] == filled[1] and (path.suffix.lower() == ".lst" or flags == {1})
        if len(others) == 1:
            label = None if indexed and len(table) > 2 and flags <= set(range(len(table) + 1)) else 0
        elif flagged or (indexed and len(others) == 2):
            label = others[1]
    return None if label is None else partial(_cells_at, files[0], label, count)


def _cells_at(file: int, label: int, count: int, text: str) -> tuple[str, str] | None:
    cells = rows.cells_of(text)
    shifted = label > file + 1 and len(cells) != count
    if len(cells) <= max(file, label) or shifted or not rows.is_path(cells[file]):
        return None
    return cells[file], _identity(cells[label])


def _label(text: str) -> str:
    """The identity after a path. Empty if the text is several columns."""
    return "" if not re.fullmatch(r'"[^"]*"', text) and _COLUMNS.search(text) else _identity(text.strip('" '))


def _identity(text: str) -> str:
    """The identity in a cell. 7, 007 and 7.0 are the same one."""
    if rows.BLANK.match(text):
        return ""
    return text if (number := rows.number_in(text)) is None else str(number)
