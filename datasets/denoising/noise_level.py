"""A picture's noise, from the picture alone: its level at each brightness, and how it correlates between neighbours."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import attrs
import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from stepcell.datasets.imaging.images import Frame, Picture, read_picture
from stepcell.runtime.errors import InputError

Floats = NDArray[np.float32]

SIDE = 16  # of the blocks that are measured
OPPONENTS = {1: np.ones((1, 1), np.float32), 3: fft.dct(np.eye(3, dtype=np.float32), axis=0, norm="ortho")}
"""By the count of channels, the rotation to brightness and two differences of colour, whose noises are unrelated."""

BLOCKS, _LEAST_BLOCKS = 2048, 24
_BANDS = (
    np.array([4, 8, 12, 16, 20, 22, 23]) / 24
)  # of brightness. What shines in a micrograph is a small part.
_FLAT = 1.4  # A flat block has at most this times the energy of the flattest few.
_LEAST_LINES = 0.05  # the share of the variance that rows or columns must have in common
_VISIBLE, _EVEN = 2.5, 0.12  # the sigma and the flat share of plain noise
_SMEARED = 0.4  # the correlation from which DnCNN takes noise for detail
_SOFT = 6 / 255  # the difference of neighbours up to which a picture has little detail to lose
_FAINTEST = 1e-14  # variance, where 1 is white
_WINDOW = np.sin(np.pi * (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE) * np.float32(2 / SIDE) ** 0.5
_OVERLAP = fft.ifft(np.abs(fft.fft(_WINDOW)) ** 2).real  # of the window with itself, at each distance


@attrs.frozen(eq=False, slots=False)
class Noise:
    """Arrays have a row for each opponent colour. Values are in units of white."""

    covariance: Floats
    """(C, SIDE, SIDE) at a gain of 1, for pixels so many rows and columns apart, modulo SIDE. Without `lines`."""
    lines: Floats
    """(C, 2): the variance that all pixels of a row share, and all of a column."""
    brightness: Floats
    gains: Floats
    """The factor on the variance at each `brightness`. Its mean over the picture is 1."""
    flat_share: float
    """Of the picture, in which there is nothing but this noise."""
    roughness: float
    """The mean squared difference of neighbours in the whole picture, with its edges and texture."""

    @property
    def variance(self) -> Floats:
        return np.maximum(self.covariance[:, 0, 0] + self.lines.sum(1), _FAINTEST)

    @property
    def sigma(self) -> float:
        """The deviation in each of the picture's channels, in grey levels of 255."""
        return float(255 * np.sqrt(self.variance.mean()))

    @property
    def correlation(self) -> float:
        """Of direct neighbours."""
        near = self.covariance[:, 0, 1] + self.covariance[:, 1, 0] + self.lines.sum(1)
        return float(near.sum() / 2 / self.variance.sum())

    @property
    def is_smeared(self) -> bool:
        """Whether it is a camera's, and not white. Texture alone seldom correlates in every colour."""
        own = (self.covariance[:, 0, 1] + self.covariance[:, 1, 0]) / 2 / self.variance
        return self.correlation >= _SMEARED and (len(own) == 1 or bool(own[1:].max() >= _SMEARED))

    @property
    def suits_a_camera_model(self) -> bool:
        """Whether it is smeared, and either plain, or a third of the fine detail, or in a soft picture.

        The flat parts of a clean, sharp photograph are smeared too, and such a model would blur the rest.
        """
        own = 2 * self.variance.mean() * (1 - self.correlation)
        return self.is_smeared and (self.is_plain or bool(self.roughness < max(3 * own, _SOFT**2)))

    @property
    def is_plain(self) -> bool:
        """Whether it is noise beyond doubt. Texture can look alike, but is not so even over much of a picture."""
        return self.sigma >= _VISIBLE and self.flat_share >= _EVEN

    def gain_at(self, planes: Floats) -> Floats:
        """(H, W) for a part (C, H, W) of the picture."""
        return np.interp(cv2.blur(planes.mean(0), (5, 5)), self.brightness, self.gains).astype(np.float32)

    def draw(self, gain: Floats, rng: np.random.Generator) -> Floats:
        """Fresh noise (C, H, W) of this kind, in the picture's own channels."""
        (height, width), half = gain.shape, SIDE // 2
        white = rng.standard_normal((len(self._filters), height + SIDE, width + SIDE), np.float32)
        planes = np.stack([cv2.filter2D(x, -1, taps) for x, taps in zip(white, self._filters, strict=True)])
        planes = planes[:, half:-half, half:-half]
        for shape, variance in zip(((height, 1), (1, width)), self.lines.T, strict=True):
            planes += (
                rng.standard_normal((len(planes), *shape), np.float32) * np.sqrt(variance)[:, None, None]
            )
        return np.asarray(np.tensordot(OPPONENTS[len(planes)].T, planes, 1) * np.sqrt(gain), np.float32)

    @cached_property
    def _filters(self) -> Floats:
        amplitudes = np.sqrt(fft.fft2(self.covariance).real.clip(0))
        return np.asarray(fft.fftshift(fft.ifft2(amplitudes).real, (1, 2)), np.float32)


