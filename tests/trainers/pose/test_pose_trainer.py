"""The pose task from files to scores, predictions and exported models."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from commands import stepcell
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.numpy import load_file

from stepcell import load
from stepcell.datasets.labels.formats.coco import read_coco
from stepcell.datasets.pose.demo import figures
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.pose.config import PoseConfig
from stepcell.trainers.pose.trainer import PoseTrainer
from stepcell.weights.model_file import read_model

TINY = {
    "backbone.width": 8,
    "backbone.pretrained": "none",
    "net.width": 16,
    "net.stages": 2,
    "input_size": [48, 48],
    "sigma": 1.0,
    "batch_size": 8,
}
DETECTOR = Path(__file__).parents[2] / "released/stored/4671972/detection/model.safetensors"


def trainer(out, verb="train", **settings):
    settings = {key: str(value) if hasattr(value, "exists") else value for key, value in settings.items()}
    return PoseTrainer(resolve(PoseConfig, {"out": str(out), **settings}, verb))


def write_figures(folder, split, count, seed, joints=slice(None)):
    """Figures as a COCO file beside its images, with ids that are not their positions."""
    found = figures(count, seed)
    folder.mkdir(exist_ok=True)
    images, objects = [], []
    for i, (x1, y1, x2, y2) in enumerate(found.boxes.tolist()):
        images.append({"id": 100 + i, "file_name": f"{split}_{i}.png", "width": 128, "height": 128})
        Image.fromarray(found.pixels(i)).save(folder / images[-1]["file_name"])
        labels = {"keypoints": found.keypoints[i, joints].ravel().tolist(), "num_keypoints": 14, "iscrowd": 0}
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        objects.append({"id": i + 1, "image_id": 100 + i, "category_id": 7, **labels, **box})
    category = {"id": 7, "name": "figure", "keypoints": np.array(found.joints)[joints].tolist()}
    path = folder / f"{split}.json"
    path.write_text(
        json.dumps({"info": {}, "images": images, "annotations": objects, "categories": [category]})
    )
    return path


def edited(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A small model trained on files: their folder, the model's file, and the result."""
    root = tmp_path_factory.mktemp("pose")
    write_figures(root / "data", "train", 120, 0)
    write_figures(root / "data", "val", 15, 1)
    result = trainer(root / "run", data=root / "data", steps=200, val_every=200, lr=0.01, **TINY).fit()
    return root / "data", root / "run/model.safetensors", result


def test_a_small_network_beats_the_mean_pose(run):
    *_, result = run
    assert result.metrics["pck"] > result.baseline.metrics["pck"] + 0.15
    assert "default sigma" in result.protocol


def test_a_short_run_brings_a_threshold_that_shows_its_right_joints(run, tmp_path):
    data, model = run[0], tmp_path / "run/model.safetensors"
    # Heat maps that peak in the right places but low, as a short run on photographs leaves them.
    dimmed = {
        name: array / 4 if name.startswith("maps.") else array
        for name, array in read_model(run[1])[1].items()
    }
    start = read_model(run[1])[0].write(tmp_path / "start.safetensors", dimmed)
    fitted = trainer(model.parent, data=data, weights=start, steps=1, lr=1e-9)
    assert fitted.fit().metrics == pytest.approx(fitted.evaluate().metrics)
    truth, usual, own = read_coco(data / "val.json", keypoints=True), [], []
    predictor = load(model)
    for image, box, joints in zip(truth.owners, truth.boxes, truth.keypoints, strict=True):
        [(_, pose)] = predictor.infer([predictor.prepare(truth.pixels(image), box)])
        near = np.hypot(*(pose - joints)[:, :2].T) <= 0.1 * (box[2:] - box[:2]).max()
        right = pose[near & (joints[:, 2] > 0), 2]
        usual += list(right > 0.2)
        own += list(right > predictor.config.joint_threshold)
    assert np.mean(usual) < 0.8 and np.mean(own) > 0.95
    assert load(model, joint_threshold=0.2).config.joint_threshold == 0.2


