"""Where the paths in a YOLO set lead: from its settings to the images, and from an image to its labels."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from stepcell.datasets.labels.layouts import IMAGE_FOLDER
from stepcell.datasets.split_names import split_in
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import folded

_LABEL_FOLDERS = ("labels", "Labels", "label", "annotations", "Annotations")
# In double quotes, YAML reads the \t of "images\train" as a tab. No path holds such a character.
_ESCAPES = str.maketrans(
    {c: f"/{e}" for c, e in zip("\0\a\b\t\n\v\f\r\x1b\x85\u2028\u2029", "0abtnvfreNLP", strict=True)}
)


def unescaped(path: str) -> str:
    """A path that was typed on Windows, with forward slashes."""
    return path.strip(" ").translate(_ESCAPES).replace("\\", "/")


def locate_entry(source: Path, entry: str, base: str = "", others: Sequence[str] = ()) -> Path:
    """The file or folder that a path in settings means. It is often another machine's, so its endings are tried.

    An ending that has lost what told its split from the `others` is not taken.
    """
    home, given = source.absolute().parent, Path(unescaped(base), unescaped(entry))
    path, lost = _ending(home, given)
    own = [part for part in given.parts if part != ".."]
    if (
        path
        and lost
        and split_in(lost) == lost != home.name
        and not split_in(path.relative_to(home).as_posix())
    ):
        path = path if set(others) == {entry} else None
    for other in (Path(base, name) for name in (others if path and lost else ())):
        differ = any(
            a != b for a, b in zip(own[::-1], (p for p in other.parts[::-1] if p != ".."), strict=False)
        )
        if differ and _ending(home, other)[0] == path:
            path = None
    if path is None:
        raise InputError(f"{source}: there is no {given}, nor its like in {home}. Correct the path.")
    return path


def _ending(home: Path, given: Path) -> tuple[Path | None, str]:
    """The longest ending of `given` that exists in `home`, and the folder that was cut off before it."""
    starts = list(range(max(len(given.parts), 1)))
    if given.parts[:1] == ("..",):  # Roboflow writes ../train/images for a folder beside the file
        starts = [1, 0, *starts[2:]]
    for start in starts:
        if os.path.exists(path := home.joinpath(*given.parts[start:])):  # noqa: PTH110 - never raises
            return path, given.parts[start - 1] if start and given.parts[start - 1] != ".." else ""
    return None, ""


class LabelFiles:
    """Gives an image's label file: in `labels` for `images`, else beside it, else in `labels` below it."""

    def __init__(self) -> None:
        self._of_folder = cache(_label_files)

    def __call__(self, image: str) -> Path | None:
        folder, _, name = image.rpartition("/")
        known, stem = self._of_folder(folder), name.rpartition(".")[0]
        return known.get(stem) or known.get(folded(stem)) or known.get(name)


def _label_files(folder: str) -> dict[str, Path]:
    parts = Path(folder).parts
    named = [i for i, part in enumerate(parts) if re.fullmatch("(jpeg)?images", part, re.I)]
    named = named or [i for i, part in enumerate(parts) if IMAGE_FOLDER.fullmatch(part)]
    places = [Path(*parts[:i], name, *parts[i + 1 :]) for i in named[-1:] for name in _LABEL_FOLDERS]
    files = [
        file
        for place in (*places[:2], Path(folder), *places[2:], Path(folder, "labels"))
        if place.is_dir()
        for file in sorted(place.glob("*.[tT][xX][tT]"))
    ][::-1]  # so that the first place wins
    return {folded(file.stem): file for file in files} | {file.stem: file for file in files}
