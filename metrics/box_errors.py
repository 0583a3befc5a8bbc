"""What a detector gets wrong, and at which score it is best believed. All at an IoU of 0.5."""

from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.metrics.coco import Objects
from stepcell.metrics.overlap import iou
from stepcell.runtime.metric import Breakdown
from stepcell.runtime.pictures import FigureRow, Matrix, Plot

MATCH_IOU, NEAR_IOU = 0.5, 0.1  # the IoU from which a box is on an object, and from which it is near one
KINDS = ("wrong class", "poor box", "wrong class and box", "duplicate", "background", "missed")
UNMATCHED, IGNORED = -1, -2
PLOTTED = 6  # the classes with the most objects get curves of their own
Floats = NDArray[np.float64]


@attrs.frozen(eq=False)
class Matched:
    """One image's objects without its crowds, and its detections, best first, without those on a crowd."""

    true_labels: NDArray[np.int64]  # (G,)
    labels: NDArray[np.int64]  # (M,)
    scores: Floats  # (M,)
    matches: NDArray[np.int64]  # (M,) the object that each detection finds, or UNMATCHED
    overlaps: Floats  # (M, G)

    @classmethod
    def of(cls, truth: Objects, found: Objects) -> "Matched":
        """Match as COCO does: each detection in turn takes the free object of its class that it overlaps most."""
        order = np.argsort(-np.asarray(found.scores), kind="stable")
        boxes, labels, scores = (np.asarray(x)[order] for x in (found.boxes, found.labels, found.scores))
        crowd = np.zeros(len(truth.labels), bool) if truth.crowd is None else truth.crowd
        objects, regions = np.asarray(truth.boxes)[~crowd], np.asarray(truth.boxes)[crowd]
        on_crowd = (iou(boxes, regions, of_row=True) >= MATCH_IOU) & (labels[:, None] == truth.labels[crowd])
        overlaps, matches = iou(boxes, objects), np.where(on_crowd.any(1), IGNORED, UNMATCHED)
        free = overlaps * (labels[:, None] == truth.labels[~crowd])
        for row in np.flatnonzero((free >= MATCH_IOU).any(1)):
            if free[row].max() >= MATCH_IOU:
                matches[row] = free[row].argmax()
                free[:, matches[row]] = 0
        kept = matches != IGNORED
        return cls(truth.labels[~crowd], labels[kept], scores[kept], matches[kept], overlaps[kept])

    def above(self, score: float) -> "Matched":
        sure = self.scores > score
        return Matched(self.true_labels, *(x[sure] for x in attrs.astuple(self, recurse=False)[1:]))

    @property
    def hits(self) -> int:
        return int((self.matches >= 0).sum())

    @property
    def f1(self) -> float:
        """The image's F1 score. It is 1 where there are no objects and nothing was found."""
        total = len(self.true_labels) + len(self.labels)
        return 2 * self.hits / total if total else 1.0

    def errors(self) -> Counter[str]:
        """False detections by kind (Bolya et al. 2020), and the objects that none of them accounts for."""
        kinds, unexplained = Counter[str](), set(range(len(self.true_labels))) - set(self.matches.tolist())
        for row in np.flatnonzero(self.matches == UNMATCHED):
            same = self.true_labels == self.labels[row]
            own, other = self.overlaps[row] * same, self.overlaps[row] * ~same
            if own.max(initial=0) >= MATCH_IOU:
                kinds["duplicate"] += 1
            elif other.max(initial=0) >= MATCH_IOU:
                kinds["wrong class"] += 1
                unexplained.discard(int(other.argmax()))
            elif own.max(initial=0) >= NEAR_IOU:
                kinds["poor box"] += 1
                unexplained.discard(int(own.argmax()))
            else:
                kinds["wrong class and box" if other.max(initial=0) >= NEAR_IOU else "background"] += 1
        return kinds + Counter(missed=len(unexplained))

    def confusions(self, classes: int) -> NDArray[np.int64]:
        """(K, 2) each object's class with the class found on it, and each detection left over.

        The number `classes` stands for nothing.
        """
        said, pairs = np.full(len(self.true_labels), classes), []
        said[self.matches[self.matches >= 0]] = self.labels[self.matches >= 0]
        for row in np.flatnonzero(self.matches == UNMATCHED):
            free = self.overlaps[row] * (said == classes)
            if free.max(initial=0) >= MATCH_IOU:
                said[free.argmax()] = self.labels[row]
            else:
                pairs.append((classes, self.labels[row]))
        return np.array([*zip(self.true_labels, said, strict=True), *pairs], np.int64).reshape(-1, 2)


