"""Writing TIFF through tifffile: single pictures and stacks, with the axes, scale and place that they came with."""

import math
import struct
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import tifffile
from PIL.ExifTags import Base

from stepcell.datasets.imaging.exif import CAMERA, GPS, Tags, table_bytes, writable
from stepcell.datasets.imaging.metadata import Stack
from stepcell.datasets.imaging.picture import Picture
from stepcell.datasets.imaging.tiff import GEO_TYPES

_CLASSIC_BYTES = 4_000_000_000  # A larger file must be a BigTIFF, which fewer programs open.
_STEPS_IN_DEPTH, _STEPS_IN_TIME = ("spacing", "PhysicalSizeZ"), ("finterval", "TimeIncrement")


def write_tiff(path: Path, pictures: Iterable[Picture], count: int = 1) -> None:
    """Write a page for each of `count` pictures, one in memory at a time."""
    pictures = iter(pictures)
    first = next(pictures)
    array, stack = _samples(first), _arrangement(first, count)
    is_big = count * array.nbytes > _CLASSIC_BYTES
    tags = writable(first.metadata.exif)
    tables = {table: tags.pop(table) for table in (CAMERA, GPS) if tags.get(table)}
    imagej, ome = (bool(stack and stack.kind == kind) for kind in ("imagej", "ome"))
    # ImageJ has its own way past 4 GB.
    with tifffile.TiffWriter(
        path, bigtiff=is_big and not imagej, byteorder="<", imagej=imagej, ome=ome
    ) as writer:
        if stack:
            writer.write(
                map(_samples, chain([first], pictures)),
                shape=stack.shape + array.shape,
                dtype=array.dtype,
                metadata={**stack.notes, "axes": stack.axes + "YXS"[: array.ndim]},
                **_page_options(first, tags | {Base.ImageDescription: None}, [] if is_big else tables),
            )
        else:
            for picture in chain([first], pictures):
                options = _page_options(picture, tags, [] if is_big or picture is not first else tables)
                writer.write(_samples(picture), compression="zlib", metadata=None, **options)
    if tables and not is_big:
        _append_tables(path, tables)


def _samples(picture: Picture) -> np.ndarray:
    array = picture.stacked()
    return array[..., 0] if array.shape[2] == 1 else array


def _arrangement(first: Picture, count: int) -> Stack | None:
    """The arrangement of the input's pages, if it can describe a result of `count` pages."""
    if (stack := first.metadata.stack) is None:
        return None
    factor, rest = divmod(count, math.prod(stack.shape))
    if rest or (factor > 1 and len(stack.shape) != 1):
        return None
    if factor > 1:  # Interpolation has added frames.
        names = _STEPS_IN_DEPTH if stack.axes == "Z" else _STEPS_IN_TIME
        steps = {name: stack.notes[name] / factor for name in names if name in stack.notes}
        notes = {name: note for name, note in stack.notes.items() if name != "Labels"} | steps
        stack = attrs.evolve(stack, shape=(count,), notes=notes)
    is_bytes_in_colour = first.pixels.dtype == np.uint8 and first.pixels.shape[2] == 3
    is_for_imagej = first.stacked().shape[2] == 1 or is_bytes_in_colour
    return stack if is_for_imagej or stack.kind != "imagej" else attrs.evolve(stack, kind="shaped", notes={})


def _page_options(picture: Picture, tags: Tags, tables: Iterable[int]) -> dict[str, Any]:
    metadata, own = picture.metadata, dict(tags)
    description, software = (own.pop(tag, None) for tag in (Base.ImageDescription, Base.Software))
    extra = [(tag, *_typed(tag, value), True) for tag, value in own.items()]
    extra += [(tag, GEO_TYPES[tag], len(value), value, True) for tag, value in metadata.place.items()]
    extra += [(table - 1, "I", 1, 0, True) for table in tables]  # tifffile refuses the pointers' own numbers
    return {
        "photometric": "rgb" if picture.pixels.shape[2] == 3 else "minisblack",
        "planarconfig": None if picture.pixels.shape[2] == 1 and picture.alpha is None else "contig",
        "extrasamples": None if picture.alpha is None else ["unassalpha"],
        "iccprofile": metadata.profile,
        "resolution": metadata.resolution and metadata.resolution[:2],
        "resolutionunit": metadata.resolution and metadata.resolution.unit,
        "description": description,
        "software": software,
        "extratags": extra,
    }


def _typed(tag: int, value: Any) -> tuple[str, int, Any]:
    """A descriptive tag's type, count and value, as tifffile takes them."""
    if isinstance(value, int):
        return "H", 1, value
    return ("B", len(value), bytes(value)) if tag >= Base.XPTitle else ("s", 0, value)


def _append_tables(path: Path, tables: dict[int, Tags]) -> None:
    """Add EXIF's tables to the end of the file, and turn the tags that stood in for them into their pointers."""
    with tifffile.TiffFile(path) as file:
        entries = {table: file.pages.first.tags[table - 1].offset for table in tables}
    with path.open("r+b") as stream:
        for table, tags in tables.items():
            stream.write(bytes(stream.seek(0, 2) % 2))  # A table starts at an even place.
            start = stream.tell()
            stream.write(table_bytes(tags, table, start))
            stream.seek(entries[table])
            stream.write(struct.pack("<HHII", table, 4, 1, start))
