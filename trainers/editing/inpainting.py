"""The job that fills holes."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np
from mindspore import nn

from stepcell.datasets.editing import degradations
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import Recipe
from stepcell.datasets.imaging.images import Picture, read_picture, readable_images, require_images
from stepcell.datasets.paired import clips, matching
from stepcell.datasets.paired.layouts import Layout
from stepcell.nets.restoration.parts import Inpainter
from stepcell.runtime.errors import InputError
from stepcell.trainers.editing.jobs import Answer, Restoration, Shape
from stepcell.trainers.prediction.items import Input, Item


class Inpainting(Restoration):
    """The input has one more channel, which is 1 in a hole."""

    more_channels = "; then a channel that is 1 in a hole and 0 elsewhere"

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

    def shapes(self) -> tuple[Shape, Shape]:
        (colours, *size), target = super().shapes()
        return (colours + 1, *size), target

    def wrapped(self, network: nn.Cell) -> nn.Cell:
        return Inpainter(network)

    def plain_answer(self) -> Answer:
        return "mean fill", degradations.mean_fill

    def with_side_files(self, inputs: list[Input], root: Path) -> list[Input]:
        masks = self._masks([given.path for given in inputs], root)
        return [attrs.evolve(given, given=masks.get(given.path)) for given in inputs]

    def network_input(self, item: Item, planes: Floats) -> Floats:
        return degradations.with_holes(planes, _holes(item, self._mask_of(item)))

    def original(self, item: Item) -> Picture:
        """Without a mask, the holes were the transparent pixels, and now are filled."""
        return item.picture if self._mask_of(item) else attrs.evolve(item.picture, alpha=None)

    def _mask_of(self, item: Item[Path]) -> Path | None:
        """In a Python call, one file of `--holes` serves every picture."""
        holes = self.config.holes
        return item.given or (Path(holes) if holes and Path(holes).is_file() else None)

    def _masks(self, files: Sequence[Path], root: Path) -> dict[Path, Path]:
        if self.config.holes is None:
            return {}
        source = Path(self.config.holes)
        found = require_images(source, "--holes")
        if source.is_file():
            return dict.fromkeys(files, source)
        masks: dict[Path, Path] = {}
        groups = matching.by_folder(found, source)
        for folder, group in matching.by_folder(files, root).items():
            masks |= matching.match(group, groups.get(folder, []))[0]
        if missing := [file for file in files if file not in masks]:
            raise InputError(f"--holes {source}: has no mask for {missing[0]}. Name each mask as its image.")
        return masks


def _holes(item: Item, mask: Path | None) -> Floats:
    """(1, H, W), 1 where the item's mask is light or, without one, where the item is transparent."""
    picture = item.picture
    if mask:
        holes = degradations.holes_of(read_picture(mask).to_float().transpose(2, 0, 1))
        if (size := holes.shape[1:]) != (wanted := picture.pixels.shape[:2]):
            raise InputError(
                f"{mask} is {clips.size_text(size)}, but {item.name} is {clips.size_text(wanted)}."
            )
        return holes
    if picture.alpha is None or not (clear := picture.alpha <= picture.alpha.max() / 2).any():
        raise InputError(f"{item.name}: has no transparent pixels to fill. Give its mask with --holes.")
    return np.asarray(clear[None], np.float32)
