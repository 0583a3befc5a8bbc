"""`predict --format`: what is written is read back as what was predicted."""

import copy
import json

import attrs
import numpy as np
import pytest
from PIL import Image
from stored_models import stored_model
from video_files import save_video

import stepcell
from stepcell.datasets.pose.files import PoseSplits
from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits
from stepcell.trainers.prediction.items import Done, Input
from stepcell.trainers.prediction.prelabels import Labelling


def model(task, **settings):
    predictor = copy.copy(stored_model(task))
    predictor.config = attrs.evolve(predictor.config, **settings)
    return predictor


def read(folder, task="detection"):
    [found] = (PoseSplits if task == "pose" else DetectionSplits)(Source(data=folder)).everything().values()
    return found


@pytest.mark.parametrize("form", ["coco", "yolo", "voc"])
def test_sure_boxes_are_labelled_in_the_upright_picture(tmp_path, form):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGB", (8, 8)).save(tmp_path / "without.png")
    records = [{"label": 1, "score": score, "box": [2, 4, 18, 36]} for score in (0.9, 0.4)]
    results = [
        Done(Input(tmp_path / "turned.jpg", "turned.jpg", 1), (20, 40), records),
        Done(Input(tmp_path / "without.png", "without.png", 2), (8, 8), []),
    ]
    labelling = Labelling(["unused 0", "dog", "cat"], [0, 1, 2], 0.5, placeholders=["unused 0"])
    labelling.write(results, tmp_path, tmp_path / "out", form)
    found = read(tmp_path / "out" / form)
    assert "unused 0" not in found.classes
    assert (len(found), found.pixels(0).shape) == (2, (40, 20, 3))
    assert [found.classes[label] for label in found.labels] == ["dog"]
    np.testing.assert_allclose(found.boxes, [[2, 4, 18, 36]], atol=0.01)


@pytest.mark.parametrize(
    ("task", "form", "message"),
    [
        ("face", "coco", "only detection and pose"),
        ("pose", "voc", "coco or yolo"),
        ("pose", "coco", "is a video"),
    ],
)
def test_what_cannot_be_labelled_is_refused_at_once(tmp_path, task, form, message):
    video = save_video(tmp_path / "a.mp4", np.zeros((1, 8, 8, 3), np.uint8))
    with pytest.raises(stepcell.InputError, match=message):
        model(task, format=form).predict(video, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("task", "form", "settings"),
    [("detection", "coco", {"draw_score": 0}), ("pose", "yolo", {"joint_threshold": 0})],
)
def test_the_labels_are_the_predictions(tmp_path, task, form, settings):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(tmp_path / "a.png")
    predictor = model(task, format=form, **settings)
    predictor.predict(tmp_path / "a.png", tmp_path / "out")
    found, expected = read(tmp_path / "out" / form, task), predictor(tmp_path / "a.png")
    boxes = expected.boxes[(expected.boxes[:, 2:] > expected.boxes[:, :2]).all(1)]
    assert len(boxes) > 0
    np.testing.assert_allclose(found.boxes, boxes, atol=0.02)
    if task == "pose":
        shown = found.keypoints[..., 2] > 0
        assert shown.any() and found.joints == expected.joints
        np.testing.assert_allclose(found.keypoints[shown][:, :2], expected.keypoints[shown][:, :2], atol=0.02)


def test_only_the_joints_above_the_threshold_are_labelled(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(tmp_path / "a.png")
    [pose] = model("pose")(tmp_path / "a.png").keypoints
    threshold = np.sort(pose[:, 2])[-4:-2].mean()
    assert (pose[:, 2] > 0).sum() > 3
    labels, *_ = model("pose", format="coco", joint_threshold=threshold).predict(
        tmp_path / "a.png", tmp_path / "out"
    )
    [found] = json.loads(labels.read_text())["annotations"]
    expected = [(x, y, 2) if confidence > threshold else (0, 0, 0) for x, y, confidence in pose]
    assert found["num_keypoints"] == 3
    np.testing.assert_allclose(found["keypoints"], np.ravel(expected), atol=0.02)


def test_weak_boxes_of_a_results_file_are_scored_but_neither_drawn_nor_labelled(tmp_path):
    Image.new("RGB", (128, 48), "grey").save(tmp_path / "1.png")
    category = stored_model("pose").facts["class_ids"][0]
    rows = [
        {"image_id": 1, "category_id": category, "bbox": [left, 4, 30, 40], "score": score}
        for left, score in ((4, 0.9), (94, 0.1))
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(rows))
    predictor = model("pose", format="coco", boxes=str(tmp_path / "boxes.json"), joint_threshold=0)
    labels, results, picture = predictor.predict(tmp_path / "1.png", tmp_path / "out")
    assert len(json.loads(results.read_text())) == 2
    assert [row["bbox"] for row in json.loads(labels.read_text())["annotations"]] == [rows[0]["bbox"]]
    drawn = np.abs(np.asarray(Image.open(picture)) - 128.0).max((0, 2)) > 8
    assert drawn[:64].any() and not drawn[64:].any()
