"""What the Python call gives for boxes, poses and faces."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Found:
    """All that was found in one picture, in that picture's pixels."""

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
