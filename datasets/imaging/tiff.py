"""TIFF, through tifffile: any layout, byte order and type of sample, and stacks."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from stepcell.datasets.imaging.picture import MAX_PIXELS, Picture

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PAGES = 100_000
_CLASSIC_BYTES = 4_000_000_000  # A larger file must be a BigTIFF, which fewer programs open.
_TILE_SAMPLES = 1 << 26  # of a tile that is far larger than its image
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6)
_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


class Tiff:
    """One page of an open file."""

    def __init__(self, file: tifffile.TiffFile, index: int) -> None:
        self.file = file
        # ImageJ describes only the first page of a stack beyond 4 GB. The others follow its pixels.
        self.skipped = index if index and not file.pages.is_multipage else 0
        page: Any = file.pages[index - self.skipped]
        self.page = page
        self.size = (int(self.page.imagelength), int(self.page.imagewidth))
        self.orientation = self.page.tags.valueof("Orientation", 1)
        self.profile = self.page.iccprofile if self.page.photometric == PHOTOMETRIC.RGB else None

    @property
    def is_plain(self) -> bool:
        """Whether its samples are grey or RGB as they stand. Palettes, inks and the like need converting."""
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
        """How many are read. GDAL calls three bands grey, and a fourth may be infrared rather than alpha."""
        page = self.page
        colours = 3 if page.photometric == PHOTOMETRIC.RGB or page.samplesperpixel == 3 else 1
        extra = page.extrasamples[:1] if colours == 1 or page.photometric == PHOTOMETRIC.RGB else ()
        return colours + (page.samplesperpixel > colours and tuple(extra) != (EXTRASAMPLE.UNSPECIFIED,))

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
        """(H, W, 1 to 4) of a page that `is_plain`, in the file's own type."""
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
def open_tiff(stream: IO[bytes], index: int) -> Iterator[Tiff]:
    token = _complaints.set([])
    try:
        with tifffile.TiffFile(stream) as file:
            yield Tiff(file, index)
    finally:
        _complaints.reset(token)


def write_tiff(path: Path, pictures: Iterable[Picture], count: int = 1) -> None:
    """A page for each picture, one in memory at a time. `count` foretells whether 4 GB will do."""
    pictures = iter(pictures)
    first = next(pictures)
    size = count * (first.pixels.nbytes + (0 if first.alpha is None else first.alpha.nbytes))
    with tifffile.TiffWriter(path, bigtiff=size > _CLASSIC_BYTES, ome=False) as writer:
        for picture in chain([first], pictures):
            array = picture.stacked()
            writer.write(
                array[..., 0] if array.shape[2] == 1 else array,
                photometric="rgb" if array.shape[2] >= 3 else "minisblack",
                planarconfig="contig" if array.shape[2] > 1 else None,
                extrasamples=None if picture.alpha is None else ["unassalpha"],
                iccprofile=picture.profile,
                contiguous=True,
            )


def _keep_complaint(record: logging.LogRecord) -> bool:
    """tifffile logs what it steps over, which is mostly odd metadata."""
    if (complaints := _complaints.get()) is not None:
        complaints.append(record.getMessage())
    return complaints is None


logging.getLogger("tifffile").addFilter(_keep_complaint)
