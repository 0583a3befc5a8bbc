"""From a detector's raw outputs to detections, and from detections to COCO's box AP."""

from collections.abc import Collection, Sequence
from functools import cached_property

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.metrics.box_errors import MATCH_IOU, Curve, Matched, box_breakdown
from stepcell.metrics.coco import Objects, coco_ap
from stepcell.metrics.overlap import iou
from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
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
    """COCO's box AP against the labels as their file gives them. `truth[i]` belongs to sample i.

    Args:
        truth: Each image's objects.
        classes: The model's classes.
        most: The detections that count in an image.
        data: What the images are, for the protocol.
        score: The breakdown counts the detections above this score.
        labelled: The classes that the labels cover, by default all. Other detections are neither right nor wrong.
        tunes: Have the score with the best F1 stored with the model, as the default for drawing.
    """

    main = "ap"

    def __init__(
        self,
        truth: Sequence[Objects],
        classes: Sequence[str],
        most: int,
        data: str,
        score: float = 0.5,
        labelled: Collection[str] | None = None,
        tunes: bool = True,
    ) -> None:
        self.truth, self.classes, self.most, self.data = truth, classes, most, data
        self.score, self.tunes = score, tunes
        self.covered = np.array([labelled is None or name in labelled for name in classes])

    def record(self, index: int, sample: Sample, prediction: Detections) -> Objects:
        kept = self.covered[prediction.labels]
        return Objects(prediction.labels[kept], prediction.boxes[kept], prediction.scores[kept])

    def summarise(self, records: Sequence[Objects]) -> Scores:
        scores = coco_ap(self.truth, records, self.classes, max_detections=self.most)
        protocol = f"COCO box AP, up to {self.most} detections an image, {len(records):,} images: {self.data}"
        curve = Curve.of(self._matched(records))
        threshold = curve.best_threshold()
        best = {"f1": float(curve.f1.max(initial=0)), "threshold": threshold or self.score}
        facts = {"settings": {"draw_score": threshold}} if threshold and self.tunes else {}
        return Scores(scores.overall | best, protocol, self.baseline, scores.per_class, facts)

    def breakdown(self, records: Sequence[Objects]) -> Breakdown:
        return box_breakdown(self._matched(records), self.classes, self.score)

    @cached_property
    def baseline(self) -> Baseline:
        """The score without a look at any image: the boxes that are usual in the other half of the labels.

        It is high where objects always lie in the same places, and a high AP then says little.
        """
        halves = [usual_boxes(self.truth[start::2]) for start in (1, 0)]
        guesses = [halves[index % 2] for index in range(len(self.truth))]
        scores = coco_ap(self.truth, guesses, self.classes, max_detections=self.most).overall
        return Baseline("the usual boxes, in every image", {key: scores[key] for key in ("ap", "ap50")})

    def _matched(self, records: Sequence[Objects]) -> list[Matched]:
        return [Matched.of(truth, found) for truth, found in zip(self.truth, records, strict=True)]


def usual_boxes(images: Sequence[Objects], count: int = 20, considered: int = 2000) -> Objects:
    """The true boxes that most others of their class agree with, each scored by the share that does."""
    boxes = np.concatenate([np.zeros((0, 4)), *(np.asarray(image.boxes) for image in images)])
    labels = np.concatenate([np.zeros(0, np.int64), *(image.labels for image in images)])
    step = len(labels) // considered + 1
    boxes, labels = boxes[::step], labels[::step]
    shares = ((iou(boxes, boxes) >= MATCH_IOU) & (labels[:, None] == labels)).sum(1) / max(len(labels), 1)
    scores = shares[:, None] * (labels[:, None] == np.arange(labels.max(initial=0) + 1))
    kept = suppress(np.broadcast_to(boxes[:, None], (*scores.shape, 4)), scores, 0, MATCH_IOU, count)
    return Objects(kept.labels, kept.boxes, kept.scores)
