"""What goes through `predict`: the files that it was given, and the pictures in them."""

from fractions import Fraction
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.animation import Animation
from stepcell.datasets.imaging.images import Picture, image_size
from stepcell.datasets.imaging.reading import image_channels
from stepcell.datasets.imaging.video.reading import Video

Given = TypeVar("Given")
"""What a task knows of a picture beforehand, such as its boxes or its mask."""


@attrs.frozen(eq=False)
class Input(Generic[Given]):
    """One file of `--input`."""

    path: Path
    name: str
    """The file's path inside `--input`, with forward slashes."""
    id: int | str = 0
    """The `image_id` of COCO's results."""
    kind: Literal["image", "stack", "video"] = "image"
    count: int = 1
    """The number of the file's pages or frames."""
    upright: bool = True
    """Whether to obey the file's EXIF rotation."""
    given: Given | None = None
    clip: Video | Animation | None = None
    """The open file, if it is of the kind "video"."""
    is_tiff: bool = False
    bit_depth: int | None = None
    """The one depth of all 16-bit pictures in the stack or the clip that the file belongs to."""

    def shape(self) -> tuple[int, int, int]:
        """The height, width and colours of the file's first picture, from its header."""
        return (*self.clip.size, 3) if self.clip else (*image_size(self.path), image_channels(self.path))


@attrs.frozen(eq=False)
class Item(Generic[Given]):
    """One picture on its way through a predictor: a file, a page, a frame, or the argument of a Python call."""

    picture: Picture
    name: str = "The image"
    """What messages call the picture."""
    given: Given | None = None
    input: Input[Given] | None = None
    """The file that the picture came from. None in a Python call."""
    time: Fraction = Fraction(0)
    """When a frame is shown, in seconds."""
    duration: Fraction = Fraction(0)

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """The picture as (H, W, 3) RGB bytes."""
        return self.picture.to_uint8()


@attrs.frozen(eq=False)
class Done:
    """What was found in one image."""

    input: Input[Any]
    size: tuple[int, int]
    """The image's width and height."""
    records: list[dict[str, Any]]
