"""Text lists, the model zoo's and Keras YOLO's: `an image.jpg x1,y1,x2,y2,class[,iscrowd] ...` on each line."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import SUFFIXES
from stepcell.datasets.labels.annotations import Annotations, Reader, collect, measured, ordered_corners
from stepcell.datasets.labels.layouts import Search, class_names, find_files, head, locate_images
from stepcell.datasets.split_names import split_in
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

MAX_CLASS_NUMBER = 100_000
_ENDINGS = "|".join(map(re.escape, sorted(SUFFIXES)))
_LINE = re.compile(rf"""["']?(.+(?:{_ENDINGS}))["']?(?:\s+(.*))?""", re.I)
_FIRST_BOX = re.compile(rf"""(?:{_ENDINGS})["']?[ \t]+[-+\d.e]+ *,""", re.I)


def find(search: Search) -> dict[str, Reader]:
    files = _splits(search) if search.source.is_dir() or _is_list(search.source) else {}
    return {name: partial(read_list, file, search.classes, [*files.values()]) for name, file in files.items()}


def _splits(search: Search) -> dict[str, Path]:
    files = search.files(".txt", depth=1)
    return {file.stem: file for file in files} if search.source.is_file() else search.splits(files, _is_list)


def read_list(path: Path, classes: Sequence[str] | None = None, others: Sequence[Path] = ()) -> Annotations:
    """Read a list. `classes`, or else a `classes.txt` beside it, names the class numbers.

    Those start at 0 or at 1. Where the list does not show which, the `others` of its set and those beside it may.
    """
    used([path])
    images, owners, rows = _parse(path)
    here = path.absolute().parent
    folders = [
        base / inner / split
        for split in (split_in(path.stem) or "", "")
        for base in (here, here.parent)
        for inner in ("", "images")
    ]
    files = locate_images(path, images, folders, here)
    classes, first, remarks = _numbering(path, rows, classes or class_names(here) or (), others)
    found = from_rows(path, files, measured(files), owners, rows, classes, first)
    return attrs.evolve(found, remarks=(*found.remarks, *remarks))


def from_rows(
    source: Path,
    files: Sequence[str],
    sizes: NDArray[np.int64],
    owners: Sequence[int],
    rows: NDArray[Any],
    classes: Sequence[str] | None,
    first: int = 1,
) -> Annotations:
    """Annotations from rows of x1, y1, x2, y2, class, iscrowd. `classes` names the numbers from `first` on."""
    rows = rows.reshape(-1, 6)
    real = _are_objects(rows)
    numbers = rows[real, 4].astype(np.int64)
    low, high = int(numbers.min(initial=1)), int(numbers.max(initial=first))
    first, last = (first, first + len(classes) - 1) if classes else (0, MAX_CLASS_NUMBER)
    if low < first or high > last:
        named = f", as {len(classes)} classes are named" if classes else ""
        raise InputError(
            f"{source}: has class {low if low < first else high}. They run from {first} to {last}{named}."
        )
    ids = range(first, last + 1) if classes else range(low, high + 1)
    whose = np.array(owners, np.int64)[real]
    boxes, remarks = ordered_corners(rows[real, :4], whose, files)
    found = collect(
        source,
        files=files,
        sizes=sizes,
        owners=whose,
        boxes=boxes,
        labels=numbers - ids[0],
        crowd=rows[real, 5],
        classes=classes or [str(number) for number in ids],
        class_ids=ids,
    )
    return attrs.evolve(found, remarks=remarks)


def _parse(path: Path) -> tuple[list[str], list[int], NDArray[np.float64]]:
    """The images, each row's image, and the (M, 6) rows."""
    images: dict[str, int] = {}
    owners, rows = [], []
    for number, line in read_lines(path):
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: {line!r:.80} does not start with an image's path.")
        image = images.setdefault(match[1], len(images))
        for field in re.sub(r"\s*,\s*", ",", match[2] or "").split():
            owners.append(image)
            rows.append(_row(f"{path}, line {number}", field))
    if not images:
        raise InputError(f"{path}: lists no images. Fill it, or remove it.")
    return list(images), owners, np.array(rows, np.float64).reshape(-1, 6)


def _are_objects(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """The mask of the rows that are objects. The zoo gives an image without objects one row of zeros."""
    return np.asarray(rows[:, :5].any(1))


def _numbering(
    path: Path, rows: NDArray[np.float64], classes: Sequence[str], others: Iterable[Path]
) -> tuple[Sequence[str], int, list[str]]:
    """The classes, the number of the first, and a remark if that is a guess."""
    if not classes:
        return classes, 1, []
    if len(starts := _starts(rows, len(classes))) > 1:
        raise InputError(
            f"{path}: has class 0 and class {len(classes)}, but only {len(classes)} classes are named. "
            "Name them all, or correct the numbers."
        )
    if not starts:
        for other in {*others, *filter(_is_list, find_files(path.parent, ".txt", 0))} - {path}:
            with suppress(InputError):  # it is named if it is used
                starts |= _starts(_parse(other)[2], len(classes))
    if len(starts) == 1:
        return classes, starts.pop(), []
    if len(classes) > 1 and classes[0].strip("_").lower() in ("background", "bg"):  # the zoo's class 0
        return classes[1:], 1, []
    remark = (
        f"its classes could count from 0 or from 1, and 1 was read as {classes[0]!r}. If they count from 0, "
        "take that name out of the classes"
    )
    return classes, 1, [remark] if _are_objects(rows).any() else []


def _starts(rows: NDArray[np.float64], count: int) -> set[int]:
    """What the rows show of the first class's number: 0 if they have class 0, and 1 if they have class `count`."""
    numbers = rows[_are_objects(rows), 4]
    return {first for first, proof in enumerate((0, count)) if proof in numbers}


def _is_list(file: Path) -> bool:
    return _FIRST_BOX.search(head(file, 1 << 16)) is not None


def _row(where: str, field: str) -> list[float]:
    try:
        values = [float(part) for part in field.split(",")]
    except ValueError:
        values = []
    if len(values) not in (5, 6) or not values[4].is_integer() or values[5:] not in ([], [0], [1]):
        raise InputError(f"{where}: {field!r:.80} should be x1,y1,x2,y2,class or x1,y1,x2,y2,class,iscrowd.")
    return [*values, 0][:6]