def test_two_ranks_score_the_same(run, tmp_path):
    _, model, result = run
    done = stepcell("pose", "eval", "--weights", model, "--ranks", 2, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["metrics"] == pytest.approx(result.metrics)


def test_validation_joints_are_matched_by_name(run, tmp_path):
    _, model, result = run
    backwards = write_figures(tmp_path / "data", "val", 15, 1, slice(None, None, -1))
    again = trainer(tmp_path / "a", "eval", weights=model, val_data=backwards).evaluate()
    assert again.metrics == pytest.approx(result.metrics)
    fewer = write_figures(tmp_path / "data", "val", 2, 1, slice(1, None))
    with pytest.raises(InputError, match="13 joints are not the model's 14: they differ in head"):
        trainer(tmp_path / "b", "eval", weights=model, val_data=fewer).evaluate()


def test_a_detectors_duplicates_are_suppressed_and_its_misses_cost_ap(run, tmp_path):
    data, model, result = run
    boxes = [
        {**record, "score": 0.9} for record in json.loads((data / "val.json").read_text())["annotations"]
    ]

    def score(name, records):
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
        return (
            trainer(tmp_path / name, "eval", weights=model, boxes=tmp_path / f"{name}.json")
            .evaluate()
            .metrics
        )

    assert score("twice", boxes * 2) == pytest.approx(result.metrics)
    assert score("few", boxes[:3])["ap50"] < result.metrics["ap50"] / 2
    assert score("none", [])["ap"] == 0


def test_a_detector_gives_what_its_boxes_in_a_file_give(run, tmp_path):
    _, model, _ = run
    labels, detector = write_figures(tmp_path / "data", "val", 2, 1), load(DETECTOR, draw_score=0)
    wanted, records = detector.classes[1], []
    for image in json.loads(labels.read_text())["images"]:
        for found in detector(labels.parent / image["file_name"]).records():
            x1, y1, x2, y2 = found["box"]
            row = {"file_name": image["file_name"], "image_id": image["id"], "category_id": 7}
            records += [{**row, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": found["score"]}] * (
                found["name"] == wanted
            )
    (tmp_path / "boxes.json").write_text(json.dumps(records))
    scores = sorted({record["score"] for record in records})
    threshold = (scores[-6] + scores[-7]) / 2
    ways = {"boxes": tmp_path / "boxes.json"}, {"detector": DETECTOR, "detector_classes": [wanted]}
    poses, boxes = [], []
    for i, way in enumerate(ways):
        given = {"weights": model, "box_threshold": threshold, **way}
        trainer(tmp_path / f"p{i}", "predict", input=labels.parent, **given).predict()
        poses.append(
            [row["keypoints"] for row in json.loads((tmp_path / f"p{i}/keypoints.json").read_text())]
        )
        task = trainer(tmp_path / f"e{i}", "eval", val_data=labels, **given)
        assert f"the boxes of {next(iter(way.values())).name}" in task.evaluate().protocol
        boxes.append(task.samples("val").detected.boxes)
    assert len(poses[0]) > 1 and len(boxes[0]) >= 6
    np.testing.assert_allclose(*poses, atol=0.05)
    np.testing.assert_allclose(*boxes, atol=1e-3)
    nobody = load(model, detector=str(DETECTOR), detector_classes=[wanted], box_threshold=1.0)
    assert nobody(labels.parent / "val_0.png").keypoints.shape == (0, 14, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"detector": "yunet"}, "not a model of the detection task"),
        ({"detector": str(DETECTOR)}, "has no class figure. It has .*--detector_classes"),
        ({"detector": str(DETECTOR), "detector_classes": ["dog"]}, "has no class dog"),
        ({"detector": "detr-r50", "boxes": "boxes.json"}, "Leave one out"),
    ],
)
def test_a_detector_that_cannot_serve_is_refused(run, settings, message):
    with pytest.raises(InputError, match=message):
        load(run[1], **settings)


def test_a_state_dict_scores_as_the_model_that_it_came_from(run, tmp_path):
    data, model, result = run
    trainer(tmp_path / "out", "export", weights=model, format="pth").export()
    again = trainer(tmp_path / "eval", "eval", val_data=data / "val.json", weights=tmp_path / "out/model.pth")
    assert again.evaluate().metrics == pytest.approx(result.metrics)
    with (tmp_path / "eval/scores.csv").open() as table:
        each = [float(row["pck"]) for row in csv.DictReader(table)]
    assert np.mean(each) == pytest.approx(result.metrics["pck"], abs=0.02)


def test_pycocotools_scores_what_predict_writes_as_validation_does(run, tmp_path):
    data, model, result = run
    trainer(tmp_path, "predict", weights=model, input=data, boxes=data / "val.json").predict()
    truth = COCO(data / "val.json")
    judge = COCOeval(truth, truth.loadRes(str(tmp_path / "keypoints.json")), "keypoints")
    judge.params.kpt_oks_sigmas = np.full(14, 0.067)
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    assert judge.stats[0] == pytest.approx(result.metrics["ap"], abs=2e-3)
    assert judge.stats[0] > 0.05


