"""What a face model gives a Python program."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.detection.drawing import draw_boxes
from stepcell.metrics.verification import Floats
from stepcell.trainers.prediction.results import Found

UNKNOWN = "unknown"


@attrs.frozen
class Match:
    """The nearest face in a gallery."""

    identity: str
    """The person of the nearest gallery picture, or `unknown` if that is not near enough."""
    similarity: float
    nearest: str
    """The nearest picture's path inside the gallery."""


@attrs.frozen(eq=False)
class Faces(Found):
    """The faces in one picture. Without a detector, the whole picture is the one face."""

    embeddings: Floats = attrs.field(repr=False)
    """(N, E), each of length 1."""
    boxes: Floats
    """(N, 4): x1, y1, x2, y2."""
    scores: Floats | None
    """(N,): the detector's. None without one."""
    landmarks: Floats | None
    """(N, 5, 2): x and y of the eyes, the nose and the corners of the mouth. None without a detector."""
    matches: list[Match]
    """One for each face, or none without a gallery."""
    people: Sequence[str] = attrs.field(repr=False)
    """Everyone in the gallery."""
    image: NDArray[np.uint8] = attrs.field(repr=False)

    def __len__(self) -> int:
        return len(self.embeddings)

    @property
    def names(self) -> list[str]:
        """Who each face is."""
        return [match.identity for match in self.matches] or [UNKNOWN] * len(self)

    def records(self) -> list[dict[str, Any]]:
        records = []
        for row, box in enumerate(self.boxes):
            record = {"box": box.round(2).tolist()}
            if self.scores is not None and self.landmarks is not None:
                record["score"] = round(float(self.scores[row]), 4)
                record["landmarks"] = self.landmarks[row].round(2).tolist()
            if self.matches:
                record |= attrs.asdict(self.matches[row])
            records.append(record | {"embedding": self.embeddings[row].tolist()})
        return records

    def plot(self) -> NDArray[np.uint8]:
        """With a gallery, the captions are names and similarities; without, the detector's scores."""
        if not self.matches:
            return draw_boxes(self.image, self.boxes, np.zeros(len(self.boxes), int), [""], self.scores)
        # A person keeps their colour from one frame to the next.
        captions = [UNKNOWN, *self.people]
        labels = np.array([captions.index(name) for name in self.names])
        similarities = np.array([match.similarity for match in self.matches])
        return draw_boxes(self.image, self.boxes, labels, captions, similarities)
