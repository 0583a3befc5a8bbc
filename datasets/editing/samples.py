"""Samples for restoration: aligned patches to train on, and whole images or clips to score."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment
from stepcell.datasets.editing import degradations, steps
from stepcell.datasets.editing.augmenting import Crops, augmented_crops
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.degrading import degraded
from stepcell.datasets.imaging.cache import CACHE_BYTES, ImageCache
from stepcell.datasets.imaging.images import Frame, file_of, find_faults
from stepcell.datasets.imaging.picture import white_of
from stepcell.datasets.paired.clips import Clip, mismatch, size_text
from stepcell.runtime.errors import counted
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Audit, Sample, Samples

PAN_SPEED = 1.5  # the most input pixels by which a clip made from a still moves in a frame
JPEG_MARGIN = 8  # input pixels that are degraded beyond a patch, so that JPEG's blocks lie anywhere in it

Window = tuple[int, int, int, int]  # top, left, height and width in the target


@attrs.frozen(kw_only=True)
class Recipe:
    """How files become samples."""

    scale: int = 1
    channels: int = 3
    frames: int | None = None  # of a training clip; None for images
    blur: float = 1.6
    inpaint: bool = False
    hole_share: float = 0.15
    hole_width: int = 8
    masks: tuple[Path, ...] = ()  # to draw from, for images without their own
    bit_depth: int | None = None
    degrade: steps.Steps = ()  # makes the inputs, in place of bicubic or the blur
    motion: float = 0.0  # for interpolation, the most pixels by which a still moves
    user_augment: Augment | None = None  # for training patches

    def origin(self, clip: Clip) -> str:
        """Where a clip's input comes from, in words."""
        if self.inpaint:
            return "given masks" if clip.masks or self.masks else "random strokes as holes"
        if self.motion:
            return "stills moved to make triplets" if self.pans(clip) else "triplets of frames"
        if clip.inputs:
            made = "given inputs"
        elif self.degrade:
            made = f"inputs made by {steps.describe(self.degrade)}"
        else:
            made = "inputs made by bicubic" if self.scale > 1 else f"synthetic blur of sigma {self.blur:g}"
        return f"stills moved to make clips, {made}" if self.pans(clip) else made

    def pans(self, clip: Clip) -> bool:
        """Whether the clip is a still, whose frames are made by panning over it."""
        return self.frames is not None and len(clip.targets) == 1


