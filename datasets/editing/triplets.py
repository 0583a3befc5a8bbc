"""Samples for interpolation: two frames (2C, H, W), and the one between them (C, H, W).

Where there are no three frames of one shot, the middle one is moved to make them.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.editing.augmenting import Crops
from stepcell.datasets.editing.cuts import is_scene_cut
from stepcell.datasets.editing.degradations import Floats, to_channels
from stepcell.datasets.editing.samples import (
    ClipSamples,
    Patches,
    Recipe,
    Window,
    as_panel,
    flipped_at_random,
)
from stepcell.datasets.paired.clips import Clip
from stepcell.runtime.errors import counted
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Sample

MAX_SCORED = 8  # triplets of one clip, evenly spaced
_MAX_SHRINK = 2.5  # Resampling softens a still, and shrinking gives it the fine detail of video.
_ROTATION_AND_SCALE = 0.006  # the deviation of both from a frame to the next, in radians and as a share


class _Triplets(ClipSamples):
    def draw(self, sample: Sample) -> FigureRow:
        earlier, later = np.split(sample[0], 2)
        frames = {"earlier": earlier, "target": sample[1], "later": later}
        return [Panel(name, as_panel(frame)) for name, frame in frames.items()]

    def _triplet(self, clip: Clip, middle: int) -> Clip:
        """The three frames about `middle`, or it alone at a scene cut. A clip of just three is taken to have none."""
        frames = clip.targets[max(middle - 1, 0) : middle + 2]
        if len(frames) == 3 < len(clip.targets):
            earlier, between, later = (self._cache.read(file, self.recipe.bit_depth) for file in frames)
            frames = () if is_scene_cut(earlier, between) or is_scene_cut(between, later) else frames
        return attrs.evolve(clip, targets=frames if len(frames) == 3 else clip.targets[middle : middle + 1])

    def _pair(
        self, triplet: Clip, window: Window, rng: np.random.Generator, shrink: float = 1
    ) -> tuple[Floats, Floats]:
        if len(triplet.targets) == 3:
            frames = [self._crop(triplet, file, window) for file in triplet.targets]
        else:
            frames = moving_frames(self._read(triplet.targets[0]), window, self.recipe.motion, rng, shrink)
        frames = self._augmented(Crops(frames), rng).targets
        earlier, between, later = to_channels(self._floats(np.stack(frames)), self.recipe.channels)
        return np.concatenate([earlier, later]), between


class TripletPatches(_Triplets, Patches):
    """Training patches, with one flip, rotation and direction of time for the three frames."""

    def __init__(self, clips: Sequence[Clip], recipe: Recipe, patch: int) -> None:
        super().__init__(clips, recipe, patch)
        self._triplets: dict[tuple[int, int], Clip] = {}

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        clip = self._clip(index)
        margin = 1 if len(clip.targets) > 2 else 0
        middle = int(rng.integers(margin, len(clip.targets) - margin))
        if (key := (id(clip), middle)) not in self._triplets:
            self._triplets[key] = self._triplet(clip, middle)
        top, left = rng.integers(np.maximum(np.array(clip.size) - self.side, 0) + 1).tolist()
        window = (top, left, self.side, self.side)
        pair, between = self._pair(self._triplets[key], window, rng, rng.uniform(1, _MAX_SHRINK))
        return flipped_at_random((np.roll(pair, len(between) * rng.integers(2), 0), between), rng)


class WholeTriplets(_Triplets):
    """Validation samples (pair, target, grey) of whole frames."""

    def __init__(self, clips: Sequence[Clip], recipe: Recipe, centre_only: bool = False) -> None:
        super().__init__(clips, recipe)
        self.triplets = [self._triplet(clip, t) for clip in clips for t in _middles(clip, centre_only)]

    def __len__(self) -> int:
        return len(self.triplets)

    def source(self, index: int) -> str:
        frames = self.triplets[index].targets
        return str(frames[len(frames) // 2])

    def describe(self) -> str:
        stills = sum(len(triplet.targets) == 1 for triplet in self.triplets)
        counts = {"triplet": len(self) - stills, "moved still": stills}
        return " and ".join(counted(n, noun) for noun, n in counts.items() if n)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        triplet = self.triplets[index]
        grey = len(self._read(triplet.targets[0])) == 1
        return *self._pair(triplet, self._whole_window(triplet), rng), np.array(grey)


def mean_of_frames(pair: Floats) -> Floats:
    earlier, later = np.split(pair, 2)
    return np.asarray((earlier + later) / 2, np.float32)


def moving_frames(
    image: NDArray[Any], window: Window, motion: float, rng: np.random.Generator, shrink: float = 1
) -> list[NDArray[Any]]:
    """Three frames of a window of (C, H, W) in steady motion. In half of them an object passes in front.

    From the first frame to the last, the window's centre moves by up to `motion` pixels, and mostly by few.
    """
    top, left, height, width = window
    pixels, size = image.transpose(1, 2, 0), (width, height)

    def warped(source: NDArray[Any], path: list[NDArray[Any]], centre: Sequence[float]) -> list[NDArray[Any]]:
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        placed = (np.add(shrink * matrix, [[0, 0, centre[0]], [0, 0, centre[1]]]) for matrix in path)
        frames = (cv2.warpAffine(source, matrix, size, None, flags, cv2.BORDER_REFLECT) for matrix in placed)
        return [frame.reshape(height, width, -1).transpose(2, 0, 1) for frame in frames]

    frames = warped(pixels, _motion_matrices(size, motion, rng), (left + width / 2, top + height / 2))
    if rng.integers(2):
        path, outline = _motion_matrices(size, motion, rng), np.zeros((2 * height, 2 * width), np.uint8)
        middle, axes = (tuple(rng.uniform(*ends, 2) * size) for ends in ((0.5, 1.5), (0.3, 1.2)))
        cv2.ellipse(outline, (middle, axes, rng.uniform(0, 180)), (255,), -1)
        objects = warped(pixels, path, rng.uniform(0, pixels.shape[1::-1]).tolist())
        covers = warped(outline, [matrix / shrink for matrix in path], size)
        frames = [np.where(cover > 127, a, b) for cover, a, b in zip(covers, objects, frames, strict=True)]
    return frames


def _motion_matrices(
    size: tuple[int, int], motion: float, rng: np.random.Generator
) -> list[NDArray[np.float64]]:
    """For each of three frames, the affine map from its pixels to their places about the source's centre."""
    speed = motion / 2 * rng.random() ** 2 * np.exp(2j * np.pi * rng.random())
    # Even the middle frame is resampled, or it would be sharper than its neighbours.
    start = complex(*rng.random(2))
    rotation_and_scale = complex(*rng.normal(0, _ROTATION_AND_SCALE, 2)) * min(64 / max(size), 1)
    matrices = []
    for time in (-1, 0, 1):
        turn = np.exp(time * rotation_and_scale)
        shift = start + time * speed - turn * complex(*size) / 2
        matrices.append(np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]]))
    return matrices


def _middles(clip: Clip, centre_only: bool) -> list[int]:
    count = len(clip.targets)
    if centre_only or count < 3:
        return [count // 2]
    return list(np.linspace(1, count - 2, min(count - 2, MAX_SCORED)).round().astype(int).tolist())
