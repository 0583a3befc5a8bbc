"""What a detector gives a Python program."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.detection.drawing import draw_boxes
from stepcell.metrics.boxes import Detections
from stepcell.trainers.prediction.results import Found


@attrs.frozen(eq=False)
class Boxes(Detections, Found):
    """The objects in one picture, best first: `boxes` (M, 4) x1, y1, x2, y2, `labels`, `scores` and `names`."""

    classes: Sequence[str] = attrs.field(repr=False)
    image: NDArray[np.uint8] = attrs.field(repr=False)
    draw_score: float = attrs.field(default=0.0, repr=False)
    """`plot` leaves out the objects that score no more than this."""
    candidates: Detections | None = attrs.field(default=None, repr=False)
    """The objects together with those below the model's threshold, for `above`."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """The class of each object."""
        return [self.classes[label] for label in self.labels]

    def above(self, score: float) -> "Boxes":
        """The objects that score more than `score`, even below the model's threshold. `plot` draws them all."""
        sure = Detections.above(self if self.candidates is None else self.candidates, score)
        return Boxes(sure.boxes, sure.labels, sure.scores, self.classes, self.image)

    def counted(self, threshold: float) -> "Boxes":
        """The objects that score more than `threshold`, with the rest kept for `above`."""
        everything = Detections(self.boxes, self.labels, self.scores)
        return attrs.evolve(self.above(threshold), draw_score=self.draw_score, candidates=everything)

    def records(self) -> list[dict[str, Any]]:
        rows = zip(self.names, self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            {"name": name, "label": label, "score": round(score, 5), "box": np.round(box, 4).tolist()}
            for name, label, score, box in rows
        ]

    def plot(self) -> NDArray[np.uint8]:
        sure = Detections.above(self, self.draw_score)
        return draw_boxes(self.image, sure.boxes, sure.labels, self.classes, sure.scores)
