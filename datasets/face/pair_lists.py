"""Lists of pairs to verify: by LFW's names and numbers, by two files in a row, or by two lines of one file."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.accounting import choose_format
from stepcell.datasets.face import rows
from stepcell.datasets.face.index import ImageFiles, Trial
from stepcell.datasets.face.rows import FILE, GAP, LISTED, PROBES, Line
from stepcell.datasets.imaging.images import list_folders, list_images
from stepcell.datasets.split_names import VAL_NAMES, describe_split
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

READINGS = ("pairs", "list")
_MOST_TWO_LINE_ROWS = 50_000  # that are looked at, to tell such pairs from a list
_FILE_PAIR = re.compile(rf'{FILE}{GAP}{FILE}{GAP}"?([\w.-]+)"?', re.IGNORECASE)
_COUNTS = re.compile(rf'"?(?:(\d{{1,9}})"?{GAP}"?)?(\d{{1,9}})"?')
_HAS_NUMBER = re.compile(r'(?<!Unnamed:)[\s,;|]"?\d{1,3}\b')  # as a damaged row has, and pandas' header
_SAME = ("1", "1.0", "true", "same", "yes", "match", "matched", "target", "genuine")
_OTHER = (
    "0",
    "0.0",
    "-1",
    "-1.0",
    "false",
    "different",
    "no",
    "mismatch",
    "mismatched",
    "nontarget",
    "impostor",
)
_FLAGS = dict.fromkeys(_SAME, True) | dict.fromkeys(_OTHER, False)
_FOLD_FLAGS = _FLAGS | {str(fold): True for fold in range(2, 11)}  # CALFW gives a matched pair its fold
_FLAG_COLUMNS = ("same", "issame", "match", "ismatch", "matched", "label", "target", "flag", "genuine")


@attrs.frozen
class _Pair:
    """A pair of a list. Each side is a path, or an identity and the number of one of its images."""

    line: int
    sides: tuple[tuple[str, int | None], tuple[str, int | None]]
    same: bool


def holds_pairs(path: Path, wanted: str | None = None) -> bool:
    """Whether a text file lists pairs, and not one labelled image a line. `wanted` is one of READINGS."""
    lines = rows.lines(path)
    firsts = list(islice(lines, PROBES))
    counts = [sum(map(rows.is_path, rows.cells_of(text))) for _, text in firsts if rows.names_image(text)]
    if not counts or max(counts) > 1 or any(_FILE_PAIR.fullmatch(text) for _, text in firsts):
        return True
    flagged, others = [], 0
    for _, text in islice(chain(firsts, lines), _MOST_TWO_LINE_ROWS):
        if row := _flagged(text):
            flagged.append(row)
        elif rows.names_image(text) and (others := others + 1) > 2 + len(flagged) // 10:  # more than slips
            return False
    verdict = wanted == "pairs" if wanted else _are_pairs(flagged)
    return choose_format(path, READINGS, None) == "pairs" if verdict is None else verdict


def read_pairs(path: Path, elsewhere: Sequence[Path] = ()) -> Trial:
    """The pairs of any of the forms. Images are near the file, or `elsewhere`."""
    splits = [folder for folder in list_folders(path.parent) if folder.name.lower() in VAL_NAMES]
    lines = list(rows.lines(path))
    # A leading number is a cell of its own, unless it turns out to be how the files' names begin.
    whole = [match[1] for _, text in lines[:PROBES] if (match := _FILE_PAIR.fullmatch(text))]
    root = rows.find_root(path, whole, splits, elsewhere) if whole else None
    if root and 2 * sum(os.path.exists(root / name) for name in whole) < len(whole):  # noqa: PTH110
        root = None
    pairs = _parse(path, lines, whole_names=root is not None)
    firsts = [pair.sides[0][0] for pair in pairs[:PROBES]]
    root = root or rows.find_root(path, firsts, splits, elsewhere) or path.parent
    numbered_images = cache(_numbered_images)
    places: dict[Path, int] = {}
    indices = []
    for pair in pairs:
        for name, number in pair.sides:
            file = root / name if number is None else numbered_images(root / name).get(number)
            if file is None or not os.path.isfile(file):  # noqa: PTH113 - Path's raises on an overlong name
                wanted = file or root / name / f"{name}_{number:04d}.jpg"
                raise InputError(
                    f"{path}, line {pair.line}: names the image {wanted}, which is missing. "
                    "Add the image, or remove the line."
                )
            indices.append(places.setdefault(file, len(places)))
    origin = path.name if root == path.parent else f"{path.name}, {describe_split(root.name)}"
    same = np.array([pair.same for pair in pairs])
    names = {file.parent.name for file in places if file.parent != root}
    return Trial(
        ImageFiles(places), np.arange(len(places)), np.reshape(indices, (-1, 2)), same, origin, 0, names
    )


def _flagged(text: str) -> tuple[str, bool] | None:
    """The file and the flag of a line of `file flag`. None for any other line."""
    match = LISTED.fullmatch(text)
    same = _FOLD_FLAGS.get(match[2].strip('"').lower()) if match and match[2] else None
    return None if match is None or same is None else (match[1], same)


def _are_pairs(flagged: Sequence[tuple[str, bool]]) -> bool | None:
    """Whether lines of `file number` are pairs on two lines, or files and identities. None if either may be.

    In pairs, the files' own names show one person twice where the number is above 0, and two where it is 0.
    """
    files, flags = [Path(file) for file, _ in flagged], [same for _, same in flagged]
    if not 0.2 < np.mean(flags or [False]) < 0.8:
        return False
    in_folders = len({file.parent for file in files}) > 1
    people = [str(file.parent) if in_folders else re.sub(r"[\W_]*\d+$", "", file.stem) for file in files]
    alike: dict[bool, list[bool]] = {True: [], False: []}
    for (first, flag), (second, next_flag) in pairwise(zip(people, flags, strict=True)):
        if flag == next_flag:
            alike[flag].append(first == second)
    if len(set(people)) > 1 and len({who for who, same in zip(people, flags, strict=True) if not same}) == 1:
        return False
    if all(alike.values()) and np.mean(alike[True]) >= 0.4 and np.mean(alike[False]) <= 0.6:
        return True
    return None if flags[::2] == flags[1::2] else False


def _parse(path: Path, lines: Sequence[Line], whole_names: bool) -> list[_Pair]:
    pairs: list[_Pair] = []
    declared = header = None
    table = [rows.cells_of(text) for _, text in lines if rows.names_image(text)][:PROBES]
    two_lines = 2 * sum(sum(map(rows.is_path, cells)) == 1 for cells in table) > len(table)
    flag_column = cache(lambda header: rows.column_named(header, table, _FLAG_COLUMNS))
    waiting = iter(lines)
    for number, text in waiting:
        if not rows.names_image(text):
            pair = _by_names(number, text)
        elif two_lines:
            pair = _on_two_lines(path, number, text, waiting)
        else:
            pair = _by_files(number, text, flag_column(header), whole_names)
        if pair:
            pairs.append(pair)
        elif not pairs and (counts := _COUNTS.fullmatch(text)):
            declared = 2 * int(counts[1] or 1) * int(counts[2])
        elif pairs or rows.names_image(text) or _HAS_NUMBER.search(text):
            raise InputError(
                f"{path}, line {number}: {text[:100]!r} is none of `name i j`, `name i other j` and "
                "`file file 0|1`. If a name holds spaces, put tabs between the fields."
            )
        else:  # Above the pairs, words are a title or the names of the columns.
            header = text
    if not pairs:
        raise InputError(
            f"{path}: lists no pairs. Lines are `name i j`, `name i other j` or `file file 0|1`."
        )
    if declared not in (None, len(pairs)):
        log.warning("%s: its header declares %d pairs, and it holds %d.", path, declared, len(pairs))
    return pairs


def _on_two_lines(path: Path, number: int, text: str, rest: Iterator[Line]) -> _Pair:
    first, second = _flagged(text), _flagged(next(rest, (0, ""))[1])
    if first is None or second is None or first[1] != second[1]:
        raise InputError(
            f"{path}, line {number}: a pair is two lines of `file flag` with the same flag, and this line and the "
            "next are not. Look for a slip in them, or a lost line above."
        )
    return _Pair(number, ((first[0], None), (second[0], None)), first[1])


def _by_files(line: int, text: str, column: int | None, whole_names: bool) -> _Pair | None:
    """The pair in a line of two files. Its flag is in `column`, else after the files, else before them."""
    match = _FILE_PAIR.fullmatch(text) if whole_names else None
    cells = list(match.groups()) if match else rows.cells_of(text)
    places = [place for place, cell in enumerate(cells) if rows.is_path(cell)]
    if len(places) != 2:
        return None
    if column is None or column in places:
        after = len(cells) - 1 - places[1]
        column = places[1] + 1 if after == 1 else places[0] - 1 if not after else -1
    same = _FLAGS.get(cells[column].lower()) if 0 <= column < len(cells) else None
    return None if same is None else _Pair(line, ((cells[places[0]], None), (cells[places[1]], None)), same)


def _by_names(line: int, text: str) -> _Pair | None:
    for delimiter in "\t;,| ":
        fields = list(
            filter(None, rows.split(text.replace("\t", " ") if delimiter == " " else text, delimiter))
        )
        if len(fields) in (4, 5) and fields[0].isdecimal() and rows.number_in(fields[1]) is None:
            del fields[0]  # an index column
        if len(fields) == 3:
            fields.insert(2, fields[0])
        if len(fields) == 4 and None not in (i := rows.number_in(fields[1]), j := rows.number_in(fields[3])):
            return _Pair(line, ((fields[0], i), (fields[2], j)), fields[0] == fields[2])
    return None


def _numbered_images(folder: Path) -> dict[int, Path]:
    """An identity's images, by the number in `name_0001.jpg` or `1.png`."""
    files = list_images(folder, recursive=False) if os.path.isdir(folder) else []  # noqa: PTH112
    numbers = (rows.number_in(file.stem.removeprefix(f"{folder.name}_")) for file in files)
    return {number: file for number, file in zip(numbers, files, strict=True) if number is not None}
