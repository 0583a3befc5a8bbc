"""What a picture says of itself, from its reader to its writer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from stepcell.datasets.imaging.exif import GPS, Tags, exif_of, tags_of, with_size

NO_UNIT, INCH, CENTIMETRE = 1, 2, 3  # TIFF's codes
PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, GEO_KEYS = 33550, 33922, 34264, 34735  # GeoTIFF's tags
_PIXEL_IS_POINT = (1025, 0, 1, 2)  # the key that counts coordinates from a pixel's centre, not its corner
_SPACES = {b"GRAY": 1, b"RGB ": 3, b"CMYK": 4, b"Lab ": 0}


class Resolution(NamedTuple):
    """A picture's pixels for each unit of length."""

    x: float
    y: float
    unit: int = INCH

    @property
    def dpi(self) -> tuple[float, float]:
        """The resolution in dots per inch. Without a unit, it keeps only the pixels' shape."""
        factor = {INCH: 1, CENTIMETRE: 2.54}.get(self.unit) or 72 / min(self.x, self.y)
        return self.x * factor, self.y * factor


@attrs.frozen(eq=False)
class Stack:
    """How a TIFF's pages are arranged, in the terms of ImageJ, OME or tifffile."""

    kind: Literal["imagej", "ome", "shaped"]
    axes: str
    """The axes that the pages run along, such as "ZC"."""
    shape: tuple[int, ...]
    notes: Mapping[str, Any]
    """Further facts, such as the unit, the slices' spacing and the channels' colours."""


@attrs.frozen(eq=False)
class Metadata:
    """A picture's colour profile, EXIF, resolution and place. In a `Picture` they describe the upright pixels."""

    size: tuple[int, int] | None = None
    """The height and width to which the resolution and the place refer."""
    profile: bytes | None = None
    """The ICC profile. Without it, a phone's wide-gamut colours turn dull."""
    png_chunks: tuple[tuple[bytes, bytes], ...] = ()
    """The names and contents of a PNG's colour and text chunks."""
    exif: Tags = attrs.field(factory=dict)
    resolution: Resolution | None = None
    place: Mapping[int, Any] = attrs.field(factory=dict)
    """The picture's place on the map, as GeoTIFF's tags."""
    stack: Stack | None = None
    jpeg_table: Sequence[int] = attrs.field(default=(), eq=False)
    """The 64 steps to which the file that was read rounds its luma, row by row."""

    @classmethod
    def of(cls, image: Image.Image) -> "Metadata":
        """The metadata that Pillow has read, before the image is turned upright."""
        exif, profile = exif_of(image), image.info.get("icc_profile") or None
        return cls(
            (image.height, image.width),
            profile,
            exif=tags_of(exif),
            resolution=_resolution(image, exif),
            jpeg_table=tuple(getattr(image, "quantization", {}).get(0, ())),
        )

    def turned(self, orientation: int) -> "Metadata":
        """The metadata once the pixels have been turned upright from this EXIF orientation."""
        if orientation < 5 or self.size is None:
            return self
        resolution = self.resolution and Resolution(
            self.resolution.y, self.resolution.x, self.resolution.unit
        )
        return attrs.evolve(self, size=self.size[::-1], resolution=resolution)

    def of_picture(self, height: int, width: int, channels: int) -> "Metadata":
        """The metadata for a picture that was made from this one, at any size."""
        old_height, old_width = self.size or (height, width)
        across, down, resolution, stack = width / old_width, height / old_height, self.resolution, self.stack
        if stack:
            factors = {
                "PhysicalSizeX": 1 / across,
                "PhysicalSizeY": 1 / down,
                "xorigin": across,
                "yorigin": down,
            }
            scaled = {name: stack.notes[name] * factors[name] for name in factors if name in stack.notes}
            stack = attrs.evolve(stack, notes={**stack.notes, **scaled})
        return attrs.evolve(
            self,
            size=(height, width),
            profile=self.profile
            if self.profile and _SPACES.get(self.profile[16:20], channels) == channels
            else None,
            exif=with_size(self.exif, height, width),
            resolution=resolution and Resolution(resolution.x * across, resolution.y * down, resolution.unit),
            place=_rescaled(self.place, across, down),
            stack=stack,
        )

    @property
    def has_position(self) -> bool:
        return bool(self.place or self.exif.get(GPS))

    def without_position(self) -> "Metadata":
        """The metadata without GPS and GeoTIFF tags, for a picture that is made to be shared."""
        return attrs.evolve(self, exif={tag: self.exif[tag] for tag in self.exif if tag != GPS}, place={})


def _resolution(image: Image.Image, exif: Image.Exif) -> Resolution | None:
    info = image.info
    is_made_up = image.format in ("JPEG", "MPO") and not info.get("jfif_unit")  # Pillow then says 72.
    stated: list[tuple[Any, ...]] = [
        (*((0, 0) if is_made_up else info.get("dpi", (0, 0))), INCH),
        (exif.get(Base.XResolution), exif.get(Base.YResolution), exif.get(Base.ResolutionUnit, INCH)),
        (*info.get("aspect", info.get("jfif_density", (0, 0))), NO_UNIT),
    ]
    for x, y, unit in stated:
        with suppress(TypeError, ValueError, ArithmeticError):
            if float(x) > 0 and float(y) > 0 and (unit != NO_UNIT or x != y):
                return Resolution(float(x), float(y), int(unit))
    return None


def _rescaled(place: Mapping[int, Any], across: float, down: float) -> dict[int, Any]:
    """GeoTIFF's tags for the same ground, in so many times more pixels."""
    tags, scale = dict(place), np.array([across, down, 1])
    keys = [tuple(place[GEO_KEYS][at : at + 4]) for at in range(0, len(place.get(GEO_KEYS, ())), 4)]
    origin = (scale - 1) / 2 if _PIXEL_IS_POINT in keys else np.zeros(3)  # the old one, in new pixels
    if len(tags.get(PIXEL_SCALE, ())) == 3:
        tags[PIXEL_SCALE] = tuple(tags[PIXEL_SCALE] / scale)
    if len(tags.get(TIE_POINTS, ())) % 6 == 0 < len(tags.get(TIE_POINTS, ())):
        points = np.reshape(tags[TIE_POINTS], (-1, 6))
        tags[TIE_POINTS] = tuple(np.hstack([points[:, :3] * scale + origin, points[:, 3:]]).flat)
    if len(tags.get(TRANSFORMATION, ())) == 16:
        to_old_pixels = np.diag([*(1 / scale), 1])
        to_old_pixels[:3, 3] = -origin / scale
        tags[TRANSFORMATION] = tuple((np.reshape(tags[TRANSFORMATION], (4, 4)) @ to_old_pixels).flat)
    return tags
