"""Decoded images, kept for the next patch."""

from collections import OrderedDict

from stepcell.datasets.imaging.picture import Frame, Picture
from stepcell.datasets.imaging.reading import read_picture

CACHE_BYTES = 1 << 30  # in each loading process


class ImageCache:
    """A cache of the last picture read, and of earlier ones up to `room` bytes. The oldest is dropped first."""

    def __init__(self, room: int = CACHE_BYTES) -> None:
        self.room = room
        self._pictures: OrderedDict[Frame, Picture] = OrderedDict()

    def read(self, frame: Frame, bit_depth: int | None = None) -> Picture:
        """The picture without its alpha. It is shared, so leave its pixels as they are."""
        if (picture := self._pictures.get(frame)) is None:
            picture = Picture(read_picture(frame, bit_depth=bit_depth).pixels, bit_depth=bit_depth)
            self._pictures[frame] = picture
            self.room -= picture.pixels.nbytes
            while self.room < 0 and len(self._pictures) > 1:
                self.room += self._pictures.popitem(last=False)[1].pixels.nbytes
        return picture
