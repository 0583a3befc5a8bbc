"""Decoding an image, whatever its name says it is."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from stepcell.datasets.imaging import jpeg, png
from stepcell.datasets.imaging.exif import exif_of
from stepcell.datasets.imaging.listing import HEIC_ADVICE, READS_HEIC
from stepcell.datasets.imaging.metadata import Metadata
from stepcell.datasets.imaging.picture import MAX_PIXELS, Frame, Page, Picture, Source, VideoPage, file_of
from stepcell.datasets.imaging.tiff import MAGICS, Tiff, directory_of, open_tiff
from stepcell.datasets.imaging.video.container import HEAD_BYTES, VIDEO_HEAD, is_video_name
from stepcell.datasets.imaging.video.seeking import read_video_page, video_pages, video_size
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

# Pillow warns of damaged EXIF blocks, which do no harm, and of sizes that MAX_PIXELS allows.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Editors' histories and printers' profiles exceed Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM", "GIF", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# What gets saved under an image's name, by its first bytes.
_OTHER_KINDS: dict[str, bytes | re.Pattern[bytes]] = {
    "JPEG XL": rb"\xff\n|\0\0\0\x0cJXL ",
    "a web page or SVG": rb"(?i)\s*<(!doctype|html|\?xml|svg)",
    "a Git LFS pointer": rb"version http",
    "PDF": rb"%PDF",
    "a Photoshop file": rb"8BPS",
    "a video": VIDEO_HEAD,
}


def read_picture(
    source: Source, *, exif: bool = True, name: str | None = None, bit_depth: int | None = None
) -> Picture:
    """Decode a file, a page or bytes, upright unless `exif` is false.

    `name` stands for the bytes in errors. `bit_depth` says how many of a 16-bit image's bits are in use.
    """
    if isinstance(source, VideoPage):
        return read_video_page(source)
    with opened(source, name) as image:
        if isinstance(image, Tiff):
            return _tiff_picture(image, source, bit_depth)
        return decoded_picture(image, source, exif, bit_depth, name)


def picture_of(image: Image.Image, bit_depth: int | None = None) -> Picture:
    """The picture in a Pillow image, as `read_picture` would give it from the file."""
    try:
        image.load()  # first, since loading turns a TIFF upright and drops its tag
        return decoded_picture(image, bit_depth=bit_depth)
    except (OSError, ValueError) as error:
        raise InputError(f"The image cannot be read ({error}).") from None


def decoded_picture(
    image: Image.Image,
    source: Source | None = None,
    exif: bool = True,
    bit_depth: int | None = None,
    name: str | None = None,
) -> Picture:
    """The picture in an open Pillow image. Its `source` is read again for what Pillow leaves out."""
    orientation, metadata = _orientation(image, exif), Metadata.of(image)
    if source is not None and image.format == "PNG":
        with _stream(source) as stream:
            metadata = attrs.evolve(metadata, png_chunks=png.kept_chunks(stream))
    if source is not None and image.format == "PNG" and png.needs_libpng(image):
        array = png.decode(_content(source))
    elif source is not None and _is_deep_colour(image):
        array = _decode_deep_colour(source)
    elif source is not None and image.format in ("JPEG", "MPO"):
        array = _decode(loaded_jpeg(image, source, name))
    else:
        array = _decode(image)
    return _picture(array, orientation, metadata, bit_depth)


def loaded_jpeg(image: Image.Image, source: Source, name: str | None = None) -> Image.Image:
    """The image with its pixels, even if its file lacks the last few bytes."""
    try:
        image.load()
    except OSError:
        if (content := jpeg.completed(_content(source))) is None:
            raise
        _tell_of_missing_end(name or ("An image" if isinstance(source, bytes) else str(source)))
        return Image.open(io.BytesIO(content))
    return image


def read_image(
    source: Source,
    channels: int = 3,
    *,
    exif: bool = True,
    name: str | None = None,
    bit_depth: int | None = None,
) -> NDArray[np.uint8]:
    """Any image as (H, W, channels) bytes, RGB or grey, without its alpha."""
    return read_picture(source, exif=exif, name=name, bit_depth=bit_depth).to_uint8(channels)


def image_size(source: Source, *, exif: bool = True, name: str | None = None) -> tuple[int, int]:
    """The (height, width) that `read_picture` will give, from the header alone."""
    if isinstance(source, VideoPage):
        return video_size(source.file)
    with opened(source, name) as image:
        height, width = _size(image)
        return (width, height) if _orientation(image, exif) >= 5 else (height, width)


def image_channels(source: Frame) -> int:
    """The image's channels without alpha, 1 or 3, from the header alone."""
    with opened(source) as image:
        if isinstance(image, Tiff):
            return 1 if image.is_plain and image.channels < 3 else 3
        return 1 if _is_grey(image) else 3


def is_deep(source: Frame) -> bool:
    """Whether the header promises more than 8 bits."""
    with opened(source) as image:
        if isinstance(image, Tiff):
            return bool(image.page.bitspersample > 8 and image.page.dtype.kind != "f")
        return image.mode.startswith("I") or _is_deep_colour(image)


def is_picture(file: Path) -> bool:
    """Whether the file opens as an image, whatever its name."""
    with suppress(InputError), opened(file):
        return True
    return False


def pages(file: Path) -> list[Frame]:
    """Each image of a TIFF stack or frame of a video, or else the file itself."""
    if is_video_name(file.name) and not is_picture(file):
        return [*video_pages(file)]
    with opened(file) as image:
        indices = directory_of(file).pages if isinstance(image, Tiff) else [0]
    return [Page(file, index) for index in indices] if len(indices) > 1 else [file]


