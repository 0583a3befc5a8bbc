"""What sets editing's jobs apart. A new job is a subclass, and a row in the settings' `JOBS`."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from mindspore import nn

from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import Patches, Recipe, WholeImages
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.editing.steps import parse
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.paired.layouts import Layout
from stepcell.runtime.locate import locate
from stepcell.runtime.samples import Samples, Split
from stepcell.trainers.editing.config import JOBS, EditingConfig
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
Answer = tuple[str, Callable[[Floats], Floats]]


class Restoration:
    """From an image to a better one of the same size. The other jobs say how they differ from it."""

    axes = "CHW"
    """Of one input."""
    more_channels = ""
    """What the input has beyond the colours, for an exported model's description."""
    output = "the restored image, `scale` times larger, in the input's range but not clipped"

    def __init__(self, config: EditingConfig) -> None:
        self.config = config

    def layout(self) -> Layout:
        """Which files belong together."""
        config = self.config
        return Layout(
            scale=config.enlargement,
            input_dir=config.input_dir,
            target_dir=config.target_dir,
            skip_bad=config.skip_bad,
            bit_depth=config.bit_depth,
        )

    def recipe(self) -> Recipe:
        """How they become samples."""
        config = self.config
        return Recipe(
            scale=config.enlargement,
            channels=config.colours,
            blur=config.blur,
            bit_depth=config.bit_depth,
            degrade=parse(config.degrade),
        )

    def samples(self, clips: PairSplits, split: Split, recipe: Recipe) -> Samples:
        own = clips.train if split == "train" else clips.val
        if recipe.degrade and (paired := next((clip for clip in own if clip.inputs), None)):
            log.warning(
                "--degrade is not applied where the data has inputs of its own, such as %s. "
                "To apply it, give the folder of the targets alone.",
                paired.inputs[0],
            )
        return Patches(own, recipe, self.config.patch) if split == "train" else WholeImages(own, recipe)

    def shapes(self) -> tuple[Shape, Shape]:
        """Of a training sample's input and target."""
        colours, patch, scale = self.config.colours, self.config.patch, self.config.enlargement
        return (colours, patch, patch), (colours, patch * scale, patch * scale)

    def wrapped(self, network: nn.Cell) -> nn.Cell:
        """The cell that trains and is saved."""
        return network

    def plain_answer(self) -> Answer:
        """The baseline's name, and how it comes from one input (C, H, W)."""
        return "unprocessed input", lambda image: image

    def with_side_files(self, inputs: list[Input], root: Path) -> list[Input]:
        """The inputs of `predict`, each with the file that goes with it."""
        return inputs

    def network_input(self, item: Item, planes: Floats) -> Floats:
        """From the item's colours (C, H, W)."""
        return planes

    def original(self, item: Item) -> Picture:
        """The picture whose depth and alpha the result takes."""
        return item.picture

    def restore(self, predictor: PicturePredictor, batch: Floats) -> Floats:
        """The network's whole output for a batch."""
        return predictor.tiled(batch)


class ClipJob(Restoration):
    """A job that restores the pictures of a call, a folder, a stack or a video together."""

    def results(self, predictor: PicturePredictor, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        raise NotImplementedError


class SuperResolution(Restoration):
    def plain_answer(self) -> Answer:
        scale = self.config.enlargement
        return ("bicubic", lambda image: resize(image, scale)) if scale > 1 else super().plain_answer()


def in_range_of(item: Item, planes: Floats) -> Floats:
    """Floats that a program gave between black and white stay there, as bytes do."""
    given = item.picture.pixels
    is_bounded = item.input is None and given.dtype.kind == "f" and given.min() >= 0 and given.max() <= 1
    return planes.clip(0, 1) if is_bounded else planes


def job_of(config: EditingConfig) -> Restoration:
    job: Restoration = locate(f"stepcell.trainers.editing.{JOBS[config.job].home}")(config)
    return job
