"""The photographs of a gallery and whom each shows, in the layouts of `--data`, or named after their people."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stepcell.datasets.face.layouts import LIST_SUFFIXES, FaceSplits
from stepcell.datasets.face.lists import read_list
from stepcell.datasets.face.rows import names_image, unwrapped
from stepcell.datasets.imaging.images import list_folders, list_images, require_images
from stepcell.datasets.split_names import TRAIN_NAMES, role
from stepcell.datasets.text import read_text
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.samples import Source

log = logging.getLogger(__name__)


def known_people(root: Path) -> dict[Path, str]:
    """The person in each image of `--gallery`: by a list, else by its top folder, else by its own name."""
    place = _place(root) if root.is_dir() else root
    if place != root:
        log.info("--gallery %s: the people are those in %s.", root, place.relative_to(root))
    if _is_list(place):
        with about("--gallery"):
            faces = read_list(place)
        files = faces.images.files(faces.rows)
        return dict(zip(files, faces.names[faces.labels].tolist(), strict=True))
    people = {}
    for file in require_images(place, "--gallery"):
        folders = file.relative_to(place).parts[:-1]
        people[file] = folders[0] if folders else file.stem
    if len(names := set(people.values())) == 1 and _have_several_names(people):
        message = (
            "--gallery %s: all its images are taken to show %r. If they are named after people, give %s."
        )
        log.warning(message, root, person := names.pop(), place / person)
    return people


def _place(root: Path) -> Path:
    """The list or the split that `--data` would train on, else the folder inside any wrappers."""
    inner = unwrapped(root)
    if inner != root and len(list_folders(inner)) == 1 and list_images(inner, recursive=False):
        inner = inner.parent  # That was the only person, with some photographs in a folder of their own.
    for folder in dict.fromkeys((root, inner)):
        with suppress(InputError):  # A text file beside the photographs need not be a list of them.
            part = FaceSplits(Source(data=folder)).training_path()
            if part != folder and part.is_dir() and role(part.name) in TRAIN_NAMES:
                return part
            if _is_list(part) and _can_be_read(part):
                return part
    return inner


def _is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in LIST_SUFFIXES


def _can_be_read(file: Path) -> bool:
    try:
        read_list(file)
    except InputError as error:
        if names_image(read_text(file)):
            log.warning("--gallery: a list is not used. %s", error)
        return False
    return True


def _have_several_names(files: Iterable[Path]) -> bool:
    """Whether the files' names differ in more than numbers, as those of one person's photographs rarely do."""
    return len({re.sub(r"[\W\d_]", "", file.stem).casefold() for file in files}) > 1
