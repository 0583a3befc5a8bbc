"""The form in which `predict` writes its pictures: their format, quality and size, and what they tell of a place."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import attrs

from stepcell.datasets.imaging import animation
from stepcell.datasets.imaging.animation import Animation, write_animation
from stepcell.datasets.imaging.listing import TIFF_SUFFIXES
from stepcell.datasets.imaging.picture import Picture, TimedPicture
from stepcell.datasets.imaging.video.reading import Video
from stepcell.datasets.imaging.video.tracks import suffix_for
from stepcell.datasets.imaging.video.writing import write_video
from stepcell.datasets.imaging.writing import FORMATS, losses, write_picture, write_stack
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.pictures import PictureConfig, final_size
from stepcell.trainers.prediction.items import Input, Item

MOST_PIXELS = 1_000_000_000  # that `--resize` enlarges to


@attrs.frozen
class Delivery:
    config: PictureConfig
    annotated: bool
    """Whether the pictures are drawn on, to be looked at and shared. Otherwise they are results, and lose nothing."""
    warn_once: Callable[[str, str], None]

    def suffix(self, given: Input) -> str:
        """That of the file which is made from `given`."""
        own, asked = given.path.suffix.lower(), self.config.format
        wish = own if asked == "same" else f".{asked}"
        if isinstance(given.clip, Video):
            return suffix_for(given.clip, self.config.skip_bad)
        if isinstance(given.clip, Animation):
            usual, possible = given.clip.suffix, wish in animation.SUFFIXES.values() or asked == "same"
            wish = usual if asked == "same" else wish
        elif given.kind == "stack":
            usual, possible = ".tif", wish in TIFF_SUFFIXES
        else:
            usual, possible = ".jpg" if self.annotated else ".tif" if given.is_tiff else ".png", True
        if wish in FORMATS and not possible:
            self.warn_once(
                "frames", f"{given.path} has several frames, which {wish} cannot hold. It stays {usual}."
            )
        return wish if wish in FORMATS and possible else usual

    def finished(self, picture: Picture, item: Item, even: bool = False) -> Picture:
        """The picture that was made from `item`, at its final size, and with its metadata.

        With `even`, `--resize` gives the even sides that most players need.
        """
        metadata = item.picture.metadata
        if self.annotated and not self.config.keep_gps:
            metadata = metadata.without_position()
        if size := final_size(self.config.resize, *item.picture.pixels.shape[:2]):
            height, width = (side + side % 2 if even else side for side in size)
            if height * width > max(MOST_PIXELS, picture.pixels[..., 0].size):
                limit = f"the limit of {MOST_PIXELS // 10**6:,} megapixels"
                raise InputError(f"--resize {self.config.resize}: gives {width}x{height}, past {limit}.")
            picture = picture.resized(height, width)
        return attrs.evolve(picture, metadata=metadata)

    def write_image(self, path: Path, picture: Picture, item: Item) -> None:
        picture = self.finished(picture, item)
        if not self.annotated:
            for what in losses(picture, path.suffix):
                self.warn_once(
                    what, f"{item.name} loses its {what} as {path.suffix}. Leave out --format to keep it."
                )
        write_picture(path, picture, self.config.quality)

    def write_stack(self, path: Path, pages: Iterable[tuple[Picture, Item]], count: int) -> None:
        write_stack(path, (self.finished(*page) for page in pages), count)

    def clip_writer(
        self, path: Path, like: Video | Animation, speed_up: int
    ) -> AbstractContextManager[Callable[[TimedPicture], None]]:
        if isinstance(like, Animation):
            return write_animation(path, like, speed_up, self.config.quality)
        return write_video(
            path, like, speed_up, self.config.quality, self.config.keep_gps or not self.annotated
        )
