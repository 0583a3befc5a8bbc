"""One way to call any of the five tasks: on pictures in memory, or on files."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mindspore import nn

from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.inputs import ImageLike, as_picture
from stepcell.datasets.imaging.outputs import without_suffix
from stepcell.runtime.io.folder import writing_alone
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.predictor import Predictor
from stepcell.trainers.configs.pictures import PictureConfig
from stepcell.trainers.prediction import listing, loop
from stepcell.trainers.prediction.delivery import Delivery
from stepcell.trainers.prediction.items import Done, Input, Item
from stepcell.trainers.prediction.prelabels import Labelling

log = logging.getLogger(__name__)


class PicturePredictor(Predictor, ABC):
    """A task says what the `answers` to pictures are. Reading, naming and writing files are the loop's."""

    config: PictureConfig
    pictures: ClassVar[str] = ""
    """The subfolder of the pictures, with its slash."""
    reports: Sequence[str] = ()
    """The files that `report` writes. A task without any keeps no records."""
    side_inputs: ClassVar[Sequence[str]] = ()
    """The settings that name other files which the answers depend on. `--resume` starts anew if those change."""
    reads_stacks: ClassVar[bool] = False
    factor: int = 1
    """How many answers each item has, one after the other. They share a frame's time evenly."""

    def __init__(self, network: nn.Cell, batch_size: int) -> None:
        super().__init__(network, batch_size)
        self._said: set[str] = set()

    def __call__(self, image: ImageLike | Sequence[ImageLike]) -> Any:
        """The answer for a path, a PIL image or an array; or a list of answers for a list of them.

        An array is (H, W), (H, W, 3) RGB or (H, W, 4) RGBA, of uint8, uint16, or floats from 0 to 1.
        """
        many = isinstance(image, list | tuple)
        images: Sequence[Any] = image if isinstance(image, list | tuple) else [image]
        repeated = (given for given in images for _ in range(self.factor))
        pairs = zip(repeated, self.answers(map(self.item, images)), strict=True)
        answers = [self.returned(given, item, answer) for given, (item, answer) in pairs]
        return answers if many else answers[0]

    def predict(self, source: Path, out: Path) -> list[Path]:
        """Predict for an image, a video or a folder, write into the folder `out`, and return the files."""
        with writing_alone(out := Path(out).expanduser()):
            return loop.write_predictions(self, Path(source).expanduser(), out)

    @abstractmethod
    def answers(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its answer, in order. It may read a few items ahead, but never all."""

    # The Python call

    def item(self, image: ImageLike) -> Item:
        name = str(image) if isinstance(image, str | Path) else "The image"
        return Item(as_picture(image, self.config.bit_depth), name)

    def returned(self, image: ImageLike, item: Item, answer: Any) -> Any:
        """What the caller who gave `image` gets."""
        return answer

    # Files

    def inputs(self, source: Path) -> list[Input]:
        """The files to run. The place to attach what is `given`, and to refuse bad settings early."""
        return listing.list_inputs(source, self.config, self.reads_stacks)

    def sequences(self, images: list[Input]) -> list[list[Input]]:
        """The image files that go through `answers` as one clip. By default, each is on its own."""
        return []

    @property
    def delivery(self) -> Delivery:
        return Delivery(self.config, bool(self.pictures), self.warn_once)

    def picture_stem(self, image: Input) -> str | None:
        """The name that an image's picture should have, less its suffix, or None for no picture."""
        return without_suffix(image.name)

    @abstractmethod
    def picture(self, answer: Any) -> Picture:
        """What is written for an answer, as an image, a page or a frame."""

    def records(self, answer: Any) -> list[dict[str, Any]]:
        """An answer as JSON objects, for `report` and for a video's lines."""
        return []

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        """Write `reports`. The results come from the disk, and can be gone through more than once."""

    def labelling(self) -> Labelling | None:
        """How `records` become a data set, for `--format coco`, `yolo` or `voc`."""
        return None

    def warn_once(self, topic: str, message: str) -> None:
        """A folder or a video would repeat it for every picture."""
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)
