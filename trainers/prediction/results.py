"""Results that are about a picture, and are not one: boxes, poses, faces, masks."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.io.written import OutputFolder

_COLOUR_NAME = re.compile(r"#[0-9a-f]{6}")
_TINTS = np.array(
    [(230, 25, 75), (60, 180, 75), (0, 130, 200), (255, 225, 25), (145, 30, 180), (70, 240, 240)]
)


class Found:
    """All that was found in one picture, in that picture's pixels. A subclass has `records`, and may have `plot`."""

    __slots__ = ()

    def records(self) -> list[dict[str, Any]]:
        """A plain dict for each object."""
        raise NotImplementedError

    def plot(self) -> NDArray[np.uint8]:
        """A copy of the picture, (H, W, 3) RGB, with the objects drawn on it."""
        raise NotImplementedError

    def to_json(self, indent: int | None = None) -> str:
        """`records` as text."""
        return json.dumps(self.records(), indent=indent)


@attrs.frozen(eq=False)
class Mask(Found):
    """The class of each pixel of a picture.

    Args:
        labels: (H, W): places in `classes`.
        classes: Their names. The first is the background, which is not drawn.
        image: The picture, (H, W, 3) RGB.
    """

    labels: NDArray[Any]
    classes: Sequence[str]
    image: NDArray[np.uint8] = attrs.field(repr=False)

    @classmethod
    def of(cls, scores: NDArray[Any], classes: Sequence[str], image: NDArray[np.uint8]) -> "Mask":
        """The best class at each pixel of `image`, from `scores` (classes, h, w) of any size."""
        if scores.shape[1:] != image.shape[:2]:
            scores = np.stack([cv2.resize(plane, image.shape[1::-1]) for plane in scores])
        return cls(scores.argmax(0), classes, image)

    def records(self) -> list[dict[str, Any]]:
        """The name and the count of pixels of each class that occurs."""
        counts = np.bincount(self.labels.ravel()).tolist()
        return [
            {"name": self.classes[at], "label": at, "pixels": count}
            for at, count in enumerate(counts)
            if count
        ]

    def plot(self) -> NDArray[np.uint8]:
        """The picture with a tint for each class."""
        tinted = self.image // 2 + (_TINTS // 2).astype(np.uint8)[(self.labels - 1) % len(_TINTS)]
        return np.where(self.labels[..., None] > 0, tinted, self.image)

    def values(self) -> NDArray[Any]:
        """(H, W, 1 or 3), as a file holds it: the values that the classes are named after, or else the labels."""
        if all(_COLOUR_NAME.fullmatch(name) for name in self.classes):
            return np.array([list(bytes.fromhex(name[1:])) for name in self.classes], np.uint8)[self.labels]
        is_numbered = all(name.isdecimal() for name in self.classes)
        values = np.array(list(map(int, self.classes)) if is_numbered else range(len(self.classes)))
        return values.astype(np.uint8 if values.max() < 256 else np.uint16)[self.labels, None]


def write_records(out: OutputFolder, name: str, records: Iterable[dict[str, Any]]) -> None:
    """A JSON list with a record on each line, which is never held whole."""
    with out.writing(name) as partial, partial.open("w", encoding="utf-8") as stream:
        stream.write("[")
        for row, record in enumerate(records):
            stream.write(f",\n{json.dumps(record)}" if row else json.dumps(record))
        stream.write("]")
