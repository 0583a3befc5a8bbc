"""Denoising whole images, of any size and depth."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture, lossless_suffix, read_picture, write_picture
from stepcell.datasets.imaging.outputs import plan_outputs
from stepcell.datasets.imaging.tiling import Array, Cut, run_tiled
from stepcell.metrics.fidelity import psnr
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.denoising import DenoisingConfig

log = logging.getLogger(__name__)

SHOWN_SIDE = 256  # of the middle that `samples.png` shows: shrinking a whole image would average its noise


class DenoisingPredictor(Predictor):
    """Tiles overlap by all that the network sees, so the result is that of the whole image."""

    def __init__(self, network: nn.Cell, config: DenoisingConfig) -> None:
        super().__init__(network, batch_size=1)
        self.config = config
        self.cuts = [Cut(axis, config.tile, margin=config.net.depth) for axis in (-2, -1)]

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (self._in_tiles(batch[0]),)

    def draw(self, sample: Sample, prediction: Any) -> Row:
        noisy, clean = sample
        top, left = (max(side - SHOWN_SIDE, 0) // 2 for side in clean.shape[1:])
        images = {
            f"noisy, {psnr(noisy, clean):.2f} dB": noisy,
            f"denoised, {psnr(prediction.clip(0, 1), clean):.2f} dB": prediction,
            "clean": clean,
        }
        return [
            Panel(title, image[:, top : top + SHOWN_SIDE, left : left + SHOWN_SIDE].transpose(1, 2, 0))
            for title, image in images.items()
        ]

    def example(self, sample: Sample) -> Sample:
        """One tile, so that `--tile` sets the exported size."""
        tile = self.config.tile
        part = sample[0][None, :, :tile, :tile]
        return (np.pad(part, [(0, 0), (0, 0), *((0, tile - side) for side in part.shape[2:])], "symmetric"),)

    def describe(self) -> dict[str, Any]:
        config = self.config
        return {
            "layout": "NCHW",
            "preprocessing": f"{'RGB' if config.channels == 3 else 'grey'} from 0 to 1",
            "output": "the clean image in the input's range, not clipped",
            "sigma": [0, config.max_sigma] if config.blind else config.sigma,
            "tile_margin": config.net.depth,
        }

    def predict(self, source: Path, out: Path) -> list[Path]:
        written = []
        for file, place in plan_outputs(source, out, self.config.skip_bad).items():
            picture = read_picture(file)
            if picture.pixels.shape[2] < self.config.channels:
                log.warning("%s is grey: a model trained with --channels 1 would denoise it better.", file)
            written.append(place.with_name(place.name + lossless_suffix(picture)))
            write_picture(written[-1], self._restore(picture))
        return written

    def __call__(self, image: NDArray[Any]) -> NDArray[Any]:
        """Denoise (H, W), (H, W, 1) or (H, W, 3) of uint8, uint16, or floats where 1 is white."""
        pixels = np.atleast_3d(image)
        known = pixels.dtype.kind == "f" or pixels.dtype in (np.uint8, np.uint16)
        if not known or pixels.shape[2:] not in ((1,), (3,)):
            raise InputError(
                f"Give (H, W) or (H, W, 3) of uint8, uint16 or floats, not {image.shape} of {image.dtype}."
            )
        return self._restore(Picture(pixels)).pixels.reshape(image.shape)

    def _restore(self, picture: Picture) -> Picture:
        """The picture keeps its own channels: a grey model takes the colours one at a time."""
        own, models = picture.pixels.shape[2], self.config.channels
        planes = picture.to_float(max(own, models)).transpose(2, 0, 1)
        for start in range(0, len(planes), models):
            planes[start : start + models] = self._in_tiles(planes[None, start : start + models])[0]
        return picture.with_values(
            (planes.mean(0, keepdims=True) if own < models else planes).transpose(1, 2, 0)
        )

    def _in_tiles(self, images: Array) -> Array:
        return run_tiled(lambda tile: self.forward(tile)[0], images, self.cuts)
