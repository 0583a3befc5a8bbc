"""WIDER FACE: an image's path, a count, and rows of x, y, width, height and six flags. RetinaFace's form too."""

import re
from functools import partial
from pathlib import Path

from stepcell.datasets.accounting import set_aside, used
from stepcell.datasets.imaging.images import is_image_name
from stepcell.datasets.labels.annotations import Annotations, Reader
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.layouts import Search, head, locate_images
from stepcell.datasets.split_names import split_in
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

_START = re.compile(r"(?:[^#\n].*\.\w+\s*\n\s*\d+[ \t]*(?:\n|$)|# ?.*\.\w+\s*\n\s*[-\d.]+(?: +[-\d.]+){3})")
_INVALID = 7  # the column of faces that are too small or blurred to count


def find(search: Search) -> dict[str, Reader]:
    files = search.splits(search.files(".txt", depth=2), _is_wider)
    set_aside(file for file in search.files(".mat") if file.name.startswith("wider_"))  # the same, for MATLAB
    return {name: partial(_read, file) for name, file in files.items()}


def _is_wider(file: Path) -> bool:
    text = head(file, 1024)
    return _names_image(text.partition("\n")[0]) and _START.match(text) is not None


def _names_image(line: str) -> bool:
    return is_image_name(line.strip().rpartition("/")[2])


def _read(file: Path) -> Annotations:
    used([file])
    draft, blocks = Draft(file), list[list[tuple[int, str]]]()
    for place, line in read_lines(file):
        if _names_image(line):
            blocks.append([])
        if not blocks:
            raise InputError(f"{file}, line {place}: {line!r:.60} should be an image's path.")
        blocks[-1].append((place, line))
    if not blocks:
        raise InputError(f"{file}: lists no images. Fill it, or remove it.")
    for (place, name), *rows in blocks:
        image = draft.image(name.lstrip("# "))
        for row, line in rows if name[0] == "#" else _counted(f"{file}, line {place}", rows):
            values = [number(text, f"{file}, line {row}: a field") for text in line.split()]
            if len(values) < 4:
                raise InputError(
                    f"{file}, line {row}: {line!r:.60} should start with x, y, width and height."
                )
            x, y, width, height = values[:4]
            draft.add(
                image,
                "face",
                [x, y, x + width, y + height],
                crowd=len(values) == 10 and values[_INVALID] == 1,
            )
    here, split = file.absolute().parent, split_in(file.stem) or split_in(file.absolute().parent.name) or ""
    inner = (f"WIDER_{split}/images", f"WIDER_{split}/WIDER_{split}/images", "images", "")
    folders = [base / name for base in (here, here.parent, here.parent.parent) for name in inner]
    root = here.parent if here.name == "wider_face_split" else here
    return draft.finish(locate_images(file, draft.names, folders, root), ["face"])


def _counted(where: str, rows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The rows after the count. An image without faces still has one, of zeros."""
    count = rows[0][1] if rows else ""
    faces = [row for row in rows[1:] if count != "0" or row[1].strip("0 \t")]
    if count != str(len(faces)):
        raise InputError(
            f"{where}: the count below this image is {count!r:.40}, but {len(faces)} rows follow. Correct it."
        )
    return faces
