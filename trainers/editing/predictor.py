"""Restoring whole images and clips, in tiles of space and time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import shown
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.inputs import ImageLike
from stepcell.metrics.fidelity import Fidelity
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.prediction.budget import Shape, Tiling, blended_cut
from stepcell.trainers.prediction.depth import ANY_DEPTH
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.restoring import RestoringPredictor, finished, middle, planes_of

SHOWN_SIDE = 160  # of the middle that `samples.png` shows; in a whole image the differences would vanish
TILE = 256  # of an export, and of tiles that change nothing


def plain_answer(config: EditingConfig) -> tuple[str, Callable[[Floats], Floats]]:
    """The baseline's name, and how it comes from one input (C, H, W)."""
    return job_of(config).plain_answer()


def protocol(config: EditingConfig) -> Fidelity:
    """The papers' protocol for the job, unless the settings ask for another."""
    enlarges = config.zoom > 1
    y_only = config.score_on == "y" if config.score_on else enlarges or config.colours == 1
    border = config.zoom * enlarges if config.border is None else config.border
    return Fidelity(rounded=True, y_only=y_only, border=border)


class EditingPredictor(RestoringPredictor):
    """For video and interpolation, a list of pictures is one clip.

    For inpainting a picture may be `given` the file of its mask.
    """

    config: EditingConfig
    side_inputs = ("holes",)

    def __init__(self, network: nn.Cell, config: EditingConfig, least_bits: int | None = ANY_DEPTH) -> None:
        cut = blended_cut(config.tile or TILE, config.zoom)
        super().__init__(network, Tiling.of(network, cut, bool(config.tile)), least_bits)
        self.config, self.job = config, job_of(config)
        self.factor = config.factor if config.job == "interpolate" else 1

    def row_shape(self, frames: int) -> Shape:
        *clip, channels = self.job.shapes()[0][:-2]
        return (min(frames, self.config.tile_frames), channels) if clip else (channels,)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (np.stack([self.job.restore(self, given) for given in batch[0]]),)

    def draw(self, sample: Sample, prediction: Any) -> Row:
        given, target, output = (x[len(x) // 2] if x.ndim == 4 else x for x in (*sample[:2], prediction))
        name, plain = self.job.plain_answer()
        return [
            Panel(title, shown(middle(image, SHOWN_SIDE)))
            for title, image in ((name, plain(given)), ("model", output), ("target", target))
        ]

    def example(self, sample: Sample) -> Sample:
        return (self.one_tile(sample[0], *[self.config.tile_frames] * (sample[0].ndim - 3)),)

    def describe(self) -> dict[str, Any]:
        config = self.config
        luma = "Y = (16 + 65.481 R + 128.553 G + 24.966 B) / 255 or a grey image, all from 0 to 1"
        return {
            "job": config.job,
            "scale": config.zoom,
            "layout": f"N{self.job.axes}",
            "preprocessing": (luma if config.colours == 1 else "RGB from 0 to 1") + self.job.more_channels,
            "output": self.job.output,
        }

    def item(self, image: ImageLike) -> Item:
        return attrs.evolve(super().item(image), given=self.job.side_file())

    def returned(self, image: ImageLike, item: Item, answer: Picture) -> Any:
        """Floats that came in between black and white stay there, as bytes do."""
        given = item.picture.pixels
        if given.dtype.kind == "f" and given.min() >= 0 and given.max() <= 1:
            answer = attrs.evolve(answer, pixels=answer.pixels.clip(0, 1))
        return super().returned(image, item, answer)

    def with_side_files(self, inputs: list[Input], root: Path) -> list[Input]:
        return self.job.with_side_files(inputs, root)

    def sequences(self, images: list[Input]) -> list[list[Input]]:
        return self.job.sequences(images)

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        return self.job.answers(
            self, map(self.admitted, self._as_clip(items) if self.job.takes_clips else items)
        )

    def network_input(self, item: Item) -> Floats:
        if min(item.picture.pixels.shape[:2]) < 2:
            raise InputError(f"{item.name}: must have at least 2 pixels a side.")
        values = degradations.to_channels(planes_of(item.picture), self.config.colours)
        return self.job.network_input(item, values)[None]

    def restored(self, item: Item, output: Floats) -> Picture:
        """A luma network's chroma is that of the plain answer."""
        picture, [planes] = item.picture, output
        if picture.pixels.shape[2] > len(planes):
            colour = self.job.plain_answer()[1](self.job.network_input(item, planes_of(picture)))
            planes = degradations.with_luma(colour, planes)
        return finished(self.job.original(item), planes)

    def _as_clip(self, items: Iterable[Item]) -> Iterator[Item]:
        """The frames of a Python call get one depth here. Those of files, which have a `place`, have it already."""
        items = iter(items)
        for item in items:
            yield from self.at_one_depth([item, *items]) if item.place is None else [item]
