"""PCK, rescoring, OKS-NMS and keypoint AP."""

import attrs
import numpy as np
import pytest

from stepcell.datasets.labels.formats.coco import read_coco, read_results
from stepcell.datasets.pose.samples import with_joints
from stepcell.datasets.pose.skeleton import describe_skeleton
from stepcell.metrics.coco import Objects
from stepcell.metrics.pose import Candidates, PoseMetric, Ranking, oks


def boxes_of(count, **given):
    plain = Candidates(*np.zeros((2, count), int), np.tile([0, 0, 50, 100], (count, 1)), *np.ones((2, count)))
    return attrs.evolve(plain, **{"areas": np.full(count, 5000.0), **given})


def test_oks_is_cocos_formula():
    pose = np.array([[[3.0, 4, 1], [0, 0, 1]]])
    expected = (np.exp(-25 / (2 * 400 * (2 * 0.1) ** 2)) + 1) / 2
    assert oks(pose, np.zeros((2, 3)), np.array([400.0]), [0.1, 0.05]) == pytest.approx([expected])


def test_a_pose_scores_its_box_times_its_sure_joints():
    poses = np.array([[[0, 0, 0.9], [0, 0, 0.5], [0, 0, 0.1]], [[99, 99, 0.2]] * 3])
    rows, scores = Ranking([0.1] * 3)(boxes_of(2, scores=np.array([0.5, 1])), poses)
    assert (rows.tolist(), scores.tolist()) == ([0, 1], pytest.approx([0.35, 0]))


def test_only_duplicates_in_one_image_and_class_are_suppressed():
    poses = np.array([[[x, 0, sure]] for x, sure in [(0, 0.5), (1, 0.9), (30, 0.6), (0, 0.4), (0, 0.3)]])
    boxes = boxes_of(5, owners=np.array([0, 0, 0, 0, 1]), labels=np.array([0, 0, 0, 1, 0]))
    assert Ranking([0.1])(boxes, poses)[0].tolist() == [1, 2, 3, 4]
    assert Ranking([0.1])(boxes_of(0), poses[:0])[0].tolist() == []


def test_pck_counts_labelled_joints_within_a_tenth_of_the_longer_side():
    truth = np.array([[[10.0, 10, 2], [20, 50, 1], [0, 0, 0]], [[10, 10, 2], [20, 50, 0], [0, 0, 0]]])
    labelled = boxes_of(2, owners=np.array([0, 1]))
    metric = PoseMetric(
        main="pck",
        truth=[Objects(np.zeros(1, int), labelled.boxes[:1], keypoints=one[None]) for one in truth],
        labelled=labelled,
        keypoints=truth,
        detected=None,
        classes=["thing"],
        joints=["a", "b", "c"],
        mean_pose=np.array([[0.9, 0.9], [0.4, 0.5], [0, 0]]),
        ranking=Ranking([0.1] * 3),
        protocol="",
    )
    scores = metric.summarise(list(truth + np.array([[[9.9, 0, 0]], [[10.1, 0, 0]]])))
    assert scores.metrics["pck"] == pytest.approx(2 / 3)
    assert scores.details == {"a": {"pck": 0.5, "labels": 2}, "b": {"pck": 1, "labels": 1}}
    assert scores.baseline.metrics["pck"] == pytest.approx(1 / 3)


def test_the_reference_results_score_the_reference_ap(data):
    truth = read_coco(data / "coco_eval/keypoints_gt.json", keypoints=True, find_images=False)
    found, people = read_results(data / "coco_eval/keypoints_results.json", truth), with_joints(truth)
    metric = PoseMetric(
        main="ap",
        truth=[Objects(truth.labels, truth.boxes, None, truth.crowd, truth.areas, truth.keypoints)],
        labelled=Candidates(people.owners, people.labels, people.boxes, people.scores, people.areas),
        keypoints=people.keypoints,
        detected=Candidates(found.owners, found.labels, found.boxes, found.scores, found.areas),
        classes=truth.classes,
        joints=truth.joints,
        mean_pose=np.full((17, 2), 0.5),
        ranking=Ranking(describe_skeleton(truth.joints).sigmas, nms_threshold=1.0),
        protocol="",
    )
    # The file's results are final: with full confidence and no NMS, they keep their scores.
    poses = np.dstack([found.keypoints[..., :2], np.ones(found.keypoints.shape[:2])])
    scores = metric.summarise([*people.keypoints, *poses]).metrics
    assert [scores[key] for key in ("ap", "ap50", "ap75")] == pytest.approx([0.505, 0.723, 0.634], abs=5e-4)