def measure_noise(picture: Picture, channels: int | None = None, count: int = BLOCKS) -> Noise | None:
    """The noise of the flattest of about `count` blocks. None if too little of the picture can tell."""
    if (blocks := _blocks(picture, channels, count)) is None:
        return None
    means = blocks.mean((1, 2, 3))
    blocks = _without_slopes(
        (OPPONENTS[blocks.shape[1]] @ blocks.reshape(*blocks.shape[:2], -1)).reshape(blocks.shape)
    )
    roughness = float(np.mean([_mean_squares(np.diff(blocks, axis=axis)) for axis in (2, 3)]))
    brightness, gains = _gain_curve(means, blocks)
    blocks /= np.sqrt(np.interp(means, brightness, gains), dtype=np.float32)[:, None, None, None]
    energy = _mean_squares(blocks)
    flat = blocks[energy <= _FLAT * np.quantile(energy, 0.03)]
    power = np.abs(fft.rfft2(flat * np.outer(_WINDOW, _WINDOW))) ** 2
    covariance = fft.irfft2(np.minimum(power.mean(0), np.median(power, 0) / np.log(2)))
    lines = np.stack([_take_lines(covariance), _take_lines(covariance.swapaxes(1, 2))], 1)
    return Noise(
        covariance.astype(np.float32),
        lines.astype(np.float32),
        brightness,
        gains,
        len(flat) / len(blocks),
        roughness,
    )


def evenly(frames: Sequence[Frame], count: int = 16) -> list[Frame]:
    """Those that are measured in place of all: at most `count`, from the first to the last."""
    return [frames[index] for index in np.unique(np.linspace(0, len(frames) - 1, count).astype(int))]


def plain_noise(frames: Sequence[Frame], bit_depth: int | None) -> float | None:
    """The usual sigma of pictures that are plainly noisy, and None for others."""
    noises = []
    for frame in evenly(frames):
        with suppress(InputError):  # A bad file is named by whatever needs its pixels.
            noises.append(measure_noise(read_picture(frame, bit_depth=bit_depth)))
    sigmas = [noise.sigma for noise in noises if noise and noise.is_plain]
    return float(np.median(sigmas)) if 2 * len(sigmas) > len(noises) else None


def _blocks(picture: Picture, channels: int | None, count: int) -> Floats | None:
    """(N, C, SIDE, SIDE) from all over the picture, but not where it is transparent, clipped or blank."""
    height, width, colours = picture.pixels.shape
    if min(height, width) < SIDE:
        return None
    step = max(int((height * width / count) ** 0.5), 4)
    values = picture.stacked()
    blocks = sliding_window_view(values, (SIDE, SIDE, values.shape[2]))[::step, ::step]
    blocks = np.ascontiguousarray(np.moveaxis(blocks[:, :, 0], 4, 2)).reshape(
        -1, values.shape[2], SIDE * SIDE
    )
    if picture.alpha is not None:
        blocks = blocks[blocks[:, colours].all(1), :colours]
    blank = (blocks == blocks[:, :, :1]).all(1).sum(1, np.uint16) > 0.9 * SIDE**2
    clipped = ((blocks == 0) | (blocks == picture.white)).sum((1, 2), np.uint16) > 0.5 * colours * SIDE**2
    if len(blocks := blocks[~(blank | clipped)]) < _LEAST_BLOCKS:
        return None
    # As a picture whose rows are the blocks. Its floats keep their order in memory.
    floats = Picture(blocks.swapaxes(1, 2), bit_depth=picture.bit_depth).to_float(channels)
    return floats.swapaxes(1, 2).reshape(len(blocks), -1, SIDE, SIDE)


