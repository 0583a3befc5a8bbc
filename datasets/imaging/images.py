"""The one image reader, writer and lister of all tasks."""

import io
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.io.folder import MARKER

log = logging.getLogger(__name__)
# Pillow warns of damaged EXIF blocks, which do no harm, and of sizes that MAX_PIXELS allows.
warnings.filterwarnings("ignore", module=r"PIL\.")

SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm", ".pnm")
)
MAX_PIXELS = 160_000_000
VERIFY_FILES, VERIFY_BYTES = 10_000, 256 << 20

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 3},
    ".webp": {"lossless": True},
    **{suffix: {"quality": 95} for suffix in (".jpg", ".jpeg")},
}
_STRAY_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)

Source = Path | bytes


@attrs.frozen(eq=False)
class Picture:
    """An image at its own depth: uint8, uint16, or float32 where 1 is white."""

    pixels: NDArray[Any]  # (H, W, 1) or (H, W, 3), RGB
    alpha: NDArray[Any] | None = None  # (H, W)
    profile: bytes | None = None  # ICC, of an RGB file; without it a phone's wide-gamut colours turn dull

    def to_float(self, channels: int | None = None) -> NDArray[np.float32]:
        """(H, W, channels) where 1 is white. Colour becomes BT.601 luma, and grey is repeated."""
        values = self.pixels.astype(np.float32)
        values /= _white(self.pixels.dtype)
        if channels is None or channels == values.shape[2]:
            return values
        return values @ _LUMA if channels == 1 else np.repeat(values, channels, axis=2)

    def to_uint8(self, channels: int = 3) -> NDArray[np.uint8]:
        """(H, W, channels) from 0 to 255."""
        if self.pixels.dtype != np.uint8 or channels < self.pixels.shape[2]:
            return _quantise(self.to_float(channels), np.dtype(np.uint8))
        return self.pixels if channels == self.pixels.shape[2] else np.repeat(self.pixels, channels, axis=2)

    def with_values(self, values: NDArray[np.float32]) -> "Picture":
        """`values` (H, W, 1 or 3; 1 is white) at this picture's depth, with its alpha, resized if need be."""
        alpha = self.alpha
        if alpha is not None and alpha.shape != values.shape[:2]:
            alpha = cv2.resize(alpha, (values.shape[1], values.shape[0]), interpolation=cv2.INTER_LINEAR)
        return Picture(
            _quantise(values, self.pixels.dtype), alpha, self.profile if values.shape[2] == 3 else None
        )


def read_picture(source: Source, *, exif: bool = True, name: str | None = None) -> Picture:
    """Decode a file or its bytes, upright unless `exif` is false. `name` stands for the bytes in errors."""
    with _opened(source, name) as image:
        orientation = _orientation(image) if exif else 1
        grey = Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
        array = _decode_deep_colour(source, image) if _is_deep_colour(image) else _decode(image, grey)
        array = _upright(array.reshape(*array.shape[:2], -1), orientation)
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
    colours = 3 if array.shape[2] >= 3 else 1
    alpha = np.ascontiguousarray(array[..., colours]) if array.shape[2] > colours else None
    return Picture(np.ascontiguousarray(array[..., :colours]), alpha, profile)


def read_image(
    source: Source, channels: int = 3, *, exif: bool = True, name: str | None = None
) -> NDArray[np.uint8]:
    """Any image as (H, W, channels) bytes, RGB or grey, without its alpha."""
    return read_picture(source, exif=exif, name=name).to_uint8(channels)


def image_size(source: Source, *, exif: bool = True, name: str | None = None) -> tuple[int, int]:
    """The (height, width) that `read_picture` will give, from the header alone."""
    with _opened(source, name) as image:
        width, height = image.size
        return (width, height) if exif and _orientation(image) >= 5 else (height, width)


def write_picture(path: Path, picture: Picture) -> None:
    """Write the format that the suffix names, keeping depth and alpha. `lossless_suffix` names a safe one."""
    array = picture.pixels if picture.alpha is None else np.dstack([picture.pixels, picture.alpha])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if array.dtype == np.uint8 or array.shape[2] == 1:
            image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
            image.save(path, icc_profile=picture.profile, **_SAVE_OPTIONS.get(path.suffix.lower(), {}))
        else:  # Pillow has no deep colour. OpenCV wants BGR, and has no grey with alpha.
            order = {2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[array.shape[2]]
            path.write_bytes(cv2.imencode(path.suffix, array[..., order])[1].tobytes())
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror or error}).") from error


def lossless_suffix(picture: Picture) -> str:
    """The suffix of a format that holds this picture exactly."""
    return ".tif" if picture.pixels.dtype == np.float32 else ".png"


