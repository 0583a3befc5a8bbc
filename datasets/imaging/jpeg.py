"""Mending and cleaning a JPEG without encoding it again."""

import io

import numpy as np
from PIL import Image

_END, _SCAN = b"\xff\xd9", b"\xff\xda"
_MOST_LOST = 8 * 16 * 16  # pixels: a few blocks in the last corner
_PERSONAL = {"APP1": b"", "APP13": b"", "APP2": b"MPF"}  # EXIF and XMP; IPTC; the index of further pictures


def completed(content: bytes) -> bytes | None:
    """The file with its end marker, if it lacks no more than its last few bytes.

    The lost pixels are those that depend on what stands in for the missing bytes.
    """
    if content.endswith(_END):
        return None
    try:
        first, second = (
            np.array(Image.open(io.BytesIO(content + filler + _END))) for filler in (b"", b"Z" * 9999)
        )
    except OSError:
        return None
    lost = (first != second).reshape(*first.shape[:2], -1).any(2)
    is_small = lost.sum() <= min(_MOST_LOST, lost.size / 4) and not lost[:-18].any()
    return content + _END if is_small else None


def with_only(content: bytes, exif: bytes) -> bytes:
    """The file's first picture, with this EXIF block in place of all that could say where it was taken."""
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        segments = image.applist  # type: ignore[attr-defined]
    last = max((content.index(data) + len(data) for _, data in segments), default=0)
    end = content.find(_END, content.index(_SCAN, last))  # Phones append a video, or further pictures.
    content = content[: end + len(_END)] if end > 0 else content
    for name, data in segments:
        if name in _PERSONAL and data.startswith(_PERSONAL[name]):
            new = _segment(name, exif) if exif and data.startswith(b"Exif") else b""
            content = content.replace(_segment(name, data), new, 1)
    return content


def _segment(name: str, data: bytes) -> bytes:
    return bytes([0xFF, 0xE0 + int(name.removeprefix("APP"))]) + (len(data) + 2).to_bytes(2, "big") + data
