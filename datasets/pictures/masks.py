"""Mask files. Each value in them is a class, which is named after it: "128" for a grey, "#800000" for a colour."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import IGNORED
from stepcell.datasets.imaging.images import read_picture
from stepcell.runtime.errors import InputError, listed

log = logging.getLogger(__name__)

_COLOUR = 1 << 24  # added to a colour's number, to tell it from a grey
_VOID = (
    255,
    _COLOUR + 0xE0E0C0,
)  # where they are no class, they mark what does not count: the second in Pascal VOC
_MOST_LEVELS, _MOST_CLASSES = 64, 1000


def classes_in(masks: Iterable[Path]) -> list[str]:
    """The names of the values that occur, in their order."""
    values: set[int] = set()
    for mask in masks:
        values.update(np.unique(_values(mask)).tolist())
        # Class numbers stay below white. Soft edges fill the whole range.
        if len(values) > (_MOST_LEVELS if values & {253, 254} or max(values) >= _COLOUR else _MOST_CLASSES):
            raise InputError(
                f"{mask}: the masks have {len(values)} values, as soft edges and JPEG give. "
                "Save them as PNG, with one value for each class."
            )
    # Beside 0 alone, or beside other levels of grey, 255 is white. Beside class numbers it is not.
    void = values & {*_VOID} if 0 < max(values - {*_VOID}, default=0) < 64 else values & {_VOID[1]}
    for value in void:
        log.info("In the masks, %s marks the pixels that do not count.", _name(value, False))
    return [
        _name(value, max(values) >= _COLOUR) for value in sorted(values - void, key=lambda v: v % _COLOUR)
    ]


def read_mask(path: Path, classes: Sequence[str]) -> NDArray[np.int32]:
    """(H, W): each pixel's place in `classes`, or IGNORED."""
    values = _values(path)
    found, places = np.unique(values, return_inverse=True)
    labels = []
    for value in found.tolist():
        name = _name(value, classes[0].startswith("#"))
        if name not in classes and value not in _VOID:
            raise InputError(
                f"{path}: has the value {name}, and the classes are {listed(classes)}. Correct the mask."
            )
        labels.append(classes.index(name) if name in classes else IGNORED)
    return np.array(labels, np.int32)[places].reshape(values.shape)


def _values(path: Path) -> NDArray[np.int32]:
    pixels = read_picture(path).pixels.astype(np.int32)
    is_grey = (pixels == pixels[..., :1]).all(2)
    return (
        pixels[..., 0]
        if is_grey.all()
        else np.where(is_grey, pixels[..., 0], _COLOUR + pixels @ [65536, 256, 1])
    )


def _name(value: int, in_colour: bool) -> str:
    if value >= _COLOUR:
        return f"#{value - _COLOUR:06x}"
    return f"#{value * 0x010101:06x}" if in_colour else str(value)
