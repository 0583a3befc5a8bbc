"""Samples for denoising: real pairs, or clean images with Gaussian noise that is neither clipped nor rounded."""

from collections.abc import Sequence
from typing import Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment, LabelledPicture, augmented_alike
from stepcell.datasets.denoising.clean_images import Item, RealPair, Repeat, clean_of
from stepcell.datasets.imaging.cache import CACHE_BYTES, ImageCache
from stepcell.datasets.imaging.images import Frame, Picture, file_of, find_faults, image_size, read_picture
from stepcell.datasets.paired.clips import mismatch
from stepcell.runtime.errors import counted
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Audit, Facts, Sample, Sampler, Samples

SCALES = (1.0, 0.9, 0.8, 0.7)
MAX_PER_IMAGE, MAX_PER_EPOCH = 1024, 1 << 24  # patches

Floats = NDArray[np.float32]


class _NoisySamples(Samples):
    """Samples of (noisy, clean), each (C, H, W), where 1 is white."""

    def __init__(
        self, files: Sequence[Item], channels: int, sigmas: tuple[float, float], bit_depth: int | None = None
    ) -> None:
        self.files, self.channels, self.sigmas, self.bit_depth = files, channels, sigmas, bit_depth
        self.sizes = np.array([image_size(clean_of(file)) for file in files])
        self.pairs = [file for file in files if isinstance(file, RealPair)]

    def describe(self) -> str:
        return f"{counted(len(self.files), 'pair' if self.pairs else 'image')}, {self.describe_noise()}"

    def describe_noise(self) -> str:
        """The kind of noise, in words."""
        low, high = self.sigmas
        gaussian = f"sigma {low:g}" if low == high else f"sigma {low:g} to {high:g}"
        if not self.pairs:
            return gaussian
        if isinstance(self.pairs[0], Repeat):
            return "real noise, against a second noisy shot"
        return "real noise" if len(self.pairs) == len(self.files) else f"real noise and {gaussian}"

    def facts(self) -> Facts:
        return {"real_noise": True} if self.pairs else {}

    def audit(self) -> Audit:
        by_area = self.sizes[np.argsort(self.sizes.prod(1))]
        sizes = " to ".join(dict.fromkeys(f"{width}x{height}" for height, width in by_area[[0, -1]]))
        clean = list(dict.fromkeys(map(clean_of, self.files)))
        faults = list(find_faults(clean + [pair.noisy for pair in self.pairs], self.bit_depth).values())
        counts: dict[str, int | str] = {"images": len(clean), "sizes": sizes}
        if self.pairs:
            counts["noisy shots"] = len(self.pairs)
        warnings = [] if faults else map(self._pair_warning, self.pairs)
        return Audit(counts, list(filter(None, warnings)), faults, list(dict.fromkeys(map(file_of, clean))))

    def draw(self, sample: Sample) -> FigureRow:
        return [Panel("noisy", sample[0].transpose(1, 2, 0)), Panel("clean", sample[1].transpose(1, 2, 0))]

    def _pair_warning(self, pair: RealPair) -> str | None:
        noisy, clean = self._read_whole(pair)
        return mismatch(noisy, clean, pair.noisy, pair.clean)

    def _read_whole(self, item: Item) -> list[Floats]:
        return [
            read_picture(frame, bit_depth=self.bit_depth).to_float(self.channels) for frame in _frames(item)
        ]

    def _with_noise(self, images: Sequence[Floats], rng: np.random.Generator) -> Sample:
        """A sample from (H, W, C) images: a real pair, or a clean image, which gets Gaussian noise."""
        *noisy, clean = (np.ascontiguousarray(image.transpose(2, 0, 1)) for image in images)
        if noisy:
            return noisy[0], clean
        deviation = np.float32(rng.uniform(*self.sigmas) / 255)
        return clean + deviation * rng.standard_normal(clean.shape, np.float32), clean


class NoisyImages(_NoisySamples):
    """Whole noisy images, for validation."""

    def __len__(self) -> int:
        return len(self.files)

    def source(self, index: int) -> str:
        return str(_frames(self.files[index])[0])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return self._with_noise(self._read_whole(self.files[index]), rng)


