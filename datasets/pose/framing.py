"""How an object becomes the network's input and targets, in training, validation and prediction alike."""

from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from stepcell.datasets.pose.geometry import (
    STRIDE,
    Crop,
    Floats,
    Size,
    decode,
    decode_by_quarters,
    heat_maps,
    map_size,
)
from stepcell.datasets.pose.skeleton import Skeleton

HALF_BODY_PADDING = 1.5
HALF_BODY_JOINTS = 8  # an object needs more labelled joints than this to be halved


@frozen
class Framing:
    """The input's `size` and normalisation, the padding around a box, and the width of the targets."""

    size: Size
    padding: float
    sigma: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    """Whether blue comes first. `mean` and `std` apply by position all the same."""
    classic: bool = False
    """Whether map pixel x is input pixel 4x, as in Simple Baselines, and not the middle of its 4x4 square."""
    chances: bool = False
    """Whether a heat map is a distribution over the joint's places."""
    shifts: bool = True
    """Whether the flip test makes up for the offset of classic maps."""

    @property
    def offset(self) -> float:
        """The input pixel on which a heat map's first pixel lies."""
        return 0.0 if self.classic else (STRIDE - 1) / 2

    def crop(self, box: Floats) -> Crop:
        return Crop.around(box, self.size, self.padding)

    def input(self, image: NDArray[np.uint8], crop: Crop) -> NDArray[np.float32]:
        """The network's input (3, H, W): a crop of the image, normalised."""
        planes = np.ascontiguousarray(
            self._ordered(crop.warp(image, self.size)).transpose(2, 0, 1), np.float32
        )
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None] * 255
        return np.asarray((planes - mean) / std)

    def picture(self, planes: Floats) -> NDArray[np.uint8]:
        """An input as (H, W, 3) bytes again."""
        values = (planes.transpose(1, 2, 0) * self.std + self.mean) * 255
        return np.ascontiguousarray(self._ordered(values).round().clip(0, 255), np.uint8)

    def targets(self, keypoints: Floats, crop: Crop, skeleton: Skeleton) -> tuple[Floats, Floats]:
        """Heat maps (K, h, w) and weights (K,) for `keypoints` (K, 3) of x, y and visibility."""
        if crop.mirrored:
            keypoints = keypoints[list(skeleton.mirror or ())]
        grid = map_size(self.size)
        points = crop.to_grid(keypoints[:, :2], grid) + self._shift
        return heat_maps(points, keypoints[:, 2] > 0, grid, self.sigma)

    def keypoints(self, maps: Floats, crop: Crop) -> Floats:
        """The keypoints (K, 3) that heat maps show: x and y in the image, and confidence."""
        points, heights = decode_by_quarters(maps) if self.classic else decode(maps, self.sigma, self.chances)
        return np.column_stack([crop.to_image(points - self._shift, map_size(self.size)), heights])

    def mirrored_back(self, maps: Floats, skeleton: Skeleton) -> Floats:
        """The heat maps (..., K, h, w) of a mirrored crop, as those of the crop itself."""
        maps = maps[..., list(skeleton.mirror or ()), :, ::-1]
        # Classic maps land three quarters of a pixel to the left. Their authors move them by a whole one.
        return (
            np.concatenate([maps[..., :1], maps[..., :-1]], axis=-1) if self.classic and self.shifts else maps
        )

    @property
    def _shift(self) -> float:
        """How far the heat maps lie from a grid that fills the crop edge to edge, in their own pixels."""
        return ((STRIDE - 1) / 2 - self.offset) / STRIDE

    def _ordered(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels[..., ::-1] if self.bgr else pixels


@frozen(kw_only=True)
class Augmentation:
    """Random changes to a training crop. `AugmentConfig` describes them."""

    half_body: float = 0.0
    scale: float = 0.0
    rotation: float = 0.0
    rotation_chance: float = 0.0
    flip: bool = False

    def __call__(
        self, crop: Crop, keypoints: Floats, skeleton: Skeleton, size: Size, rng: np.random.Generator
    ) -> Crop:
        if rng.random() < self.half_body:
            crop = _half_body(keypoints, np.array(skeleton.upper), size, rng) or crop
        crop = crop.scaled(1 + self.scale * float(np.clip(rng.normal(), -1, 1)))
        if rng.random() < self.rotation_chance:
            crop = evolve(crop, degrees=self.rotation * float(np.clip(rng.normal(), -2, 2)))
        return evolve(crop, mirrored=self.flip and skeleton.mirror is not None and rng.random() < 0.5)


def _half_body(
    keypoints: Floats, upper: NDArray[np.bool_], size: Size, rng: np.random.Generator
) -> Crop | None:
    """A close-up of the upper or the lower joints, if there are enough of them."""
    labelled = keypoints[:, 2] > 0
    halves = [half for half in (labelled & upper, labelled & ~upper) if half.sum() > 2]
    if labelled.sum() <= HALF_BODY_JOINTS or not halves or upper.all() or not upper.any():
        return None
    points = keypoints[halves[rng.integers(len(halves))], :2]
    crop = Crop.around(np.hstack([points.min(axis=0), points.max(axis=0)]), size, HALF_BODY_PADDING)
    x, y = points.mean(axis=0).tolist()
    return evolve(crop, x=x, y=y)
