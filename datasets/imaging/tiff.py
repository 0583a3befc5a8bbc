"""TIFF, through tifffile: any layout, byte order and type of sample, and stacks."""

import io
import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from stepcell.datasets.imaging.exif import tags_of
from stepcell.datasets.imaging.metadata import NO_UNIT, Metadata, Resolution, Stack
from stepcell.datasets.imaging.picture import MAX_PIXELS, Page

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PAGES = 100_000
GEO_TYPES = {33550: "d", 33922: "d", 34264: "d", 34735: "H", 34736: "d", 34737: "s", 42113: "s"}
"""tifffile's type for each of GeoTIFF's tags, and for GDAL's value of missing data."""
_IMAGEJ_NOTES = (
    *(
        "unit",
        "yunit",
        "zunit",
        "tunit",
        "vunit",
        "spacing",
        "finterval",
        "fps",
        "xorigin",
        "yorigin",
        "zorigin",
    ),
    *("mode", "min", "max", "cf", "c0", "c1", "Ranges", "LUTs", "Labels", "Info"),
)
_TILE_SAMPLES = 1 << 26  # of a tile that is far larger than its image
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6)
_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


class Directory(NamedTuple):
    """A TIFF's pages, their offsets and their arrangement, which only a pass over the whole file tells."""

    pages: list[int]
    offsets: dict[int, int]
    stack: Stack | None


class Tiff:
    """One page of an open file."""

    def __init__(self, file: tifffile.TiffFile, stream: IO[bytes], page: Page | None) -> None:
        self._stream = stream
        self.file, self.skipped = file, 0
        self.page: Any = file.pages.first
        if page and page.index:
            if offset := directory_of(page.file).offsets.get(page.index):
                file.filehandle.seek(offset)
                self.page = tifffile.TiffPage(file, page.index)
            else:  # ImageJ describes only the first page of a stack beyond 4 GB. The others follow its pixels.
                self.skipped = page.index
        self.size = (int(self.page.imagelength), int(self.page.imagewidth))
        self.orientation = self.page.tags.valueof("Orientation", 1)

    @property
    def xmp(self) -> bytes:
        return repr(self.page.tags.valueof("XMP", "")).encode()

    def metadata(self, stack: Stack | None = None) -> Metadata:
        """The page's metadata, before it is turned upright."""
        page, exif = self.page, Image.Exif()
        exif.endian, exif.bigtiff = self.file.byteorder, self.file.is_bigtiff
        exif.load_from_fp(self._stream, page.offset)
        tags = dict(tags_of(exif))
        if page.is_imagej or page.is_ome or page.is_shaped:
            tags.pop(Base.ImageDescription, None)
        resolution = None
        with suppress(ArithmeticError, TypeError, ValueError):
            x, y = page.resolution
            # Without a unit, 1 is what writers put for "unknown". ImageJ names its unit in the description.
            if (
                min(x, y) > 0
                and "XResolution" in page.tags
                and (stack or (x, y, page.resolutionunit) != (1, 1, NO_UNIT))
            ):
                resolution = Resolution(x, y, int(page.resolutionunit))
        place = {tag: page.tags[tag].value for tag in GEO_TYPES if tag in page.tags}
        place = {
            tag: value if GEO_TYPES[tag] == "s" else tuple(np.ravel(value)) for tag, value in place.items()
        }
        return Metadata(
            self.size, page.iccprofile, exif=tags, resolution=resolution, place=place, stack=stack
        )

    def in_pillow(self, stream: IO[bytes]) -> Image.Image:
        """The page as a Pillow image, from another `stream` of the file."""
        file, moved = self.file, _StartingAt(stream)  # type: ignore[arg-type]
        start = moved.read(file.tiff.offsetsize)
        moved.header = start + struct.pack(file.tiff.offsetformat, self.page.offset)
        moved.seek(0)
        return Image.open(moved, "r", ("TIFF",))

    @property
    def is_plain(self) -> bool:
        """Whether the page's samples are grey or RGB as they stand. Palettes, inks and the like need converting."""
        page = self.page
        if page.photometric == PHOTOMETRIC.MINISWHITE or EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            return bool(page.bitspersample > 8)
        known = page.compression in tifffile.TIFF.DECOMPRESSORS and page.compression not in _FAX
        return (
            known
            and page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
            and page.bitspersample >= 8
        )

    @property
    def channels(self) -> int:
        """The number of channels that are read. GDAL calls three bands grey, and a fourth may be infrared."""
        page = self.page
        channels = 3 if page.photometric == PHOTOMETRIC.RGB or page.samplesperpixel == 3 else 1
        extra = page.extrasamples[:1] if channels == 1 or page.photometric == PHOTOMETRIC.RGB else ()
        return channels + (page.samplesperpixel > channels and tuple(extra) != (EXTRASAMPLE.UNSPECIFIED,))

    def pages(self) -> list[int]:
        """The indices of the file's images, which thumbnails, overviews and masks are not."""
        file, count = self.file, len(self.file.pages)
        if any("offset" in complaint and "page" in complaint for complaint in _complaints.get() or ()):
            raise ValueError(f"it is cut off after page {count}")
        described = count == 1 and self.page.is_final and (file.imagej_metadata or {}).get("images", 1)
        if max(count, described) > MAX_PAGES:
            raise ValueError(f"it has more than {MAX_PAGES:,} pages")
        if described:
            return list(range(described))
        return [0] + [i for i in range(1, count) if not (file.pages[i].aspage().subfiletype & 0b101)]

    def samples(self) -> NDArray[Any]:
        """The pixels (H, W, 1 to 4) of a page that `is_plain`, in the file's own type."""
        page, handle = self.page, self.file.filehandle
        if page.imagedepth > 1 or (page.samplesperpixel > self.channels and self.channels < 3):
            count = max(page.imagedepth, page.samplesperpixel)
            raise ValueError(f"a page has {count} planes, where grey or RGB should be; save each as a page")
        if page.size > 4 * MAX_PIXELS or np.prod(page.chunks, dtype=float) > max(
            2 * page.size, _TILE_SAMPLES
        ):
            raise ValueError("it has too many samples, or oversized tiles")
        ends = [start + count for start, count in zip(page.dataoffsets, page.databytecounts, strict=True)]
        if len(ends) < np.prod(page.chunked) or max(ends) + self.skipped * page.nbytes > handle.size:
            raise ValueError("it is truncated")
        if self.skipped:
            start = page.dataoffsets[0] + self.skipped * page.nbytes
            array = handle.read_array(self.file.byteorder + page.dtype.char, page.size, start)
        else:
            array = page.asarray(maxworkers=1)
        planes = array.reshape(page.shaped)[:, 0]  # (separate samples, H, W, interleaved samples)
        array = np.moveaxis(planes, 0, 2).reshape(*self.size, -1)[..., : self.channels]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            array[..., 0] = (1 if array.dtype.kind == "f" else (1 << page.bitspersample) - 1) - array[..., 0]
        return array


