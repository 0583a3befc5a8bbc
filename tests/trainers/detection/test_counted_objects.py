"""What a person counts uses the model's threshold. Only COCO's results keep the weaker detections."""

import json
import pickle
import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest
from PIL import Image
from stored_models import STORED
from video_files import save_video

import stepcell
from stepcell.datasets.detection.demo import drawn_shapes
from stepcell.trainers.configs.layers import resolve
from stepcell.weights.model_file import read_model

SOURCE = STORED / "detection/model.safetensors"
IMAGE = drawn_shapes(1, seed=2).pixels(0)


@pytest.fixture(scope="module")
def scores():
    """Of all detections in the image, best first."""
    found = stepcell.load(SOURCE, draw_score=0)(IMAGE).scores.tolist()
    assert len(found) > 6
    return found


@pytest.fixture(scope="module")
def model(scores, tmp_path_factory):
    """A file whose own threshold keeps three of them."""
    stored = read_model(SOURCE)[0]
    facts = stored.facts | {"settings": {"draw_score": (scores[2] + scores[3]) / 2}}
    path = tmp_path_factory.mktemp("counted") / "model.safetensors"
    return attrs.evolve(stored, facts=facts).write(path, read_model(SOURCE)[1])


def test_the_call_counts_by_the_threshold_unless_asked_otherwise(model, scores):
    found, lower = stepcell.load(model)(IMAGE), (scores[4] + scores[5]) / 2
    assert len(found) == len(found.records()) == len(found.boxes) == 3
    found = pickle.loads(pickle.dumps(found))
    assert [len(found.above(score)) for score in (scores[1], lower, 0)] == [1, 5, len(scores)]
    assert len(stepcell.load(model, min_score=lower)(IMAGE)) == 5


def test_a_videos_lines_count_by_the_threshold_and_cocos_results_keep_all(model, scores, tmp_path):
    (tmp_path / "in").mkdir()
    save_video(tmp_path / "in/clip.mp4", [IMAGE] * 2)
    Image.fromarray(IMAGE).save(tmp_path / "in/a.png")
    detect = stepcell.load(model)
    detect.predict(tmp_path / "in", tmp_path / "out")
    assert len(json.loads((tmp_path / "out/detections.json").read_text())) == len(scores)
    lines = map(json.loads, (tmp_path / "out/clip.jsonl").read_text().splitlines())
    assert min(box["score"] for line in lines for box in line["objects"]) > detect.config.draw_score


@pytest.mark.slow
@pytest.mark.parametrize("export_nms", [False, True])
def test_an_exported_model_counts_by_the_threshold(model, scores, tmp_path, export_nms):
    pytest.importorskip("onnxruntime")
    given = {"weights": str(model), "format": "onnx", "export_nms": export_nms, "out": str(tmp_path / "out")}
    file, _ = stepcell.DetectionTrainer(
        resolve(stepcell.DetectionConfig, given, "export"), quiet=True
    ).export()
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    detect = runpy.run_path(str(Path(__file__).parents[3] / "examples/onnx_detector.py"))["detect"]
    np.testing.assert_allclose(
        [box["score"] for box in detect(file, tmp_path / "a.png")], scores[:3], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("task", "name"), [("Detection", "draw_score"), ("Pose", "joint_threshold")])
def test_after_fit_the_predictor_has_the_threshold_of_the_model_file(tmp_path, task, name):
    kind = getattr(stepcell, f"{task}Config")
    given = {"weights": str(STORED / task.lower() / "model.safetensors"), "steps": 1, "out": str(tmp_path)}
    trainer = getattr(stepcell, f"{task}Trainer")(resolve(kind, given), quiet=True)
    trainer.fit()
    stored = getattr(stepcell.load(tmp_path / "model.safetensors").config, name)
    assert getattr(trainer.predictor().config, name) == stored != getattr(kind(), name)
