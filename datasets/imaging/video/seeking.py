"""A video's frames in any order, as training draws them."""

from bisect import bisect_right
from functools import lru_cache
from pathlib import Path

import attrs
import av

from stepcell.datasets.imaging.picture import Picture, VideoPage
from stepcell.datasets.imaging.video.container import opened_container
from stepcell.datasets.imaging.video.decoding import deinterlaced
from stepcell.datasets.imaging.video.reading import Video, open_video
from stepcell.runtime.errors import InputError

# Decoding starts at a key frame, so frames are decoded in blocks. No file stays open, as loaders fork.
_BLOCK, _KEPT_BLOCKS = 16, 4


@attrs.frozen(eq=False)
class _Index:
    """When a video's frames and its key frames are shown, in its own time base."""

    video: Video
    times: list[int]
    keys: list[int]


def video_pages(file: Path) -> list[VideoPage]:
    """Each frame of a video, counted without decoding."""
    return [VideoPage(file, number) for number in range(len(_index(file).times))]


def video_size(file: Path) -> tuple[int, int]:
    return _index(file).video.size


def read_video_page(page: VideoPage) -> Picture:
    index = _index(page.file)
    block, place = divmod(page.index, _BLOCK)
    return index.video.picture(_block(index, block)[place], index.video.stored_size)


def video_fault(file: Path, *, whole: bool = False) -> str | None:
    """Why a video cannot be used. Only its first frame is decoded, unless the `whole` is asked for."""
    try:
        index = _index(file)
        return index.video.fault() if whole else None
    except InputError as error:
        return str(error)


def _index(file: Path) -> _Index:
    return _index_at(file, file.stat().st_mtime_ns if file.exists() else 0)


@lru_cache(1 << 16)
def _index_at(file: Path, changed: int) -> _Index:
    video, times = open_video(file), set()
    keys: list[int] = []
    with opened_container(file) as container:
        for packet in container.demux(container.streams.best("video")):
            if packet.pts is not None:
                if packet.is_keyframe and keys and packet.pts <= keys[-1] and not packet.is_discard:
                    raise InputError(
                        f"{file}: its clock starts again, so its frames cannot be found. Save it again."
                    )
                if packet.is_keyframe:
                    keys.append(packet.pts)
                # A file that was trimmed without encoding keeps frames that are never shown.
                if not packet.is_discard and keys and packet.pts >= keys[0]:
                    times.add(packet.pts)
    if not times:
        raise InputError(f"{file}: its frames have no times. Save it again as MP4 or MKV.")
    return _Index(video, sorted(times), sorted(keys))


@lru_cache(_KEPT_BLOCKS)
def _block(index: _Index, number: int) -> list[av.VideoFrame]:
    wanted = index.times[number * _BLOCK :][:_BLOCK]
    key, found = bisect_right(index.keys, wanted[0]) - 1, {}
    # Some containers seek by the time of decoding, and land a key frame late.
    for start in range(key, max(key - 2, -1), -1):
        with opened_container(index.video.path) as container:
            stream = container.streams.best("video")
            if start:
                container.seek(index.keys[start], stream=stream)
            for frame in container.decode(stream):
                if frame.pts in wanted:
                    found[frame.pts] = frame
                if (frame.pts or 0) >= wanted[-1]:
                    break
        if len(found) == len(wanted):
            frames = [found[time] for time in wanted]
            if any(frame.interlaced_frame for frame in frames):
                return [frame for frame, _ in deinterlaced((frame, None) for frame in frames)]
            return frames
    raise _damaged(index.video.path, index.times.index(min(set(wanted) - found.keys())))


def _damaged(file: Path, number: int) -> InputError:
    return InputError(f"{VideoPage(file, number)}: cannot be decoded. Save the video again, or remove it.")
