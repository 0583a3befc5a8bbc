"""How many of a 16-bit image's bits are in use. A scientific camera writes 10, 12 or 14, and no header says so."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from stepcell.datasets.imaging.picture import Frame, Picture, VideoPage, file_of
from stepcell.datasets.imaging.reading import is_deep, read_picture
from stepcell.runtime.errors import InputError

DEPTHS = (8, 10, 12, 14, 16)


def bits_in_pictures(pictures: Iterable[Picture]) -> int | None:
    """The least of DEPTHS that holds every value, alpha's too. None if no picture is of 16 bits."""
    bits = None
    for picture in (picture for picture in pictures if picture.pixels.dtype == np.uint16):
        top = max(int(part.max()) for part in (picture.pixels, picture.alpha) if part is not None)
        bits = max(bits or 0, picture.bit_depth or next(depth for depth in DEPTHS if top < 1 << depth))
        if bits == DEPTHS[-1]:
            break
    return bits


def bits_in_files(frames: Iterable[Frame]) -> int | None:
    """The same for files and pages. Only 16-bit ones are decoded, until one uses all its bits."""
    return bits_in_pictures(_deep_pictures(frames))


def _deep_pictures(frames: Iterable[Frame]) -> Iterable[Picture]:
    shallow = set()
    for frame in frames:
        if file_of(frame) in shallow:
            continue
        with suppress(InputError):  # A bad file is named by whatever needs its pixels.
            if isinstance(frame, VideoPage):
                shallow.add(frame.file)
                yield read_picture(frame)
            elif is_deep(frame):
                yield read_picture(frame)
            else:
                shallow.add(file_of(frame))
