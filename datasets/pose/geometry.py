"""From an image to the network's input and heat maps, and back.

Pixel centres lie at whole coordinates, so a grid of width W spans -0.5 to
W - 0.5. A crop fills every grid edge to edge, whatever its resolution. Mirroring a grid is then exactly
mirroring the crop, and the flip test needs no shift.
"""

import math

import cv2
import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Size = tuple[int, int]  # height, width

STRIDE = 4  # input pixels per heat-map pixel
MARGIN_SIGMAS = 3  # a joint trains while it lies within this many sigmas of its heat map


@frozen
class Crop:
    """A window on an image: its centre and width in pixels, rotated by `degrees` and perhaps mirrored."""

    x: float
    y: float
    width: float
    degrees: float = 0.0
    mirrored: bool = False

    @classmethod
    def around(cls, box: Floats, size: Size, padding: float) -> "Crop":
        """The crop of a box (x1, y1, x2, y2), grown to the shape of `size` and then by `padding`."""
        x1, y1, x2, y2 = map(float, box)
        width = max(x2 - x1, (y2 - y1) * size[1] / size[0], 1.0)
        return cls((x1 + x2 - 1) / 2, (y1 + y2 - 1) / 2, width * padding)

    def scaled(self, factor: float) -> "Crop":
        return evolve(self, width=self.width * factor)

    def area(self, size: Size) -> float:
        return self.width**2 * size[0] / size[1]

    def matrix(self, size: Size) -> Floats:
        """The affine map (2, 3) from the image to a grid of `size`."""
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        linear = np.array([[cos, sin], [-sin, cos]]) * size[1] / self.width
        if self.mirrored:
            linear[0] *= -1
        middle = (np.array(size[::-1]) - 1) / 2
        return np.column_stack([linear, middle - linear @ (self.x, self.y)])

    def to_grid(self, points: Floats, size: Size) -> Floats:
        """Image points (K, 2) on a grid of `size`."""
        matrix = self.matrix(size)
        return np.asarray(points @ matrix[:, :2].T + matrix[:, 2])

    def to_image(self, points: Floats, size: Size) -> Floats:
        """The inverse of `to_grid`."""
        matrix = self.matrix(size)
        return np.asarray((points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T)

    def warp(self, image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        """The window's pixels (*size, C), black beyond the image."""
        crop = self
        # Bilinear sampling alone would alias a large photograph. pyrDown keeps the even pixels' positions.
        while crop.width > 2 * size[1]:
            image = np.asarray(cv2.pyrDown(image))
            crop = evolve(crop, x=crop.x / 2, y=crop.y / 2, width=crop.width / 2)
        return np.asarray(cv2.warpAffine(image, crop.matrix(size), size[::-1], flags=cv2.INTER_LINEAR))


def map_size(size: Size) -> Size:
    """The heat maps' size for an input of `size`."""
    return size[0] // STRIDE, size[1] // STRIDE


def heat_maps(points: Floats, labelled: NDArray[np.bool_], size: Size, sigma: float) -> tuple[Floats, Floats]:
    """Gaussians (K, *size) of height 1 at the real-valued `points` (K, 2), and their loss weights (K,)."""
    margin = MARGIN_SIGMAS * sigma
    near = ((points >= -margin) & (points <= np.array(size[::-1]) - 1 + margin)).all(axis=1)
    weights = (labelled & near).astype(np.float32)
    across = np.exp(-np.square(np.arange(size[1]) - points[:, :1]) / (2 * sigma**2))
    down = np.exp(-np.square(np.arange(size[0]) - points[:, 1:]) / (2 * sigma**2)) * weights[:, None]
    maps = down[:, :, None] * across[:, None, :]
    maps[maps < 1e-12] = 0  # tails that would be denormal in float32, which a CPU is slow at
    return maps.astype(np.float32), weights


def decode(maps: Floats, sigma: float, chances: bool = False) -> tuple[Floats, Floats]:
    """The sub-pixel peaks (K, 2) and heights (K,) of heat maps (K, h, w), by DARK (Zhang et al. 2020).

    Of maps that hold `chances`, the peak is the one with the most weight around it, and not the highest.
    """
    maps = np.nan_to_num(np.asarray(maps, np.float32), posinf=0, neginf=0)
    return np.array([_peak(one, sigma, chances) for one in maps]), maps.max(axis=(1, 2))


def decode_by_quarters(maps: Floats) -> tuple[Floats, Floats]:
    """As `decode`, but each peak only moves a quarter pixel towards its higher neighbour (Xiao et al. 2018)."""
    maps = np.nan_to_num(np.asarray(maps, np.float32), posinf=0, neginf=0)
    joints, size = np.arange(len(maps)), maps.shape[1:]
    y, x = np.unravel_index(maps.reshape(len(maps), -1).argmax(axis=1), size)
    peaks = np.column_stack([x, y])
    slopes = np.column_stack([np.gradient(maps, axis=axis)[joints, y, x] for axis in (2, 1)])
    inside = ((peaks > 1) & (peaks < np.array(size[::-1]) - 1)).all(axis=1, keepdims=True)
    return peaks + inside * np.sign(slopes) / 4, maps[joints, y, x]


def _highest(heat: Floats) -> NDArray[np.int64]:
    """The x and y of a map's largest value."""
    return np.array(np.unravel_index(heat.argmax(), heat.shape)[::-1])


def _peak(heat: Floats, sigma: float, chances: bool) -> Floats:
    """One Newton step on the logarithm of the smoothed map: exact for a Gaussian."""
    last = np.array(heat.shape[::-1]) - 1
    radius = math.ceil(2.5 * sigma)
    smooth = np.asarray(cv2.GaussianBlur(heat, (2 * radius + 1, 2 * radius + 1), sigma))
    peak = _highest(smooth if chances else heat)
    # Near an edge the blur would pull the peak inwards, so there the map is fitted as it is.
    if (np.minimum(peak, last - peak) > radius).all():
        heat = smooth
    elif chances:
        low = np.maximum(peak - radius, 0)
        peak = low + _highest(heat[low[1] : peak[1] + radius + 1, low[0] : peak[0] + radius + 1])
    x, y = centre = np.clip(peak, 1, last - 1)
    log = np.log(np.maximum(heat[y - 1 : y + 2, x - 1 : x + 2], 1e-10, dtype=np.float64))
    gradient = np.array([log[1, 2] - log[1, 0], log[2, 1] - log[0, 1]]) / 2
    xx, yy = np.diff(log[1], 2)[0], np.diff(log[:, 1], 2)[0]
    xy = (log[2, 2] - log[2, 0] - log[0, 2] + log[0, 0]) / 4
    if xx >= 0 or xx * yy - xy**2 < 1e-12:  # no summit to step to
        return peak.astype(np.float64)
    summit = centre - np.linalg.solve([[xx, xy], [xy, yy]], gradient)
    return np.asarray(np.clip(summit, peak - 1, peak + 1))
