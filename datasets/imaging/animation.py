"""Animated GIF, WebP, PNG and AVIF files, read and written as a video is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
from PIL import Image

from stepcell.datasets.imaging.picture import TimedPicture
from stepcell.datasets.imaging.reading import decoded_picture, opened
from stepcell.datasets.imaging.writing import write_frames
from stepcell.runtime.errors import InputError

SUFFIXES = {"GIF": ".gif", "WEBP": ".webp", "PNG": ".png", "AVIF": ".avif"}
MOST_PIXELS = 500_000_000  # in all frames of a result: Pillow holds them until the last is there


@attrs.frozen
class Animation:
    path: Path
    count: int
    size: tuple[int, int]
    """The frames' height and width."""
    suffix: str
    """The suffix of the file's true format."""
    loops: int | None
    """How often it is played, where 0 is for ever. None for a GIF that does not repeat."""

    def verify(self, skip_bad: bool) -> int:
        """Decode all frames, and count them."""
        return sum(1 for _ in self.frames())

    def frames(self) -> Iterator[TimedPicture]:
        time = Fraction(0)
        with opened(self.path) as image:
            assert isinstance(image, Image.Image)
            # A GIF's first frame has a palette, and its later ones have none.
            mode = {"P": "RGBA" if image.has_transparency_data else "RGB"}.get(image.mode, image.mode)
            metadata = decoded_picture(image, self.path).metadata
            for number in range(image.n_frames - self.count, image.n_frames):  # type: ignore[attr-defined]
                image.seek(number)
                picture = attrs.evolve(decoded_picture(image.convert(mode)), metadata=metadata)
                duration = Fraction(image.info.get("duration") or 0) / 1000
                yield TimedPicture(picture, time, duration)
                time += duration


def open_animation(path: Path) -> Animation | None:
    """The animation in a file. None for an image of one frame."""
    with opened(path) as opened_image:
        image: Any = opened_image
        if getattr(image, "format", None) not in SUFFIXES:
            return None
        # A PNG may start with a still, for viewers that cannot play it.
        count = image.n_frames - bool(image.info.get("default_image"))
        if count < 2:
            return None
        return Animation(
            path, count, (image.height, image.width), SUFFIXES[image.format], image.info.get("loop")
        )


@contextmanager
def write_animation(
    path: Path, like: Animation, speed_up: int = 1, quality: int | None = None
) -> Iterator[Callable[[TimedPicture], None]]:
    """Yield a function that takes the frames, `speed_up` for each of `like`'s. The suffix names the format."""
    frames: list[TimedPicture] = []

    def add(frame: TimedPicture) -> None:
        height, width = frame.picture.pixels.shape[:2]
        if (count := like.count * speed_up) * height * width > MOST_PIXELS:
            raise InputError(
                f"{like.path}: {count:,} frames of {width}x{height} exceed an animation's limit of "
                f"{MOST_PIXELS // 10**6} megapixels. Save it as a video, or pass --resize."
            )
        frames.append(frame)

    yield add
    write_frames(path, frames, like.loops, quality)
