"""Reading video files as upright RGB frames, and writing others with their timing, colours and sound."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import av
import numpy as np
from av.video.reformatter import ColorRange, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import Picture
from stepcell.runtime.errors import InputError, RunError

log = logging.getLogger(__name__)

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_ENCODERS = {
    # With B-frames, MP4 misstates the length of a clip whose frame rate varies.
    "libx264": {"crf": "17", "preset": "faster", "bf": "0"},
    "libvpx-vp9": {"crf": "22", "b": "0", "cpu-used": "4", "row-mt": "1"},
}
_RGB, _BT709, _UNTAGGED, _BT601 = 0, 1, 2, 6  # the codes of colour matrices
_ACCURATE_RND, _FULL_CHR_H_INT, _FULL_CHR_H_INP = 0x40000, 0x2000, 0x4000  # swscale's, unnamed in PyAV 17
# The quicker conversions darken a frame by a level or two.
_EXACT = int(Interpolation.BICUBIC) | _ACCURATE_RND | _FULL_CHR_H_INT | _FULL_CHR_H_INP
# PyAV 17, the last for Python 3.10, and 18 need this to open a file whose tags are not UTF-8. Later ones refuse it.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith(("17.", "18.")) else {}
)


def is_video_name(name: str) -> bool:
    return not name.startswith(".") and Path(name).suffix.lower() in CONTAINERS


@attrs.frozen(eq=False)
class VideoFrame:
    """An RGB picture, and when and how long it is shown, in seconds. Past 8 bits, it is uint16."""

    picture: Picture
    time: Fraction
    duration: Fraction


@attrs.frozen
class Video:
    """What a file's header and first frame say. Make one with `open_video`."""

    path: Path
    count: int
    """Of the frames, as declared or estimated. Only `frames` gives the true one."""
    rate: Fraction
    time_base: Fraction
    stored_size: tuple[int, int]
    """Height and width before it is turned upright."""
    turn: tuple[bool, bool, bool]
    """Whether to transpose, then to reverse the rows, and the columns."""
    pixel_aspect: Fraction
    """Of an upright pixel, width over height."""
    deep: bool
    matrix: int
    full_range: bool
    primaries: int
    transfer: int

    @property
    def size(self) -> tuple[int, int]:
        """The frames' height and width."""
        height, width = self.stored_size
        return (width, height) if self.turn[0] else (height, width)

    def frames(self) -> Iterator[VideoFrame]:
        """Every frame in order, decoded one at a time. Each lasts until the next, which is strictly later."""
        convert, last = VideoReformatter(), None
        for frame in self._decoded():
            following = last.time + last.duration if last else Fraction(0)
            time = following if frame.pts is None else frame.pts * self.time_base
            if last is not None:
                time = max(time, last.time + self.time_base)
                yield attrs.evolve(last, duration=time - last.time)
            duration = frame.duration * self.time_base or 1 / self.rate
            last = VideoFrame(self.picture(frame, convert), time, duration)
        if last is not None:
            yield last

    def picture(self, frame: av.VideoFrame, convert: VideoReformatter | None = None) -> Picture:
        """A decoded frame as upright RGB."""
        if frame.colorspace == _UNTAGGED:
            frame.colorspace = _usual_matrix(*self.stored_size)
        (height, width), form = self.stored_size, "rgb48le" if self.deep else "rgb24"
        convert = convert or VideoReformatter()
        rgb = convert.reformat(frame, width, height, form, interpolation=_EXACT, threads=1)
        return Picture(self._upright(rgb.to_ndarray()), bit_depth=16)  # The decoder spreads 10 bits over 16.

    def _decoded(self) -> Iterator[av.VideoFrame]:
        with opened_container(self.path) as container:
            stream, end = container.streams.best("video"), 0.0
            for packet in container.demux():
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is stream:
                    yield from packet.decode()
            if (declared := (container.duration or 0) / av.time_base) > end + max(0.5, 2 / float(self.rate)):
                log.warning("%s is cut short: it holds %.1f of its %.1f seconds.", self.path, end, declared)

    def _upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        transposed, rows, columns = self.turn
        pixels = pixels.swapaxes(0, 1) if transposed else pixels
        return np.array(pixels[:: -1 if rows else 1, :: -1 if columns else 1], order="C")


def open_video(path: Path) -> Video:
    with opened_container(path) as container:
        stream = container.streams.best("video")
        if stream is not None and stream.codec_context is None:  # Decoding it would crash PyAV 17.
            raise InputError(f"{path}: its video is damaged, or of an unknown codec. Save it again as H.264.")
        if stream is None or (frame := next(container.decode(stream), None)) is None:
            raise InputError(f"{path}: holds no video frames.")
        if frame.interlaced_frame:
            log.warning("%s is interlaced, and moving edges will be combed. Deinterlace it first.", path)
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            log.warning("%s is HDR. Its values reach the network as they are, without tone mapping.", path)
        if any(component.is_alpha for component in frame.format.components):
            log.warning("%s: its transparency is not read.", path)
        rate, turn = Fraction(stream.average_rate or stream.guessed_rate or 25), _turn(frame)
        aspect = Fraction(stream.sample_aspect_ratio or 1)
        return Video(
            path,
            count=stream.frames or max(round((container.duration or 0) / av.time_base * rate), 1),
            rate=rate,
            time_base=Fraction(stream.time_base),
            stored_size=(frame.height, frame.width),
            turn=turn,
            pixel_aspect=1 / aspect if turn[0] else aspect,
            deep=frame.format.components[0].bits > 8,
            matrix=_BT709 if frame.format.is_rgb or frame.colorspace == _RGB else frame.colorspace,
            full_range=frame.color_range == ColorRange.JPEG and not frame.format.is_rgb,
            primaries=frame.color_primaries,
            transfer=frame.color_trc,
        )


