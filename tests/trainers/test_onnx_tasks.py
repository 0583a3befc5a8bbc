"""Each task takes an ONNX file: fed as onnxruntime would be, fine-tuned, and saved so that it needs no other file."""

import json
import pickle
import shutil
from pathlib import Path

import cv2
import mindspore as ms
import numpy as np
import onnx_graphs as graphs
import pytest
from commands import stepcell as cli
from onnx_graphs import in_onnxruntime
from PIL import Image
from scipy.special import expit, softmax
from skimage import data as photos

import stepcell
from stepcell.cli import main
from stepcell.nets import graphs as stored_graphs
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.imported.graph import Graph
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import load_state, state_of
from stepcell.weights.placing import pretrained_parts

PHOTO = photos.astronaut()[20:244:2, 110:334:2]
QUICK = ["--mode", "pynative", "--steps", "2", "--batch_size", "2"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planes(picture, mean=0.0, std=1.0):
    return ((picture / 255 - mean) / std).transpose(2, 0, 1)[None].astype(np.float32)


def as_bytes(output):
    return (255 * output[0].transpose(1, 2, 0).clip(0, 1)).round()


def forget_graphs():
    stored_graphs._graphs.clear()
    Graph.of.cache_clear()


@pytest.mark.parametrize("scale", [1, 2])
def test_a_restorer_takes_any_size_and_its_scale_tells_the_task(scale):
    model, picture = stepcell.load(graphs.restorer("m.onnx", scale)), PHOTO[:31, :45]
    [expected] = in_onnxruntime("m.onnx", planes(np.pad(picture, [(0, 1), (0, 1), (0, 0)], "reflect")))
    assert ("denoising", "editing")[scale - 1] == model.config.TASK
    assert np.abs(model(picture) - as_bytes(expected)[: 31 * scale, : 45 * scale]).max() <= 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(picture), model(picture))


@pytest.mark.parametrize("stated_by", ["flags", "metadata", "json"])
def test_pixels_are_prepared_as_stated_and_put_back(stated_by, caplog):
    pixels = {"mean": [100.0, 110.0, 120.0], "std": 50.0, "white": 255.0, "bgr": True}
    graphs.restorer("m.onnx", channels_last=True, **(pixels if stated_by == "metadata" else {}))
    Path("m.json").write_text(json.dumps(pixels if stated_by == "json" else []))
    model = stepcell.load("m.onnx", **({"net": {"onnx": pixels}} if stated_by == "flags" else {}))
    [[y]] = in_onnxruntime("m.onnx", ((PHOTO[None, ..., ::-1] - pixels["mean"]) / 50).astype(np.float32))
    assert np.abs(model(PHOTO) - (y * 50 + pixels["mean"])[..., ::-1].clip(0, 255)).max() <= 0.51
    assert "does not say" not in caplog.text


def test_a_guess_is_told_and_check_shows_it():
    done = cli("pose", "check", "--weights", graphs.heat_maps("m.onnx"), "--mode", "pynative")
    said = " ".join((done.stdout + done.stderr).split())
    assert (
        "m.onnx does not say how it is fed. Taking RGB from 0 to 1, less [0.485, 0.456, 0.406], over" in said
    )
    assert "ONNX input: RGB from 0 to 1, less [0.485" in said


def test_a_restorer_of_one_size_runs_in_tiles():
    fixed, free = (stepcell.load(graphs.restorer(f"{side}.onnx", side=side)) for side in (48, None))
    large = photos.astronaut()[:270, :260]
    assert np.abs(fixed(large).astype(int) - free(large)).mean() < 0.3
    assert fixed(PHOTO[:20, :30]).shape == (40, 60, 3)
    with pytest.raises(InputError, match="--tile must be at most 48"):
        stepcell.load("48.onnx", tile=64)


@pytest.mark.parametrize("own_normalisation", [False, True])
def test_an_embedder_is_fed_as_insightface_feeds_it(own_normalisation):
    model = stepcell.load(graphs.embedder("m.onnx", own_normalisation), detector=None)
    x = planes(PHOTO, 0, 1 / 255) if own_normalisation else planes(PHOTO, 0.5, 0.5)
    [total] = in_onnxruntime("m.onnx", x)[0] + in_onnxruntime("m.onnx", x[..., ::-1].copy())[0]
    np.testing.assert_allclose(model(PHOTO).embeddings[0], total / np.linalg.norm(total), atol=1e-4)


@pytest.mark.parametrize("squashed", [False, True])
def test_heat_maps_give_joints(squashed):
    model, crop = (
        stepcell.load(graphs.heat_maps("m.onnx", squashed=squashed), flip_test=False),
        PHOTO[:64, :48],
    )
    [[maps]] = in_onnxruntime("m.onnx", planes(crop, IMAGENET_MEAN, IMAGENET_STD))
    rows, columns = np.unravel_index(maps.reshape(17, -1).argmax(1), maps.shape[1:])
    [found] = model(crop).keypoints
    np.testing.assert_allclose(found[:, :2], 4 * np.c_[columns, rows], atol=1.01)
    np.testing.assert_allclose(found[:, 2], maps.max((1, 2)), atol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "deployed", "masked"])
