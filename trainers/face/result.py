"""What a face model gives a Python program."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.detection.drawing import draw_boxes
from stepcell.metrics.verification import Floats
from stepcell.trainers.prediction.results import FoundArray

UNKNOWN = "unknown"


@attrs.frozen
class Match:
    """The nearest face in a gallery."""

    identity: str
    """Its person, or `unknown` if it is not near enough."""
    similarity: float
    nearest: str
    """Its path inside the gallery."""


class Faces(FoundArray):
    """The faces in one picture.

    As an array it is `embeddings`, without the first axis where the whole picture was taken for one face.
    """

    embeddings: Floats
    """(N, E), each of length 1."""
    boxes: Floats
    """(N, 4): x1, y1, x2, y2."""
    matches: list[Match]
    """One for each face, or none without a gallery."""
    image: NDArray[np.uint8]

    @property
    def names(self) -> list[str]:
        """Who each face is."""
        return [match.identity for match in self.matches] or [UNKNOWN] * len(self.embeddings)

    def records(self) -> list[dict[str, Any]]:
        matches = [attrs.asdict(match) for match in self.matches] or [{}] * len(self.embeddings)
        return [
            {"box": box.round(2).tolist(), **match, "embedding": embedding.tolist()}
            for box, match, embedding in zip(self.boxes, matches, self.embeddings, strict=True)
        ]

    def plot(self) -> NDArray[np.uint8]:
        people, labels = np.unique(self.names, return_inverse=True)
        similarities = np.array([match.similarity for match in self.matches]) if self.matches else None
        return draw_boxes(self.image, self.boxes, labels, people.tolist(), similarities)
