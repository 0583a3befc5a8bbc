"""Synthetic figures, drawn from a seed: the pose task's demo data."""

from pathlib import Path

import cv2
import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from stepcell.datasets.labels.annotations import Annotations, collect

SIDE = 128
_LIMB_JOINTS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
JOINTS = ("head", "neck", *(f"{side}_{name}" for side in ("left", "right") for name in _LIMB_JOINTS))
_LEFT_LIMBS = ((1, 2), (2, 3), (3, 4), (2, 5), (5, 6), (6, 7))
LIMBS = ((0, 1), *_LEFT_LIMBS, *((a + 6 if a > 1 else a, b + 6) for a, b in _LEFT_LIMBS), (5, 11))


def figures(count: int, seed: int) -> Annotations:
    """`count` pictures of one figure each, facing the viewer. Another `seed` gives other figures."""
    points = np.array([_pose(np.random.default_rng([seed, i])) for i in range(count)])
    found = collect(
        Path("synthetic figures"),
        files=[f"figure {seed} {i}" for i in range(count)],
        sizes=np.full((count, 2), SIDE),
        owners=np.arange(count),
        boxes=np.hstack([points.min(axis=1) - 4, points.max(axis=1) + 5]),
        labels=np.zeros(count),
        classes=["figure"],
        keypoints=np.dstack([points, np.full(points.shape[:2], 2)]),
    )
    return evolve(found, joints=JOINTS, skeleton=LIMBS, packed=_encoded)


def _encoded(name: str) -> bytes:
    """A figure's image file, drawn anew from the seed and the number in its name."""
    rng = np.random.default_rng([int(number) for number in name.split()[1:]])
    return cv2.imencode(".bmp", _draw(_pose(rng), rng))[1].tobytes()


def _pose(rng: np.random.Generator) -> NDArray[np.float64]:
    """A random pose: joints (14, 2) inside the picture."""

    def bone(length: float, degrees: float) -> NDArray[np.float64]:
        """A limb as a vector. 0 degrees points down, and 90 to the figure's left."""
        return np.asarray(length * np.array([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))]))

    lean = rng.uniform(-25, 25)
    joints = [bone(12, 180 + lean + rng.uniform(-25, 25)), np.zeros(2)]
    for side in (1, -1):
        shoulder, hip = bone(10, lean + 75 * side), bone(32, lean + 12 * side)
        for root, length, swing, bend in ((shoulder, 17, (15, 150), 80), (hip, 21, (-5, 70), 55)):
            upper = lean + side * rng.uniform(*swing)
            middle = root + bone(length, upper)
            joints += [root, middle, middle + bone(length, upper + rng.uniform(-bend, bend))]
    points = np.array(joints) * rng.uniform(0.8, 1.0)
    return np.asarray(points + rng.uniform(6 - points.min(axis=0), SIDE - 7 - points.max(axis=0)))


def _draw(points: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.uint8]:
    """A bright figure in random clothes, before a darker, cluttered wall."""
    image = np.asarray(cv2.resize(rng.integers(0, 110, (4, 4, 3), np.uint8), (SIDE, SIDE)), np.uint8)
    for start, end in rng.integers(0, SIDE, (6, 2, 2)).tolist():
        cv2.line(image, start, end, rng.integers(0, 140, 3).tolist(), int(rng.integers(1, 5)), cv2.LINE_AA)
    skin, shirt, trousers = rng.integers(120, 256, (3, 3)).tolist()
    bits = 4  # OpenCV draws at fractions of a pixel when given fixed-point coordinates
    fixed = np.round(points * 2**bits).astype(np.int32)
    cv2.fillConvexPoly(image, fixed[[2, 5, 11, 8]], shirt, cv2.LINE_AA, bits)
    for first in (5, 11, 2, 8):
        cloth = trousers if first in (5, 11) else shirt
        root, middle, end = fixed[first : first + 3].tolist()
        cv2.line(image, root, middle, cloth, 6, cv2.LINE_AA, bits)
        cv2.line(image, middle, end, skin, 4, cv2.LINE_AA, bits)
    cv2.line(image, fixed[0].tolist(), fixed[1].tolist(), skin, 4, cv2.LINE_AA, bits)
    cv2.circle(image, fixed[0].tolist(), 7 << bits, skin, -1, cv2.LINE_AA, bits)
    return image
