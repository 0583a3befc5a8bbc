"""The forms in which a Python program hands over a picture, and gets one back."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stepcell.datasets.imaging.images import Picture, picture_of, read_picture
from stepcell.datasets.imaging.writing import as_pillow
from stepcell.runtime.errors import InputError

ImageLike = str | os.PathLike[str] | Image.Image | NDArray[Any]

CHANNELS = (1, 3, 4)
OVERSHOOT = 0.25  # how far past black and white an area of a float picture may lie
FLOAT_LIMIT = 4  # of a single value, which leaves room for noise that was not clipped


def as_picture(image: ImageLike, bit_depth: int | None = None) -> Picture:
    """The picture in a file, a PIL image, or an array (H, W) or (H, W, 1, 3 or 4) of uint8, uint16 or unit floats."""
    if isinstance(image, str | os.PathLike):
        return read_picture(Path(image).expanduser(), bit_depth=bit_depth)
    if isinstance(image, Image.Image):
        return picture_of(image, bit_depth=bit_depth)
    array = _checked(image).reshape(*np.shape(image)[:2], -1)
    alpha = np.ascontiguousarray(array[..., 3]) if array.shape[2] == 4 else None
    return Picture(np.ascontiguousarray(array[..., :3]), alpha, bit_depth=bit_depth)


def in_form_of(image: ImageLike, picture: Picture) -> Image.Image | NDArray[Any]:
    """`picture` as a PIL image if `image` is one, and otherwise as an array, with the axes of an array `image`."""
    if isinstance(image, Image.Image):
        return as_pillow(picture)
    array, has_axis = picture.stacked(), not isinstance(image, str | os.PathLike) and np.ndim(image) == 3
    return array[..., 0] if array.shape[2] == 1 and not has_axis else array


def require_unit_range(planes: NDArray[Any]) -> None:
    """Refuse floats (..., H, W) on another scale, such as 0 to 255, -1 to 1, or normalised by a mean."""
    low, high = float(planes.min()), float(planes.max())
    if not np.isfinite([low, high]).all():
        raise InputError("The image holds NaN or infinite values. Give floats from 0 to 1.")
    if max(-low, high - 1) <= OVERSHOOT:
        return
    if max(-low, high) <= FLOAT_LIMIT and _share_outside(planes) < 0.3:
        # Noise that was not clipped leaves most values in range, and averages out over 4 x 4 pixels.
        height, width = planes.shape[-2:]
        size = (max(width // 4, 1), max(height // 4, 1))
        flat = planes.reshape(-1, height, width).astype(np.float32)
        areas = np.array([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in flat])
        if _share_outside(areas) < 0.02:
            return
    raise InputError(
        f"A float image runs from 0 to 1, and this one from {low:g} to {high:g}. Scale it, or give uint8."
    )


def _share_outside(values: NDArray[Any]) -> float:
    return float((np.abs(values - 0.5) > 0.5 + OVERSHOOT).mean())


def _checked(image: Any) -> NDArray[Any]:
    if not hasattr(image, "__array__"):
        raise InputError(f"Give a path, a PIL image, an array or a list of them, not {type(image).__name__}.")
    array = np.asarray(image)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS)):
        advice = ""
        if array.ndim == 4:
            advice = " For a batch, give list(images)."
        elif array.ndim == 3 and len(array) in CHANNELS:
            advice = " If the channels come first, give image.transpose(1, 2, 0)."
        raise InputError(f"Give an array (H, W), (H, W, 3) or (H, W, 4), not {array.shape}.{advice}")
    if array.dtype.kind == "f":
        require_unit_range(np.atleast_3d(array).transpose(2, 0, 1))
    elif array.dtype not in (np.uint8, np.uint16):
        raise InputError(
            f"An array of {array.dtype} does not say which value is white. "
            "Give uint8, uint16, or floats from 0 to 1."
        )
    return array
