"""The job that raises the frame rate."""

from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from stepcell.datasets.editing.cuts import is_scene_cut
from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import Recipe
from stepcell.datasets.editing.splits import PairSplits
from stepcell.datasets.editing.triplets import TripletPatches, WholeTriplets, mean_of_frames
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.transparency import planes_of, with_planes
from stepcell.datasets.paired.layouts import Layout
from stepcell.runtime.samples import Samples, Split
from stepcell.trainers.editing.jobs import Answer, ClipJob, Shape, in_range_of
from stepcell.trainers.prediction.items import Item
from stepcell.trainers.prediction.predictor import PicturePredictor


class Interpolation(ClipJob):
    """The input is two frames, one after the other along the channels. The target is halfway between them."""

    more_channels = ", of the earlier frame; then the same of the later frame"
    output = "the frame halfway between them, in the input's range but not clipped"

    def layout(self) -> Layout:
        return attrs.evolve(super().layout(), video=True, targets_only=True)

    def recipe(self) -> Recipe:
        return attrs.evolve(super().recipe(), frames=3, motion=self.config.motion)

    def samples(self, clips: PairSplits, split: Split, recipe: Recipe) -> Samples:
        if split == "train":
            return TripletPatches(clips.train, recipe, self.config.patch)
        return WholeTriplets(clips.val, recipe, clips.centre_only)

    def shapes(self) -> tuple[Shape, Shape]:
        (colours, *size), target = super().shapes()
        return (2 * colours, *size), target

    def plain_answer(self) -> Answer:
        return "mean of the neighbours", mean_of_frames

    def results(self, predictor: PicturePredictor, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        """Each frame as it is, and then the new ones after it. Before a cut and at the end, it is held."""
        last = None
        for item in items:
            if last:
                cut = is_scene_cut(last.picture, item.picture)
                if cut:
                    predictor.warn_once(
                        "cut", f"{item.name} follows a cut. At every cut the frame before it is repeated."
                    )
                yield from self._from(last, [] if cut else self._pictures(predictor, last, item))
            last = item
        if last:
            yield from self._from(last, [])

    def _from(self, item: Item, new: Sequence[Picture]) -> Iterator[tuple[Item, Picture]]:
        for picture in (item.picture, *(new or [item.picture] * (self.config.factor - 1))):
            yield item, picture

    def _pictures(self, predictor: PicturePredictor, earlier: Item, later: Item) -> list[Picture]:
        """A grey model takes the colours one at a time."""
        colours = max(earlier.picture.pixels.shape[2], self.config.colours)
        first, second = (planes_of(item.picture, colours) for item in (earlier, later))
        rows = (-1, self.config.colours, *first.shape[1:])
        new = self._halved(predictor, first.reshape(rows), second.reshape(rows), self.config.factor)
        return [
            with_planes(earlier.picture, in_range_of(earlier, frame.reshape(first.shape))) for frame in new
        ]

    def _halved(self, predictor: PicturePredictor, first: Floats, second: Floats, parts: int) -> list[Floats]:
        if parts == 1:
            return []
        middle = predictor.tiled(np.concatenate([first, second], 1))
        before, after = (
            self._halved(predictor, *ends, parts // 2) for ends in ((first, middle), (middle, second))
        )
        return [*before, middle, *after]
