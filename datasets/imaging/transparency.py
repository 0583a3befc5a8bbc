"""Keeping the colour that is stored under transparent pixels out of the visible ones."""

import attrs
import numpy as np
from scipy import ndimage

from stepcell.datasets.imaging.images import Picture


def without_hidden_colour(picture: Picture) -> Picture:
    """The picture with each wholly transparent pixel in its nearest visible one's colour, so that no edge rings."""
    if picture.alpha is None or picture.alpha.all() or not picture.alpha.any():
        return picture
    rows, columns = ndimage.distance_transform_edt(
        picture.alpha == 0, return_distances=False, return_indices=True
    )
    return attrs.evolve(picture, pixels=np.ascontiguousarray(picture.pixels[rows, columns]))
