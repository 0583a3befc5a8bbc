"""A video's frames as FFmpeg gives them, and one pass over them that finds their sizes and any damage."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import attrs
import av
import av.filter

from stepcell.datasets.imaging.video.container import DECODER_LIMIT, opened_container
from stepcell.datasets.imaging.video.timeline import Timeline, is_broadcast

Span = tuple[float, float]
Timed = tuple[av.VideoFrame, Fraction | None]
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders leave out WebM's transparency.
_WITHOUT_SHOWING_TIMES = ("avi", "asf")


def decoder_of(stream: Any) -> Any:
    decoder, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _WITH_ALPHA:
        decoder = av.CodecContext.create(_WITH_ALPHA[decoder.name], "r")
    decoder.options = dict(DECODER_LIMIT)
    return decoder


def decoded(
    container: Any, packets: Iterable[Any], lost: Callable[[Any], object] = lambda packet: None
) -> Iterator[Timed]:
    """Each frame with its time in seconds, if it has one. A packet that cannot be decoded goes to `lost`."""
    stream = container.streams.best("video")
    decoder, by_decoding_time = decoder_of(stream), container.format.name in _WITHOUT_SHOWING_TIMES
    for packet in (packet for packet in packets if packet.stream is stream):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            lost(packet)
            continue
        for frame in frames:
            stamp = frame.dts if by_decoding_time else frame.pts
            yield frame, None if stamp is None else stamp * stream.time_base


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """A whole frame for each one, at the moment of its first field."""
    for _, run in groupby(frames, lambda timed: (timed[0].width, timed[0].height, timed[0].format.name)):
        yield from _deinterlaced_run(run)


def _deinterlaced_run(frames: Iterable[Timed]) -> Iterator[Timed]:
    graph, waiting = None, deque[tuple[Fraction | None, int]]()

    def ready(graph: Any) -> Iterator[Timed]:
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                frame = graph.pull()
                time, frame.duration = waiting.popleft()
                yield frame, time

    for number, (frame, time) in enumerate(frames):
        waiting.append((time, frame.duration))
        frame.pts, frame.time_base = number, Fraction(1, 25)
        graph = graph or filter_graph(frame, ("bwdif", "mode=send_frame:deint=interlaced"))
        graph.push(frame)
        yield from ready(graph)
    if graph:
        graph.push(None)
        yield from ready(graph)


def filter_graph(like: av.VideoFrame, *filters: tuple[str, str]) -> Any:
    """A chain of FFmpeg's filters, each a name and its options, for frames `like` this one."""
    graph = av.filter.Graph()
    form = f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base={like.time_base}"
    source = graph.add("buffer", f"{form}:colorspace={like.colorspace}:range={like.color_range}")
    graph.link_nodes(source, *(graph.add(*named) for named in filters), graph.add("buffersink")).configure()
    return graph


@attrs.frozen
class Scan:
    """A video's true number of frames, their sizes and any damage, which only decoding all of it tells."""

    timeline: Timeline
    count: int
    sizes: set[tuple[int, int]]
    """The heights and widths of its frames."""
    interlaced: bool
    damage: list[Span]
    """The seconds from and to which frames are lost or garbled."""

    @classmethod
    def of(cls, path: Path, rate: Fraction) -> "Scan":
        timeline, sizes, interlaced = Timeline.of(path), set(), False
        times: list[float] = []
        bad: list[float] = []
        suspect_times: list[float] = []
        with _logged_errors() as errors, opened_container(path) as container:
            packets = _noting_complaints(timeline.packets(container), errors, suspect_times)
            for frame, time in decoded(
                container, packets, lambda packet: bad.append(_time_of(packet, times))
            ):
                following = times[-1] + 1 / rate if times else 0
                times.append(float(following if time is None else time))
                if frame.is_corrupt:
                    bad.append(times[-1])
                sizes.add((frame.height, frame.width))
                interlaced |= frame.interlaced_frame
            declared = None if is_broadcast(container) else (container.duration or 0) / av.time_base
        step = median(b - a for a, b in pairwise(sorted({*times}))) if len({*times}) > 1 else float(1 / rate)
        damage = [(time, time + step) for time in bad] + _holes(
            sorted(times), [*bad, *suspect_times], timeline.starts, step
        )
        if declared is None:  # A recording of a broadcast starts and ends in the middle of a frame.
            first, last = min(times, default=0), max(times, default=0) - 3 * step
            damage = [(start, end) for start, end in damage if first <= start < last]
        elif declared > timeline.end + (step / 2 if suspect_times else max(0.5, 2 * step)):
            damage.append((timeline.end, declared))
        return cls(timeline, len(times), sizes, interlaced, _merged(damage, step))


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect the errors in FFmpeg's log. Matroska's demuxer steps over a hole, and says so only there."""
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    with av.logging.Capture(local=False) as errors:
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield errors
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips)


def _noting_complaints(
    packets: Iterable[Any], errors: list[tuple[int, str, str]], suspect_times: list[float]
) -> Iterator[Any]:
    """Pass the packets on, and add to `suspect_times` the times around whatever the demuxer missed."""
    time = -math.inf  # Opening reads ahead, so an early complaint can be about any place.
    for packet in packets:
        before, time = time, _time_of(packet, [time])
        if packet.is_corrupt or any(source.startswith("matroska") for _, source, _ in errors):
            suspect_times += [before, time]
        errors.clear()
        yield packet


def _time_of(packet: Any, before: list[float]) -> float:
    stamp = packet.dts if packet.pts is None else packet.pts
    return float(stamp * packet.time_base) if stamp is not None else before[-1] if before else 0.0


def _holes(times: list[float], suspect_times: list[float], joints: list[float], step: float) -> list[Span]:
    """The gaps between frames near one of the `suspect_times`. Elsewhere the frame rate varies, or two parts join."""
    return [
        (before + step, after)
        for before, after in pairwise([-step, *times])
        if after - before > 1.5 * step
        and any(before - 1 < suspect < after + 1 or suspect == -math.inf for suspect in suspect_times)
        and not any(before < joint <= after + step / 2 for joint in joints)
    ]


def _merged(spans: list[Span], step: float) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1] + step / 2:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged
