"""Keeping the colour that is stored under transparent pixels out of the visible ones."""

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture


def without_hidden_colour(picture: Picture) -> Picture:
    """The picture with each wholly transparent pixel in its nearest visible one's colour, so that no edge rings."""
    if picture.alpha is None or picture.alpha.all() or not picture.alpha.any():
        return picture
    from scipy import ndimage  # Few pictures get here, and every command would wait for it.

    rows, columns = ndimage.distance_transform_edt(
        picture.alpha == 0, return_distances=False, return_indices=True
    )
    return attrs.evolve(picture, pixels=np.ascontiguousarray(picture.pixels[rows, columns]))


def planes_of(picture: Picture, channels: int | None = None) -> NDArray[np.float32]:
    """(C, H, W) where 1 is white, without the colour that transparent pixels hide."""
    return without_hidden_colour(picture).to_float(channels).transpose(2, 0, 1)


def with_planes(picture: Picture, planes: NDArray[np.float32]) -> Picture:
    """`planes` (C, H, W) at the depth of `picture` and with its alpha. A grey picture stays grey."""
    if picture.pixels.shape[2] < len(planes):
        planes = planes.mean(0, keepdims=True)
    result = picture.with_values(planes.transpose(1, 2, 0))
    if picture.alpha is not None and result.pixels.shape == picture.pixels.shape and picture.alpha.any():
        hidden = picture.alpha == 0  # some files keep data there, and at this size it does not show
        result.pixels[hidden] = picture.pixels[hidden]
    return result
