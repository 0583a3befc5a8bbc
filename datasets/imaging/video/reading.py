"""Reading video files as upright RGB frames."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import av
import numpy as np
from av.video.reformatter import ColorRange, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import MAX_PIXELS, Picture, TimedPicture
from stepcell.datasets.imaging.video.container import opened_container, require_within_limit
from stepcell.datasets.imaging.video.decoding import Scan, decoded, deinterlaced
from stepcell.runtime.errors import InputError, listed

log = logging.getLogger(__name__)

RGB, BT709, UNTAGGED, BT601 = 0, 1, 2, 6  # the codes of colour matrices
_ACCURATE_RND, _FULL_CHR_H_INT, _FULL_CHR_H_INP = 0x40000, 0x2000, 0x4000  # swscale's, unnamed in PyAV 17
# The quicker conversions darken a frame by a level or two.
EXACT = int(Interpolation.BICUBIC) | _ACCURATE_RND | _FULL_CHR_H_INT | _FULL_CHR_H_INP


@attrs.frozen(slots=False)
class Video:
    """What a file's header and first frame say. Make one with `open_video`."""

    path: Path
    count: int
    """The number of frames, as declared or estimated. `scan` has the true one."""
    rate: Fraction
    time_base: Fraction
    stored_size: tuple[int, int]
    """The first frame's height and width, before it is turned upright."""
    turn: tuple[bool, bool, bool]
    """Whether to transpose, then to reverse the rows, and the columns."""
    pixel_aspect: Fraction
    """An upright pixel's width over its height."""
    deep: bool
    transparent: bool
    matrix: int
    full_range: bool
    primaries: int
    transfer: int

    @property
    def size(self) -> tuple[int, int]:
        """The first frame's height and width."""
        height, width = self.stored_size
        return (width, height) if self.turn[0] else (height, width)

    @cached_property
    def scan(self) -> Scan:
        return Scan.of(self.path, self.rate)

    def verify(self, skip_bad: bool) -> int:
        """Decode the whole file, and count its frames. Damage is an error that names its times, unless `skip_bad`."""
        scan, canvas = self.scan, self._canvas()
        require_within_limit(self.path, *canvas)
        if fault := self.fault():
            if not skip_bad:
                raise InputError(f"{fault} Pass --skip_bad true to go on with the rest, or replace the file.")
            log.warning("%s Going on with the rest.", fault)
        if len(scan.sizes) > 1:
            message = "%s has frames of %d sizes. Each is fitted into %dx%d, keeping its shape."
            log.warning(message, self.path, len(scan.sizes), *canvas[::-1])
        if scan.interlaced:
            log.info("%s is interlaced. Each frame is deinterlaced.", self.path)
        return scan.count

    def fault(self) -> str | None:
        """A sentence on what is damaged, if anything is."""
        if spans := [f"{start:.2f} to {end:.2f} s" for start, end in self.scan.damage]:
            return f"{self.path}: is damaged: its frames from {listed(spans)} are lost or garbled."
        if not self.scan.timeline.in_step:
            return f"{self.path}: the clocks of its picture and its sound jump at different places."
        return None

    def frames(self) -> Iterator[TimedPicture]:
        """Every frame in order, decoded one at a time. Each lasts until the next, which is strictly later."""
        convert, canvas, last = VideoReformatter(), self._canvas(), None
        with opened_container(self.path) as container:
            frames = decoded(container, self.scan.timeline.packets(container))
            for frame, stated in deinterlaced(frames) if self.scan.interlaced else frames:
                following = last.time + last.duration if last else Fraction(0)
                time = following if stated is None else stated
                if last is not None:
                    time = max(time, last.time + self.time_base)
                    yield attrs.evolve(last, duration=time - last.time)
                duration = frame.duration * self.time_base or 1 / self.rate
                last = TimedPicture(self.picture(frame, canvas, convert), time, duration)
        if last is not None:
            yield last

    def picture(
        self, frame: av.VideoFrame, canvas: tuple[int, int], convert: VideoReformatter | None = None
    ) -> Picture:
        """A decoded frame as upright RGB, fitted into the middle of a `canvas` of that stored height and width."""
        if frame.colorspace == UNTAGGED:
            frame.colorspace = usual_matrix(*self.stored_size)
        scale = min(canvas[0] / frame.height, canvas[1] / frame.width)
        height, width = (max(round(side * scale), 1) for side in (frame.height, frame.width))
        form = rgb_format(self.deep, self.transparent)
        convert = convert or VideoReformatter()
        rgb = convert.reformat(frame, width, height, form, interpolation=EXACT, threads=1)
        pixels: NDArray[Any] = rgb.to_ndarray()
        if (height, width) != canvas:
            bars = [(spare // 2, spare - spare // 2) for spare in (canvas[0] - height, canvas[1] - width)]
            pixels = np.pad(pixels, [*bars, (0, 0)])
        alpha = self._upright(pixels[..., 3]) if self.transparent else None
        # The decoder spreads 10 bits over 16.
        return Picture(self._upright(pixels[..., :3]), alpha, bit_depth=16)

    def _canvas(self) -> tuple[int, int]:
        heights, widths = zip(self.stored_size, *self.scan.sizes, strict=True)
        return max(heights), max(widths)

    def _upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        transposed, rows, columns = self.turn
        pixels = pixels.swapaxes(0, 1) if transposed else pixels
        return np.array(pixels[:: -1 if rows else 1, :: -1 if columns else 1], order="C")


def open_video(path: Path) -> Video:
    with opened_container(path) as container:
        stream = container.streams.best("video")
        if stream is None:
            raise InputError(f"{path}: holds no video frames.")
        if stream.codec_context is None:  # Decoding it would crash PyAV 17.
            raise InputError(f"{path}: its video is damaged, or of an unknown codec. Save it again as H.264.")
        require_within_limit(path, stream.codec_context.height, stream.codec_context.width)
        frame, _ = next(decoded(container, container.demux(stream)), (None, None))
        if frame is None:
            limit = MAX_PIXELS // 10**6
            raise InputError(
                f"{path}: its frames are missing, damaged, or past the limit of {limit} megapixels."
            )
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            log.warning("%s is HDR. Its values reach the network as they are, without tone mapping.", path)
        rate, turn = Fraction(stream.average_rate or stream.guessed_rate or 25), _turn(frame)
        aspect, form = Fraction(stream.sample_aspect_ratio or 1), frame.format
        is_rgb = form.is_rgb or form.has_palette
        return Video(
            path,
            count=stream.frames or max(round((container.duration or 0) / av.time_base * rate), 1),
            rate=rate,
            time_base=Fraction(stream.time_base),
            stored_size=(frame.height, frame.width),
            turn=turn,
            pixel_aspect=1 / aspect if turn[0] else aspect,
            deep=form.components[0].bits > 8,
            transparent=any(component.is_alpha for component in form.components),
            matrix=BT709 if is_rgb or frame.colorspace == RGB else frame.colorspace,
            full_range=frame.color_range == ColorRange.JPEG and not is_rgb,
            primaries=frame.color_primaries,
            transfer=frame.color_trc,
        )


def rgb_format(deep: bool, transparent: bool) -> str:
    """FFmpeg's name for interleaved RGB or RGBA, of 8 or 16 bits."""
    return ("rgba64le" if deep else "rgba") if transparent else ("rgb48le" if deep else "rgb24")


def usual_matrix(height: int, width: int) -> int:
    """The colour matrix that players assume for an untagged video of this size."""
    return BT709 if width >= 1280 or height > 576 else BT601


def _turn(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """`Video.turn` from the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
