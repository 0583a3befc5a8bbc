"""Decoding an image, whatever its name says it is."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from stepcell.datasets.imaging.listing import HEIC_ADVICE, READS_HEIC, TIFF_SUFFIXES
from stepcell.datasets.imaging.picture import MAX_PIXELS, Frame, Page, Picture, Source, VideoPage, file_of
from stepcell.datasets.imaging.seeking import read_video_page, video_pages, video_size
from stepcell.datasets.imaging.tiff import MAGICS, Tiff, open_tiff
from stepcell.datasets.imaging.video import is_video_name
from stepcell.runtime.errors import InputError

# Pillow warns of damaged EXIF blocks, which do no harm, and of sizes that MAX_PIXELS allows.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Editors' histories and printers' profiles exceed Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM", "GIF", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# What gets saved under an image's name, by its first 12 bytes.
_OTHER_KINDS = {
    "JPEG XL": rb"\xff\n|\0\0\0\x0cJXL ",
    "a web page or SVG": rb"(?i)\s*<(!doctype|html|\?xml|svg)",
    "a Git LFS pointer": rb"version http",
    "PDF": rb"%PDF",
    "a Photoshop file": rb"8BPS",
    "a video": rb"(?s).{4}ftyp(isom|mp4|qt)|\x1aE\xdf\xa3",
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
        orientation = _orientation(image, exif)
        if isinstance(image, Tiff) and image.is_plain:
            array, profile = image.samples(), image.profile
        else:
            if isinstance(image, Tiff):  # Pillow converts its colours, and turns it upright.
                image, orientation = _with_pillow(image, source), 1
            array = _decode_deep_colour(source, image) if _is_deep_colour(image) else _decode(image)
            profile = _profile(image)
        return _picture(array, orientation, profile, bit_depth)


def picture_of(image: Image.Image, bit_depth: int | None = None) -> Picture:
    """A Pillow image, as `read_picture` gives its file."""
    try:
        array = _decode(image)  # first, since loading turns a TIFF upright and drops its tag
        return _picture(array, _orientation(image, True), _profile(image), bit_depth)
    except (OSError, ValueError) as error:
        raise InputError(f"The image cannot be read ({error}).") from None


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


def image_colours(source: Frame) -> int:
    """1 for a grey image and otherwise 3, from the header alone."""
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


def pages(file: Path) -> list[Frame]:
    """Each image of a TIFF stack or frame of a video, or else the file itself."""
    if is_video_name(file.name):
        return [*video_pages(file)]
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return [file]
    with opened(file) as image:
        indices = image.pages() if isinstance(image, Tiff) else [0]
    return [Page(file, index) for index in indices] if len(indices) > 1 else [file]


@contextmanager
def opened(source: Source, name: str | None = None) -> Iterator[Image.Image | Tiff]:
    """Open an image, and turn whatever goes wrong while it is open into a message that names it."""
    name = name or ("an image" if isinstance(source, bytes) else str(source))
    try:
        with (
            _stream(source) as stream,
            _open(stream, source.index if isinstance(source, Page) else 0) as image,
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


def _picture(array: NDArray[Any], orientation: int, profile: bytes | None, bit_depth: int | None) -> Picture:
    array = _upright(_in_range(array.reshape(*array.shape[:2], -1)), orientation)
    colours = 3 if array.shape[2] >= 3 else 1
    alpha = np.ascontiguousarray(array[..., colours]) if array.shape[2] > colours else None
    return Picture(np.ascontiguousarray(array[..., :colours]), alpha, profile, bit_depth)


def _profile(image: Image.Image) -> bytes | None:
    return image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None


def _stream(source: Source) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else Path(file_of(source)).open("rb")


def _open(stream: IO[bytes], page: int) -> Any:
    head = stream.read(12)
    stream.seek(0)
    if head.startswith(MAGICS):
        return open_tiff(stream, page)
    try:
        return Image.open(stream, "r", _FORMATS)
    except UnidentifiedImageError:
        if head[4:8] != b"ftyp" or head[8:] not in _HEIC_BRANDS:
            if kind := next((kind for kind, start in _OTHER_KINDS.items() if re.match(start, head)), None):
                raise InputError(f"is {kind}, which cannot be read as an image.") from None
            raise
    if not READS_HEIC:
        raise InputError(f"cannot be read. {HEIC_ADVICE}")
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(stream, "r", ("HEIF",))


def _with_pillow(tiff: Tiff, source: Source) -> Image.Image:
    stream: Any = tiff.file.filehandle
    stream.seek(0)
    image = Image.open(stream, "r", ("TIFF",))
    image.seek(source.index if isinstance(source, Page) else 0)
    return image


def _size(image: Image.Image | Tiff) -> tuple[int, int]:
    return image.size if isinstance(image, Tiff) else (image.height, image.width)


def _orientation(image: Image.Image | Tiff, exif: bool) -> int:
    if isinstance(image, Tiff):  # Every program obeys its tag.
        orientation = image.orientation
    else:  # The base class's method, because PNG's own decodes the whole file.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) if exif else 1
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
    return bool(image.format == "PNG" and ";16" in image.tile[0].args)


def _decode_deep_colour(source: Source, image: Any) -> NDArray[Any]:
    grey = str(image.tile[0].args).startswith("LA")
    with _stream(source) as stream:
        array = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise ValueError("it is damaged")
    return array[..., [0, 3] if grey else [2, 1, 0, 3][: array.shape[2]]]


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")


def _decode(image: Image.Image) -> NDArray[Any]:
    if image.mode == "F" or image.mode.startswith("I"):
        return np.array(image)
    mode = ("L" if _is_grey(image) else "RGB") + ("A" if image.has_transparency_data else "")
    return np.array(image if image.mode == mode else image.convert(mode))


def _in_range(array: NDArray[Any]) -> NDArray[Any]:
    """As one of a `Picture`'s three types."""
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