@contextmanager
def open_tiff(stream: IO[bytes], page: Page | None = None) -> Iterator[Tiff]:
    """Open the first page, or another."""
    token = _complaints.set([])
    try:
        with tifffile.TiffFile(stream) as file:
            yield Tiff(file, stream, page)
    finally:
        _complaints.reset(token)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in MAGICS


def directory_of(path: Path) -> Directory:
    status = path.stat()
    return _directory(path, status.st_size, status.st_mtime_ns)


@lru_cache(256)
def _directory(path: Path, *version: int) -> Directory:
    with path.open("rb") as stream, open_tiff(stream) as tiff:
        indices, pages = tiff.pages(), tiff.file.pages
        offsets = {index: pages[index].offset for index in indices if index < len(pages)}
        return Directory(indices, offsets, _stack_of(tiff.file, len(indices)))


def _stack_of(file: tifffile.TiffFile, count: int) -> Stack | None:
    """The arrangement of the pages. None unless the file describes all `count` of them as one array."""
    with suppress(Exception):  # Odd descriptions do not keep the pages from being read.
        [series] = file.series if file.is_ome or file.is_imagej or file.is_shaped else []
        leading = len(series.shape) - len(series.keyframe.shape)
        axes, shape = series.axes[:leading], series.shape[:leading]
        if math.prod(shape) == count and series.kind == "imagej":
            notes = {
                name: note for name, note in (file.imagej_metadata or {}).items() if name in _IMAGEJ_NOTES
            }
            return Stack("imagej", axes.replace("I", "Z"), shape, notes)
        if math.prod(shape) == count and series.kind == "ome":
            pixels = tifffile.xml2dict(file.ome_metadata or "")["OME"]["Image"]["Pixels"]
            notes = {
                name: note for name, note in pixels.items() if name.startswith(("Physical", "TimeIncrement"))
            }
            channels = pixels["Channel"] if isinstance(pixels["Channel"], list) else [pixels["Channel"]]
            if all("Name" in channel for channel in channels):
                notes["Channel"] = {"Name": [str(channel["Name"]) for channel in channels]}
            return Stack("ome", axes, shape, notes)
        if math.prod(shape) == count > 1:
            return Stack("shaped", axes, shape, {})
    return None


class _StartingAt(io.BufferedReader):
    """A TIFF whose header points to another page. Pillow would walk there through all pages before it."""

    header = b""

    def read(self, size: int | None = -1) -> bytes:
        at, data = self.tell(), super().read(size)
        patch = self.header[at : at + len(data)]
        return patch + data[len(patch) :]


def _keep_complaint(record: logging.LogRecord) -> bool:
    """A log filter that collects what tifffile steps over while a file is open, which is mostly odd metadata."""
    if (complaints := _complaints.get()) is not None:
        complaints.append(record.getMessage())
    return complaints is None


logging.getLogger("tifffile").addFilter(_keep_complaint)
