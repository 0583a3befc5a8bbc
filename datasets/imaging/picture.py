"""An image in memory, at the depth of its file."""

from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.metadata import Metadata
from stepcell.runtime.errors import InputError

MAX_PIXELS = 160_000_000
_BAND = 1 << 16  # values that are rounded at a time, in the cache
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@attrs.frozen
class Page:
    """One image of a TIFF stack, counted from 0."""

    NOUN: ClassVar[str] = "page"

    file: Path
    index: int

    def __str__(self) -> str:
        return f"{self.file}, {self.NOUN} {self.index + 1}"

    @property
    def name(self) -> str:
        return f"{self.file.name}, {self.NOUN} {self.index + 1}"


@attrs.frozen
class VideoPage(Page):
    """One frame of a video file."""

    NOUN: ClassVar[str] = "frame"


Frame = Path | Page
Source = Path | Page | bytes


def file_of(frame: Frame) -> Path:
    return frame.file if isinstance(frame, Page) else frame


@attrs.frozen(eq=False)
class Picture:
    """An image at its own depth: uint8, uint16, or float32 where 1 is white."""

    pixels: NDArray[Any]  # (H, W, 1) or (H, W, 3), RGB
    alpha: NDArray[Any] | None = None  # (H, W)
    metadata: Metadata = attrs.field(factory=Metadata)
    bit_depth: int | None = None  # the bits in use, if the pixels are uint16

    def __attrs_post_init__(self) -> None:
        if (
            self.bit_depth
            and self.pixels.dtype == np.uint16
            and (top := self.pixels.max(initial=0)) > self.white
        ):
            raise InputError(
                f"a value of {top} does not fit --bit_depth {self.bit_depth}. "
                f"Give at least {int(top).bit_length()}."
            )

    @property
    def white(self) -> int:
        return white_of(self.pixels.dtype, self.bit_depth)

    def stacked(self) -> NDArray[Any]:
        """The pixels, with any alpha as their last channel."""
        return self.pixels if self.alpha is None else np.dstack([self.pixels, self.alpha])

    def to_float(self, channels: int | None = None) -> NDArray[np.float32]:
        """The pixels as floats (H, W, channels), where 1 is white. Colour becomes BT.601 luma, and grey is repeated."""
        values = self.pixels.astype(np.float32)
        values /= self.white
        if channels is None or channels == values.shape[2]:
            return values
        return values @ _LUMA if channels == 1 else np.repeat(values, channels, axis=2)

    def to_uint8(self, channels: int = 3) -> NDArray[np.uint8]:
        """The pixels as bytes (H, W, channels)."""
        if self.pixels.dtype != np.uint8 or channels < self.pixels.shape[2]:
            return _quantise(self.to_float(channels), np.dtype(np.uint8), 255)
        return self.pixels if channels == self.pixels.shape[2] else np.repeat(self.pixels, channels, axis=2)

    def with_values(self, values: NDArray[np.float32]) -> "Picture":
        """`values` (H, W, 1 or 3; 1 is white) at this picture's depth, with its alpha, resized if need be."""
        alpha = self.alpha
        if alpha is not None and alpha.shape != values.shape[:2]:
            alpha = cv2.resize(alpha, (values.shape[1], values.shape[0]), interpolation=cv2.INTER_LINEAR)
        pixels = _quantise(values, self.pixels.dtype, self.white)
        return Picture(pixels, alpha, self.metadata, self.bit_depth)

    def resized(self, height: int, width: int) -> "Picture":
        """The picture at another size: averaged by area when shrinking, and bicubic otherwise."""
        if (height, width) == self.pixels.shape[:2]:
            return self
        method = cv2.INTER_AREA if height * width < self.pixels[..., 0].size else cv2.INTER_CUBIC
        array = cv2.resize(self.stacked(), (width, height), interpolation=method).reshape(height, width, -1)
        if self.pixels.dtype == np.uint16:
            array = np.minimum(array, self.white)
        channels = self.pixels.shape[2]
        alpha = None if self.alpha is None else np.ascontiguousarray(array[..., channels])
        return attrs.evolve(self, pixels=np.ascontiguousarray(array[..., :channels]), alpha=alpha)

    def as_type(self, dtype: np.dtype[Any]) -> "Picture":
        """The picture in another type, scaled to that type's whole range."""
        pixels, alpha = (
            None if part is None else _quantise(part / np.float32(self.white), dtype, white_of(dtype))
            for part in (self.pixels, self.alpha)
        )
        assert pixels is not None
        return Picture(pixels, alpha, self.metadata)

    def on_white(self) -> "Picture":
        """The picture without alpha, as it shows on a white page."""
        cover: Any = 1 if self.alpha is None else self.alpha[..., None] / np.float32(self.white)
        return attrs.evolve(self.with_values(1 + (self.to_float() - 1) * cover), alpha=None)


@attrs.frozen(eq=False)
class TimedPicture:
    """A frame of a video or an animation, and when and how long it is shown, in seconds."""

    picture: Picture
    time: Fraction
    duration: Fraction


def white_of(dtype: np.dtype[Any], bit_depth: int | None = None) -> int:
    if bit_depth and dtype == np.uint16:
        return (1 << bit_depth) - 1
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def require_known_white(top: float, name: object) -> None:
    """Refuse 16-bit data whose brightest value, `top`, fits 9 to 14 bits: a camera's, or a dark picture's."""
    if 1 << 8 <= top < 1 << 14:
        bits = (int(top).bit_length() + 1) // 2 * 2
        raise InputError(
            f"{name}: the brightest value is {top:g} of 65535, so it would be read as nearly black. "
            f"Pass --bit_depth {bits} if the camera has {bits} bits, or --bit_depth 16 if it is that dark."
        )


def _quantise(values: NDArray[np.float32], dtype: np.dtype[Any], white: int) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype)
    is_planar = values.ndim == 3 and values.shape[2] > 1 and values.strides[2] > values.strides[1]
    if is_planar:  # as a network's output is
        return cv2.merge([_quantise(plane, dtype, white) for plane in values.transpose(2, 0, 1)])
    pixels, rows = np.empty(values.shape, dtype), max(_BAND * len(values) // max(values.size, 1), 1)
    for top in range(0, len(values), rows):
        band = values[top : top + rows].clip(0, 1)
        band *= np.float32(white)
        pixels[top : top + rows] = np.rint(band, band)
    return pixels
