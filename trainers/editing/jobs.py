"""What sets editing's jobs apart. A new job is a class here, and a row in the settings' `JOBS`."""

from collections.abc import Callable
from pathlib import Path

import attrs
from mindspore import nn

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import Recipe
from stepcell.datasets.imaging.bicubic import resize
from stepcell.datasets.imaging.images import readable_images, require_images
from stepcell.datasets.paired.layouts import Layout
from stepcell.nets.restoration.parts import Inpainter
from stepcell.trainers.configs.editing import EditingConfig

Answer = tuple[str, Callable[[Floats], Floats]]


class Restoration:
    """From an image to a better one of the same size. The other jobs say how they differ from it."""

    def __init__(self, config: EditingConfig) -> None:
        self.config = config

    def layout(self) -> Layout:
        """Which files belong together."""
        config = self.config
        return Layout(
            scale=config.zoom,
            input_dir=config.input_dir,
            target_dir=config.target_dir,
            skip_bad=config.skip_bad,
            bit_depth=config.bit_depth,
        )

    def recipe(self) -> Recipe:
        """How they become samples."""
        config = self.config
        return Recipe(
            scale=config.zoom, channels=config.colours, blur=config.blur, bit_depth=config.bit_depth
        )

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of a training sample's input and target."""
        colours, patch, zoom = self.config.colours, self.config.patch, self.config.zoom
        return (colours, patch, patch), (colours, patch * zoom, patch * zoom)

    def wrapped(self, network: nn.Cell) -> nn.Cell:
        """The cell that trains and is saved."""
        return network

    def plain_answer(self) -> Answer:
        """The baseline's name, and how it comes from one input (C, H, W)."""
        return "unprocessed input", lambda image: image


class SuperResolution(Restoration):
    def plain_answer(self) -> Answer:
        zoom = self.config.zoom
        return ("bicubic", lambda image: resize(image, zoom)) if zoom > 1 else super().plain_answer()


class Inpainting(Restoration):
    """The input has one more channel, which is 1 in a hole."""

    def layout(self) -> Layout:
        pool = Path(self.config.masks) if self.config.masks else None
        return attrs.evolve(super().layout(), masks=True, mask_pool=pool)

    def recipe(self) -> Recipe:
        config = self.config
        masks = require_images(Path(config.masks), "--masks") if config.masks else []
        return attrs.evolve(
            super().recipe(),
            inpaint=True,
            hole_share=config.hole_share,
            hole_width=config.hole_width,
            masks=tuple(readable_images(masks, config.skip_bad)),
        )

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        (colours, *size), target = super().shapes()
        return (colours + 1, *size), target

    def wrapped(self, network: nn.Cell) -> nn.Cell:
        return Inpainter(network)

    def plain_answer(self) -> Answer:
        return "mean fill", degradations.mean_fill


class Video(SuperResolution):
    """Inputs and targets are clips (T, C, H, W)."""

    def layout(self) -> Layout:
        return attrs.evolve(super().layout(), video=True)

    def recipe(self) -> Recipe:
        return attrs.evolve(super().recipe(), frames=self.config.frames)

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        given, target = super().shapes()
        return (self.config.frames, *given), (self.config.frames, *target)


def job_of(config: EditingConfig) -> Restoration:
    return _CLASSES[config.job](config)


_CLASSES = {"sr": SuperResolution, "restore": Restoration, "inpaint": Inpainting, "video": Video}
