"""Samples from noisy pictures alone. The foot of every picture is held out, so that a single one will do."""

from collections.abc import Sequence
from functools import cache, cached_property

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment, LabelledPicture, augmented_alike
from stepcell.datasets.denoising.clean_images import Item, clean_of
from stepcell.datasets.denoising.noise_level import Floats, Noise, evenly, is_grey, measure_noise
from stepcell.datasets.denoising.samples import NoisyImages, NoisyPatches
from stepcell.datasets.imaging.cache import ImageCache
from stepcell.datasets.imaging.images import Frame, Picture, image_size, read_picture
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Facts, Sample, Samples

REACH = 6
"""How far from a pixel the blind-spot network's first layer sees. A patch has so much margin."""
PROBE = 0.2
"""The share of fresh noise that is added to a held-out strip, to see how much of it a network lets through."""

_RELATED = 0.2  # the correlation from which a neighbour is hidden too
_LARGEST_SPOT = 4  # pixels to each side
_WIDEST_STRIP = 1024
_LEAST_SIDE = 48
_DARK = 0.35


def foot_of(height: int) -> int:
    """The rows that are held out."""
    return int(np.clip(height // 16, 16, 64))


class NoisyShots:
    """Noisy pictures, and what is measured on them.

    Args:
        made_noise: Whether the pictures are clean ones, to which a demo adds noise.
    """

    def __init__(
        self, frames: Sequence[Frame], channels: int, bit_depth: int | None, made_noise: bool = False
    ) -> None:
        self.frames, self.channels, self.bit_depth, self.made_noise = frames, channels, bit_depth, made_noise
        self._cache, self._noises = ImageCache(), dict[Frame, Noise | None]()
        if small := next((frame for frame in frames if min(image_size(frame)) < _LEAST_SIDE), None):
            raise InputError(f"{small}: is too small to measure its noise. The least side is {_LEAST_SIDE}.")

    def picture(self, frame: Frame) -> Picture:
        return _with_made_noise(frame) if self.made_noise else self._cache.read(frame, self.bit_depth)

    def noise(self, frame: Frame) -> Noise:
        """A blank picture, such as the first of a video, has the noise of another."""
        return self._measured(frame) or self._surveyed[0]

    @cached_property
    def colours(self) -> int:
        """1 if the pictures are grey, though the network may take three channels."""
        return 1 if all(is_grey(self.picture(frame)) for frame in evenly(self.frames)) else self.channels

    @cached_property
    def blind_spot(self) -> NDArray[np.bool_]:
        """(colours, side, side): around a pixel, those whose noise is related to its own in most of the pictures."""
        near = np.arange(-REACH, REACH + 1)
        shares = np.median([x.covariance / x.variance[:, None, None] for x in self._surveyed], 0)
        spot = shares[:, near[:, None], near] > _RELATED
        spot &= np.maximum(abs(near[:, None]), abs(near)) <= _LARGEST_SPOT
        spot |= spot[:, ::-1]  # Patches are mirrored.
        rows, columns = (np.mean([noise.lines > 0 for noise in self._surveyed], 0) > 0.6).any(0)
        return np.asarray(spot | ((near[:, None] == 0) & (rows | (near == 0))) | ((near == 0) & columns))

    @cached_property
    def gain(self) -> float:
        """What brings dark pictures up to the range of photographs."""
        top = max(
            np.quantile(self.picture(frame).to_float()[::4, ::4], 0.999) for frame in evenly(self.frames)
        )
        return float(2 * _DARK / top) if 0 < top < _DARK else 1.0

    def describe(self) -> str:
        spot, noises = self.blind_spot.any(0), self._surveyed
        sigmas = " to ".join(
            dict.fromkeys(f"{pick(noise.sigma for noise in noises):.2g}" for pick in (min, max))
        )
        hidden = [name for name, line in (("row", spot[REACH]), ("column", spot[:, REACH])) if line.all()]
        inner = spot[REACH - _LARGEST_SPOT : REACH + _LARGEST_SPOT + 1]
        size = (
            f"its {' and '.join(hidden)}" if hidden else f"{inner.any(0).sum()}x{inner.any(1).sum()} pixels"
        )
        return (
            f"{'made noise' if self.made_noise else 'noise'} of sigma {sigmas}, correlated by "
            f"{np.median([noise.correlation for noise in noises]):.2f}; a pixel's blind spot is {size}"
        )

    @cached_property
    def _surveyed(self) -> list[Noise]:
        if not (noises := [noise for frame in evenly(self.frames) if (noise := self._measured(frame))]):
            raise InputError(
                f"{self.frames[0]}: is blank or clipped, and shows no noise. Give noisy pictures."
            )
        return noises

    def _measured(self, frame: Frame) -> Noise | None:
        if frame not in self._noises:
            self._noises[frame] = measure_noise(self.picture(frame), self.colours)
        return self._noises[frame]


class BlindPatches(NoisyPatches):
    """What `BlindSpotLoss` takes. Patches are mirrored but not turned: a sensor's rows differ from its columns."""

    def __init__(self, shots: NoisyShots, patch: int, stride: int, user_augment: Augment | None) -> None:
        super().__init__(shots.frames, shots.channels, (0, 0), patch, stride, shots.bit_depth, user_augment)
        self.shots = shots

    def describe_noise(self) -> str:
        return self.shots.describe()

    def facts(self) -> Facts:
        return {"real_noise": True}

    def draw(self, sample: Sample) -> FigureRow:
        noisy, fresh = sample[0][:, REACH:-REACH, REACH:-REACH], sample[1]
        return [Panel("noisy", noisy.transpose(1, 2, 0)), amplified("noise as measured", fresh, fresh.std())]

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        frame, side = clean_of(self._item(index)), self.patch + 2 * REACH
        pixels, noise = self.shots.picture(frame).pixels, self.shots.noise(frame)
        pixels = pixels[: -foot_of(len(pixels))]
        top, left = (rng.integers(max(length - side, 0) + 1) for length in pixels.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
        pixels = np.pad(pixels, [*((0, side - length) for length in pixels.shape[:2]), (0, 0)], "symmetric")
        values = Picture(pixels, bit_depth=self.bit_depth).to_float(self.shots.colours)
        if self.user_augment is not None:
            values = augmented_alike([LabelledPicture(values)], self.user_augment, rng)[0].picture
        noisy = values.transpose(2, 0, 1)
        gain = noise.gain_at(noisy)[REACH:-REACH, REACH:-REACH]
        # A grey picture among coloured ones has no noise in its colours.
        variance = np.maximum(noise.variance, 0.01 * noise.variance.max())[:, None, None] * gain
        down, across = rng.choice([-1, 1], 2)
        parts = noisy, noise.draw(gain, rng), variance
        return tuple(np.ascontiguousarray(part[:, ::down, ::across], np.float32) for part in parts)


class HeldOutStrips(Samples):
    """Feet of pictures, as (noisy plus a probe of fresh noise, the probe, the noise's variance), and then any `pairs`.

    Each foot comes twice, with opposite probes.
    """

    def __init__(self, shots: NoisyShots, pairs: Sequence[Item]) -> None:
        self.shots, self.frames = shots, evenly(shots.frames)
        self.pairs = NoisyImages(pairs, shots.channels, (0, 0), shots.bit_depth) if pairs else None

    def __len__(self) -> int:
        return 2 * len(self.frames) + len(self.pairs or ())

    def describe(self) -> str:
        pairs = f", and {counted(len(self.pairs), 'clean image')} for PSNR" if self.pairs else ""
        return f"the held-out foot of {counted(len(self.frames), 'image')}{pairs}"

    def source(self, index: int) -> str:
        beyond = index - 2 * len(self.frames)
        return self.pairs.source(beyond) if self.pairs and beyond >= 0 else str(self.frames[index // 2])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        if self.pairs and (beyond := index - 2 * len(self.frames)) >= 0:
            return self.pairs.sample(beyond, rng)
        picture, noise = self.shots.picture(frame := self.frames[index // 2]), self.shots.noise(frame)
        height, width, _ = picture.pixels.shape
        foot = picture.pixels[-foot_of(height) :, max(width - _WIDEST_STRIP, 0) // 2 :][:, :_WIDEST_STRIP]
        noisy = attrs.evolve(picture, pixels=foot).to_float(self.shots.colours).transpose(2, 0, 1)
        gain = noise.gain_at(noisy)
        probe = noise.draw(gain, np.random.default_rng(index // 2)) * np.float32(PROBE * (-1) ** index)
        noisy, probe = (x.repeat(self.shots.channels // len(x), 0) for x in (noisy, probe))
        return noisy + probe, probe, np.array([noise.variance.mean() * gain.mean()], np.float32)


def amplified(title: str, planes: Floats, deviation: float) -> Panel:
    """Small values (C, H, W) around 0, made visible around grey."""
    times = 0.12 / max(deviation, 1e-7)
    return Panel(f"{title}, x{times:.0f}", 0.5 + times * planes.transpose(1, 2, 0))


@cache
def _with_made_noise(frame: Frame) -> Picture:
    values = read_picture(frame).to_float()
    white = np.random.default_rng(values.shape).standard_normal(values.shape, np.float32)
    return Picture(values + 0.1 * cv2.GaussianBlur(white, (3, 3), 0.6).reshape(values.shape))
