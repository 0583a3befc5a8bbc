"""The predictor of a task on pictures: one way to call it, on pictures in memory or on files."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic

import attrs
import cv2
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.imaging.inputs import ImageLike, as_picture, in_form_of
from stepcell.datasets.imaging.picture import require_known_white
from stepcell.datasets.imaging.tiling import Array
from stepcell.datasets.imaging.transparency import planes_of, with_planes
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.runtime.io.folder import writing_alone
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Facts, Sample
from stepcell.trainers.configs.pictures import PictureConfig
from stepcell.trainers.prediction import prelabels
from stepcell.trainers.prediction.delivery import Delivery
from stepcell.trainers.prediction.depth import BitDepth
from stepcell.trainers.prediction.items import Done, Given, Input, Item
from stepcell.trainers.prediction.job import Job
from stepcell.trainers.prediction.journal import fingerprint
from stepcell.trainers.prediction.listing import list_inputs
from stepcell.trainers.prediction.results import Found, Mask, write_records
from stepcell.trainers.prediction.tiling import Tiling
from stepcell.trainers.vision.backbones import normalised

log = logging.getLogger(__name__)

HELD_PIXELS = 16_000_000  # of the pictures that wait for a batch to fill


class PicturePredictor(Predictor, Generic[Given]):
    """A subclass says how a picture becomes inputs, and their outputs a result.

    It gets the Python call, folders, video, batches, progress, `--resume`, tiles and export. As it stands, it runs
    a network that turns a picture from 0 to 1 into another.
    """

    returns: ClassVar[type[Picture] | type[Found]] = Picture
    """The class of a result. A `Picture` is written in its input's place, and a `Found` is drawn and listed."""
    reports: Sequence[str] = ("results.json",)
    """The files that `report` writes for results that are `Found`."""
    side_inputs: ClassVar[Sequence[str]] = ()
    """The settings that name other files which the results depend on. `--resume` starts anew if those change."""
    factor: int = 1
    """How many results each picture has, one after the other. They share a frame's time evenly."""
    draws: bool = True
    """Whether images get an annotated copy."""

    def __init__(
        self,
        network: nn.Cell,
        config: PictureConfig,
        facts: Facts | None = None,
        *,
        tiling: Tiling | None = None,
        depth: BitDepth | None = None,
    ) -> None:
        super().__init__(network, config.batch_size)
        self.config, self.facts, self.depth = config, facts or {}, depth or BitDepth()
        is_dense = issubclass(self.returns, Picture | Mask)
        self.tiling = tiling or (Tiling.of(network, config.tile) if is_dense else None)
        self._said: set[str] = set()

    # What a subclass says

    def prepare(self, image: NDArray[Any]) -> Sample:
        """One sample from an (H, W, 3) picture: of floats from 0 to 1 if it `returns` one, else of bytes."""
        return (image.transpose(2, 0, 1) if self.returns is Picture else normalised(image),)

    def samples(self, item: Item[Given]) -> Sequence[Sample]:
        """What the network runs on for a picture, if that is not one sample: crops, say, or none."""
        return [
            self.prepare(
                planes_of(item.picture, 3).transpose(1, 2, 0) if self.returns is Picture else item.pixels
            )
        ]

    def result(self, item: Item[Given], predictions: list[Any]) -> Any:
        """From what `decode` gave for each of the picture's samples. A picture may be given as (C, H, W) floats."""
        return predictions[0]

    def inputs(self, source: Path) -> list[Input[Given]]:
        """The files to run. The place to attach what each is `given`, such as its boxes."""
        return list_inputs(source, self.config, stacks=self.returns is Picture)

    def clips(self, images: list[Input[Given]]) -> list[list[Input[Given]]]:
        """The image files that go through `results` together. By default, each is on its own."""
        return []

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        """Write `reports` for the images. The results come from the disk, and can be gone through again."""
        rows = ({"file": done.input.name} | record for done in results for record in done.records)
        write_records(out, self.reports[0], rows)

    def labelling(self) -> prelabels.Labelling | None:
        """How the results' records become a data set, for `--format coco`, `yolo` or `voc`."""
        return None

    # What it gets

    def __call__(self, image: ImageLike | Sequence[ImageLike]) -> Any:
        """The result for a path, a PIL image or an array; or a list of results for a list of them.

        An array is (H, W), (H, W, 3) RGB or (H, W, 4) RGBA, of uint8, uint16, or floats from 0 to 1.
        """
        many = isinstance(image, list | tuple)
        images: Sequence[Any] = image if isinstance(image, list | tuple) else [image]
        repeated = (given for given in images for _ in range(self.factor))
        results = [
            in_form_of(given, self._delivery.finished(result, item))
            if isinstance(result, Picture)
            else result
            for given, (item, result) in zip(repeated, self.results(map(self._item, images)), strict=True)
        ]
        return results if many else results[0]

    def predict(self, source: Path, out: Path) -> list[Path]:
        """Predict for an image, a video or a folder, write into the folder `out`, and return the files."""
        source, out, config = Path(source).expanduser(), Path(out).expanduser(), self.config
        with writing_alone(out):
            model = fingerprint(self.network, config, self.side_inputs)  # before those files are read
            inputs = self.inputs(source)
            labelling = prelabels.wanted(self.labelling(), config.format, inputs)
            clips = self.clips([given for given in inputs if given.kind == "image"])
            if self.returns is Picture:
                inputs, clips = self._admitted_files(inputs, clips)
            has_images = any(given.kind == "image" for given in inputs)
            reports = list(self.reports) if has_images and self.returns is not Picture else []
            job = Job(OutputFolder(out), self._delivery, self.results, self.factor, self.listener)
            images, written = job.run(source, model, inputs, clips, reports)
            if reports:
                self.report(images, job.folder)
            labels = (
                [labelling.write(images, source, out, config.format, config.keep_gps)] if labelling else []
            )
        return [*labels, *(out / name for name in (*reports, *written))]

    def results(self, items: Iterable[Item[Given]]) -> Iterator[tuple[Item[Given], Any]]:
        """Each picture with its result, in order. Samples of neighbouring pictures share a batch."""
        for group in self._groups(map(self.admitted, items)):
            inferred = self.infer(sample for _, samples in group for sample in samples)
            for item, samples in group:
                result = self.result(item, [prediction for _, prediction in islice(inferred, len(samples))])
                is_planes = self.returns is Picture and not isinstance(result, Picture)
                yield item, with_planes(item.picture, result) if is_planes else result

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return (self.tiled(batch[0]),) if self.tiling else super().run(*batch)

    def draw(self, sample: Sample, prediction: Any) -> FigureRow:
        if self.returns is not Mask or len(sample) < 2:
            return []
        image = cv2.normalize(sample[0].transpose(1, 2, 0), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        masks = {"predicted": prediction.argmax(0), "labelled": sample[1]}
        return [Panel(title, Mask(labels, (), image).plot()) for title, labels in masks.items()]

    def describe(self) -> dict[str, Any]:
        """The stock preprocessing. A subclass that prepares pictures in its own way describes that."""
        own = type(self)
        if (own.prepare, own.samples) != (PicturePredictor.prepare, PicturePredictor.samples):
            return {}
        mean, std = ((0, 0, 0), (1, 1, 1)) if self.returns is Picture else (IMAGENET_MEAN, IMAGENET_STD)
        colour = "RGB from 0 to 1, less `mean`, over `std`"
        return {"layout": "NCHW", "preprocessing": {"colour": colour, "mean": list(mean), "std": list(std)}}

    def tiled(self, batch: Array) -> Array:
        """The network's output for (N, ..., H, W), whole if `--tile` and the memory allow, and otherwise in tiles."""
        assert self.tiling is not None
        return self.tiling.run(self._output, batch, partial(self.warn_once, "tiles"))

    def admitted(self, item: Item[Given]) -> Item[Given]:
        """The item with its bit depth settled. One that cannot fit into memory is refused."""
        if self.returns is not Picture or self.tiling is None:
            return item
        self.tiling.require_room_for(self._output, item.picture.pixels.shape, 1, item.name)
        return self.depth.settled([item])[0]

    def batch_size_for(self, sample: Sample) -> int:
        """A batch of pictures has no more pixels than a tile."""
        if self.tiling is None or np.ndim(sample[0]) < 3:
            return self.batch_size
        return max(min(self.tiling.side**2 // sample[0][..., 0, :, :].size, self.batch_size), 1)

    def warn_once(self, topic: str, message: str) -> None:
        """A folder or a video would repeat the message for every picture."""
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)

    @property
    def _delivery(self) -> Delivery:
        return Delivery(self.config, self.returns, self.draws, self.warn_once)

    def _item(self, image: ImageLike) -> Item[Given]:
        name = str(image) if isinstance(image, str | Path) else "The image"
        picture = as_picture(image, self.config.bit_depth)
        if self.returns is not Picture and picture.pixels.dtype == np.uint16 and picture.bit_depth is None:
            require_known_white(picture.pixels.max(), name)
        return Item(picture, name)

    def _admitted_files(
        self, inputs: list[Input[Given]], clips: list[list[Input[Given]]]
    ) -> tuple[list[Input[Given]], list[list[Input[Given]]]]:
        """Refuse what cannot fit into memory before any work is done, and give each stack and clip one depth."""
        assert self.tiling is not None
        in_clips, settled = {given for clip in clips for given in clip}, dict[Input, Input]()
        for group in [*clips, *([given] for given in inputs if given not in in_clips)]:
            first, frames = group[0], sum(given.count for given in group)
            self.tiling.require_room_for(self._output, first.shape(), frames, str(first.path))
            has_one_depth = frames > 1 and first.kind != "video" and not self.config.bit_depth
            bits = self.depth.of_files([given.path for given in group]) if has_one_depth else None
            settled |= {given: attrs.evolve(given, bit_depth=bits) for given in group}
        return [settled[given] for given in inputs], [[settled[given] for given in clip] for clip in clips]

    def _groups(self, items: Iterable[Item[Given]]) -> Iterator[list[tuple[Item[Given], Sequence[Sample]]]]:
        """Pictures with their samples, as many as fill a batch."""
        group: list[tuple[Item[Given], Sequence[Sample]]] = []
        count = pixels = 0
        for item in items:
            group.append((item, samples := self.samples(item)))
            count += max(len(samples), 1)
            pixels += item.picture.pixels[..., 0].size
            if (
                count >= (self.batch_size_for(samples[0]) if samples else self.batch_size)
                or pixels >= HELD_PIXELS
            ):
                yield group
                group, count, pixels = [], 0, 0
        yield group

    def _output(self, batch: Array) -> Array:
        return self.forward(batch)[0]
