"""The EXIF tags that stay true of a picture once it is turned upright and changed."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import IFD, Base

Tags = Mapping[int, Any]
"""EXIF tags by number. The value of `CAMERA` and of `GPS` is a table of tags again."""

CAMERA, GPS = int(IFD.Exif), int(IFD.GPSInfo)
DESCRIPTIVE = (
    *(
        Base.DocumentName,
        Base.ImageDescription,
        Base.Make,
        Base.Model,
        Base.Software,
        Base.DateTime,
        Base.Artist,
    ),
    *(
        Base.Copyright,
        Base.Rating,
        Base.XPTitle,
        Base.XPComment,
        Base.XPAuthor,
        Base.XPKeywords,
        Base.XPSubject,
    ),
)
# These count the old pixels. A maker's note holds previews, a position, and offsets into the old file.
_STALE = (
    *(Base.MakerNote, Base.SubjectLocation, 0x9214, Base.CFAPattern),
    *(Base.FocalPlaneXResolution, Base.FocalPlaneYResolution, Base.FocalPlaneResolutionUnit),
)


def exif_of(image: Image.Image) -> Image.Exif:
    try:
        return Image.Image.getexif(image)  # the base class's method, because PNG's own decodes the whole file
    except (SyntaxError, ValueError, struct.error):  # A damaged block does the picture no harm.
        return Image.Exif()


def tags_of(exif: Image.Exif) -> Tags:
    """The tags to keep, without the rotation and the thumbnail. A damaged block gives what can be read."""
    tags: dict[int, Any] = {}
    with suppress(Exception):
        tags |= {int(tag): exif[tag] for tag in DESCRIPTIVE if tag in exif}
        for table in (table for table in (CAMERA, GPS) if table in exif):
            tags[table] = {tag: value for tag, value in exif.get_ifd(table).items() if tag not in _STALE}
        if tags.get(CAMERA, {}).pop(IFD.Interop, None):  # It tells Adobe RGB from sRGB.
            tags[CAMERA][int(IFD.Interop)] = dict(exif.get_ifd(IFD.Interop))
    return tags


def with_size(tags: Tags, height: int, width: int) -> Tags:
    if Base.ExifImageWidth not in tags.get(CAMERA, ()):
        return tags
    return {**tags, CAMERA: tags[CAMERA] | {Base.ExifImageWidth: width, Base.ExifImageHeight: height}}


def exif_block(tags: Tags) -> bytes:
    """The tags as the block that JPEG, PNG and WebP store. Empty for no tags."""
    exif = Image.Exif()
    exif.update(writable(tags))
    return exif.tobytes() if len(exif) else b""


def table_bytes(tags: Tags, table: int | None, offset: int = 0) -> bytes:
    """One table of a little-endian TIFF, which is to lie at `offset`."""
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II", group=table)
    directory.update(tags)
    return directory.tobytes(offset)


def writable(tags: Tags, table: int | None = None) -> dict[int, Any]:
    """The tags in the form in which Pillow writes them as they were read, less those that it cannot write."""
    kept = {}
    for tag, value in tags.items():
        with suppress(Exception):  # Cameras store values of any type under any tag.
            if isinstance(value, dict):
                value = writable(value, tag)
            elif isinstance(value, str) and not value.isascii():  # Pillow reads Latin-1, and would write "?".
                value = value.encode("latin-1")
            table_bytes({tag: value}, table)
            kept[tag] = value
    return kept
