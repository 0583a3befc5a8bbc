"""Bringing a face to the pose that published networks were trained on, from its five landmarks."""

import cv2
import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
Pixels = NDArray[np.uint8]
Points = NDArray[np.floating]

# The eyes, the nose and the corners of the mouth in a crop of 112 by 112, as SphereFace and ArcFace place them.
_TEMPLATE = np.array([(38.29, 51.70), (73.53, 51.50), (56.03, 71.74), (41.55, 92.37), (70.73, 92.20)])
ALIGNED_SIZES = ((112, 112), (112, 96))
LARGEST_CROP = 400


def template(size: Size) -> Points:
    """(5, 2): x and y of the landmarks in a crop of (height, width). A narrower crop loses its sides."""
    height, width = size
    return (_TEMPLATE - (56, 0)) * height / 112 + (width / 2, 0)


def similarity(source: Points, target: Points) -> Points:
    """(2, 3): the rotation, scale and shift that take `source` closest to `target`, by least squares."""
    old, new = source @ np.array([1, 1j]), target @ np.array([1, 1j])
    centred = old - old.mean()
    factor = np.vdot(centred, new) / max(np.vdot(centred, centred).real, 1e-12)
    shift = new.mean() - factor * old.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def warped(image: Pixels, matrix: Points, size: Size) -> Pixels:
    """The crop that `matrix` maps the image to. What lies outside the image is black."""
    # Bilinear sampling of a much larger face would alias, so it is sampled finer and then averaged.
    finer = int(np.clip(np.round(1 / max(np.hypot(*matrix[0, :2]), 1e-6)), 1, 16))
    matrix = matrix * finer + [0, 0, (finer - 1) / 2]
    crop = cv2.warpAffine(image, matrix, (size[1] * finer, size[0] * finer))
    return cv2.resize(crop, size[::-1], interpolation=cv2.INTER_AREA)


def aligned(image: Pixels, landmarks: Points, size: Size) -> Pixels:
    """The face with these landmarks (5, 2), as a crop of (height, width)."""
    return warped(image, similarity(landmarks, template(size)), size)


def is_stretched(shape: tuple[int, ...], size: Size) -> bool:
    """Whether an image changes its proportions by more than a third to fit `size`."""
    return not 0.75 <= (shape[1] / shape[0]) / (size[1] / size[0]) <= 1 / 0.75


def looks_cropped(shape: tuple[int, ...], size: Size) -> bool:
    """Whether an image could be a crop of one face, going by its height and width alone."""
    return not is_stretched(shape, size) and max(shape[:2]) <= max(LARGEST_CROP, *size)
