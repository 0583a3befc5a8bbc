"""Pictures with their classes or their masks, as samples."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import IGNORED, Augment, LabelledPicture, augmented, require_classes
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.pictures.folders import PictureSet
from stepcell.runtime.errors import counted
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Facts, Sample, Samples


@attrs.frozen
class PictureSamples(Samples):
    """A sample is the prepared picture, and then its class's number or its mask (H, W), if it has one."""

    pictures: PictureSet
    size: int
    prepare: Callable[[NDArray[Any]], NDArray[Any]]
    classes: Sequence[str]
    training: bool
    augment: Augment | None = None

    def __len__(self) -> int:
        return len(self.pictures)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        found = augmented(self.pictures.read(index, self.classes), self.augment, rng)
        if self.augment and found.labels is not None:
            require_classes(found.labels, len(self.classes), lowest=0)
        if self.augment and found.mask is not None:
            require_classes(found.mask, len(self.classes))
        if found.mask is None:
            picture = self.prepare(
                Picture(np.ascontiguousarray(found.picture)).resized(self.size, self.size).pixels
            )
            return (picture,) if found.labels is None else (picture, np.array(found.labels[0], np.int32))
        picture, mask = self._crop(found, rng) if self.training else (found.picture, found.mask)
        return self.prepare(picture), mask.astype(np.int32)

    def source(self, index: int) -> str:
        return str(self.pictures.entries[index].picture)

    def facts(self) -> Facts:
        return {"classes": list(self.classes)}

    def describe(self) -> str:
        return counted(len(self), "picture") + (f", {len(self.classes)} classes" if self.classes else "")

    def draw(self, sample: Sample) -> FigureRow:
        if len(sample) < 2 or not sample[1].ndim:
            return super().draw(sample)
        return [*super().draw(sample[:1]), Panel("mask", (sample[1] + 1) / len(self.classes))]

    def _crop(self, found: LabelledPicture, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        """A square at a random place. Where the picture is smaller, its mirror image fills in, and does not count."""
        assert found.mask is not None
        top, left = (rng.integers(max(side - self.size, 0), endpoint=True) for side in found.mask.shape)
        picture, mask = (
            array[top:, left:][: self.size, : self.size] for array in (found.picture, found.mask)
        )
        missing = [(0, self.size - side) for side in mask.shape]
        picture = np.pad(picture, [*missing, (0, 0)], "symmetric")
        return picture, np.pad(mask, missing, constant_values=IGNORED)
