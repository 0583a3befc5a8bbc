"""Boxes from a Faster R-CNN: the final NMS, the way back to the image, and what `predict` writes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.detection.canvas import Canvas
from stepcell.datasets.detection.drawing import draw_boxes, panel_picture
from stepcell.datasets.imaging.images import Picture, write_picture
from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.labels.formats.coco import read_coco
from stepcell.datasets.labels.inspection import unlabelled, verified
from stepcell.metrics.boxes import Detections, suppress
from stepcell.runtime.pictures import Panel, Row
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.detection import DetectionConfig


class DetectionPredictor(Predictor):
    """A sample starts with the canvas and ends with the image's size. A prediction is `Detections`."""

    def __init__(
        self,
        network: nn.Cell,
        config: DetectionConfig,
        canvas: Canvas,
        classes: Sequence[str],
        class_ids: Sequence[int | str],
    ) -> None:
        super().__init__(network, config.batch_size)
        self.config, self.canvas, self.classes, self.class_ids = config, canvas, classes, class_ids

    def prepare(self, image: NDArray[np.uint8]) -> Sample:
        """An (H, W, 3) RGB image."""
        height, width = image.shape[:2]
        return self.canvas.paint(image, self.canvas.fit(width, height)), np.array([width, height], np.int32)

    def decode(self, sample: Sample, outputs: Outputs) -> Detections:
        config, size = self.config, np.tile(sample[-1], 2)
        boxes = (outputs[0] * self._extent * self._zoom(sample)).clip(0, size)
        return suppress(boxes, outputs[1], config.min_score, config.nms_iou, config.max_detections)

    def ideal(self, sample: Sample) -> Outputs:
        _, boxes, labels, *_ = sample
        scores = (labels[:, None] == np.arange(1, len(self.classes) + 1)).astype(np.float32)
        return np.broadcast_to((boxes / self._extent)[:, None], (*scores.shape, 4)), scores

    def draw(self, sample: Sample, prediction: Detections) -> Row:
        planes, boxes, labels, *_ = sample
        width, height = self.canvas.fit(*sample[-1].tolist())
        image, sure = self.canvas.picture(planes)[:height, :width], prediction.above(self.config.draw_score)
        found = panel_picture(image, sure.boxes / self._zoom(sample), sure.labels, self.classes, sure.scores)
        truth = panel_picture(image, boxes[labels > 0], labels[labels > 0] - 1, self.classes)
        return [Panel("predicted", found), Panel("labelled", truth)]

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
        return {
            "preprocessing": {
                "resize": "bilinear, keeping the shape, to fit the input; at the top left, black elsewhere",
                "colour": "RGB from 0 to 1, less `mean`, over `std`",
                "mean": list(self.canvas.mean),
                "std": list(self.canvas.std),
            },
            "outputs": [
                "boxes (N, proposals, classes, 4): x1, y1, x2, y2 as fractions of the input's size",
                "scores (N, proposals, classes): probabilities, before the final NMS within each class",
            ],
            "postprocessing": {
                "min_score": config.min_score,
                "nms_iou": config.nms_iou,
                "max_detections": config.max_detections,
            },
            "classes": list(self.classes),
            "class_ids": list(self.class_ids),
        }

    def predict(self, source: Path, out: Path) -> list[Path]:
        images = self._images(source)
        root, results, written = _common_folder(images, source), [], [out / "detections.json"]
        for index, image_id in enumerate(images.image_ids.tolist()):
            pixels, name = images.pixels(index), Path(images.files[index]).relative_to(root).as_posix()
            found: Detections = self(pixels)
            results += [{"image_id": image_id, "file_name": name, **row} for row in _records(found, images)]
            sure = found.above(self.config.draw_score)
            written.append(out / "pictures" / f"{name}.jpg")
            write_picture(
                written[-1], Picture(draw_boxes(pixels, sure.boxes, sure.labels, self.classes, sure.scores))
            )
        written[0].write_text(json.dumps(results), encoding="utf-8")
        return written

    def _images(self, source: Path) -> Annotations:
        """Image files, or the images of a COCO file, whose ids the results then carry."""
        if source.suffix.lower() != ".json":
            return verified(unlabelled(source, self.classes, self.class_ids), self.config.skip_bad)
        listed = read_coco(source)
        return verified(listed.keep(np.zeros_like(listed.crowd)).relabel(self.classes), self.config.skip_bad)

    @property
    def _extent(self) -> NDArray[np.int64]:
        return np.array([self.canvas.width, self.canvas.height] * 2)

    def _zoom(self, sample: Sample) -> NDArray[np.float64]:
        """From corners on the canvas to corners in the image."""
        return np.tile(sample[-1] / self.canvas.fit(*sample[-1].tolist()), 2)


def _common_folder(images: Annotations, source: Path) -> Path:
    if source.is_dir():
        return source
    files = [Path(file) for file in images.files.tolist()]
    return next(folder for folder in files[0].parents if all(file.is_relative_to(folder) for file in files))


def _records(found: Detections, images: Annotations) -> list[dict[str, Any]]:
    boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).round(2).tolist()
    return [
        {
            "category_id": images.class_ids[label],
            "category_name": images.classes[label],
            "bbox": box,
            "score": round(score, 5),
        }
        for label, box, score in zip(found.labels.tolist(), boxes, found.scores.tolist(), strict=True)
    ]