def test_a_whole_image_is_one_object(run, tmp_path):
    data, model, _ = run
    trainer(tmp_path, "predict", weights=model, input=data / "val_0.png").predict()
    [record] = json.loads((tmp_path / "keypoints.json").read_text())
    errors = np.reshape(record["keypoints"], (14, 3))[:, :2] - figures(1, 1).keypoints[0, :, :2]
    assert (record["file_name"], record["category_id"]) == ("val_0.png", 7)
    assert np.median(np.linalg.norm(errors, axis=1)) < 12
    assert Image.open(tmp_path / "pictures/val_0.jpg").size == (128, 128)


@pytest.mark.parametrize("fmt", ["mindir", "onnx", "ckpt"])
def test_export(run, tmp_path, fmt):
    trainer(tmp_path, "export", weights=run[1], format=fmt).export()
    assert (tmp_path / f"model.{fmt}").is_file()
    assert "left_wrist" in (tmp_path / "model.json").read_text()


def test_a_new_skeleton_keeps_the_joints_that_it_shares(run, tmp_path):
    source = write_figures(tmp_path / "data", "all", 10, 2, [4, 0, 10])
    trainer(tmp_path / "run", weights=run[1], data=source, steps=1, lr=1e-9, mode="pynative").fit()
    before, after = (load_file(file)["maps.weight"] for file in (run[1], tmp_path / "run/model.safetensors"))
    np.testing.assert_allclose(after, before[[4, 0, 10]], atol=1e-6)
    source.unlink()  # A model is exported without its data too, whatever its skeleton.
    trainer(tmp_path / "out", "export", weights=tmp_path / "run/model.safetensors", format="ckpt").export()
    assert json.loads((tmp_path / "out/model.json").read_text())["mirror"] == [2, 1, 0]


def test_the_datas_own_flip_idx_stays_with_the_model(tmp_path):
    found = attrs.evolve(figures(4, 0), joints=tuple("abcdefghijklmn"), mirror=(1, 0, *range(2, 14)))
    task = trainer(tmp_path, **TINY)
    task._annotations = SimpleNamespace(train=found)
    assert task.build_predictor(None).skeleton.mirror == task.samples("train").skeleton.mirror == found.mirror


def test_a_hold_out_shares_no_image_with_training(tmp_path):
    lone = trainer(tmp_path / "run", data=write_figures(tmp_path / "data", "all", 20, 0), **TINY)
    train, val = (set(lone.samples(split).annotations.files) for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (18, 2, set())


def without_keypoints(document):
    for record in document["annotations"]:
        del record["keypoints"]


def as_fractions(document):
    for record in document["annotations"]:
        record["keypoints"] = (np.reshape(record["keypoints"], (-1, 3)) / [128, 128, 1]).ravel().tolist()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (without_keypoints, {}, "none of its objects has 'keypoints'"),
        (as_fractions, {}, "keypoints are in pixels"),
        (len, {"oks_sigmas": [0.1] * 17}, "17 sigmas, but the data has 14 joints"),
        (len, {"flip_pairs": [1, 0, 2]}, "3 entries, but the data has 14 joints"),
        (len, {"input_size": [100, 64]}, "multiples of 8"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(tmp_path, change, settings, message):
    source = edited(write_figures(tmp_path / "data", "all", 10, 0), change)
    with pytest.raises(InputError, match=message):
        trainer(tmp_path / "run", data=source, **TINY | settings).fit()
    assert not (tmp_path / "run/model.safetensors").exists()


def test_true_keypoints_score_full_marks_on_coco(data, tmp_path):
    settings = TINY | {"input_size": [128, 96], "sigma": 1.5}
    task = trainer(tmp_path, data=data / "tiny_coco", **settings)
    samples, metric, predictor = task.samples("val"), task.build_metric(), task.build_predictor(None)
    crops = [samples.sample(index, None) for index in range(len(samples))]
    scores = metric.summarise([predictor.decode(crop, predictor.ideal(crop)) for crop in crops])
    assert (len(crops), metric.main) == (46, "ap")
    assert scores.metrics["ap"] >= 0.95
    assert scores.baseline.metrics["ap"] < 0.2