@attrs.frozen(eq=False)
class Curve:
    """Precision and recall of the detections down to each of their scores, which fall."""

    scores: Floats
    precision: Floats
    recall: Floats

    @classmethod
    def of(cls, images: Sequence[Matched], label: int | None = None) -> "Curve":
        """The curve of one class, or of all together."""
        true_labels, labels, scores, matches = (
            np.concatenate([getattr(image, name) for image in images])
            for name in ("true_labels", "labels", "scores", "matches")
        )
        if label is not None:
            true_labels, scores, matches = (
                true_labels[true_labels == label],
                scores[labels == label],
                matches[labels == label],
            )
        return cls.ranked(scores, matches >= 0, len(true_labels))

    @classmethod
    def ranked(cls, scores: Floats, right: NDArray[np.bool_], total: int) -> "Curve":
        """The curve of answers with these `scores`, of which some are `right`, where `total` are to be found."""
        order = np.argsort(-scores, kind="stable")
        hits, ends = np.cumsum(right[order]), np.flatnonzero(np.diff(scores[order], append=-1))
        return cls(scores[order][ends], hits[ends] / (ends + 1), hits[ends] / max(total, 1))

    @property
    def f1(self) -> Floats:
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)

    def best_threshold(self) -> float | None:
        """The threshold of the best F1: midway between the last score that it keeps and the next. None without hits."""
        if not self.f1.any():
            return None
        best = int(self.f1.argmax())
        below = self.scores[best + 1] if best + 1 < len(self.scores) else 0.9 * self.scores[best]
        return (float(self.scores[best]) + float(below)) / 2  # in float32 it could round up to 1


def box_breakdown(images: Sequence[Matched], classes: Sequence[str], score: float) -> Breakdown:
    """Curves over all scores; and for the detections above `score`, each image's F1, errors and confusions."""
    sure = [image.above(score) for image in images]
    errors = [image.errors() for image in sure]
    columns: dict[str, Sequence[float]] = {
        "f1": [image.f1 for image in sure],
        "objects": [len(image.true_labels) for image in sure],
        "found": [image.hits for image in sure],
        **{kind: [counts[kind] for counts in errors] for kind in KINDS},
    }
    totals, above = {kind: sum(columns[kind]) for kind in KINDS}, f"above a score of {score:.2f}"
    kinds = Matrix(f"errors {above}", np.array([list(totals.values())]), ["count"], KINDS)
    counts, names = _confusion(sure, classes)
    return Breakdown(
        columns,
        {
            "curves.png": [_curves(images, classes)],
            "errors.png": [[kinds]],
            "errors.csv": {kind: {"count": total} for kind, total in totals.items()},
            "confusion.png": [[Matrix(f"detections {above}", counts, names, names, "predicted", "labelled")]],
            "confusion.csv": {
                name: dict(zip(names, row, strict=True))
                for name, row in zip(names, counts.tolist(), strict=True)
            },
        },
    )


def _confusion(images: Sequence[Matched], classes: Sequence[str]) -> tuple[NDArray[np.int64], list[str]]:
    """Counts by labelled and predicted class, of the classes that occur, and their names."""
    pairs = np.concatenate([image.confusions(len(classes)) for image in images])
    shown = np.union1d(pairs, [len(classes)])
    counts = np.zeros((len(shown), len(shown)), np.int64)
    np.add.at(counts, tuple(np.searchsorted(shown, pairs).T), 1)
    return counts, [*(classes[label] for label in shown[:-1]), "(nothing)"]


def _curves(images: Sequence[Matched], classes: Sequence[str]) -> FigureRow:
    counts = Counter(np.concatenate([image.true_labels for image in images]).tolist())
    every = Curve.of(images)
    curves = {"(all)": every} | {classes[k]: Curve.of(images, k) for k, _ in counts.most_common(PLOTTED)}
    best = f"best F1 {every.f1.max(initial=0):.2f} at {every.best_threshold() or 0:.2f}"
    shares = {"precision": (every.scores, every.precision), "recall": (every.scores, every.recall)}
    return [
        Plot(
            "at IoU 0.5", {name: (c.recall, c.precision) for name, c in curves.items()}, "recall", "precision"
        ),
        Plot(best, {name: (c.scores, c.f1) for name, c in curves.items()}, "score", "F1"),
        Plot("all classes", shares, "score"),
    ]
