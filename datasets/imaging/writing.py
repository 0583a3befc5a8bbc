"""Writing pictures with their depth, alpha and metadata, as far as the format holds them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from stepcell.datasets.imaging import png
from stepcell.datasets.imaging.exif import exif_block
from stepcell.datasets.imaging.metadata import INCH, NO_UNIT, Metadata
from stepcell.datasets.imaging.picture import Picture, TimedPicture
from stepcell.datasets.imaging.tiff_writing import write_tiff
from stepcell.runtime.errors import InputError, RunError

QUALITY = 95


class Format(NamedTuple):
    name: str
    """Pillow's name for the format."""
    bits: int = 8
    alpha: bool = True
    metadata: bool = True
    longest_side: int = 2**31


_JPEG, _TIFF = Format("JPEG", alpha=False, longest_side=65_500), Format("TIFF", bits=32)
FORMATS = {
    ".png": Format("PNG", bits=16),
    **dict.fromkeys((".tif", ".tiff"), _TIFF),
    **dict.fromkeys((".jpg", ".jpeg", ".jfif", ".mpo"), _JPEG),
    ".webp": Format("WEBP", longest_side=16_383),
    ".avif": Format("AVIF", longest_side=16_384),
    ".gif": Format("GIF", metadata=False, longest_side=65_535),
    ".jp2": Format("JPEG2000", metadata=False),
    ".bmp": Format("BMP", alpha=False, metadata=False),
    **dict.fromkeys((".pgm", ".ppm", ".pnm"), Format("PPM", bits=16, alpha=False, metadata=False)),
}


def write_picture(path: Path, picture: Picture, quality: int | None = None) -> None:
    """Write the format that the suffix names. `losses` says what that cannot hold.

    `quality`, from 1 to 100, is for JPEG and AVIF, and makes WebP lossy.
    """
    form = FORMATS[path.suffix.lower()]
    picture = _fitted(picture, form, path)
    with _writing(path):
        if form is _TIFF:
            write_tiff(path, [picture])
        elif form.name == "PNG":  # Pillow writes only the metadata.
            speck = Picture(np.zeros((1, 1, 1), np.uint8), metadata=picture.metadata)
            chunks = png.chunks(io.BytesIO(_encoded(speck, form, quality)))
            path.write_bytes(png.with_chunks(png.encode(picture.stacked()), chunks))
        elif picture.pixels.dtype == np.uint8:
            path.write_bytes(_encoded(picture, form, quality))
        else:
            path.write_bytes(cv2.imencode(".pnm", picture.pixels[..., ::-1])[1].tobytes())


def write_stack(path: Path, pictures: Iterable[Picture], count: int = 1) -> None:
    """Write a TIFF with a page for each of `count` pictures, taken one at a time."""
    with _writing(path):
        write_tiff(path, (_fitted(picture, _TIFF, path) for picture in pictures), count)


def write_frames(path: Path, frames: Sequence[TimedPicture], loops: int | None, quality: int | None) -> None:
    """Write an animation, which is played `loops` times: for ever with 0, and once with None."""
    form = FORMATS[path.suffix.lower()]._replace(bits=8)
    first, *rest = (_fitted(frame.picture, form, path) for frame in frames)
    ends = [round(1000 * (frame.time + frame.duration)) for frame in frames]
    options = {"save_all": True, "append_images": list(map(as_pillow, rest))}
    options["duration"] = np.diff([0, *ends]).tolist()
    if form.name != "GIF" or loops is not None:
        options["loop"] = 1 if loops is None else loops
    if form.name == "GIF" and first.alpha is not None:
        options["disposal"] = 2  # or each frame would show through the next
    with _writing(path):
        path.write_bytes(_encoded(first, form, quality, **options))


def losses(picture: Picture, suffix: str) -> list[str]:
    """What the picture has, and a file with this suffix cannot hold."""
    form, metadata = FORMATS[suffix.lower()], picture.metadata
    colour_chunks = {name for name, _ in metadata.png_chunks} & set(png.COLOUR_CHUNKS)
    has = {
        "bit depth": 8 * picture.pixels.itemsize > form.bits,
        "transparency": picture.alpha is not None and not form.alpha,
        "metadata": bool(metadata.profile or metadata.exif) and not form.metadata,
        "PNG colour chunks": bool(colour_chunks) and b"sRGB" not in colour_chunks and form.name != "PNG",
        "place on the map": bool(metadata.place) and form is not _TIFF,
        "scale": bool(metadata.stack and metadata.stack.notes and metadata.resolution) and form is not _TIFF,
    }
    return [what for what, is_lost in has.items() if is_lost]


def as_pillow(picture: Picture) -> Image.Image:
    """The picture as a Pillow image, with its profile, resolution and EXIF in `info`."""
    array = picture.stacked()
    image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    image.info.update(_pillow_options(picture.metadata.of_picture(*picture.pixels.shape)))
    return image


def _fitted(picture: Picture, form: Format, path: Path) -> Picture:
    """The picture as the format can hold it. Without alpha, it lies on white."""
    height, width, channels = picture.pixels.shape
    if max(height, width) > form.longest_side:
        raise InputError(
            f"A picture of {width}x{height} is too large for {path.suffix}, whose sides end at "
            f"{form.longest_side:,}. Pass --format png, or --resize."
        )
    if picture.alpha is not None and not form.alpha:
        picture = picture.on_white()
    if 8 * picture.pixels.itemsize > form.bits:
        picture = picture.as_type(np.dtype(f"uint{form.bits}"))
    stored = 3 if form.name == "WEBP" else channels
    return attrs.evolve(picture, metadata=picture.metadata.of_picture(height, width, stored))


def _encoded(picture: Picture, form: Format, quality: int | None, **options: Any) -> bytes:
    array, stream = picture.stacked(), io.BytesIO()
    image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    options |= _pillow_options(picture.metadata, form.name in ("WEBP", "AVIF"))
    if form.name == "WEBP" and quality is None:
        options |= {"lossless": True, "exact": True}
    elif form.name in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = quality or QUALITY
    image.save(stream, form.name, compress_level=3, **options)
    content = stream.getvalue()
    return png.with_chunks(content, picture.metadata.png_chunks) if form.name == "PNG" else content


def _pillow_options(metadata: Metadata, dpi_in_exif: bool = False) -> dict[str, Any]:
    tags, resolution = dict(metadata.exif), metadata.resolution
    if resolution and resolution.unit == NO_UNIT and resolution.x == resolution.y:
        resolution = None
    if resolution and (tags or dpi_in_exif):
        tags[Base.XResolution], tags[Base.YResolution], tags[Base.ResolutionUnit] = *resolution.dpi, INCH
    options = {
        "icc_profile": metadata.profile,
        "dpi": resolution and resolution.dpi,
        "exif": exif_block(tags),
    }
    return {name: value for name, value in options.items() if value}


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror or error}).") from error
