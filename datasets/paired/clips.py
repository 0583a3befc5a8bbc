"""Targets with their inputs or masks, and whether they fit together."""

import logging
from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from pathlib import Path

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Frame, file_of, image_size, read_picture, verify_images
from stepcell.datasets.imaging.picture import VideoPage
from stepcell.datasets.imaging.video.container import is_video_name
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

MIN_SIDE = 4  # of an input
VIDEO_CLIP = 30  # the most frames in a clip that is cut from a video file
_NAMED_FAULTS = 5
_UNLIKE, _ALIKE = 0.3, 0.9  # correlations


@attrs.frozen
class Clip:
    """Frames in order; a still image is a clip of one. Inputs and masks that are not given are made."""

    targets: tuple[Frame, ...]
    inputs: tuple[Frame, ...] = ()
    masks: tuple[Frame, ...] = ()
    size: tuple[int, int] = (0, 0)  # of the targets, once `clips_that_fit` has measured it

    @property
    def files(self) -> tuple[Frame, ...]:
        return self.targets + self.inputs + self.masks

    def frames(self) -> list["Clip"]:
        """Each frame as a clip of its own."""
        return [
            Clip(self.targets[t : t + 1], self.inputs[t : t + 1], self.masks[t : t + 1], self.size)
            for t in range(len(self.targets))
        ]


def refuse(faults: Sequence[str], skip_bad: bool) -> None:
    """Name the faults: as an error, or as warnings if the run goes on without those files."""
    if faults and not skip_bad:
        more = [f"... and {len(faults) - _NAMED_FAULTS} more."] if len(faults) > _NAMED_FAULTS else []
        lines = [*faults[:_NAMED_FAULTS], *more, "Fix the data, or leave these out with --skip_bad true."]
        raise InputError("\n".join(lines))
    for fault in faults:
        log.warning("Skipping: %s", fault)


def videos_apart(clip: Clip) -> list[Clip]:
    """A folder's files, with each video on its own, so that a bad one takes no other with it."""
    videos = [is_video_name(file.name) for file in clip.targets]
    if not any(videos):
        return [clip]
    sides = (clip.targets, clip.inputs, clip.masks)
    targets, inputs, masks = (tuple(compress(side, (not video for video in videos))) for side in sides)
    return [*compress(clip.frames(), videos), *([Clip(targets, inputs, masks)] if targets else [])]


def readable_clips(clips: Sequence[Clip], skip_bad: bool, bit_depth: int | None = None) -> list[Clip]:
    """The clips whose files can all be read."""
    bad = set()
    images = [frame for clip in clips for frame in clip.targets + clip.inputs]
    for frames, depth in ((images, bit_depth), ([mask for clip in clips for mask in clip.masks], 16)):
        files = list(dict.fromkeys(map(file_of, frames)))
        kept = verify_images(files, skip_bad, bit_depth=depth, stacks=True)
        bad |= {file for file, keep in zip(files, kept, strict=True) if not keep}
    return [clip for clip in clips if bad.isdisjoint(map(file_of, clip.files))]


def with_stacks_expanded(
    clips: Sequence[Clip], frames_of: Callable[[Path], Sequence[Frame]], skip_bad: bool
) -> list[Clip]:
    """The clips, where each file that holds several frames, such as a stack, has become a clip of its own.

    A video becomes several, since a clip is scored whole, in memory.
    """
    found, faults = [], []
    for clip in clips:
        single = []
        for still in clip.frames():
            targets, inputs, masks = (
                tuple(frame for file in side for frame in frames_of(file_of(file)))
                for side in (still.targets, still.inputs, still.masks)
            )
            if len(masks) == 1:
                masks *= len(targets)
            if (count := len(inputs or masks or targets)) != len(targets):
                faults.append(
                    f"{still.files[1]} has {count} frames, but {still.targets[0]} has {len(targets)}."
                )
            elif count > 1:
                pieces = -(-count // VIDEO_CLIP) if isinstance(targets[0], VideoPage) else 1
                ends = pairwise(count * piece // pieces for piece in range(pieces + 1))
                found += [Clip(targets[a:b], inputs[a:b], masks[a:b]) for a, b in ends]
            else:
                single.append(targets + inputs + masks)
        if single:
            targets, *rest = zip(*single, strict=True)
            found.append(Clip(targets, (), *rest) if clip.masks else Clip(targets, *rest))
    refuse(faults, skip_bad)
    return found


def clips_that_fit(clips: Sequence[Clip], scale: int, skip_bad: bool) -> list[Clip]:
    """The clips in which all sizes fit together, each with its size."""
    measured = [attrs.evolve(clip, size=image_size(clip.targets[0])) for clip in clips]
    faults = [_size_fault(clip, scale) for clip in measured]
    refuse([fault for fault in faults if fault], skip_bad)
    return [clip for clip, fault in zip(measured, faults, strict=True) if not fault]


def mismatch(
    given: NDArray[np.float32],
    expected: NDArray[np.float32],
    file: Frame,
    target: Frame,
    may_equal: bool = False,
) -> str | None:
    """What looks wrong with an input, beside its target at the same size."""
    if not may_equal and np.array_equal(given, expected):
        return f"{file} equals its target."
    if _correlation(given, expected) < _UNLIKE:
        return f"{file} does not look like its target {target}."
    return None


def look_unrelated(clips: Sequence[Clip]) -> bool:
    """Whether, of a few pairs, no input resembles its target: names may agree by chance."""
    return all(
        clip.inputs and _correlation(_thumbnail(clip.inputs[0]), _thumbnail(clip.targets[0])) < _UNLIKE
        for clip in clips[:: 1 + len(clips) // 4]
    )


def show_one_scene(first: Frame, second: Frame) -> bool:
    return _correlation(_thumbnail(first), _thumbnail(second)) > _ALIKE


def size_text(size: Sequence[int]) -> str:
    return f"{size[1]}x{size[0]}"


def _thumbnail(frame: Frame) -> NDArray[np.float32]:
    return cv2.resize(read_picture(frame).to_float(1), (16, 16), interpolation=cv2.INTER_AREA)


def _correlation(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """The correlation of two images. NaN if one is too flat to tell."""
    return np.corrcoef(first.flat, second.flat)[0, 1] if min(first.std(), second.std()) > 0.02 else np.nan


def _size_fault(clip: Clip, scale: int) -> str | None:
    first, shown = clip.targets[0], size_text(clip.size)
    if min(clip.size) < MIN_SIDE * scale:
        return f"{first} is {shown}; a side must have at least {MIN_SIDE * scale} pixels."
    for file in clip.targets[1:] + clip.masks:
        if (size := image_size(file)) != clip.size:
            return f"{file} is {size_text(size)}, but {first} is {shown}."
    for file in clip.inputs:
        if not _fits(size := image_size(file), clip.size, scale):
            fitting = [other for other in (1, 2, 3, 4, 8) if _fits(size, clip.size, other)]
            flag = "--job restore" if fitting == [1] else f"--scale {fitting[0]}" if fitting else None
            return f"{file} is {size_text(size)} and its target is {shown}, which is not scale {scale}." + (
                f" That fits {flag}." if flag else ""
            )
    return None


def _fits(small: tuple[int, int], large: tuple[int, int], scale: int) -> bool:
    """Whether `large` is `scale` times `small`. Tools round a side that the scale does not divide either way."""
    return all(abs(low * scale - high) < scale for low, high in zip(small, large, strict=True))
