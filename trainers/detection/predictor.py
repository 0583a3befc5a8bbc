"""Boxes from a detector: the final NMS, the way back to the image, and what `predict` writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.detection.canvas import Canvas, OwnShapeCanvas
from stepcell.datasets.detection.drawing import panel_picture
from stepcell.datasets.labels.formats.coco import read_coco
from stepcell.datasets.labels.inspection import verified
from stepcell.metrics.boxes import Detections, suppress
from stepcell.nets.detection.coco import UNUSED
from stepcell.nets.detection.detr import SetDetector
from stepcell.runtime.export.nms import Nms
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.detection.result import Boxes
from stepcell.trainers.prediction.items import Done, Input, Item
from stepcell.trainers.prediction.predictor import PicturePredictor
from stepcell.trainers.prediction.prelabels import Labelling
from stepcell.trainers.prediction.results import write_records


class DetectionPredictor(PicturePredictor[Sequence[int | str]]):
    """A sample starts with the canvas and ends with the image's size. A prediction is `Detections`."""

    config: DetectionConfig
    returns = Boxes
    reports = ("detections.json",)

    def __init__(
        self,
        network: nn.Cell,
        config: DetectionConfig,
        canvas: Canvas,
        classes: Sequence[str],
        class_ids: Sequence[int | str],
    ) -> None:
        super().__init__(network, config)
        self.canvas, self.classes, self.class_ids = canvas, classes, class_ids
        self.resizable = isinstance(network, SetDetector)  # Faster R-CNN's anchors belong to one canvas
        self.nms = (
            Nms(config.listed_score, config.nms_iou, config.max_detections) if config.export_nms else None
        )

    def prepare(self, image: NDArray[np.uint8]) -> Sample:
        """An (H, W, 3) RGB image."""
        height, width = image.shape[:2]
        canvas, size = self.canvas.view(width, height)
        return canvas.paint(image, size), np.array([width, height], np.int32)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return self.forward(*self._inputs(batch[0], [self._placed(size) for size in batch[-1]]))

    def decode(self, sample: Sample, outputs: Outputs) -> Detections:
        config, limits = self.config, np.tile(sample[-1], 2)
        boxes = outputs[0] * _extent(sample) * np.tile(self.canvas.scale(*sample[-1].tolist()), 2)
        choice = outputs[1], config.min_score, config.nms_iou, config.max_detections
        if not config.net.zoo:
            return suppress(boxes.clip(0, limits), *choice)
        found = suppress(boxes, *choice)  # The zoo compares boxes before they are cut to the image.
        boxes = found.boxes.clip(0, limits)
        inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return Detections(boxes[inside], found.labels[inside], found.scores[inside])

    def ideal(self, sample: Sample) -> Outputs:
        _, boxes, labels, *_ = sample
        scores = (labels[:, None] == np.arange(1, len(self.classes) + 1)).astype(np.float32)
        return np.broadcast_to((boxes / _extent(sample))[:, None], (*scores.shape, 4)), scores

    def seen(self, sample: Sample) -> NDArray[np.uint8]:
        """The sample's image (H, W, 3), at the size to which its boxes refer."""
        width, height = self._placed(sample[-1])
        return self.canvas.picture(sample[0])[:height, :width]

    def draw(self, sample: Sample, prediction: Detections) -> FigureRow:
        _, boxes, labels, *_ = sample
        image, sure = self.seen(sample), prediction.above(self.config.draw_score)
        placed = sure.boxes * np.tile(image.shape[1::-1] / sample[-1], 2)
        found = panel_picture(image, placed, sure.labels, self.classes, sure.scores)
        truth = panel_picture(image, boxes[labels > 0], labels[labels > 0] - 1, self.classes)
        return [Panel("predicted", found), Panel("labelled", truth)]

    def example(self, sample: Sample) -> Sample:
        """On the usual canvas, even where each image is otherwise seen at its own shape."""
        size = self.canvas.fit(*sample[-1].tolist())
        return self._inputs(self.canvas.paint(self.seen(sample), size)[None], [size])

    def difference(self, expected: Outputs, actual: Outputs) -> float:
        """The largest difference between each proposal's row and its nearest in the other outputs.

        Rounding decides near-ties, so rows may swap, and one in fifty may have lost its place to another.
        """
        ours, theirs = (
            np.concatenate([boxes.reshape(*scores.shape[:2], -1), scores], 2)
            for boxes, scores in (expected, actual)
        )
        gaps = [
            np.abs(others - row).max(1).min()
            for first, second in ((ours, theirs), (theirs, ours))
            for rows, others in zip(first, second, strict=True)
            for row in rows
        ]
        return float(np.quantile(gaps, 0.98, method="higher"))

    def describe(self) -> dict[str, Any]:
        config = self.config
        padding = "`mean`" if isinstance(self.canvas, OwnShapeCanvas) else "black"
        fitted = f"keeping the shape, to fit the input; at the top left, {padding} elsewhere"
        inputs = ["images (N, 3, H, W)", "sizes (N, 2): each image's width and height on the input, as int32"]
        return {
            "preprocessing": {
                "resize": f"bilinear, {'to the whole input' if config.stretch else fitted}",
                "padding": list(self.canvas.mean) if padding != "black" else [0.0, 0.0, 0.0],
                "colour": "RGB from 0 to 1, less `mean`, over `std`",
                "mean": list(self.canvas.mean),
                "std": list(self.canvas.std),
            },
            "stretch": config.stretch,
            "inputs": inputs[: 1 + self._takes_sizes],
            "outputs": [
                "boxes (N, proposals, classes, 4): x1, y1, x2, y2 as fractions of the input's size",
                "scores (N, proposals, classes): probabilities, before the final NMS within each class",
            ],
            "postprocessing": {
                "min_score": config.listed_score,
                "nms_iou": config.nms_iou,
                "max_detections": config.max_detections,
            },
            "classes": list(self.classes),
            "class_ids": list(self.class_ids),
        }

    def result(self, item: Item[Sequence[int | str]], predictions: list[Detections]) -> Boxes:
        """Only COCO's results, which are for images, get the weak detections too."""
        [found], config = predictions, self.config
        boxes = Boxes(found.boxes, found.labels, found.scores, self.classes, item.pixels, config.draw_score)
        return (
            boxes.counted(config.listed_score) if item.input is None or item.input.kind == "video" else boxes
        )

    def labelling(self) -> Labelling:
        return Labelling(self.classes, self.class_ids, self.config.draw_score, placeholders=UNUSED.values())

    def inputs(self, source: Path) -> list[Input[Sequence[int | str]]]:
        """Also the images of a COCO file. They are given its category ids, which the results then carry."""
        if source.suffix.lower() != ".json":
            return super().inputs(source)
        listed = read_coco(source)
        unlabelled = listed.keep(np.zeros_like(listed.crowd)).relabel(self.classes)
        images = verified(unlabelled, self.config.skip_bad, self.config.bit_depth)
        files = [Path(file) for file in images.files.tolist()]
        root = next(above for above in files[0].parents if all(file.is_relative_to(above) for file in files))
        return [
            Input(
                file,
                file.relative_to(root).as_posix(),
                image_id,
                upright=images.upright(index, file),
                given=images.class_ids,
            )
            for index, (file, image_id) in enumerate(zip(files, images.image_ids.tolist(), strict=True))
        ]

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        rows = (self._coco_row(done.input, record) for done in results for record in done.records)
        write_records(out, self.reports[0], rows)

    def _coco_row(self, image: Input[Sequence[int | str]], record: dict[str, Any]) -> dict[str, Any]:
        left, top, right, bottom = record["box"]
        return {
            "image_id": image.id,
            "file_name": image.name,
            "category_id": (image.given or self.class_ids)[record["label"]],
            "category_name": record["name"],
            "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
            "score": record["score"],
        }

    def _placed(self, size: NDArray[np.int32]) -> tuple[int, int]:
        """An image's width and height on its canvas."""
        return self.canvas.view(*size.tolist())[1]

    def _inputs(self, planes: NDArray[Any], sizes: Sequence[tuple[int, int]]) -> Sample:
        return (planes, np.array(sizes, np.int32)) if self._takes_sizes else (planes,)

    @property
    def _takes_sizes(self) -> bool:
        return getattr(self.network, "takes_sizes", False)


def _extent(sample: Sample) -> NDArray[np.int64]:
    """The canvas's width, height, width, height."""
    return np.tile(sample[0].shape[:0:-1], 2)
