"""A copy of an image file that does not say where it was taken."""

from collections.abc import Callable
from pathlib import Path

import attrs
from PIL import Image
from PIL.ExifTags import Base

from stepcell.datasets.imaging import jpeg
from stepcell.datasets.imaging.exif import GPS, exif_block, tags_of
from stepcell.datasets.imaging.reading import opened, read_picture
from stepcell.datasets.imaging.tiff import Tiff
from stepcell.datasets.imaging.writing import write_picture


def copier_without_position(file: Path) -> tuple[str, Callable[[Path], object]] | None:
    """The copy's suffix and what writes it, with the same pixels. None for a file that holds no position."""
    with opened(file) as image:
        if isinstance(image, Tiff):
            suffix, found = file.suffix, image.metadata().has_position or b"GPS" in image.xmp
        else:
            is_jpeg, exif = image.format in ("JPEG", "MPO"), image.getexif()
            suffix = file.suffix if is_jpeg else ".png"
            found = GPS in exif or "GPS" in repr([*image.info, image.info.get("xmp")])
            if found and is_jpeg:
                block = _upright_exif(exif)
                return suffix, lambda path: path.write_bytes(jpeg.with_only(file.read_bytes(), block))
    return (suffix, lambda path: _write_anew(file, path)) if found else None


def _upright_exif(exif: Image.Exif) -> bytes:
    """The EXIF block without GPS. It keeps the rotation, since the pixels stay as they are stored."""
    tags = {tag: value for tag, value in tags_of(exif).items() if tag != GPS}
    return exif_block(tags | {Base.Orientation: exif.get(Base.Orientation, 1)})


def _write_anew(file: Path, path: Path) -> None:
    picture = read_picture(file)
    write_picture(path, attrs.evolve(picture, metadata=picture.metadata.without_position()))
