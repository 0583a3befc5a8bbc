"""What a video has beside its frames: sound, subtitles, fonts, chapters and tags, and the container that holds them."""

import io
import logging
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import av

from stepcell.datasets.imaging.video.container import opened_container
from stepcell.datasets.imaging.video.reading import Video
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_PLAYED_IN_MP4 = ("aac", "mp3", "ac3", "eac3", "mov_text")
_OF_THE_OLD_FILE = re.compile(
    r"(?i)encoder|.*_brands?|minor_version|vendor_id|alpha_mode|duration|bps|number_of_|_statistics"
)
_POSITION = re.compile(r"(?i)location|gps|xyz")


def suffix_for(video: Video, skip_bad: bool) -> str:
    """The suffix of what is made from `video`: its own, if that container is written and holds all of it.

    Subtitles that no container holds are an error, unless `skip_bad`.
    """
    own = video.path.suffix.lower()
    with opened_container(video.path) as source:
        tracks = [*source.streams.audio, *source.streams.subtitles]
        is_usual = all(_codec_name(track) in _PLAYED_IN_MP4 for track in tracks)
        choices = [*([own] if own in CONTAINERS else []), *([".mp4"] if is_usual else []), ".mkv", ".mov"]
        choices = [suffix for suffix in choices if CONTAINERS[suffix] != "mp4" or not video.transparent]
        unheld = {suffix: [t for t in tracks if not _is_held(t, CONTAINERS[suffix])] for suffix in choices}
        suffix = min(choices, key=lambda suffix: len(unheld[suffix]))
        if unheld[suffix] and not skip_bad:
            raise InputError(
                f"{video.path}: its {_described(unheld[suffix][0])} cannot be kept. "
                "Pass --skip_bad true to leave it out."
            )
    return suffix


def kept_tags(tags: Mapping[str, str], position: bool = True) -> dict[str, str]:
    """The tags that stay true after a new encoding. Without `position`, none says where the video was shot."""
    kept = {name: value for name, value in tags.items() if not _OF_THE_OLD_FILE.match(name)}
    return {name: value for name, value in kept.items() if position or not _POSITION.search(name)}


def copy_marks(source: Any, target: Any, position: bool = True) -> None:
    """Copy a track's language, title and flags, such as `default` and `forced`."""
    target.metadata.update(kept_tags(source.metadata, position))
    target.disposition = int(source.disposition)


class Tracks:
    """Copies the tracks' packets in step with the frames, so that none pile up."""

    def __init__(self, container: Any, source: Any, video: Video) -> None:
        self._container, self._copies, self._decoded = container, {}, set()
        self._last: dict[int, int] = {}
        kind, picture = container.format.name, source.streams.best("video")
        for track in (track for track in source.streams if track is not picture):
            if track.type != "video" and track.type != "data" and _can_copy(track, kind):
                self._copies[track] = container.add_stream_from_template(track)
            elif _is_held(track, kind):
                self._copies[track] = _plain_sound(container, track)
                self._decoded.add(track)
            elif not (track.type == "data" and (source.chapters() or "timecode" in track.metadata)):
                log.warning("%s: its %s is not copied.", video.path, _described(track))
        for track, copy in self._copies.items():
            copy_marks(track, copy)
        packets = video.scan.timeline.packets(source) if self._copies else ()
        self._packets = (
            packet for packet in packets if packet.stream in self._copies and packet.dts is not None
        )
        self._next = next(self._packets, None)

    def copy_until(self, time: float | Fraction) -> None:
        while self._next is not None and self._next.dts * self._next.time_base <= time:
            self._container.mux(list(self._converted(self._next)))
            self._next = next(self._packets, None)

    def finish(self) -> None:
        self.copy_until(float("inf"))
        for track in self._decoded:
            for frame in (*track.decode(None), None):
                self._container.mux(self._copies[track].encode(frame))

    def _converted(self, packet: Any) -> Iterator[Any]:
        track, copy = packet.stream, self._copies[packet.stream]
        if track.type == "audio" and packet.dts <= self._last.get(track.index, packet.dts - 1):
            return  # A muxer refuses sound that overlaps itself.
        self._last[track.index] = packet.dts
        if track not in self._decoded:
            packet.stream = copy
            yield packet
            return
        try:
            for frame in packet.decode():
                yield from copy.encode(frame)
        except av.InvalidDataError:
            log.warning("The sound at %.2f s is damaged, and left silent.", packet.dts * packet.time_base)


def _can_copy(track: Any, kind: str) -> bool:
    """Whether a container of this `kind` takes the track as it is. Only trying a muxer tells."""
    try:
        with av.open(io.BytesIO(), "w", kind) as trial:
            trial.add_stream_from_template(track).metadata.update(track.metadata)
            trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return False
    return True


def _is_held(track: Any, kind: str) -> bool:
    """Whether a container of this `kind` can hold the track: as a copy, or sound also decoded to PCM."""
    if track.type == "audio" and track.codec_context and kind in ("mov", "matroska"):
        return True
    return track.type in ("audio", "subtitle") and _can_copy(track, kind)


def _plain_sound(container: Any, track: Any) -> Any:
    decoder = track.codec_context
    codec = "pcm_s16le" if decoder.format and decoder.format.bits <= 16 else "pcm_s24le"
    return container.add_stream(codec, decoder.sample_rate, layout=decoder.layout)


def _codec_name(track: Any) -> str:
    return str(track.codec_context.codec.canonical_name) if track.codec_context else "unknown"


def _described(track: Any) -> str:
    return f"{track.type} track {track.index} ({_codec_name(track)})"