def natural_key(name: str | Path) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`, whatever the letter case."""
    parts = re.split(r"([0-9]+)", str(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(name)


def is_image_name(name: str) -> bool:
    """Whether a file of this name is an image, and not a hidden companion such as `._a.png`."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def list_folders(folder: Path) -> list[Path]:
    """The data folders directly in `folder`, in natural order: no hidden, system or run folders."""
    return [folder / entry.name for entry in _entries(folder) if is_data_folder(entry)]


def list_images(path: Path, *, recursive: bool = True) -> list[Path]:
    """The images in a folder in natural order, or the one file that `path` is. May be empty."""
    return [path] if path.is_file() else list(_walk(path, recursive, frozenset()))


def require_images(path: Path, flag: str) -> list[Path]:
    """`list_images`, where a missing or empty folder is an error that names the `flag`."""
    if not path.exists():
        raise InputError(f"{flag} {path}: no such file or folder. Check the path.")
    if not (found := list_images(path)):
        raise InputError(f"{flag} {path}: holds no images (PNG, JPEG, BMP, TIFF, WebP, PGM or PPM).")
    return found


def find_faults(paths: Sequence[Path]) -> dict[int, str]:
    """Decode every file. Gives a message for the index of each that cannot be read."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return {index: fault for index, fault in enumerate(pool.map(_fault, paths)) if fault}


def verify_images(paths: Sequence[Path], skip_bad: bool) -> NDArray[np.bool_]:
    """Look for unreadable files before the first step. Gives the mask of those to keep.

    With `skip_bad` every file is decoded and the bad ones are announced. Without it a bad file is an
    error; a set beyond VERIFY_FILES or VERIFY_BYTES is only sampled, and the rest fail when they are read.
    """
    keep = np.ones(len(paths), bool)
    faults = find_faults(paths if skip_bad else _affordable(paths))
    if faults and not skip_bad:
        more = f" {len(faults) - 1} more cannot be read." if len(faults) > 1 else ""
        raise InputError(f"{faults[min(faults)]}{more} Fix or remove it, or pass --skip_bad true.")
    if faults and len(faults) == len(paths):
        raise InputError(f"{faults[0]} No readable image is left.")
    for index, fault in faults.items():
        log.warning("Skipping %s", fault)
        keep[index] = False
    return keep


def readable_images(paths: Sequence[Path], skip_bad: bool) -> list[Path]:
    """The files that `verify_images` keeps."""
    return [path for path, keep in zip(paths, verify_images(paths, skip_bad), strict=True) if keep]


@contextmanager
def _opened(source: Source, name: str | None) -> Iterator[Image.Image]:
    """Open an image, and turn whatever goes wrong while it is open into a message that names it."""
    name = name or ("an image" if isinstance(source, bytes) else str(source))
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r", _FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{name}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: is empty, damaged or not an image of a supported kind.") from None
    except (OSError, ValueError, SyntaxError, EOFError, cv2.error) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"{name}: cannot be read ({cause}).") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # its decoders always turn it upright
        return 1
    # The base class's method, because PNG's own decodes the whole file.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    if orientation >= 5:
        array = array.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    return array[::-1] if orientation in (3, 4, 7, 8) else array


def _is_deep_colour(image: Any) -> bool:
    """Whether the file has several 16-bit channels, which Pillow would cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":
        return isinstance(image.tile[0].args, tuple) and image.tile[0].args[-1] == 65535
    return bool(image.format == "PNG" and ";16" in image.tile[0].args)


def _decode_deep_colour(source: Source, image: Any) -> NDArray[Any]:
    grey = str(image.tile[0].args).startswith("LA")
    data = source if isinstance(source, bytes) else source.read_bytes()
    array = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise ValueError("it is damaged")
    return array[..., [0, 3] if grey else [2, 1, 0, 3][: array.shape[2]]]


def _decode(image: Image.Image, grey: bool) -> NDArray[Any]:
    if image.mode == "F":
        array = np.array(image)
        if not np.isfinite(array).all():
            raise ValueError("it holds NaN or infinite values")
        if np.abs(array).max() > 4:  # leaves room for noise that was not clipped
            raise ValueError(f"a float image runs from 0 to 1, and this one reaches {np.abs(array).max():g}")
        return array
    if image.mode.startswith("I"):
        array = np.array(image)
        if array.min() < 0 or array.max() > 65535:
            raise ValueError(f"its values, {array.min()} to {array.max()}, do not fit 16 unsigned bits")
        return array.astype(np.uint16)
    mode = ("L" if grey else "RGB") + ("A" if image.has_transparency_data else "")
    return np.array(image if image.mode == mode else image.convert(mode))


def _white(dtype: np.dtype[Any]) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _quantise(values: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype)
    scaled = np.clip(values, 0, 1)
    scaled *= _white(dtype)
    return np.rint(scaled, out=scaled).astype(dtype)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: natural_key(entry.name))
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check the path.") from None


def is_data_folder(entry: os.DirEntry[str]) -> bool:
    """Whether this is a folder, and no hidden, system or run folder."""
    if not entry.is_dir() or entry.name.startswith(".") or entry.name in _STRAY_FOLDERS:
        return False
    return not Path(entry.path, MARKER).exists()


def _walk(folder: Path, recursive: bool, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    for entry in _entries(folder):
        if is_image_name(entry.name) and not entry.is_dir():
            yield folder / entry.name
        elif recursive and is_data_folder(entry):
            yield from _walk(folder / entry.name, recursive, above | {real})


def _fault(path: Path) -> str | None:
    try:
        with _opened(path, None) as image:
            if image.format in ("JPEG", "MPO"):
                image.draft(None, (1, 1))  # reads every byte, at an eighth of the size
                image.load()
                return None
        read_picture(path)
    except InputError as error:
        return str(error)
    return None


def _affordable(paths: Sequence[Path]) -> list[Path]:
    """All the files, or an even spread of them that is quick to decode."""
    spread = [paths[index] for index in range(0, len(paths), 1 + len(paths) // (VERIFY_FILES + 1))]
    size = sum(path.stat().st_size for path in spread if path.exists())
    spread = spread[:: 1 + size // VERIFY_BYTES]
    if len(spread) < len(paths):
        log.info("Verifying %d of %d images; `check` reads them all.", len(spread), len(paths))
    return spread
