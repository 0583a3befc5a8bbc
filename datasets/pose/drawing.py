"""Skeletons drawn on images."""

import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.pose.geometry import Floats
from stepcell.datasets.pose.skeleton import Skeleton

# Colours that stay distinct for colour-blind readers: one for each side of a flip pair, one for the rest.
_SIDES = {-1: (255, 150, 0), 0: (240, 240, 60), 1: (60, 170, 255)}
_PANEL_HEIGHT = 256


def draw_skeleton(
    image: NDArray[np.uint8], points: Floats, shown: NDArray[np.bool_], skeleton: Skeleton
) -> None:
    """Draw the `shown` ones of `points` (K, 2), and the limbs between them, onto `image`."""
    if not shown.any():
        return
    width = max(round(float(np.ptp(points[shown], axis=0).max()) / 80), 1)
    pixels = np.clip(points, -(2**20), 2**20).round().astype(int).tolist()
    sides = np.sign(np.subtract(skeleton.mirror or range(len(points)), range(len(points)))).tolist()
    for a, b in skeleton.limbs:
        if shown[a] and shown[b]:
            cv2.line(image, pixels[a], pixels[b], _SIDES[np.sign(sides[a] + sides[b])], width, cv2.LINE_AA)
    for joint in np.flatnonzero(shown):
        cv2.circle(image, pixels[joint], width + 1, _SIDES[sides[joint]], -1, cv2.LINE_AA)


def panel_picture(
    crop: NDArray[np.uint8], points: Floats, shown: NDArray[np.bool_], skeleton: Skeleton
) -> NDArray[np.uint8]:
    """A crop with its skeleton, enlarged first so that the lines do not hide it."""
    scale = -(-_PANEL_HEIGHT // len(crop))
    picture = np.asarray(cv2.resize(crop, None, fx=scale, fy=scale))
    draw_skeleton(picture, (points + 0.5) * scale - 0.5, shown, skeleton)
    return picture
