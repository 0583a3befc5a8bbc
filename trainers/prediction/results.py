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


class FoundArray(Found, np.ndarray[Any, Any]):
    """A result that is also an array of its main values. Indexing and arithmetic give plain arrays.

    A subclass annotates its fields, which are given by keyword.
    """

    def __new__(cls, values: NDArray[Any], **fields: Any) -> "FoundArray":
        result = np.asarray(values).view(cls)
        vars(result).update(fields)
        return result

    def __array_finalize__(self, parent: Any) -> None:
        vars(self).update(getattr(parent, "__dict__", {}))

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), np.asarray(self), vars(self))


def _rebuilt(kind: type[FoundArray], values: NDArray[Any], fields: dict[str, Any]) -> FoundArray:
    return kind(values, **fields)