@contextmanager
def opened(source: Source, name: str | None = None) -> Iterator[Image.Image | Tiff]:
    """Open an image, and turn whatever goes wrong while it is open into a message that names it."""
    name = name or ("an image" if isinstance(source, bytes) else str(source))
    try:
        with (
            _stream(source) as stream,
            _open(stream, source if isinstance(source, Page) else None) as image,
        ):
            height, width = _size(image)
            if height * width > MAX_PIXELS:
                raise Image.DecompressionBombError
            if not height or not width:
                raise UnidentifiedImageError
            yield image
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: is empty, damaged or not an image of a supported kind.") from None
    except Exception as error:  # On a damaged file, the decoders raise nearly anything.
        plain = isinstance(error, OSError | ValueError | SyntaxError | RuntimeError)
        cause = getattr(error, "strerror", None) or (plain and str(error).strip()[:200]) or "it is damaged"
        raise InputError(f"{name}: cannot be read ({cause}).") from None


def _tiff_picture(tiff: Tiff, source: Source, bit_depth: int | None) -> Picture:
    is_arranged = isinstance(source, Page) or tiff.page.is_imagej or tiff.page.is_ome
    stack = directory_of(file_of(source)).stack if is_arranged and not isinstance(source, bytes) else None
    orientation, metadata = _orientation(tiff, True), tiff.metadata(stack)
    if tiff.is_plain:
        return _picture(tiff.samples(), orientation, metadata, bit_depth)
    with _stream(source) as stream:  # Pillow converts its colours, and turns it upright.
        picture = _picture(_decode(tiff.in_pillow(stream)), 1, metadata, bit_depth)
    return attrs.evolve(picture, metadata=metadata.turned(orientation))


def _picture(array: NDArray[Any], orientation: int, metadata: Metadata, bit_depth: int | None) -> Picture:
    array = _upright(_in_range(array.reshape(*array.shape[:2], -1)), orientation)
    channels = 3 if array.shape[2] >= 3 else 1
    alpha = np.ascontiguousarray(array[..., channels]) if array.shape[2] > channels else None
    return Picture(
        np.ascontiguousarray(array[..., :channels]), alpha, metadata.turned(orientation), bit_depth
    )


@cache
def _tell_of_missing_end(name: str) -> None:
    log.warning(
        "%s lacks its last few bytes. It is read, with at most a few blocks lost in its last corner.", name
    )


def _content(source: Source) -> bytes:
    return source if isinstance(source, bytes) else Path(file_of(source)).read_bytes()


def _stream(source: Source) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(file_of(source)).open("rb")


def _open(stream: IO[bytes], page: Page | None) -> Any:
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    if head.startswith(MAGICS):
        return open_tiff(stream, page)
    try:
        return Image.open(stream, "r", _FORMATS)
    except UnidentifiedImageError:
        if head[4:8] != b"ftyp" or head[8:12] not in _HEIC_BRANDS:
            if kind := next((kind for kind, start in _OTHER_KINDS.items() if re.match(start, head)), None):
                raise InputError(f"is {kind}, which cannot be read as an image.") from None
            raise
    if not READS_HEIC:
        raise InputError(f"cannot be read. {HEIC_ADVICE}")
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(stream, "r", ("HEIF",))


def _size(image: Image.Image | Tiff) -> tuple[int, int]:
    return image.size if isinstance(image, Tiff) else (image.height, image.width)


def _orientation(image: Image.Image | Tiff, exif: bool) -> int:
    orientation = 1
    if isinstance(image, Tiff):  # Every program obeys its tag.
        orientation = image.orientation
    elif exif:
        orientation = exif_of(image).get(Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    if orientation >= 5:
        array = array.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    return array[::-1] if orientation in (3, 4, 7, 8) else array


def _is_deep_colour(image: Any) -> bool:
    """Whether the file has several 16-bit channels, which Pillow would cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "PPM":
        return isinstance(image.tile[0].args, tuple) and image.tile[0].args[-1] == 65535
    return image.format == "PNG" and png.needs_libpng(image)


def _decode_deep_colour(source: Source) -> NDArray[Any]:
    array = cv2.imdecode(np.frombuffer(_content(source), np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise ValueError("it is damaged")
    return array[..., ::-1]


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")


def _decode(image: Image.Image) -> NDArray[Any]:
    if image.mode == "F" or image.mode.startswith("I"):
        return np.array(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers pass over a damaged profile too.
            screen = ImageCms.createProfile("sRGB")
            return np.array(ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB"))
    mode = ("L" if _is_grey(image) else "RGB") + ("A" if image.has_transparency_data else "")
    return np.array(image if image.mode == mode else image.convert(mode))


def _in_range(array: NDArray[Any]) -> NDArray[Any]:
    """The array as uint8, uint16 or float32. Raises if its values do not fit."""
    if array.dtype in (np.uint8, np.uint16):
        return array
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise ValueError("it holds NaN or infinite values")
        if np.abs(array).max() > 4:  # leaves room for noise that was not clipped
            raise ValueError(f"a float image runs from 0 to 1, and this one reaches {np.abs(array).max():g}")
        return array.astype(np.float32)
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 65535:
        raise ValueError(f"its values, {array.min()} to {array.max()}, do not fit 16 unsigned bits")
    return array.astype(np.uint8 if array.itemsize == 1 else np.uint16)
