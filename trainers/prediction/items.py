"""What goes through `predict`: the files that it was given, and the pictures in them."""

from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.animation import Animation
from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.video.reading import Video


@attrs.frozen(eq=False)
class Input:
    """One file of `--input`."""

    path: Path
    name: str
    """Its path inside `--input`, with forward slashes."""
    id: int | str = 0
    """The `image_id` of COCO's results."""
    kind: Literal["image", "stack", "video"] = "image"
    count: int = 1
    """Its pages or frames."""
    upright: bool = True
    """Whether to obey its EXIF rotation."""
    given: Any = None
    """What a task knows of it beforehand, such as its boxes or its mask."""
    clip: Video | Animation | None = None
    """The open file, if it is of the kind "video"."""
    is_tiff: bool = False


@attrs.frozen(eq=False)
class Item:
    """One picture: a file, a page, a frame, or the argument of a Python call."""

    picture: Picture
    name: str = "The image"
    """For messages."""
    given: Any = None
    """Its input's."""
    place: Any = None
    """The loop's own note of where the answer goes."""

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """(H, W, 3) RGB."""
        return self.picture.to_uint8()


@attrs.frozen(eq=False)
class Done:
    """What was found in one image."""

    input: Input
    size: tuple[int, int]
    """Width and height."""
    records: list[dict[str, Any]]
