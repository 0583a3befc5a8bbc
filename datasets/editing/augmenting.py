"""The user's augmentation of an editing sample, which acts on the files' patches before any input is made."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment, LabelledPicture, augmented_alike, hook_error
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.imaging.picture import Picture

_ROUNDING = 1e-3  # by which pixels of one colour may differ after the same change


@attrs.frozen(eq=False)
class Crops:
    """A sample's windows of its files, each (C, H, W) at its file's depth. Only `targets` is never empty."""

    targets: list[NDArray[Any]]
    inputs: list[NDArray[Any]] = attrs.Factory(list)
    holes: Floats | None = None
    """(1, H, W), from the target's own mask."""


def augmented_crops(
    crops: Crops, augment: Augment, rng: np.random.Generator, channels: int, bit_depth: int | None
) -> Crops:
    """All crops with the same change, at their own size and depth, and with at least `channels`.

    A smaller input is enlarged to its target's size meanwhile, so that a distance in pixels means the same in both.
    """
    planes, count = crops.targets + crops.inputs, len(crops.targets)
    channels = max(channels, *map(len, planes))
    scales = [planes[0].shape[1] // crop.shape[1] for crop in planes]
    pictures = [Picture(crop.transpose(1, 2, 0), bit_depth=bit_depth) for crop in planes]
    mask = None if crops.holes is None else crops.holes[0].astype(np.int32)
    patches = [
        LabelledPicture(_enlarged(picture.to_float(channels), scale), mask=mask)
        for picture, scale in zip(pictures, scales, strict=True)
    ]
    results = augmented_alike(patches, augment, rng, grid=max(scales))
    planes = [
        picture.with_values(_reduced(result.picture, scale)).pixels.transpose(2, 0, 1)
        for picture, result, scale in zip(pictures, results, scales, strict=True)
    ]
    holes = None if results[0].mask is None else (results[0].mask[None] > 0).astype(np.float32)
    return Crops(planes[:count], planes[count:], holes)


def _enlarged(picture: Floats, scale: int) -> Floats:
    return picture.repeat(scale, 0).repeat(scale, 1)


def _reduced(picture: Floats, scale: int) -> Floats:
    """The inverse of `_enlarged`. Where it has none, the input's pixels are no longer the data's own."""
    small = picture[::scale, ::scale]
    if np.abs(_enlarged(small, scale) - picture).max() > _ROUNDING:
        raise hook_error(
            f"its function resamples the data's own inputs, which are {scale} times smaller than their "
            "targets, so the two would no longer match. Keep to flips, quarter turns and colour changes, or "
            "give the folder of the targets alone."
        )
    return small
