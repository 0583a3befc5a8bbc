"""Text files about faces, as people save them: `pairs.txt`, lists of labelled files, identification lists."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.face.index import Faces, ImageFiles, Trial, numbered
from stepcell.datasets.imaging.images import SUFFIXES, list_folders, list_images
from stepcell.datasets.splits import VAL_NAMES, describe_split
from stepcell.datasets.text import read_text
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

IDENTIFICATION_LISTS = ("zj_list.txt", "jk_list.txt", "dis_list.txt")
_PROBES = 20  # lines that are tried, to find the folder that a list's paths start from

# A path ends with an image suffix, which tells the spaces in it from the separator after it.
_FILE = rf'"?([^"\t]+?(?:{"|".join(map(re.escape, sorted(SUFFIXES)))}))"?'
_GAP = r"[\s,;|]+"
_LISTED = re.compile(rf"{_FILE}(?:{_GAP}(.+))?", re.IGNORECASE)
_FILE_PAIR = re.compile(rf'{_FILE}{_GAP}{_FILE}{_GAP}"?([\w.-]+)"?', re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]{1,18})(?:\.0+)?")
_COLUMNS = re.compile(r"[\t,;|]|^-?[0-9.]+ +-?[0-9]")
_FLAGS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "-1", "false"), False)


@attrs.frozen
class _Pair:
    """Each side is a path, or an identity and the number of one of its images."""

    line: int
    sides: tuple[tuple[str, int | None], tuple[str, int | None]]
    same: bool


def holds_pairs(path: Path) -> bool:
    """Whether a text file lists pairs, and not one labelled image a line."""
    lines = [text for _, text in islice(_lines(path), _PROBES)]
    return any(map(_FILE_PAIR.fullmatch, lines)) or not any(map(_LISTED.fullmatch, lines))


def read_pairs(path: Path, elsewhere: Sequence[Path] = ()) -> Trial:
    """LFW's `name i j` and `name i other j`, or `file file 0|1`. Images are near the file, or `elsewhere`."""
    pairs = _parse_pairs(path)
    splits = [folder for folder in list_folders(path.parent) if folder.name.lower() in VAL_NAMES]
    root = _find_root(path, [pair.sides[0][0] for pair in pairs[:_PROBES]], splits, elsewhere)
    numbered_images = cache(_numbered_images)
    places: dict[Path, int] = {}
    indices = []
    for pair in pairs:
        for name, number in pair.sides:
            file = root / name if number is None else numbered_images(root / name).get(number)
            if file is None or not file.is_file():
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


def read_list(path: Path) -> Faces:
    """Lines of `file identity`."""
    return numbered(_entries(path, labelled=True))


def read_identification(lists: Path) -> Trial:
    """The model zoo's layout: every zj and jk image of one identity make a pair, to tell from distractors."""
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


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines without comments or a spreadsheet's empty cells, one at a time: there may be millions."""
    for number, match in enumerate(re.finditer(r"^.*$", read_text(path), re.MULTILINE), 1):
        text = match[0].replace("\xa0", " ").strip(" \t,;").replace("\\", "/")
        if text.strip('" \t,;') and not text.startswith("#"):
            yield number, text


def _entries(path: Path, elsewhere: Sequence[Path] = (), *, labelled: bool) -> Iterator[tuple[str, str]]:
    """A list's files and labels."""
    lines = _parse_list(path, labelled)
    firsts = list(islice(lines, _PROBES))
    if not firsts:
        raise InputError(f"{path}: lists no images. Each line is a path, then a space and the identity.")
    root = _find_root(path, [file for file, _ in firsts], elsewhere)
    prefix = f"{root}/"
    for file, label in chain(firsts, lines):
        yield (file if file.startswith("/") else prefix + file), label


