"""A detector's final non-maximum suppression, as part of the exported model."""

from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.runtime.export.outputs import Arrays
from stepcell.runtime.gather import take

CANDIDATES = 2864  # the best pairs of a box and a class: as many as NMSWithMask takes on Ascend


@attrs.frozen
class Nms:
    """Keep the best `max_detections` above `min_score` that no better one of their class overlaps by over `iou`."""

    min_score: float
    iou: float
    max_detections: int

    def describe(self) -> dict[str, Any]:
        """What replaces the detector's own keys in `model.json`."""
        outputs = {
            "boxes": "(N, K, 4) x1, y1, x2, y2 as fractions of the input's width and height, best first",
            "scores": "(N, K), 0 in unused rows",
            "labels": "(N, K) positions in `classes`, -1 in unused rows",
        }
        return {"outputs": outputs, "postprocessing": None, "nms": attrs.asdict(self)}


class WithNms(nn.Cell):
    """Images -> boxes (N, K, 4), scores (N, K) and labels (N, K), best first. Unused rows hold 0, 0 and -1.

    `network` gives scores (N, R, classes) and, before them, corners from 0 to 1: (N, R, classes, 4) or (N, R, 4).
    """

    def __init__(self, network: nn.Cell, settings: Nms) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.min_score, self.count = network, settings.min_score, settings.max_detections
        self.top, self.nms = ops.TopK(), ops.NMSWithMask(float(settings.iou))

    def construct(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores = self.network(*inputs)
        batch, rows, classes = scores.shape
        boxes = ops.broadcast_to(boxes.reshape(batch, rows, -1, 4), (batch, rows, classes, 4))
        sides = boxes[..., 2:] - boxes[..., :2]
        scores = scores * ops.logical_and(scores > self.min_score, sides[..., 0] * sides[..., 1] > 0)
        total = min(rows * classes, CANDIDATES)
        scores, pairs = self.top(scores.reshape(batch, -1), total)
        boxes, labels = take(boxes.reshape(batch, -1, 4), pairs), pairs % classes
        # Each class's boxes move to a place of their own. With ranks for scores, the mask comes in the given order.
        ranks = (total - ops.arange(total, dtype=ms.float32)).reshape(-1, 1)
        apart = boxes + 2.0 * labels.astype(ms.float32).reshape(batch, -1, 1)
        kept = ops.stack([self.nms(ops.concat((apart[i], ranks), 1))[2] for i in range(batch)])
        scores, best = self.top(scores * kept.astype(ms.float32), min(self.count, total))
        used = scores > 0
        boxes = take(boxes, best) * used.astype(ms.float32).reshape(batch, -1, 1)
        return boxes, scores, (take(labels, best) + 1) * used.astype(ms.int32) - 1


def detections_difference(expected: Arrays, actual: Arrays) -> float:
    """The largest difference between each detection and its nearest in the other outputs.

    Rounding decides near-ties, so rows may swap, and one in twenty may have lost its place to another.
    """
    ours, theirs = (np.dstack(outputs) for outputs in (expected, actual))
    gaps = np.abs(ours[:, :, None] - theirs[:, None]).max(3)
    return float(np.quantile([gaps.min(1), gaps.min(2)], 0.95, method="higher"))