def test_a_detector_gives_its_best_queries_in_the_pictures_pixels(kind):
    more = {"deployed": {"deployed": True}, "masked": {"masked": True, "logits": 92}}.get(kind, {})
    picture, model = PHOTO[:80], stepcell.load(graphs.detector("m.onnx", **more), draw_score=0.0)
    stretched = np.asarray(Image.fromarray(picture).resize((64, 64), Image.Resampling.BILINEAR))
    if kind == "masked":
        inputs = planes(stretched, IMAGENET_MEAN, IMAGENET_STD), np.ones((1, 4, 4), np.int64)
        [logits], [boxes] = in_onnxruntime("m.onnx", *inputs)
    else:
        [logits], [boxes] = in_onnxruntime(graphs.detector("plain.onnx"), planes(stretched))
    scores = softmax(logits, 1)[:, :-1] if kind == "masked" else expit(logits)
    (query, label), found = np.unravel_index(scores.argmax(), scores.shape), model(picture)
    corners = np.r_[boxes[query, :2] - boxes[query, 2:] / 2, boxes[query, :2] + boxes[query, 2:] / 2]
    assert (found.labels[0], found.scores[0]) == (label, pytest.approx(scores.max(), abs=1e-5))
    np.testing.assert_allclose(found.boxes[0], corners.clip(0, 1) * (112, 80, 112, 80), atol=1e-2)
    assert model.classes[kind == "masked"] == "person" and model.classes[-1] == "toothbrush"


def test_a_detector_of_other_classes_needs_all_their_names():
    graphs.detector("m.onnx", logits=3)
    assert stepcell.load("m.onnx", classes=["a", "b", "c"]).classes == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"has 3 classes, not 2\. .* or the other --net\.softmax"):
        stepcell.load("m.onnx", classes=["a", "b"])
    assert stepcell.load("m.onnx", classes=["a", "b"], net={"softmax": True}).classes == ["a", "b"]


def test_a_classifier_gives_a_map_for_each_stride_at_any_size():
    settings = {"backbone.pretrained": graphs.classifier("m.onnx"), "backbone.frozen_stages": 2}
    backbone = stepcell.build_backbone(stepcell.resolve(stepcell.PoseConfig, settings).backbone, stages=3)
    load_state(backbone, pretrained_parts(backbone))
    x = ms.Tensor(planes(cv2.resize(PHOTO, (96, 32))).repeat(2, 0))
    expected = stepcell.import_onnx("m.onnx", ["stage1", "stage2", "stage3"])(x)
    assert (backbone.strides, backbone.channels) == ((4, 8, 16), (8, 8, 8))
    for ours, theirs in zip(backbone(x), expected, strict=True):
        np.testing.assert_array_equal(ours.asnumpy(), theirs.asnumpy())
    trained = {path.split(".")[1] for path, tensor in state_of(backbone).items() if tensor.requires_grad}
    assert trained == {"layer2", "layer3"}


@pytest.mark.parametrize(
    ("task", "row", "flags"),
    [
        ("denoising", lambda path: graphs.restorer(path, 1), ["--val_data", "photos"]),
        ("face", graphs.embedder, ["--detector", "null"]),
        ("pose", graphs.heat_maps, []),
        ("detection", graphs.detector, []),
        ("pose", graphs.classifier, []),
    ],
)
def test_a_run_and_its_model_need_the_file_no_more(task, row, flags):
    Path("photos").mkdir()
    Image.fromarray(PHOTO).save("photos/a.png")
    flag = "--backbone.pretrained" if row is graphs.classifier else "--weights"
    assert main([task, flag, row("m.onnx"), *QUICK, *flags, "--out", "run"]) == 0
    Path("m.onnx").unlink()
    shutil.copy("run/model.safetensors", "alone.safetensors")
    forget_graphs()
    assert main([task, "--resume", "--steps", "3", "--out", "run"]) == 0
    forget_graphs()
    assert main([task, "predict", "--weights", "alone.safetensors", "--input", "photos", "--out", "out"]) == 0
    assert json.loads(Path("run/result.json").read_text())["steps"] == 3


@pytest.mark.parametrize(
    ("task", "make", "cause"),
    [
        (
            "pose",
            graphs.classifier,
            r"no pose model. It turns image \(1x3x64x64\) into logits. Give a classifier as",
        ),
        ("denoising", graphs.restorer, "enlarges 2 times"),
        ("detection", graphs.heat_maps, "does not give logits"),
        ("face", graphs.restorer, "does not give one embedding"),
        ("editing", graphs.heat_maps, "does not give a picture"),
    ],
)
def test_another_signature_is_refused(task, make, cause):
    with pytest.raises(InputError, match=cause):
        stepcell.load(make("m.onnx"), getattr(stepcell, f"{task.title()}Trainer"))


def test_settings_that_cannot_be_right_are_refused():
    for settings, cause in [
        ({"net.onnx.mean": 127.5}, r"--net.onnx.mean 127.5 is beyond white"),
        ({"net.onnx.std": 0}, "--net.onnx.std must be above 0"),
        ({"net.onnx.mean": [0.5, 0.5]}, "takes 3 channels"),
        ({"scale": 4}, "--scale 2"),
    ]:
        with pytest.raises(InputError, match=cause):
            stepcell.load(graphs.restorer("m.onnx"), **settings)
    with pytest.raises(InputError, match="suits no task"):
        stepcell.load(graphs.classifier("m.onnx"))


def test_simplepose_lite_gives_its_published_score(data):
    settings = {"weights": "simplepose-lite", "data": data / "tiny_coco", "flip_test": False, "out": "scored"}
    result = stepcell.PoseTrainer(
        stepcell.resolve(stepcell.PoseConfig, settings, "eval"), quiet=True
    ).evaluate()
    assert result.metrics["ap"] == pytest.approx(0.533, abs=0.012)


def test_pose_predicts_with_a_detector_unless_it_is_told_where_people_are(data):
    def detector(**settings):
        return stepcell.resolve(stepcell.PoseConfig, settings, "predict").detector

    assert (detector(), detector(weights="simplepose-lite")) == ("detr-r50", "detr-r50")
    assert (detector(boxes="boxes.json"), detector(detector=None)) == (None, None)
