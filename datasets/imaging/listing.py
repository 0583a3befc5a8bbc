"""Walking a folder of data: which subfolders count, which files are images, and in what order."""

import math
import os
import re
from collections.abc import Callable, Container, Iterator
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path

import attrs

from stepcell.datasets.imaging.video.container import is_video_name
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import MARKER
from stepcell.runtime.io.written import is_output_folder, without_outputs

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
HEIC_ADVICE = "HEIC needs a plug-in: pip install pillow-heif"
READS_HEIC = find_spec("pillow_heif") is not None
TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = frozenset(
    (
        *(".png", ".jpg", ".jpeg", ".jfif", ".mpo", ".jp2", ".bmp", ".webp", ".avif", *TIFF_SUFFIXES),
        *(".pgm", ".ppm", ".pbm", ".pnm", *(HEIC_SUFFIXES if READS_HEIC else ())),
    )
)
_STRAY_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_DIGITS = re.compile(r"([0-9]+)")


@attrs.frozen
class Folder:
    """A folder that `walk` has entered."""

    path: Path
    real: str
    """The folder's path with all links resolved."""
    depth: int
    """0 for the root of the walk."""
    files: list[str]
    """The names of all that is no folder, in no order."""
    error: InputError | None = None
    """Why it could not be listed."""


def walk(
    root: Path, depth: float = math.inf, *, skip: Container[str] = (), hidden: bool = False
) -> Iterator[Folder]:
    """`root` and the data folders down to `depth` below it, parents first and siblings in natural order.

    Args:
        skip: The real paths of folders not to enter. It may grow during the walk, to have each folder only once.
        hidden: Enter hidden and system folders too. A link back to a parent is never followed.
    """
    waiting: list[tuple[Path, str, tuple[str, ...]]] = [(root, os.path.realpath(root), ())]
    while waiting:
        path, real, parents = waiting.pop()
        if real in parents or real in skip:
            continue
        try:
            entries = _entries(path)
        except InputError as error:
            yield Folder(path, real, len(parents), [], error)
            continue
        yield Folder(path, real, len(parents), [entry.name for entry in entries if not _is_folder(entry)])
        if len(parents) < depth:
            for entry in reversed(_data_folders(entries, hidden)):
                inner = os.path.realpath(entry) if entry.is_symlink() else str(Path(real, entry.name))
                waiting.append((path / entry.name, inner, (*parents, real)))


def natural_key(name: str | Path) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`, whatever the letter case."""
    parts = _DIGITS.split(str(name).casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, str(name)


def is_image_name(name: str) -> bool:
    """Whether a file of this name is an image, and not a hidden companion such as `._a.png`."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def is_data_folder(entry: os.DirEntry[str], hidden: bool = False) -> bool:
    """Whether the entry is a folder, and not stepcell's output. Hidden and system folders count with `hidden`."""
    if not _is_folder(entry) or (not hidden and (entry.name.startswith(".") or entry.name in _STRAY_FOLDERS)):
        return False
    return not is_output_folder(Path(entry.path))


def list_folders(folder: Path) -> list[Path]:
    """The data folders directly in `folder`, in natural order: no hidden, system or run folders."""
    return [folder / entry.name for entry in _data_folders(_entries(folder))]


def list_images(path: Path, *, recursive: bool = True) -> list[Path]:
    """The images in a folder in natural order, or the one file that `path` is. May be empty."""
    return list_files(path, is_image_name, recursive=recursive)


def list_media(path: Path, *, recursive: bool = True) -> list[Path]:
    """`list_images`, with the video files."""
    return list_files(path, lambda name: is_image_name(name) or is_video_name(name), recursive=recursive)


def list_files(path: Path, wanted: Callable[[str], bool], *, recursive: bool = True) -> list[Path]:
    """`list_images`, for the files whose names are `wanted`."""
    if path.is_file():
        return [path]
    found, has_outputs = [], False
    for folder in walk(path, math.inf if recursive else 0):
        if folder.error:
            raise folder.error
        has_outputs |= MARKER in folder.files
        above = [natural_key(name) for name in folder.path.relative_to(path).parts]
        names = (name for name in folder.files if name != MARKER and wanted(name))
        found += [([*above, natural_key(name)], folder.path / name) for name in names]
    files = [file for _, file in sorted(found, key=itemgetter(0))]
    return without_outputs(files, path) if has_outputs else files


def require_images(path: Path, flag: str) -> list[Path]:
    """`list_images`, where a missing or empty folder is an error that names the `flag`."""
    if not path.exists():
        raise InputError(f"{flag} {path}: no such file or folder. Check the path.")
    if not (found := list_images(path)):
        raise InputError(f"{flag} {path}: {why_no_images(path)}")
    return found


def why_no_images(folder: Path) -> str:
    if list_files(folder, lambda name: name.lower().endswith(HEIC_SUFFIXES)):
        return f"holds no images that can be read. {HEIC_ADVICE}"
    if list_files(folder, is_video_name):
        return "holds videos, but no images. Only the video jobs of `editing` train on those."
    return "holds no images (PNG, JPEG, JPEG 2000, BMP, TIFF, WebP, AVIF, PGM or PPM)."


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check the path.") from None


def _data_folders(entries: list[os.DirEntry[str]], hidden: bool = False) -> list[os.DirEntry[str]]:
    folders = (entry for entry in entries if is_data_folder(entry, hidden))
    return sorted(folders, key=lambda entry: natural_key(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """`entry.is_dir` raises on a link that leads to itself, or to where the user may not look."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
