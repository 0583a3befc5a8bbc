"""Samples for denoising: clean images, with Gaussian noise that is neither clipped nor rounded."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture, find_faults, image_size, read_picture
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.samples import Audit, Sample, Sampler, Samples

SCALES = (1.0, 0.9, 0.8, 0.7)
CACHE_BYTES = 1 << 30  # of decoded training images, in each loading process
MOST_PER_IMAGE, MOST_PER_EPOCH = 1024, 1 << 24  # patches


class _Noisy(Samples):
    """(noisy, clean), each (C, H, W), where 1 is white."""

    def __init__(self, files: Sequence[Path], channels: int, sigmas: tuple[float, float]) -> None:
        self.files, self.channels, self.sigmas = files, channels, sigmas
        self.sizes = np.array([image_size(file) for file in files])

    def describe(self) -> str:
        low, high = self.sigmas
        count = f"{len(self.files):,} image{'s' * (len(self.files) != 1)}"
        return f"{count}, sigma {high:g}" if low == high else f"{count}, sigma {low:g} to {high:g}"

    def audit(self) -> Audit:
        by_area = self.sizes[np.argsort(self.sizes.prod(1))]
        sizes = " to ".join(dict.fromkeys(f"{width}x{height}" for height, width in by_area[[0, -1]]))
        faults = list(find_faults(self.files).values())
        return Audit({"images": len(self.files), "sizes": sizes}, errors=faults, files=self.files)

    def draw(self, sample: Sample) -> Row:
        return [Panel("noisy", sample[0].transpose(1, 2, 0)), Panel("clean", sample[1].transpose(1, 2, 0))]

    def _with_noise(self, image: NDArray[np.float32], rng: np.random.Generator) -> Sample:
        clean = np.ascontiguousarray(image.transpose(2, 0, 1))
        deviation = np.float32(rng.uniform(*self.sigmas) / 255)
        return clean + deviation * rng.standard_normal(clean.shape, np.float32), clean


class NoisyImages(_Noisy):
    """Whole images, to score."""

    def __len__(self) -> int:
        return len(self.files)

    def source(self, index: int) -> str:
        return str(self.files[index])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return self._with_noise(read_picture(self.files[index]).to_float(self.channels), rng)


class NoisyPatches(_Noisy):
    """Patches cut on the fly: any place, one of SCALES, and one of the eight flips and turns.

    An epoch has as many as the paper's grid of windows `stride` apart, at all scales.
    """

    def __init__(
        self, files: Sequence[Path], channels: int, sigmas: tuple[float, float], patch: int, stride: int
    ) -> None:
        super().__init__(files, channels, sigmas)
        self.patch = patch
        scaled = (self.sizes[:, None] * np.array(SCALES)[:, None]).astype(np.int64)
        windows = np.maximum((scaled - patch) // stride + 1, 0).prod(2).sum(1)
        counts = np.maximum(np.minimum(windows, min(MOST_PER_IMAGE, MOST_PER_EPOCH // len(files))), 1)
        self.starts = np.r_[0, np.cumsum(counts)]
        self._cache: OrderedDict[int, NDArray[np.generic]] = OrderedDict()
        self._cached_bytes = 0

    def __len__(self) -> int:
        return int(self.starts[-1])

    def source(self, index: int) -> str:
        return str(self.files[self._image(index)])

    def audit(self) -> Audit:
        small = np.flatnonzero(self.sizes.min(1) < self.patch)
        notes = [
            f"{len(small)} images, such as {self.files[at]}, are mirrored to fill a patch."
            for at in small[:1]
        ]
        return attrs.evolve(super().audit(), warnings=notes)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        pixels = self._pixels(self._image(index))
        side = min(round(self.patch / SCALES[rng.integers(len(SCALES))]), *pixels.shape[:2])
        top, left = (rng.integers(length - side + 1) for length in pixels.shape[:2])
        patch = Picture(pixels[top : top + side, left : left + side]).to_float(self.channels)
        if side != self.patch:
            resized = cv2.resize(patch, (self.patch, self.patch), interpolation=cv2.INTER_CUBIC)
            patch = np.atleast_3d(resized).clip(0, 1)
        turn = int(rng.integers(8))
        return self._with_noise(np.rot90(patch[::-1] if turn >= 4 else patch, turn), rng)

    def _image(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def _pixels(self, image: int) -> NDArray[np.generic]:
        """At least a patch in size, from a cache that drops what was read first."""
        if (pixels := self._cache.get(image)) is None:
            pixels = read_picture(self.files[image]).pixels
            short = [(0, max(self.patch - length, 0)) for length in pixels.shape[:2]]
            self._cache[image] = pixels = np.pad(pixels, [*short, (0, 0)], "symmetric")
            self._cached_bytes += pixels.nbytes
            while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return pixels


@attrs.frozen
class PatchOrder(Sampler):
    """Every patch once, shuffled within random groups of images that fit the cache together.

    A set that fits is simply shuffled. A larger one is decoded once an epoch, not once a patch.
    """

    patches: NoisyPatches

    def __len__(self) -> int:
        return len(self.patches)

    def order(self, rng: np.random.Generator) -> NDArray[np.int64]:
        images = rng.permutation(len(self.patches.files))
        groups = np.empty_like(images)
        groups[images] = np.cumsum(self.patches.sizes.prod(1)[images]) // (
            CACHE_BYTES // 8
        )  # 16-bit RGB fits
        shuffled = rng.permutation(len(self))
        return shuffled[np.argsort(np.repeat(groups, np.diff(self.patches.starts))[shuffled], kind="stable")]
