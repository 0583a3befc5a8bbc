"""From a detector's raw outputs to detections, and from detections to COCO's box AP."""

from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.metrics.coco import Objects, coco_ap
from stepcell.runtime.metric import Baseline, Metric, Scores
from stepcell.runtime.samples import Sample

Floats = NDArray[np.floating]


@attrs.frozen(eq=False)
class Detections:
    """What was found in one image, best first."""

    boxes: Floats  # (M, 4) x1, y1, x2, y2 in the image's pixels
    labels: NDArray[np.int64]  # (M,) class indices, from 0
    scores: Floats  # (M,)

    def above(self, score: float) -> "Detections":
        sure = self.scores > score
        return Detections(self.boxes[sure], self.labels[sure], self.scores[sure])


def suppress(boxes: Floats, scores: Floats, min_score: float, overlap: float, most: int) -> Detections:
    """Greedy NMS within each class, over boxes (R, classes, 4) and scores (R, classes)."""
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    rows, labels = np.nonzero((scores > min_score) & (areas > 0))
    boxes, scores, areas = boxes[rows, labels], scores[rows, labels], areas[rows, labels]
    waiting, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(waiting) and len(kept) < most:
        best, rest = waiting[0], waiting[1:]
        sides = np.minimum(boxes[rest, 2:], boxes[best, 2:]) - np.maximum(boxes[rest, :2], boxes[best, :2])
        shared = sides.clip(0).prod(1)
        apart = shared <= overlap * (areas[rest] + areas[best] - shared)
        kept.append(best)
        waiting = rest[apart | (labels[rest] != labels[best])]
    return Detections(boxes[kept], labels[kept], scores[kept])


class BoxAP(Metric):
    """COCO's box AP against the labels as their file gives them. `truth[i]` belongs to sample i."""

    main = "ap"

    def __init__(self, truth: Sequence[Objects], classes: Sequence[str], most: int, data: str) -> None:
        self.truth, self.classes, self.most, self.data = truth, classes, most, data

    def record(self, index: int, sample: Sample, prediction: Detections) -> Objects:
        return Objects(prediction.labels, prediction.boxes, prediction.scores)

    def summarise(self, records: Sequence[Objects]) -> Scores:
        scores = coco_ap(self.truth, records, self.classes, max_detections=self.most)
        protocol = f"COCO box AP, up to {self.most} detections an image, {len(records):,} images: {self.data}"
        return Scores(scores.overall, protocol, self.baseline, scores.per_class)

    @cached_property
    def baseline(self) -> Baseline:
        """The score without a look at any image: one median box, of the commonest class, everywhere."""
        labels = np.concatenate([objects.labels for objects in self.truth])
        boxes = np.concatenate([np.asarray(objects.boxes) for objects in self.truth])
        guess = Objects(np.array([np.bincount(labels).argmax()]), np.median(boxes, axis=0)[None])
        scores = coco_ap(self.truth, [guess] * len(self.truth), self.classes).overall
        return Baseline("one fixed box", {key: scores[key] for key in ("ap", "ap50")})
