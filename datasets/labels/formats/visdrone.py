"""VisDrone's text file for each image: rows of left, top, width, height, score, class, truncation, occlusion."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from stepcell.datasets.accounting import used
from stepcell.datasets.labels.annotations import Annotations, Reader
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.ignoring import IGNORED
from stepcell.datasets.labels.layouts import Search, head, images_near
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

CLASSES = (
    "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
_BY_NUMBER = (IGNORED, *CLASSES, IGNORED)  # the last is "others", which the benchmark does not score
_ROW = re.compile(r"(-?\d+(\.\d+)?,){4}[01],\d+,-?\d,-?\d,?")


def find(search: Search) -> dict[str, Reader]:
    groups = search.groups(search.files(".txt"), _has_rows)
    return {name: partial(_read, files, search.root) for name, files in groups.items()}


def is_row(line: str) -> bool:
    """Whether a line has VisDrone's eight numbers, and a box in pixels, as no YOLO row has."""
    line = "".join(line.split())
    return _ROW.fullmatch(line) is not None and max(map(float, line.split(",")[1:4])) >= 2


def _has_rows(file: Path) -> bool:
    return is_row(head(file, 4096).partition("\n")[0])


def _read(files: Sequence[Path], root: Path) -> Annotations:
    near = cache(images_near)
    labels = [file for file in files if file.stem in near(file.absolute().parent) or _has_rows(file)]
    used(labels)
    draft = Draft(labels[0].parent)
    for file in labels:
        image = draft.image(file.stem)
        for place, line in read_lines(file):
            _add_row(draft, image, line, f"{file}, line {place}")
    return draft.finish_files(labels, root, classes=CLASSES)


def _add_row(draft: Draft, image: int, line: str, where: str) -> None:
    if len(fields := line.rstrip(",").split(",")) != 8:
        raise InputError(
            f"{where}: {line!r:.60} should be left, top, width, height, score, class, truncation, occlusion."
        )
    x, y, width, height, score, label, *_ = (number(field, f"{where}: a field") for field in fields)
    if label not in range(len(_BY_NUMBER)):
        raise InputError(f"{where}: class {label:g} is not one of VisDrone's, from 0 to 11. Correct it.")
    draft.add(image, _BY_NUMBER[int(label)], [x, y, x + width, y + height], crowd=score == 0)
