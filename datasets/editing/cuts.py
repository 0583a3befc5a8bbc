"""Telling a scene cut between two frames from motion."""

import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import Picture

SIDE = 64  # of the thumbnails that are compared
SAME_LEVELS = 0.03  # a mean difference below which nothing has changed enough to matter
SAME_DETAIL = 0.3  # a correlation from which one frame is the other, moved


def is_scene_cut(earlier: Picture, later: Picture) -> bool:
    """Whether the frames differ, and no shift of up to a quarter of the frame makes their detail agree."""
    first, second = _thumbnail(earlier), _thumbnail(later)
    if np.abs(first - second).mean() < SAME_LEVELS:
        return False
    first, second = (image - cv2.GaussianBlur(image, (0, 0), 4) for image in (first, second))
    if min(first.std(), second.std()) < 1e-3:  # A blank frame has no correlation.
        return True
    padded = cv2.copyMakeBorder(second, *[SIDE // 4] * 4, cv2.BORDER_CONSTANT, value=(0,))
    return bool(cv2.matchTemplate(padded, first, cv2.TM_CCORR_NORMED).max() < SAME_DETAIL)


def _thumbnail(picture: Picture) -> NDArray[np.float32]:
    """A small grey copy of a frame, without black bars, which every frame of a film shares."""
    step = max(min(picture.pixels.shape[:2]) // (4 * SIDE), 1)
    grey = Picture(picture.pixels[::step, ::step], bit_depth=picture.bit_depth).to_float(1)[..., 0]
    rows, columns = (np.flatnonzero(grey.max(axis) > 0.04) for axis in (1, 0))
    if len(rows):
        grey = grey[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return np.asarray(cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA), np.float32)
