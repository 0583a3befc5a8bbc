"""The form in which `predict` writes its pictures: their format, quality and size, and what they tell of a place."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import attrs

from stepcell.datasets.imaging import animation
from stepcell.datasets.imaging.animation import Animation, write_animation
from stepcell.datasets.imaging.listing import TIFF_SUFFIXES
from stepcell.datasets.imaging.metadata import Metadata
from stepcell.datasets.imaging.outputs import distinct_names, without_suffix
from stepcell.datasets.imaging.picture import Picture, TimedPicture
from stepcell.datasets.imaging.video.reading import Video
from stepcell.datasets.imaging.video.tracks import suffix_for
from stepcell.datasets.imaging.video.writing import write_video
from stepcell.datasets.imaging.writing import FORMATS, losses, write_picture, write_stack
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.pictures import PictureConfig, final_size
from stepcell.trainers.prediction.items import Input, Item
from stepcell.trainers.prediction.results import Found, Mask

ANNOTATED, MASKS = "pictures/", "masks/"
MOST_PIXELS = 1_000_000_000  # that `--resize` enlarges to


@attrs.frozen
class Delivery:
    config: PictureConfig
    returns: type[Picture] | type[Found]
    draws: bool
    warn_once: Callable[[str, str], None]

    @property
    def annotated(self) -> bool:
        """Whether the pictures are drawn on, to be looked at and shared. Otherwise they lose nothing."""
        return self.returns is not Picture

    def names(self, inputs: Sequence[Input], factor: int) -> dict[Input, list[str]]:
        """The files that each input gives. An image's further results sort between it and the next: `07_1.png`."""
        can_draw = getattr(self.returns, "plot", None) is not Found.plot
        if not can_draw and (video := next((given for given in inputs if given.kind == "video"), None)):
            raise InputError(
                f"{video.path}: is a video, which needs a `plot` in {self.returns.__name__}. Add one."
            )
        parts = ["", *(f"_{part:0{len(str(factor - 1))}}" for part in range(1, factor))]
        images, others = (
            [given for given in inputs if (given.kind == "image") is wanted] for wanted in (True, False)
        )
        pictures = [
            (given, part, self._suffix(given))
            for given in images
            if self.draws and can_draw
            for part in parts
        ]
        wishes = {
            ANNOTATED if self.annotated else "": pictures
            + [(given, "", self._suffix(given)) for given in others]
        }
        if issubclass(self.returns, Mask):
            wishes[MASKS] = [(given, "", ".tif" if given.is_tiff else ".png") for given in images]
        if self.annotated:
            wishes[""] = [(given, "", ".jsonl") for given in others]
        names: dict[Input, list[str]] = {given: [] for given in inputs}
        for subfolder, own in wishes.items():
            stems, suffixes = (
                [without_suffix(given.name) + part for given, part, _ in own],
                [wish[2] for wish in own],
            )
            distinct = distinct_names([given.name for given, *_ in own], stems, suffixes)
            for (given, *_), name in zip(own, distinct, strict=True):
                names[given].append(subfolder + name)
        return names

    def require_kind(self, result: object) -> None:
        if not isinstance(result, self.returns):
            raise InputError(
                f"result: gave {type(result).__name__}, but the predictor `returns` {self.returns.__name__}. "
                "Give one of those, or set `returns` to the result's class."
            )

    def _suffix(self, given: Input) -> str:
        """The suffix of the file which is made from `given`."""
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

    def finished(self, result: Picture | Found, item: Item) -> Picture:
        """The picture of the item's result, at its final size, and with the item's metadata."""
        picture = result if isinstance(result, Picture) else Picture(result.plot())
        metadata = item.picture.metadata
        even = item.input and isinstance(item.input.clip, Video)  # as most players need
        if self.annotated and not self.config.keep_gps:
            metadata = metadata.without_position()
        if size := final_size(self.config.resize, *item.picture.pixels.shape[:2]):
            height, width = (side + side % 2 if even else side for side in size)
            if height * width > max(MOST_PIXELS, picture.pixels[..., 0].size):
                limit = f"the limit of {MOST_PIXELS // 10**6:,} megapixels"
                raise InputError(f"--resize {self.config.resize}: gives {width}x{height}, past {limit}.")
            picture = picture.resized(height, width)
        return attrs.evolve(picture, metadata=metadata)

    def write_image(self, path: Path, name: str, result: Picture | Found, item: Item) -> None:
        """Write the file `name`, under the temporary `path`."""
        if isinstance(result, Mask) and name.startswith(MASKS):
            source = item.picture.metadata
            placed = Metadata(source.size, resolution=source.resolution, place=source.place)
            write_picture(path, Picture(result.values(), metadata=placed))
            return
        picture = self.finished(result, item)
        if not self.annotated:
            for what in losses(picture, path.suffix):
                self.warn_once(
                    what, f"{item.name} loses its {what} as {path.suffix}. Leave out --format to keep it."
                )
        write_picture(path, picture, self.config.quality)

    def write_stack(self, path: Path, pages: Iterable[tuple[Item, Picture]], count: int) -> None:
        write_stack(path, (self.finished(page, item) for item, page in pages), count)

    def clip_writer(
        self, path: Path, like: Video | Animation, speed_up: int
    ) -> AbstractContextManager[Callable[[TimedPicture], None]]:
        if isinstance(like, Animation):
            return write_animation(path, like, speed_up, self.config.quality)
        return write_video(
            path, like, speed_up, self.config.quality, self.config.keep_gps or not self.annotated
        )
