"""Writing pictures, with their depth, alpha and colour profile."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from stepcell.datasets.imaging.listing import TIFF_SUFFIXES
from stepcell.datasets.imaging.picture import Picture
from stepcell.datasets.imaging.tiff import write_tiff
from stepcell.runtime.errors import RunError

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 3},
    ".webp": {"lossless": True},
    **{suffix: {"quality": 95} for suffix in (".jpg", ".jpeg")},
}


def write_picture(path: Path, picture: Picture) -> None:
    """Write the format that the suffix names, keeping depth and alpha. `lossless_suffix` names a safe one."""
    array = picture.stacked()
    with _writing(path):
        if path.suffix.lower() in TIFF_SUFFIXES:
            write_tiff(path, [picture])
        elif array.dtype == np.uint8 or array.shape[2] == 1:
            image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
            image.save(path, icc_profile=picture.profile, **_SAVE_OPTIONS.get(path.suffix.lower(), {}))
        else:  # Pillow has no deep colour. OpenCV wants BGR, and has no grey with alpha.
            order = {2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[array.shape[2]]
            path.write_bytes(cv2.imencode(path.suffix, array[..., order])[1].tobytes())


def write_stack(path: Path, pictures: Iterable[Picture], count: int = 1) -> None:
    """A TIFF with a page for each picture, taken one at a time. Give their `count` if they may exceed 4 GB."""
    with _writing(path):
        write_tiff(path, pictures, count)


def lossless_suffix(picture: Picture) -> str:
    """The suffix of a format that holds this picture exactly."""
    return ".tif" if picture.pixels.dtype == np.float32 else ".png"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror or error}).") from error