def _parse_list(path: Path, labelled: bool) -> Iterator[tuple[str, str]]:
    label_of = cache(_label)
    started = False
    for number, text in _lines(path):
        match = _LISTED.fullmatch(text)
        if match is None and not started and not any(suffix in text.lower() for suffix in SUFFIXES):
            continue  # a title, or the names of the columns
        started = True
        label = label_of(match[2]) if match and match[2] else ""
        if match is None or (labelled and not label):
            form = "an image's path and one identity" if labelled else "an image's path"
            raise InputError(f"{path}, line {number}: {text[:100]!r} is not {form}. Fix or remove the line.")
        yield match[1], label


def _label(text: str) -> str:
    """An identity, with 7, 007 and 7.0 alike. Empty if the text is several columns."""
    if not re.fullmatch(r'"[^"]*"', text) and _COLUMNS.search(text):
        return ""
    text = text.strip('" ')
    return text if (number := _number(text)) is None else str(number)


def _number(text: str) -> int | None:
    return int(match[1]) if (match := _NUMBER.fullmatch(text)) else None


def _parse_pairs(path: Path) -> list[_Pair]:
    pairs: list[_Pair] = []
    declared = None
    for number, text in _lines(path):
        if pair := _parse_pair(number, text):
            pairs.append(pair)
        elif not pairs and (counts := re.fullmatch(rf'"?(?:(\d{{1,9}})"?{_GAP}"?)?(\d{{1,9}})"?', text)):
            declared = 2 * int(counts[1] or 1) * int(counts[2])
        elif pairs or re.search(rf"{_GAP}\d{{1,3}}\b", text):  # Above the pairs, words are a title.
            raise InputError(
                f"{path}, line {number}: {text[:100]!r} is none of `name i j`, `name i other j` and "
                "`file file 0|1`. If a name holds spaces, put tabs between the fields."
            )
    if not pairs:
        raise InputError(
            f"{path}: lists no pairs. Lines are `name i j`, `name i other j` or `file file 0|1`."
        )
    if declared not in (None, len(pairs)):
        log.warning("%s: its header declares %d pairs, and it holds %d.", path, declared, len(pairs))
    return pairs


def _parse_pair(line: int, text: str) -> _Pair | None:
    if files := _FILE_PAIR.fullmatch(text):
        same = _FLAGS.get(files[3].lower())
        return None if same is None else _Pair(line, ((files[1], None), (files[2], None)), same)
    for delimiter in "\t;,| ":
        spaced = text.replace("\t", " ") if delimiter == " " else text
        cells = next(csv.reader([spaced[:10_000]], delimiter=delimiter, skipinitialspace=True))
        fields = [cell.strip() for cell in cells if cell.strip()]
        if len(fields) == 3:
            fields.insert(2, fields[0])
        if len(fields) == 4 and None not in (i := _number(fields[1]), j := _number(fields[3])):
            return _Pair(line, ((fields[0], i), (fields[2], j)), fields[0] == fields[2])
    return None


def _numbered_images(folder: Path) -> dict[int, Path]:
    """An identity's images, by the number in `name_0001.jpg` or `1.png`."""
    files = list_images(folder, recursive=False) if folder.is_dir() else []
    numbers = (_number(file.stem.removeprefix(f"{folder.name}_")) for file in files)
    return {number: file for number, file in zip(numbers, files, strict=True) if number is not None}


def _find_root(path: Path, firsts: Sequence[str], *likely: Sequence[Path]) -> Path:
    """The folder that a list's paths start from. If none fits, the list's own, where errors will point."""

    def guesses() -> Iterator[Sequence[Path]]:
        yield from ([path.parent], [path.with_suffix("")], *likely)
        yield from map(list_folders, filter(Path.is_dir, (path.parent, *chain(*likely))))
        yield from ([folder] for folder in path.absolute().parent.parents)

    for folders in guesses():
        hits = {folder: sum((folder / name).exists() for name in firsts) for folder in folders}
        if most := max(hits.values(), default=0):
            best = [folder for folder, count in hits.items() if count == most]
            if len(best) > 1:
                raise InputError(
                    f"{path}: its images could be those in {best[0]} or in {best[1]}. "
                    "Move the file into the folder that it is about."
                )
            return best[0]
    return path.parent