class ClipSamples(Samples):
    """The base of editing's samples: it makes an input and a target from windows of a clip's frames."""

    def __init__(self, clips: Sequence[Clip], recipe: Recipe, cache_bytes: int = 0) -> None:
        self.clips, self.recipe = clips, recipe
        self._cache = ImageCache(cache_bytes)

    def describe(self) -> str:
        stills = all(len(clip.targets) == 1 for clip in self.clips)
        origins = dict.fromkeys(map(self.recipe.origin, self.clips))
        return f"{counted(len(self.clips), 'image' if stills else 'clip')}, {' and '.join(origins)}"

    def audit(self) -> Audit:
        images = list(dict.fromkeys(file for clip in self.clips for file in clip.targets + clip.inputs))
        masks = list(dict.fromkeys(mask for clip in self.clips for mask in clip.masks)) + list(
            self.recipe.masks
        )
        targets = [file for clip in self.clips for file in clip.targets]
        sizes = sorted({clip.size for clip in self.clips}, key=np.prod)
        counts: dict[str, int | str] = {"targets": len(set(targets))}
        if self.recipe.frames:
            counts["clips"] = len(self.clips)
        counts |= Counter(self.recipe.origin(clip) for clip in self.clips for _ in clip.targets)
        counts["sizes"] = " to ".join(dict.fromkeys(map(size_text, (sizes[0], sizes[-1]))))
        errors = [*find_faults(images, self.recipe.bit_depth).values(), *find_faults(masks).values()]
        warnings = [] if errors else [warning for clip in self.clips if (warning := self._pair_warning(clip))]
        return Audit(counts, warnings, errors, list(dict.fromkeys(map(file_of, targets))))

    def draw(self, sample: Sample) -> FigureRow:
        given, target = (array if self.recipe.frames else array[None] for array in sample[:2])
        return [
            Panel(f"{name}, frame {t + 1}" if self.recipe.frames else name, as_panel(frames[t]))
            for t in sorted({0, len(given) - 1})
            for name, frames in (("input", given), ("target", target))
        ]

    def _pair_warning(self, clip: Clip) -> str | None:
        """What looks wrong with a clip's first pair, though it can be trained on."""
        if not clip.inputs and not clip.masks:
            return None
        crops = self._crops(clip, [(0, self._whole_window(clip))])
        given, target = self._frame(crops, 0, crops.holes)
        if clip.masks:
            share = float(given[-1].mean())
            return None if 0 < share <= 0.7 else f"{clip.masks[0]}: {share:.0%} is hole. White marks a hole."
        expected = degradations.degrade(target, self.recipe.scale, 0.0)
        return mismatch(given, expected, clip.inputs[0], clip.targets[0], may_equal=self.recipe.scale > 1)

    def _whole_window(self, clip: Clip) -> Window:
        height, width = (side - side % self.recipe.scale for side in clip.size)
        return 0, 0, height, width

    def _crops(self, clip: Clip, path: Sequence[tuple[int, Window]]) -> Crops:
        """What the files hold, from a frame's number and a window for each frame of a sample."""
        targets = [self._crop(clip, clip.targets[t], window) for t, window in path]
        inputs = [self._crop(clip, clip.inputs[t], at, self.recipe.scale) for t, at in path if clip.inputs]
        return Crops(targets, inputs, self._holes(clip, clip.masks[0], path[0][1]) if clip.masks else None)

    def _augmented(self, crops: Crops, rng: np.random.Generator) -> Crops:
        """Only training patches are augmented."""
        return crops

    def _frame(self, crops: Crops, t: int, holes: Floats | None) -> tuple[Floats, Floats]:
        """The input and the target of a sample's frame `t`."""
        recipe, pixels = self.recipe, crops.targets[t]
        target = degradations.to_channels(self._floats(pixels), recipe.channels)
        if holes is not None:
            return degradations.with_holes(target, holes), target
        given = self._floats(
            crops.inputs[t] if crops.inputs else degradations.degrade(pixels, recipe.scale, recipe.blur)
        )
        if len(given) != len(pixels):  # grey beside colour: both must take the same way to Y
            given = degradations.to_channels(given, 3)
            target = degradations.to_channels(
                degradations.to_channels(self._floats(pixels), 3), recipe.channels
            )
        return degradations.to_channels(given, recipe.channels), target

    def _holes(self, clip: Clip, mask: Frame, window: Window) -> Floats:
        """A window of a mask file, stretched to the clip's size."""
        planes = self._cache.read(mask).to_float().transpose(2, 0, 1)
        return _window_of(degradations.holes_of(planes, clip.size), window)

    def _random_holes(self, clip: Clip, window: Window, rng: np.random.Generator) -> Floats:
        """For an image without a mask of its own: one of the recipe's masks, or else strokes."""
        recipe = self.recipe
        if recipe.masks:
            return self._holes(clip, recipe.masks[rng.integers(len(recipe.masks))], window)
        return degradations.random_holes(window[2:], recipe.hole_share, recipe.hole_width, rng)

    def _crop(self, clip: Clip, file: Frame, window: Window, scale: int = 1) -> NDArray[Any]:
        """A window of a file that is `scale` times smaller than the target."""
        # Input and target must end at the same place, or they would be mirrored about different edges.
        bottom, right = (side // scale for side in self._whole_window(clip)[2:])
        top, left, height, width = (value // scale for value in window)
        return np.ascontiguousarray(
            _window_of(self._read(file)[:, :bottom, :right], (top, left, height, width))
        )

    def _read(self, file: Frame) -> NDArray[Any]:
        return self._cache.read(file, self.recipe.bit_depth).pixels.transpose(2, 0, 1)

    def _floats(self, pixels: NDArray[Any]) -> Floats:
        white = white_of(pixels.dtype, self.recipe.bit_depth)
        values = pixels.astype(np.float32) / np.float32(white)
        return values if white == 1 else np.minimum(values, 1)  # bicubic overshoots a narrowed range

    def _frames(self, clip: Clip, path: Sequence[tuple[int, Window]], rng: np.random.Generator) -> Sample:
        """The input and the target, from a frame's number and a window for each of their frames."""
        recipe, crops = self.recipe, self._augmented(self._crops(clip, path), rng)
        if recipe.degrade and not clip.inputs:
            pixels = np.stack(crops.targets)
            target, white = self._floats(pixels), white_of(pixels.dtype, recipe.bit_depth)
            given = degraded(target, recipe.degrade, recipe.scale, rng)
            given = np.rint(given * white) / np.float32(white) if white > 1 else given
            pair = [degradations.to_channels(side, recipe.channels) for side in (given, target)]
        else:
            holes = crops.holes
            if recipe.inpaint and holes is None:
                holes = self._random_holes(clip, path[0][1], rng)
            frames = [self._frame(crops, t, holes) for t in range(len(path))]
            pair = [np.stack(side) for side in zip(*frames, strict=True)]
        return tuple(side if recipe.frames else side[0] for side in pair)


class Patches(ClipSamples):
    """Training samples (input, target) of `patch` input pixels a side: (C, H, W), or (T, C, H, W) for video.

    An epoch has as many patches of each image as fit into it. One flip, rotation and direction of time serve
    the input, the target and all frames.
    """

    def __init__(self, clips: Sequence[Clip], recipe: Recipe, patch: int) -> None:
        super().__init__(clips, recipe, CACHE_BYTES)
        self.side = patch * recipe.scale
        areas = [np.prod(clip.size) * max(1, len(clip.targets) // (recipe.frames or 1)) for clip in clips]
        self._ends = np.cumsum(np.maximum(np.array(areas) // self.side**2, 1))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def source(self, index: int) -> str:
        return str(self._clip(index).targets[0])

    def audit(self) -> Audit:
        audit = super().audit()
        if small := [clip.targets[0] for clip in self.clips if min(clip.size) < self.side]:
            names = f"{small[0]}, ..." if len(small) > 1 else small[0]
            note = f"{len(small)} smaller than a patch of {self.side} pixels are mirrored to fill it: {names}"
            return attrs.evolve(audit, warnings=[*audit.warnings, note])
        return audit

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        clip, scale = self._clip(index), self.recipe.scale
        margin = JPEG_MARGIN if self.recipe.degrade and not clip.inputs else 0
        side = self.side + margin * scale
        path = zip(self._times(clip, rng), self._corners(clip, side, rng), strict=True)
        pair = self._frames(clip, [(t, (*at, side, side)) for t, at in path], rng)
        if margin:
            window = np.array([*rng.integers(margin, size=2), self.side // scale, self.side // scale])
            pair = _window_of(pair[0], tuple(window)), _window_of(pair[1], tuple(window * scale))
        return flipped_at_random(pair, rng)

    def _augmented(self, crops: Crops, rng: np.random.Generator) -> Crops:
        recipe = self.recipe
        if recipe.user_augment is None:
            return crops
        return augmented_crops(crops, recipe.user_augment, rng, recipe.channels, recipe.bit_depth)

    def _clip(self, index: int) -> Clip:
        return self.clips[int(np.searchsorted(self._ends, index, side="right"))]

    def _times(self, clip: Clip, rng: np.random.Generator) -> list[int]:
        """Consecutive frames, forwards or backwards. A short clip goes on as its own reverse."""
        count, length = self.recipe.frames or 1, len(clip.targets)
        times = _reflected_indices(rng.integers(max(length - count, 0) + 1) + np.arange(count), length)
        return list((length - 1 - times if rng.integers(2) else times).tolist())

    def _corners(self, clip: Clip, side: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        """The patch's place in each frame. Given inputs keep it on their grid of pixels."""
        step = self.recipe.scale if clip.inputs else 1
        room = np.maximum(np.array(self._whole_window(clip)[2:]) - side, 0) // step
        offsets = _pan_offsets(self.recipe, self.recipe.scale // step, room, rng, self.recipe.pans(clip))
        corners = (offsets + rng.integers(room - offsets.max(0) + 1)) * step
        return [(top, left) for top, left in corners.tolist()]


class WholeImages(ClipSamples):
    """Validation samples (input, target, grey) of each image or clip, cropped to a multiple of the scale.

    `grey` tells the metric that the file has one channel, which the papers score as it is.
    """

    def __len__(self) -> int:
        return len(self.clips)

    def source(self, index: int) -> str:
        return str(self.clips[index].targets[0])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        clip, scale = self.clips[index], self.recipe.scale
        whole = self._whole_window(clip)
        path = [(t, whole) for t in range(len(clip.targets))]
        if self.recipe.pans(clip):
            step, size = scale if clip.inputs else 1, np.array(whole[2:])
            offsets = _pan_offsets(self.recipe, scale // step, size // 4 // step, rng, True) * step
            height, width = ((size - offsets.max(0)) // scale * scale).tolist()
            path = [(0, (top, left, height, width)) for top, left in offsets.tolist()]
        return *self._frames(clip, path, rng), np.array(len(self._read(clip.targets[0])) == 1)


def flipped_at_random(pair: Sample, rng: np.random.Generator) -> Sample:
    """Both arrays with the same one of the eight flips and rotations."""
    across, down, turn = rng.integers(2, size=3)
    flipped = (array[..., :: -1 if down else 1, :: -1 if across else 1] for array in pair)
    return tuple(np.ascontiguousarray(array.swapaxes(-1, -2) if turn else array) for array in flipped)


def as_panel(image: Floats) -> Floats:
    """An image (C, H, W) as a panel takes it. Holes, where there is a channel for them, are white."""
    if len(image) in (2, 4):
        image = image[:-1] + image[-1:]
    return image.transpose(1, 2, 0)


def _pan_offsets(
    recipe: Recipe, per_pixel: int, room: NDArray[np.int64], rng: np.random.Generator, moving: bool
) -> NDArray[np.int64]:
    """The offsets (T, 2) of a steady pan, from 0 to at most `room`, in `per_pixel`ths of an input pixel."""
    times = np.arange(recipe.frames or 1)[:, None]
    fastest = np.minimum(PAN_SPEED * per_pixel, room / max(len(times) - 1, 1))
    velocity = rng.uniform(-fastest, fastest)  # drawn in any case, so that stored runs resume alike
    offsets = np.trunc(times * (velocity if moving else np.zeros(2))).astype(np.int64)
    return np.asarray(offsets - offsets.min(0))


def _window_of(image: NDArray[Any], window: Window) -> NDArray[Any]:
    """A window of (C, H, W). Where it extends past the image, the image is mirrored."""
    top, left, height, width = window
    part = image[..., top : top + height, left : left + width]
    if part.shape[-2:] == (height, width):
        return part
    return np.pad(part, ((0, 0), (0, height - part.shape[1]), (0, width - part.shape[2])), "symmetric")


def _reflected_indices(indices: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    return np.minimum(indices % (2 * length), 2 * length - 1 - indices % (2 * length))
