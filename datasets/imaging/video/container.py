"""Which files are videos, and opening one without letting it name other files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av

from stepcell.datasets.imaging.picture import MAX_PIXELS
from stepcell.runtime.errors import InputError

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts"),
    *(".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".flv"),
)
HEAD_BYTES = 600
VIDEO_HEAD = re.compile(
    rb"(?s).{4}(ftyp(?!avi[fs]|he[iv]|mif|msf|jp|crx)|moov|mdat|wide)"  # MP4 and MOV, less the stills of that family
    rb"|\x1aE\xdf\xa3|RIFF.{4}AVI |0&\xb2u|FLV\x01|\0\0\x01[\xba\xb3]"  # Matroska, AVI, ASF, FLV, MPEG
    rb"|(G.{187}){3}|(.{4}G.{187}){3}"  # transport streams
)
_PLAYLIST_HEAD = re.compile(rb"(?is)\W*(EXTM3U|ffconcat|playlist\]|reference\]|asx|v=0)|.*<(MPD|smil)\b")
# No demuxer here opens another file or an address.
_DEMUXERS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv"}
DECODER_LIMIT = {"max_pixels": str(MAX_PIXELS)}
# PyAV 17, the last for Python 3.10, and 18 need this to open a file whose tags are not UTF-8. Later ones refuse it.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith(("17.", "18.")) else {}
)


def is_video_name(name: str) -> bool:
    return not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES


def holds_video(path: Path) -> bool:
    """Whether the file starts as a video does, whatever its name."""
    return bool(VIDEO_HEAD.match(_head(path)))


def open_container(path: Path) -> Any:
    """Open a video with PyAV, by its absolute path, which is never taken for a URL."""
    try:
        # Opening would decode a frame of any size.
        return av.open(str(path.absolute()), options=DECODER_LIMIT, container_options=_DEMUXERS, **_ANY_TAGS)
    except av.FFmpegError as error:
        raise _unreadable(path, error) from None


@contextmanager
def opened_container(path: Path) -> Iterator[Any]:
    """Open a video, and turn whatever FFmpeg raises meanwhile into a message that names the file."""
    try:
        with open_container(path) as container:
            yield container
    except av.FFmpegError as error:
        raise _unreadable(path, error) from None


def require_within_limit(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        limit = MAX_PIXELS // 10**6
        raise InputError(f"{path}: its frames of {width}x{height} exceed the limit of {limit} megapixels.")


def _unreadable(path: Path, error: av.FFmpegError) -> InputError:
    if _PLAYLIST_HEAD.match(_head(path)):
        return InputError(f"{path}: is a playlist, which names other files. Give the videos themselves.")
    cause = error.strerror if isinstance(error, OSError) else "it is damaged, or of an unknown kind"
    return InputError(f"{path}: cannot be read as a video ({cause}).")


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError:  # Its reader names the cause.
        return b""
