"""The job that enlarges or restores clips."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.editing.degradations import Floats
from stepcell.datasets.editing.samples import Recipe
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.paired import clips
from stepcell.datasets.paired.layouts import Layout
from stepcell.runtime.errors import InputError
from stepcell.trainers.editing.jobs import ClipJob, Shape, SuperResolution
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor


class Video(SuperResolution, ClipJob):
    """Inputs and targets are clips (T, C, H, W)."""

    axes = "TCHW"

    def layout(self) -> Layout:
        return attrs.evolve(super().layout(), video=True)

    def recipe(self) -> Recipe:
        return attrs.evolve(super().recipe(), frames=self.config.frames)

    def shapes(self) -> tuple[Shape, Shape]:
        given, target = super().shapes()
        return (self.config.frames, *given), (self.config.frames, *target)

    def restore(self, predictor: PicturePredictor, batch: Floats) -> Floats:
        return np.array([list(self._in_windows(predictor, iter(clip))) for clip in batch])

    def results(self, predictor: PicturePredictor, items: Iterable[Item]) -> Iterator[tuple[Item, Picture]]:
        waiting: deque[Item] = deque()

        def frames() -> Iterator[Floats]:
            for item in items:
                waiting.append(item)
                yield predictor.samples(item)[0][0]

        for frame in self._in_windows(predictor, frames()):
            item = waiting.popleft()
            yield item, predictor.result(item, [frame])

    def _in_windows(self, predictor: PicturePredictor, frames: Iterator[Floats]) -> Iterator[Floats]:
        """A clip's restored frames. Windows of time fade into each other, and only one is held in memory."""
        size = self.config.tile_frames
        overlap = size // 3
        rising = (np.arange(overlap, dtype=np.float32).reshape(-1, 1, 1, 1) + 1) / (overlap + 1)
        window, tail = list(islice(frames, size)), None
        while window:
            restored = np.array(predictor.tiled(np.stack(window)[None])[0])
            if tail is not None:
                restored[:overlap] = tail + rising * (restored[:overlap] - tail)
            tail, more = restored[-overlap:], list(islice(frames, size - overlap))
            yield from restored[:-overlap] if more else restored
            window = more and window[-overlap:] + more


def folders_as_clips(images: list[Input]) -> list[list[Input]]:
    folders: dict[Path, list[Input]] = {}
    for image in images:
        folders.setdefault(image.path.parent, []).append(image)
    found = list(folders.values())
    clips.clips_that_fit([clips.Clip(tuple(frame.path for frame in clip)) for clip in found], 1, False)
    return found


def of_one_size(items: Iterable[Item]) -> Iterator[Item]:
    size = None
    for item in items:
        if (size := size or item.picture.pixels.shape[:2]) != item.picture.pixels.shape[:2]:
            raise InputError(f"{item.name}: is not of the size of the frame before it.")
        yield item
