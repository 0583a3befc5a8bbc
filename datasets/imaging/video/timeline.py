"""One clock for all the tracks of a video, whose own clock may start anywhere, and start again."""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import av

from stepcell.datasets.imaging.video.container import opened_container

_JITTER, _SPLICE = 0.1, 10  # seconds by which a clock may step back, and a transport stream's forward


@attrs.frozen
class Timeline:
    """A file's parts, each with a clock of its own, laid end to end."""

    shifts: list[Fraction]
    """The seconds to add to the times in each part."""
    starts: list[float]
    """When each part starts, on the one clock."""
    end: float
    """The end of the longest track, in seconds."""
    in_step: bool
    """Whether the sound has the same parts as the picture."""

    @classmethod
    def of(cls, path: Path) -> "Timeline":
        spans: dict[int, tuple[Fraction, Fraction]] = {}
        last_parts: dict[int, int] = {}
        with opened_container(path) as container:
            from_zero = is_broadcast(container)
            for packet, part in _with_parts(container):
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    start, end = stamp * packet.time_base, (stamp + (packet.duration or 0)) * packet.time_base
                    earliest, latest = spans.get(part, (start, end))
                    spans[part] = min(start, earliest), max(end, latest)
                    if packet.stream.type in ("video", "audio"):
                        last_parts[packet.stream.index] = part
        shifts, starts, end = [], [], Fraction(0)
        for part, (earliest, latest) in sorted(spans.items()):
            shifts.append(end - earliest if part or from_zero else Fraction(0))
            starts.append(float(earliest + shifts[-1]))
            end = latest + shifts[-1]
        return cls(shifts or [Fraction(0)], starts, float(end), len(set(last_parts.values())) < 2)

    def packets(self, container: Any) -> Iterator[Any]:
        """All packets of the open file, on the one clock."""
        for packet, part in _with_parts(container):
            if shift := self.shifts[min(part, len(self.shifts) - 1)]:
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts = (
                    None if at is None else at + ticks for at in (packet.pts, packet.dts)
                )
            yield packet


def is_broadcast(container: Any) -> bool:
    """Whether the format is one that is cut and joined anywhere, as MPEG's streams are."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def _with_parts(container: Any) -> Iterator[tuple[Any, int]]:
    """Each packet, and how often its track's clock has jumped. Subtitles are too sparse, and follow the picture."""
    picture, longest = container.streams.best("video"), _SPLICE if is_broadcast(container) else float("inf")
    before: dict[int, Fraction] = {}
    jumps: Counter[int] = Counter()
    for packet in container.demux():
        is_dense = packet.stream.type in ("video", "audio")
        track = packet.stream.index if is_dense else picture.index
        if is_dense and packet.dts is not None and not packet.is_discard:
            now = packet.dts * packet.time_base
            if not -_JITTER < now - before.get(track, now) < longest:
                jumps[track] += 1
            before[track] = now
        yield packet, jumps[track]
