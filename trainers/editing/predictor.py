"""Restoring whole images and clips, in tiles of space and time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import as_panel
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.tiling import middle
from stepcell.datasets.imaging.transparency import planes_of, with_planes
from stepcell.metrics.fidelity import Fidelity
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.deblocking import Deblocker
from stepcell.trainers.editing.jobs import ClipJob, in_range_of, job_of
from stepcell.trainers.editing.video import folders_as_clips, of_one_size
from stepcell.trainers.prediction.depth import ANY_DEPTH, BitDepth
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor
from stepcell.trainers.prediction.tiling import Tiling

SHOWN_SIDE = 160  # of the middle that `samples.png` shows; in a whole image the differences would vanish
TILE = 256  # of an export, and the least limit on tiles that change nothing


def protocol(config: EditingConfig) -> Fidelity:
    """The papers' protocol for the job, unless the settings ask for another."""
    enlarges = config.enlargement > 1
    y_only = config.score_on == "y" if config.score_on else enlarges or config.colours == 1
    border = (config.enlargement if enlarges else 0) if config.border is None else config.border
    return Fidelity(rounded=True, y_only=y_only, border=border)


class EditingPredictor(PicturePredictor[Path]):
    """For video and interpolation, a list of pictures is one clip.

    For inpainting a picture may be `given` the file of its mask.
    """

    config: EditingConfig
    tiling: Tiling
    side_inputs = ("holes",)

    def __init__(self, network: nn.Cell, config: EditingConfig, least_bits: int | None = ANY_DEPTH) -> None:
        self.job = job_of(config)
        *clip, channels = self.job.shapes()[0][:-2]
        tiling = Tiling.of(
            network, config.tile, TILE, channels=channels, frames=config.tile_frames if clip else None
        )
        super().__init__(network, config, tiling=tiling, depth=BitDepth(least_bits))
        self.factor = config.factor if config.job == "interpolate" else 1
        self._deblocked = Deblocker(config)

    def prepare(self, image: NDArray[Any]) -> Sample:
        """From the network's own floats."""
        return (np.asarray(image, np.float32),)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (self.job.restore(self, batch[0]),)

    def draw(self, sample: Sample, prediction: Any) -> FigureRow:
        given, target, output = (x[len(x) // 2] if x.ndim == 4 else x for x in (*sample[:2], prediction))
        name, plain = self.job.plain_answer()
        return [
            Panel(title, as_panel(middle(image, SHOWN_SIDE)))
            for title, image in ((name, plain(given)), ("model", output), ("target", target))
        ]

    def example(self, sample: Sample) -> Sample:
        return (self.tiling.example(sample[0]),)

    def describe(self) -> dict[str, Any]:
        config = self.config
        luma = "Y = (16 + 65.481 R + 128.553 G + 24.966 B) / 255 or a grey image, all from 0 to 1"
        return {
            "job": config.job,
            "scale": config.enlargement,
            "layout": f"N{self.job.axes}",
            "preprocessing": (luma if config.colours == 1 else "RGB from 0 to 1") + self.job.more_channels,
            "output": self.job.output,
        }

    def inputs(self, source: Path) -> list[Input[Path]]:
        return self.job.with_side_files(super().inputs(source), source if source.is_dir() else source.parent)

    def clips(self, images: list[Input[Path]]) -> list[list[Input[Path]]]:
        return folders_as_clips(images) if isinstance(self.job, ClipJob) else []

    def results(self, items: Iterable[Item[Path]]) -> Iterator[tuple[Item[Path], Any]]:
        if isinstance(self.job, ClipJob):
            return self.job.results(self, of_one_size(map(self.admitted, self._as_clip(items))))
        return super().results(items)

    def samples(self, item: Item[Path]) -> list[Sample]:
        if min(item.picture.pixels.shape[:2]) < 2:
            raise InputError(f"{item.name}: must have at least 2 pixels a side.")
        planes = planes_of(item.picture)
        planes = self._deblocked(item, planes) if self.config.deblock else planes
        values = degradations.to_channels(planes, self.config.colours)
        return [(self.job.network_input(item, values),)]

    def result(self, item: Item[Path], predictions: list[Floats]) -> Picture:
        """A luma network's chroma is that of the plain answer."""
        picture, [planes] = item.picture, predictions
        if picture.pixels.shape[2] > len(planes):
            colour = self.job.plain_answer()[1](self.job.network_input(item, planes_of(picture)))
            planes = degradations.with_luma(colour, planes)
        return with_planes(self.job.original(item), in_range_of(item, planes))

    def _as_clip(self, items: Iterable[Item[Path]]) -> Iterator[Item[Path]]:
        """The frames of a Python call get one depth here. Those of files have it already."""
        items = iter(items)
        for item in items:
            yield from self.depth.settled([item, *items]) if item.input is None else [item]
