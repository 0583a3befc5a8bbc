"""Which files in a folder are images, and in what order."""

import os
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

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


def natural_key(name: str | Path) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`, whatever the letter case."""
    parts = _DIGITS.split(str(name).casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, str(name)


def is_image_name(name: str) -> bool:
    """Whether a file of this name is an image, and not a hidden companion such as `._a.png`."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def is_data_folder(entry: os.DirEntry[str]) -> bool:
    """Whether this is a folder, and neither hidden, nor the system's, nor one of our own outputs."""
    if not entry.is_dir() or entry.name.startswith(".") or entry.name in _STRAY_FOLDERS:
        return False
    return not is_output_folder(Path(entry.path))


def list_folders(folder: Path) -> list[Path]:
    """The data folders directly in `folder`, in natural order: no hidden, system or run folders."""
    return [folder / entry.name for entry in _entries(folder) if is_data_folder(entry)]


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
    found = list(_walk(path, lambda name: name == MARKER or wanted(name), recursive, frozenset()))
    files = [file for file in found if file.name != MARKER]
    return without_outputs(files, path) if len(files) < len(found) else files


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
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check the path.") from None


def _walk(
    folder: Path, wanted: Callable[[str], bool], recursive: bool, above: frozenset[Path]
) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    for entry in _entries(folder):
        if wanted(entry.name) and not entry.is_dir():
            yield folder / entry.name
        elif recursive and is_data_folder(entry):
            yield from _walk(folder / entry.name, wanted, recursive, above | {real})
