"""Detection in large images, tile by tile."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.detection.tiles import OVERLAP, Windows, clip_to_tile, windows
from stepcell.metrics.boxes import Detections
from stepcell.metrics.seams import merge
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.detection.predictor import DetectionPredictor


class TiledPredictor(DetectionPredictor):
    """A sample starts with the image (H, W, 3) as it is. Its one output holds each tile's `Detections`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tiles, self.batch_size = DetectionPredictor(*arguments), 1

    def prepare(self, image: NDArray[np.uint8]) -> Sample:
        return image, np.array(image.shape[1::-1], np.int32)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        found = []
        for image in batch[0]:
            tiles = (self.tiles.prepare(image[y1:y2, x1:x2]) for x1, y1, x2, y2 in self._windows(image))
            found.append(_held([detections for _, detections in self.tiles.infer(tiles)]))
        return (np.stack(found),)

    def decode(self, sample: Sample, outputs: Outputs) -> Detections:
        return merge(list(outputs[0]), self._windows(sample[0]))

    def ideal(self, sample: Sample) -> Outputs:
        image, boxes, labels, *_ = sample
        found = []
        for window in self._windows(image):
            pieces, enough = clip_to_tile(boxes[labels > 0], window)
            found.append(Detections(pieces[enough], labels[labels > 0][enough] - 1, np.ones(enough.sum())))
        return (_held(found),)

    def seen(self, sample: Sample) -> NDArray[np.uint8]:
        return sample[0]

    def example(self, sample: Sample) -> Sample:
        _, _, right, bottom = self._windows(sample[0])[0]
        return self.tiles.example(self.tiles.prepare(sample[0][:bottom, :right]))

    def describe(self) -> dict[str, Any]:
        tiles = {"side": self.config.tile, "overlap": OVERLAP, "note": "The model takes one tile at a time."}
        return super().describe() | {"tiles": tiles}

    def _windows(self, image: NDArray[np.uint8]) -> Windows:
        assert self.config.tile
        return windows(image.shape[1], image.shape[0], self.config.tile)


def _held(found: list[Detections]) -> NDArray[np.object_]:
    return np.fromiter(found, object, len(found))
