"""Making an input from its target, and the baselines that a model must beat. Images are (C, H, W)."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from stepcell.datasets.imaging.bicubic import resize

Floats = NDArray[np.float32]

_STUDIO_Y = np.array([[65.481, 128.553, 24.966]], np.float32) / 255


def degrade(image: NDArray[Any], scale: int, blur: float) -> NDArray[Any]:
    """Shrink by MATLAB's bicubic or, at scale 1, blur by a Gaussian. The result has the image's own type."""
    if scale > 1:
        return resize(image, 1 / scale)
    blurred = ndimage.gaussian_filter(image, (0, blur, blur), output=np.float32)
    return np.asarray(blurred if image.dtype.kind == "f" else np.rint(blurred), image.dtype)


def random_holes(size: tuple[int, int], share: float, width: int, rng: np.random.Generator) -> Floats:
    """A mask (1, H, W) with 1 in a hole: bent strokes up to `width` pixels wide, over about `share` of the image."""
    canvas = np.zeros(size, np.uint8)
    stroke_area = 2.6 * width**2
    for _ in range(math.ceil(-math.log1p(-share) * canvas.size / stroke_area)):
        bends = np.cumsum(rng.uniform(-1.5 * width, 1.5 * width, (4, 2)), 0)
        points = bends - bends[0] + rng.uniform(0, size[::-1])
        thickness = int(rng.integers(math.ceil(width / 3), width + 1))
        cv2.polylines(canvas, [points.astype(np.int32)], False, (1,), thickness)
    return canvas[None].astype(np.float32)


def holes_of(mask: Floats, size: tuple[int, int] | None = None) -> Floats:
    """A mask picture, stretched to `size` if given, as (1, H, W) with 1 where it is light.

    Light is measured against its own lightest pixel, because tools save masks as 0 and 1 or 0 and 255.
    """
    grey = mask.max(0)
    holes = (grey > grey.max() / 2).astype(np.float32)
    return (cv2.resize(holes, size[::-1], interpolation=cv2.INTER_NEAREST) if size else holes)[None]


def with_holes(image: Floats, holes: Floats) -> Floats:
    """An inpainting network's input (C + 1, H, W): the image, black in the holes, and then the holes."""
    return np.concatenate([image * (1 - holes), holes], -3)


def mean_fill(masked: Floats) -> Floats:
    """The image in `with_holes`' result, with the mean colour of the rest in its holes."""
    image, holes = masked[:-1], masked[-1:]
    mean = image.sum((1, 2), keepdims=True) / max(float((1 - holes).sum()), 1.0)
    return np.asarray(image + holes * mean, np.float32)


def to_channels(image: Floats, channels: int) -> Floats:
    """Images (..., C, H, W) with 1 or 3 channels. Colour becomes BT.601 Y, in the papers' studio range."""
    if image.shape[-3] == channels:
        return image
    if channels == 3:
        return np.repeat(image, 3, -3)
    luma = _STUDIO_Y @ image.reshape(*image.shape[:-2], -1) + np.float32(16 / 255)
    return np.asarray(luma.reshape(*image.shape[:-3], 1, *image.shape[-2:]), np.float32)


def with_luma(colour: Floats, luma: Floats) -> Floats:
    """RGB (..., 3, H, W) with `colour`'s Cb and Cr and the given Y, which is as `to_channels` makes it."""
    return np.asarray(colour + (luma - to_channels(colour, 1)) * (255 / 219), np.float32)