class NoisyPatches(_NoisySamples):
    """Training patches, each from a random place, at one of SCALES, with one of the eight flips and rotations.

    An epoch has as many as the paper's grid of windows `stride` apart, at all scales. Real pairs keep their
    size, since resizing would change their noise. `user_augment` gets each patch before noise is added.
    """

    def __init__(
        self,
        files: Sequence[Item],
        channels: int,
        sigmas: tuple[float, float],
        patch: int,
        stride: int,
        bit_depth: int | None = None,
        user_augment: Augment | None = None,
    ) -> None:
        super().__init__(files, channels, sigmas, bit_depth)
        self.user_augment = user_augment
        self.patch, self.scales = patch, SCALES[:1] if self.pairs else SCALES
        scaled = (self.sizes[:, None] * np.array(self.scales)[:, None]).astype(np.int64)
        windows = np.maximum((scaled - patch) // stride + 1, 0).prod(2).sum(1)
        counts = np.maximum(np.minimum(windows, min(MAX_PER_IMAGE, MAX_PER_EPOCH // len(files))), 1)
        self.starts = np.r_[0, np.cumsum(counts)]
        self._cache = ImageCache(CACHE_BYTES)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def source(self, index: int) -> str:
        return str(_frames(self._item(index))[0])

    def audit(self) -> Audit:
        audit, small = super().audit(), np.flatnonzero(self.sizes.min(1) < self.patch)
        if not len(small):
            return audit
        note = f"{len(small)} images, such as {clean_of(self.files[small[0]])}, are mirrored to fill a patch."
        return attrs.evolve(audit, warnings=[*audit.warnings, note])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        item = self._item(index)
        images = [self._pixels(frame) for frame in _frames(item)]
        if isinstance(item, Repeat) and rng.integers(2):
            images.reverse()
        size = images[0].shape[:2]
        side = min(round(self.patch / self.scales[rng.integers(len(self.scales))]), *size)
        top, left = (rng.integers(length - side + 1) for length in size)
        patches = [self._patch(pixels[top : top + side, left : left + side]) for pixels in images]
        if self.user_augment is not None:
            changed = augmented_alike([*map(LabelledPicture, patches)], self.user_augment, rng)
            patches = [patch.picture for patch in changed]
        turn = int(rng.integers(8))
        return self._with_noise(
            [np.rot90(patch[::-1] if turn >= 4 else patch, turn) for patch in patches], rng
        )

    def _item(self, index: int) -> Item:
        return self.files[int(np.searchsorted(self.starts, index, side="right")) - 1]

    def _pixels(self, frame: Frame) -> NDArray[Any]:
        """An image's pixels, mirrored where it is smaller than a patch."""
        pixels = self._cache.read(frame, self.bit_depth).pixels
        if min(pixels.shape[:2]) >= self.patch:
            return pixels
        short = [(0, max(self.patch - length, 0)) for length in pixels.shape[:2]]
        return np.pad(pixels, [*short, (0, 0)], "symmetric")

    def _patch(self, pixels: NDArray[Any]) -> Floats:
        values = Picture(pixels, bit_depth=self.bit_depth).to_float(self.channels)
        if len(values) == self.patch:
            return values
        resized = cv2.resize(values, (self.patch, self.patch), interpolation=cv2.INTER_CUBIC)
        return np.atleast_3d(resized).clip(0, 1)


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
        cache_pixels = CACHE_BYTES // (16 if self.patches.pairs else 8)  # in pixels; 16-bit RGB fits
        groups[images] = np.cumsum(self.patches.sizes.prod(1)[images]) // cache_pixels
        shuffled = rng.permutation(len(self))
        return shuffled[np.argsort(np.repeat(groups, np.diff(self.patches.starts))[shuffled], kind="stable")]


def _frames(item: Item) -> tuple[Frame, ...]:
    """The noisy shot, if there is one, and the clean image."""
    return (item.noisy, item.clean) if isinstance(item, RealPair) else (item,)