def _gain_curve(means: Floats, blocks: Floats) -> tuple[Floats, Floats]:
    """The noise's relative variance at some brightnesses, by the calmest blocks of each band."""
    # The finest differences hold the least of the scene.
    finest = _mean_squares(np.diff(np.diff(blocks, axis=2), axis=3))
    bands = np.split(np.argsort(means, kind="stable"), (_BANDS * len(means)).round().astype(int))
    calmest = [band[np.argsort(finest[band], kind="stable")[: len(band) // 5 + 1]] for band in bands]
    brightness = np.array([means[chosen].mean() for chosen in calmest])
    gains = np.array([finest[chosen].mean() for chosen in calmest]).clip(_FAINTEST)
    # A band may be all texture. Photon noise grows in proportion to the light, and none grows faster.
    steps = np.diff(brightness).clip(1e-7)
    slope = max(np.median(np.diff(gains) / steps), 0)
    for band in range(len(gains) // 2, len(gains)):
        gains[band] = min(gains[band], 1.2 * (gains[band - 1] + slope * steps[band - 1]))
    gains[1:-1] = np.minimum(gains[1:-1], 1.2 * np.maximum(gains[:-2], gains[2:]))
    slope = np.clip((gains[-1] - gains[-3]) / steps[-2:].sum(), 0, slope)
    beyond = max(1, brightness[-1])
    brightness, gains = np.r_[brightness, brightness[-1] + beyond], np.r_[gains, gains[-1] + slope * beyond]
    return brightness.astype(np.float32), (gains / np.interp(means, brightness, gains).mean()).astype(
        np.float32
    )


def _mean_squares(blocks: Floats) -> Floats:
    rows = blocks.reshape(len(blocks), -1)
    return np.asarray(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def _without_slopes(blocks: Floats) -> Floats:
    ramp = np.linspace(-1, 1, SIDE, dtype=np.float32)
    planes = np.stack(np.broadcast_arrays(np.float32(1), ramp, ramp[:, None])).reshape(3, -1)
    planes = planes / np.linalg.norm(planes, axis=1, keepdims=True)
    rows = blocks.reshape(-1, SIDE * SIDE)
    return np.asarray(rows - rows @ planes.T @ planes).reshape(blocks.shape)


def _take_lines(covariance: Floats) -> Floats:
    """Remove from `covariance` what far pixels share only if they lie in one row, and return it."""
    far = np.s_[5 : SIDE // 2 + 1]
    shared = ((covariance[:, 0, far] - covariance[:, 1:4, far].mean(1)) / _OVERLAP[far]).mean(1)
    shared *= shared > _LEAST_LINES * covariance[:, 0, 0]
    covariance[:, 0] -= shared[:, None] * _OVERLAP
    return np.asarray(shared)


def is_grey(picture: Picture) -> bool:
    """Whether it has no colour, though it may be stored as RGB."""
    # A few pixels settle it for nearly every picture in colour.
    samples = picture.pixels[::16, ::16], picture.pixels
    return all((pixels[..., 1:] == pixels[..., :1]).all() for pixels in samples)


def with_chroma_noise(planes: Floats, sigma: float) -> Floats:
    """Three equal planes with noise of `sigma`, given seeded colour noise that leaves their mean as it is.

    A colour denoiser takes noise that all channels share for detail. This makes it independent in each.
    """
    noise = np.random.default_rng(0).standard_normal(planes.shape, np.float32)
    return np.asarray(planes + (noise - noise.mean(0)) * np.float32(3**0.5 * sigma / 255))
