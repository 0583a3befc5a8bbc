"""PNG beyond Pillow: 16-bit colour, transparent greys, the chunks on colour, and quick encoding."""

import io
import logging
from collections.abc import Iterable, Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import PngImagePlugin

Chunk = tuple[bytes, bytes]
COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_COPIES_OF_EXIF = (b"XML:com.adobe.xmp", b"Raw profile", b"exif")  # with its rotation and its position
_HEADER_BYTES = 33  # the signature and IHDR

logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # libpng warns of chunks that do no harm.


def needs_libpng(image: Any) -> bool:
    """Whether Pillow would cut the file's colours to 8 bits, or miss which of its greys is transparent."""
    is_deep_colour = image.mode in ("RGB", "RGBA") and ";16" in image.tile[0].args
    return is_deep_colour or (image.mode in ("L", "I;16") and "transparency" in image.info)


def decode(content: bytes) -> NDArray[Any]:
    return imagecodecs.png_decode(content)


def encode(array: NDArray[Any]) -> bytes:
    """One filter and runs of bytes: on photographs, as small as zlib's search makes them, in half the time."""
    options = {"level": 1, "strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.PAETH}
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(array), **options))


def kept_chunks(stream: IO[bytes]) -> tuple[Chunk, ...]:
    """The chunks on colour, and the texts, such as a copyright."""
    return tuple(
        (name, content)
        for name, content in chunks(stream)
        if name in COLOUR_CHUNKS or (name in _TEXT_CHUNKS and not content.startswith(_COPIES_OF_EXIF))
    )


def chunks(stream: IO[bytes]) -> Iterator[Chunk]:
    """The chunks between the header and the pixels."""
    stream.seek(_HEADER_BYTES)
    reader = PngImagePlugin.ChunkStream(stream)
    while (head := reader.read())[0] != b"IDAT":
        yield head[0], stream.read(head[2])
        stream.read(4)  # the checksum


def with_chunks(content: bytes, added: Iterable[Chunk]) -> bytes:
    block = io.BytesIO()
    for chunk in added:
        PngImagePlugin.putchunk(block, *chunk)
    return content[:_HEADER_BYTES] + block.getvalue() + content[_HEADER_BYTES:]
