"""Restoring whole images and clips, in tiles of space and time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
from stepcell.datasets.imaging.inputs import CHANNELS, ImageLike, require_unit_range
from stepcell.metrics.fidelity import Fidelity
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.editing import EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.restoring import (
    RestoringPredictor,
    blended_cut,
    finished,
    middle,
    planes_of,
)

SHOWN_SIDE = 160  # of the middle that `samples.png` shows; in a whole image the differences would vanish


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
    """Besides pictures it takes the network's own floats, (C, H, W) or (T, C, H, W), and gives the same kind.

    For inpainting a picture may be `given` the file of its mask.
    """

    config: EditingConfig
    side_inputs = ("holes",)

    def __init__(self, network: nn.Cell, config: EditingConfig) -> None:
        super().__init__(network, blended_cut(config.tile, config.zoom))
        self.config, self.job = config, job_of(config)
        self.factor = config.factor if config.job == "interpolate" else 1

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

    def __call__(self, image: ImageLike | Sequence[ImageLike]) -> Any:
        """For video, a list of pictures is one clip."""
        if isinstance(image, list | tuple) and image and all(map(self._is_planes, image)):
            is_frame = np.ndim(image[0]) < len(self.job.axes)
            return self(np.stack(image)) if is_frame else [self(planes) for planes in image]
        if not self._is_planes(image):
            return super().__call__(image)
        [(_, prediction)] = self.infer([self.prepare(self._checked(np.asarray(image)))])
        return prediction

    def item(self, image: ImageLike) -> Item:
        return attrs.evolve(super().item(image), given=self.job.side_file())

    def returned(self, image: ImageLike, item: Item, answer: Picture) -> Any:
        """Floats that came in between black and white stay there, as bytes do."""
        given = item.picture.pixels
        if given.dtype.kind == "f" and given.min() >= 0 and given.max() <= 1:
            answer = attrs.evolve(answer, pixels=answer.pixels.clip(0, 1))
        return super().returned(image, item, answer)

    def inputs(self, source: Path) -> list[Input]:
        return self.job.with_side_files(super().inputs(source), source if source.is_dir() else source.parent)

    def sequences(self, images: list[Input]) -> list[list[Input]]:
        return self.job.sequences(images)

    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        return self.job.answers(self, items)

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

    def _is_planes(self, image: Any) -> bool:
        """Whether this is an array with the channels first."""
        shape: Sequence[int] = getattr(image, "shape", ())
        if len(shape) != 3:
            return len(shape) == len(self.job.axes) and shape[1] in (1, 3)
        if shape[0] != self.job.shapes()[0][-3] or np.asarray(image).dtype.kind != "f":
            return False
        if shape[2] in CHANNELS:
            raise InputError(
                f"Floats of shape {tuple(shape)} could be (C, H, W) or (H, W, C). Give (H, W, C) as uint8 or uint16."
            )
        return True

    def _checked(self, planes: NDArray[Any]) -> NDArray[Any]:
        if planes.dtype.kind == "u" or planes.ndim < len(self.job.axes):
            raise InputError(
                f"Give a clip as floats (T, C, H, W) or as a list of pictures, not {planes.shape} of {planes.dtype}."
            )
        if min(planes.shape[-2:]) < 2:
            raise InputError("An image must have at least 2 pixels a side.")
        if planes.dtype.kind == "f":
            require_unit_range(planes)
        return planes
