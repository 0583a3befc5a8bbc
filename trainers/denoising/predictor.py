"""Denoising whole images, of any size and depth."""

from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.denoising.noise_level import (
    BLOCKS,
    Noise,
    evenly,
    is_grey,
    measure_noise,
    with_chroma_noise,
)
from stepcell.datasets.denoising.noisy_only import amplified
from stepcell.datasets.imaging.images import Picture, pages, read_picture
from stepcell.datasets.imaging.tiling import Array, middle
from stepcell.datasets.imaging.transparency import planes_of
from stepcell.metrics.fidelity import psnr
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Sample
from stepcell.trainers.denoising.config import DenoisingConfig
from stepcell.trainers.prediction.depth import ALL_BITS, ANY_DEPTH, BitDepth
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor
from stepcell.trainers.prediction.tiling import Tiling

SHOWN_SIDE = 256  # of the middle that `samples.png` shows: shrinking a whole image would average its noise
TILE = 512  # of an export, and the least limit on tiles that change nothing
_FRAMES_MEASURED = 5
_FEW_BLOCKS, _ROUGHNESS = 192, 1.15  # and the factor by which their noise may be off


class DenoisingPredictor(PicturePredictor[None]):
    """Tiles overlap by all that DnCNN sees, so the result is that of the whole image."""

    config: DenoisingConfig
    tiling: Tiling

    def __init__(
        self,
        network: nn.Cell,
        config: DenoisingConfig,
        real_noise: bool = False,
        least_bits: int | None = ANY_DEPTH,
    ) -> None:
        """A model of `real_noise` learnt from a camera's own, so `config.sigma` says nothing of it."""
        net, depth = (
            config.net,
            BitDepth(least_bits) if real_noise else _DepthByNoise(least_bits, config=config),
        )
        usual = max(TILE, 4 * net.margin)
        tiling = Tiling.of(network, config.tile, usual, net.margin, net.receptive_field, config.channels)
        super().__init__(network, config, tiling=tiling, depth=depth)
        self.real_noise = real_noise
        self._measured_last: tuple[Item | Input | None, int, Noise | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_measured_last": None}

    def prepare(self, image: NDArray[Any]) -> Sample:
        """From the network's own (C, H, W) floats."""
        return (np.asarray(image, np.float32),)

    def draw(self, sample: Sample, prediction: Any) -> FigureRow:
        if len(sample) == 3:
            return _without_clean_image(sample[0] - sample[1], prediction, sample[2][0] ** 0.5)
        noisy, clean = sample
        images = {
            f"noisy, {psnr(noisy, clean):.2f} dB": noisy,
            f"denoised, {psnr(prediction.clip(0, 1), clean):.2f} dB": prediction,
            "clean": clean,
        }
        removed = middle(noisy - prediction, SHOWN_SIDE)
        panels = [
            Panel(title, middle(image, SHOWN_SIDE).transpose(1, 2, 0)) for title, image in images.items()
        ]
        return [*panels, amplified("removed", removed, (noisy - clean).std())]

    def example(self, sample: Sample) -> Sample:
        return (self.tiling.example(sample[0]),)

    def describe(self) -> dict[str, Any]:
        config = self.config
        return {
            "layout": "NCHW",
            "preprocessing": f"{'RGB' if config.channels == 3 else 'grey'} from 0 to 1",
            "output": "the clean image in the input's range, not clipped",
            "sigma": [0, config.max_sigma] if config.blind else config.sigma,
            "tile_margin": self.tiling.tile.margin,
        }

    def samples(self, item: Item) -> list[Sample]:
        """A grey model takes the colours one at a time."""
        rows = self._rows(item.picture)
        if self.real_noise:
            return [(row,) for row in rows]
        self._compare_noise(item)
        if self._lacks_colour(item.picture) and (noise := self.noise_of(item)):
            return [(with_chroma_noise(rows[0], noise.sigma),)]
        return [(row,) for row in rows]

    def noise_of(self, item: Item, roughly: bool = False) -> Noise | None:
        """A video or a stack has one for all its frames. A picture's can be had `roughly` in a tenth of the time."""
        source, blocks = (
            (item, _FEW_BLOCKS if roughly else BLOCKS) if _is_still(item) else (item.input, BLOCKS)
        )
        if not (last := self._measured_last) or last[0] is not source or last[1] < blocks:
            last = source, blocks, _measured(item.picture, blocks) if _is_still(item) else _of_frames(item)
            self._measured_last = last
        return last[2]

    def result(self, item: Item, predictions: list[Array]) -> Array:
        output = predictions[0][None] if len(predictions) == 1 else np.stack(predictions)
        if self._lacks_colour(item.picture):
            output = output.mean(1, keepdims=True).repeat(3, 1)
        if self.config.strength < 1:
            noisy = self._rows(item.picture)
            output = noisy + np.float32(self.config.strength) * (output - noisy)
        return output.reshape(-1, *output.shape[2:])

    def _lacks_colour(self, picture: Picture) -> bool:
        """Whether a colour model is given a grey picture, which may be stored as RGB."""
        return self.config.channels == 3 and is_grey(picture)

    def _compare_noise(self, item: Item) -> None:
        """Warn if the model does not suit the noise. A rough measure clears most pictures."""
        rough = self.noise_of(item, roughly=True)
        if rough and not (rough.is_smeared or self._mismatch(item, rough, _ROUGHNESS)):
            return
        if (noise := self.noise_of(item)) and (mismatch := self._mismatch(item, noise)):
            self.warn_once(*mismatch)

    def _mismatch(self, item: Item, noise: Noise, slack: float = 1) -> tuple[str, str] | None:
        """A topic and a warning. The noise may be `slack` times stronger or weaker than was measured."""
        config, found = self.config, noise.sigma
        low, high = (0, config.max_sigma) if config.blind else (config.sigma, config.sigma)
        known = f"up to {high:g}" if config.blind else f"{high:g}"
        start = f"{item.name} has noise of about sigma {found:.0f}, and the model was trained for {known}"
        if noise.is_smeared and noise.is_plain:
            return "smeared", (
                f"{item.name} has noise that correlates by {noise.correlation:.2f} between neighbours, and the model "
                "was trained for white noise. For a camera's, take nbsn-sidd, or train --preset noisy_only."
            )
        if _is_too_strong(found * slack, config):
            return "strong", f"{start}, so noise will remain. Use a model for stronger noise."
        if found / slack < 0.7 * low and config.strength == 1:
            return "weak", f"{start}, so detail will be lost. Lower --strength, or use a blind model."
        return None

    def _rows(self, picture: Picture) -> Array:
        planes = planes_of(picture, max(picture.pixels.shape[2], self.config.channels))
        return planes.reshape(-1, self.config.channels, *planes.shape[1:])


@attrs.frozen
class _DepthByNoise(BitDepth):
    config: DenoisingConfig = attrs.field(kw_only=True)

    def to_read(self, found: int, first: Picture, name: str) -> int:
        """A dark picture is not spread out so far that its noise outgrows the model's, unless it reaches white."""
        bits = BitDepth.to_read(self, found, first, name)
        while bits < ALL_BITS:
            picture = attrs.evolve(first, bit_depth=bits)
            noise = None if picture.pixels.max() == picture.white else _measured(picture)
            if not (noise and _is_too_strong(noise.sigma, self.config)):
                break
            bits = min(bits + 2, ALL_BITS)
        return bits


def _without_clean_image(noisy: Array, denoised: Array, deviation: float) -> FigureRow:
    """A held-out strip is folded into rows, to fill a panel."""
    pieces = max(round((noisy.shape[2] / noisy.shape[1]) ** 0.5), 1)
    width = noisy.shape[2] // pieces * pieces
    noisy, denoised = (np.concatenate(np.split(x[..., :width], pieces, 2), 1) for x in (noisy, denoised))
    panels = [Panel(title, x.transpose(1, 2, 0)) for title, x in (("noisy", noisy), ("denoised", denoised))]
    return [*panels, amplified("removed", noisy - denoised, deviation)]


def _is_still(item: Item) -> bool:
    return item.input is None or item.input.kind == "image"


def _of_frames(item: Item) -> Noise | None:
    """The middle one by correlation, of a few frames of the item's file."""
    assert item.input is not None
    frames = evenly(pages(item.input.path), _FRAMES_MEASURED)
    pictures = (read_picture(frame, bit_depth=item.picture.bit_depth) for frame in frames)
    noises = sorted(filter(None, map(_measured, pictures)), key=lambda noise: noise.correlation)
    return noises[len(noises) // 2] if noises else None


def _measured(picture: Picture, blocks: int = BLOCKS) -> Noise | None:
    return measure_noise(picture, 1 if is_grey(picture) else None, blocks)


def _is_too_strong(sigma: float, config: DenoisingConfig) -> bool:
    """Fine texture is taken for noise, hence the few levels of slack."""
    return sigma > 1.15 * (config.max_sigma if config.blind else config.sigma) + 3