@contextmanager
def write_video(path: Path, like: Video, speed_up: int = 1) -> Iterator["VideoWriter"]:
    """A video in the container that the suffix names, with the colours and the sound of `like`.

    Args:
        speed_up: How many frames will be written for each of `like`'s, which refines the clock.
    """
    with ExitStack() as stack:
        source = stack.enter_context(_open(like.path))
        try:
            kind = CONTAINERS[path.suffix.lower()]
            options = {"movflags": "+faststart"} if kind in ("mp4", "mov") else {}
            with av.open(str(path.absolute()), "w", kind, container_options=options) as container:
                writer = VideoWriter(container, source, like, speed_up)
                yield writer
                writer.finish()
        except av.FFmpegError as error:
            raise RunError(
                f"The video made from {like.path} cannot be written ({error.strerror})."
            ) from error


class VideoWriter:
    """Takes upright frames of one size, in order. Make one with `write_video`."""

    def __init__(self, container: Any, source: Any, like: Video, speed_up: int) -> None:
        self._container, self._like, self._tick = container, like, like.time_base / speed_up
        self._codec = "libvpx-vp9" if container.format.name == "webm" else "libx264"
        rate = (like.rate * speed_up).limit_denominator(1001)
        self._stream = container.add_stream(self._codec, rate, _ENCODERS[self._codec], time_base=self._tick)
        self._encoder = self._stream.codec_context
        self._convert, self._matrix = VideoReformatter(), like.matrix
        self._durations: dict[int, int] = {}  # of the frames that are inside the encoder
        self._sound = _Sound(container, source, like.path)

    def write(self, frame: VideoFrame) -> None:
        pixels = frame.picture.pixels
        if not self._encoder.is_open:
            self._describe(*pixels.shape[:2])
        rgb = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.dtype == np.uint8 else "rgb48le")
        rgb.colorspace = self._matrix  # which the converted frame takes over
        yuv = self._convert.reformat(
            rgb,
            format=self._encoder.pix_fmt,
            dst_color_range=self._encoder.color_range,
            interpolation=_EXACT,
            threads=1,
        )
        yuv.pts, yuv.time_base = round(frame.time / self._tick), self._tick
        self._durations[yuv.pts] = round(frame.duration / self._tick)
        self._mux(self._stream.encode(yuv))

    def finish(self) -> None:
        self._mux(self._stream.encode(None))
        self._sound.copy_until(float("inf"))

    def _describe(self, height: int, width: int) -> None:
        encoder, like = self._encoder, self._like
        halved = self._codec != "libx264" or not (height % 2 or width % 2)
        if not halved:
            log.warning(
                "%s gives frames of %dx%d. H.264 holds odd sides only as 4:4:4, which some players cannot show.",
                *(like.path, width, height),
            )
        encoder.height, encoder.width = height, width
        encoder.pix_fmt = ("yuv420p" if halved else "yuv444p") + "10le" * like.deep
        encoder.sample_aspect_ratio = like.pixel_aspect
        if like.matrix == _UNTAGGED:
            self._matrix = _usual_matrix(*like.stored_size)
        # Without a tag a player goes by the size, so an enlarged video may need one.
        encoder.colorspace = like.matrix if self._matrix == _usual_matrix(height, width) else self._matrix
        encoder.color_range = ColorRange.JPEG if like.full_range else ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = like.primaries, like.transfer

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._sound.copy_until(packet.pts * self._tick)
            self._container.mux(packet)


class _Sound:
    """Copies the audio tracks' packets as they are, in step with the frames, so that none pile up."""

    def __init__(self, container: Any, source: Any, path: Path) -> None:
        self._container, self._copies = container, {}
        for stream in (*source.streams.audio, *source.streams.subtitles):
            known = stream.codec_context and stream.codec_context.name in container.supported_codecs
            if stream.type == "audio" and known:
                self._copies[stream] = container.add_stream_from_template(stream)
                self._copies[stream].metadata.update(stream.metadata)
            else:
                log.warning("%s: its %s track %d is not copied.", path, stream.type, stream.index)
        packets = source.demux(list(self._copies)) if self._copies else ()
        self._packets = (packet for packet in packets if packet.dts is not None)
        self._next = next(self._packets, None)

    def copy_until(self, time: float | Fraction) -> None:
        while self._next is not None and self._next.dts * self._next.time_base <= time:
            self._next.stream = self._copies[self._next.stream]
            self._container.mux(self._next)
            self._next = next(self._packets, None)


def _open(path: Path) -> Any:
    """An absolute path is never taken for a URL, and the list keeps a playlist from naming other files."""
    options = {"format_whitelist": "mov,matroska,avi,mpegts"}
    return av.open(str(path.absolute()), container_options=options, **_ANY_TAGS)


@contextmanager
def opened_container(path: Path) -> Iterator[Any]:
    try:
        with _open(path) as container:
            yield container
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or of an unknown kind"
        raise InputError(f"{path}: cannot be read as a video ({cause}).") from None


def _turn(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """From the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


def _usual_matrix(height: int, width: int) -> int:
    """What players assume of a video that does not say."""
    return _BT709 if width >= 1280 or height > 576 else _BT601
