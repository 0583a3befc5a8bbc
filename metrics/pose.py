"""Scores of top-down pose models: COCO's keypoint AP, and the share of correct keypoints (PCK)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from stepcell.metrics.box_errors import Curve
from stepcell.metrics.coco import Objects, coco_ap
from stepcell.runtime.metric import Baseline, Breakdown, Metric, Scores
from stepcell.runtime.samples import Sample

Array = NDArray[Any]
PCK_SHARE = 0.1  # of the box's longer side


@frozen(eq=False)
class Candidates:
    """M boxes that the model gives a pose for, sorted by image."""

    owners: Array  # (M,) image indices
    labels: Array  # (M,) class indices
    boxes: Array  # (M, 4) x1, y1, x2, y2
    scores: Array  # (M,) the detector's; 1 for true boxes
    areas: Array  # (M,) of the crops


@frozen(eq=False)
class Ranking:
    """How poses are scored, and duplicates removed, before they are evaluated or written."""

    sigmas: Sequence[float]
    joint_threshold: float = 0.2
    nms_threshold: float = 0.9

    def __call__(self, candidates: Candidates, poses: Array) -> tuple[Array, Array]:
        """The rows of `poses` (M, K, 3) that stay, by image and best first, and their scores."""
        sure = poses[..., 2] > self.joint_threshold
        scores = candidates.scores * (poses[..., 2] * sure).sum(axis=1) / np.maximum(sure.sum(axis=1), 1)
        order = np.lexsort((-scores, candidates.owners))
        kept = []
        for rows in np.split(order, np.flatnonzero(np.diff(candidates.owners[order])) + 1):
            while len(rows):
                best, rows = rows[0], rows[1:]
                kept.append(best)
                areas = (candidates.areas[rows] + candidates.areas[best]) / 2
                alike = oks(poses[rows], poses[best], areas, self.sigmas) > self.nms_threshold
                rows = rows[~(alike & (candidates.labels[rows] == candidates.labels[best]))]
        return np.array(kept, np.int64), scores[kept]


def oks(poses: Array, other: Array, areas: Array, sigmas: Sequence[float]) -> Array:
    """The object keypoint similarity (M,) of `poses` (M, K, 3) to `other` (K, 3), over all joints."""
    distances = np.square(poses[..., :2] - other[:, :2]).sum(axis=2)
    return np.asarray(np.exp(-distances / (8 * np.square(sigmas) * areas[:, None])).mean(axis=1))


def correct_joints(poses: Array, truth: Array, boxes: Array) -> Array:
    """(M, K): which labelled joints are found within PCK_SHARE of their box's longer side."""
    radius = PCK_SHARE * (boxes[:, 2:] - boxes[:, :2]).max(axis=1, keepdims=True)
    near = np.linalg.norm(poses[..., :2] - truth[..., :2], axis=2) <= radius
    return np.asarray(near & (truth[..., 2] > 0))


@frozen(eq=False, kw_only=True)
class PoseMetric(Metric):
    """PCK and keypoint AP. The samples are the `labelled` boxes, for PCK, and then any `detected` ones.

    AP is measured on the detected boxes if there are any, else on the labelled ones.
    """

    main: str
    truth: Sequence[Objects]  # by image, with crowds and objects without joints, which AP ignores
    labelled: Candidates
    keypoints: Array  # (M, K, 3) of the labelled boxes
    detected: Candidates | None
    classes: Sequence[str]
    joints: Sequence[str]
    mean_pose: Array  # (K, 2) as shares of a box's width and height
    ranking: Ranking
    protocol: str
    tunes: bool = False
    """Rank by the joint threshold with the best F1, and have it stored with the model."""

    def record(self, index: int, sample: Sample, prediction: Array) -> Array:
        return prediction

    def summarise(self, records: Sequence[Array]) -> Scores:
        poses = np.array(records)
        hits = correct_joints(poses[: len(self.keypoints)], self.keypoints, self.labelled.boxes).sum(axis=0)
        counts = (self.keypoints[..., 2] > 0).sum(axis=0)
        table = {
            name: {"pck": hit / count, "labels": count}
            for name, hit, count in zip(self.joints, hits.tolist(), counts.tolist(), strict=True)
            if count
        }
        baseline = Baseline("mean pose", self._scores(self._mean_poses(), self.ranking))
        if not self.tunes:
            return Scores(self._scores(poses, self.ranking), self.protocol, baseline, table)
        ranking = evolve(self.ranking, joint_threshold=self._best_threshold(poses[: len(self.keypoints)]))
        facts = {"settings": {"joint_threshold": ranking.joint_threshold}}
        return Scores(self._scores(poses, ranking), self.protocol, baseline, table, facts)

    def breakdown(self, records: Sequence[Array]) -> Breakdown:
        """Each labelled box's PCK and mean error. Detected boxes have no labels of their own, and so no score."""
        truth, boxes = self.keypoints, self.labelled.boxes
        poses, labelled = np.array(records[: len(truth)]), truth[..., 2] > 0
        errors = np.linalg.norm(poses[..., :2] - truth[..., :2], axis=2)
        sums = {"pck": correct_joints(poses, truth, boxes), "mean error in pixels": errors * labelled}
        blank = [np.nan] * (len(records) - len(truth))
        return Breakdown(
            {name: [*(v.sum(axis=1) / labelled.sum(axis=1)).tolist(), *blank] for name, v in sums.items()}
        )

    def _best_threshold(self, poses: Array) -> float:
        """The confidence with the best F1. A joint that is shown is right if PCK counts it."""
        scores, usual = poses[..., 2].ravel(), self.ranking.joint_threshold
        right, seen = correct_joints(poses, self.keypoints, self.labelled.boxes).ravel(), scores > 0
        curve = Curve.ranked(scores[seen], right[seen], int((self.keypoints[..., 2] > 0).sum()))
        best = curve.best_threshold()
        if best is None or best >= 1:  # A heat map's peak is no probability, and can pass 1.
            return usual
        return best if (scores <= best).any() else min(best, usual)  # Nothing here speaks for hiding more.

    def _scores(self, poses: Array, ranking: Ranking) -> dict[str, float]:
        count = len(self.keypoints)
        hits = correct_joints(poses[:count], self.keypoints, self.labelled.boxes)
        found = self._found(
            self.detected or self.labelled, poses[count:] if self.detected else poses, ranking
        )
        precision = coco_ap(self.truth, found, self.classes, sigmas=self.ranking.sigmas).overall
        return {"pck": float(hits.sum() / (self.keypoints[..., 2] > 0).sum()), **precision}

    def _found(self, candidates: Candidates, poses: Array, ranking: Ranking) -> list[Objects]:
        rows, scores = ranking(candidates, poses)
        starts = np.searchsorted(candidates.owners[rows], np.arange(1, len(self.truth)))
        return [
            Objects(candidates.labels[mine], scores=their_scores, keypoints=poses[mine])
            for mine, their_scores in zip(np.split(rows, starts), np.split(scores, starts), strict=True)
        ]

    def _mean_poses(self) -> Array:
        boxes = np.vstack([part.boxes for part in (self.labelled, self.detected) if part])[:, None]
        points = boxes[..., :2] + self.mean_pose * (boxes[..., 2:] - boxes[..., :2])
        return np.dstack([points, np.ones(points.shape[:2])])
