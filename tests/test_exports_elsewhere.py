"""An ONNX export alone gives `predict`'s answer: in the examples without MindSpore, in OpenCV, and as `--weights`."""

import runpy
from pathlib import Path

import cv2
import numpy as np
import onnx_graphs as graphs
import pytest
from commands import ROOT
from PIL import Image
from published_stand_ins import provide_model
from skimage import data as photos

import stepcell
from stepcell.cli import main
from stepcell.weights import sources

PHOTO = "photo.jpg"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photos.astronaut()[10:241:3, 100:361:3]).save(PHOTO, quality=95)


def exported(task, weights, *flags):
    if "." not in weights:
        provide_model(weights)
    assert main([task, "export", "--weights", weights, "--format", "onnx", "--out", "exported", *flags]) == 0
    return Path("exported/model.onnx").rename("alone.onnx")


def trained(task, *flags):
    assert main([task, *flags, "--out", "run"]) == 0
    return "run/model.safetensors"


def example(file, function):
    source = (path := ROOT / "examples" / file).read_text()
    assert "import stepcell" not in source and "mindspore" not in source
    return runpy.run_path(str(path))[function]


def assert_opencv_agrees(model, shape):
    x = np.random.default_rng(0).random((1, 3, *shape), np.float32)
    (network := cv2.dnn.readNetFromONNX(str(model))).setInput(x)
    [expected] = graphs.in_onnxruntime(model, x)
    np.testing.assert_allclose(network.forward(), expected, atol=1e-4 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(("task", "name"), [("denoising", "dncnn-color"), ("editing", "imdn-x2")])
def test_restoring(task, name, caplog):
    model = exported(task, name, "--dynamic", "true", "--tile", "64")
    expected = stepcell.load(name)(PHOTO).astype(int)
    assert np.abs(example("onnx_restorer.py", "restore")(model, Path(PHOTO)) - expected).max() <= 1
    assert np.abs(stepcell.load(model)(PHOTO) - expected).max() <= 1
    assert "does not say" not in caplog.text


@pytest.mark.parametrize("source", ["simplepose-lite", "trained"])
def test_pose(source):
    weights = trained("pose", "--steps", "60") if source == "trained" else source
    model, find = exported("pose", weights), example("onnx_pose.py", "find_joints")
    ours, again = stepcell.load(weights, detector=None), stepcell.load(model)
    Image.open(PHOTO).resize((870, 770)).save("large.png")
    for photo in (PHOTO, "large.png"):
        [expected] = ours(photo).keypoints
        np.testing.assert_allclose(list(find(model, Path(photo)).values()), expected, atol=0.05)
        np.testing.assert_allclose(again(photo).keypoints[0], expected, atol=0.05)
    [(_, expected)] = ours.infer([ours.prepare(np.asarray(Image.open(PHOTO)), np.array([20, 5, 60, 70]))])
    np.testing.assert_allclose(list(find(model, Path(PHOTO), [20, 5, 60, 70]).values()), expected, atol=0.05)
    assert again.skeleton.joints == ours.skeleton.joints
    if source == "trained":  # OpenCV gets the other's grouped transposed convolutions wrong, in any file.
        assert_opencv_agrees(model, ours.config.input_size)


def test_face(data):
    provide_model("yunet")
    model, embed = exported("face", "mobilefacenet"), example("onnx_face.py", "embed_faces")
    ours, again = stepcell.load("mobilefacenet"), stepcell.load(model)
    Image.fromarray(photos.astronaut()).resize((1900, 1900)).rotate(20).save("large.jpg")
    for photo in (Path("large.jpg"), data / "tiny_coco/val2017/000000329323.jpg"):
        expected = ours(photo).embeddings
        assert (embed(model, sources.find("yunet"), photo) * expected).sum(1).min() > 0.999
        np.testing.assert_allclose(again(photo).embeddings, expected, atol=1e-4)
    assert again.threshold == ours.threshold
    assert_opencv_agrees(model, ours.config.input_size)


@pytest.mark.parametrize("source", ["fasterrcnn", "detr", "imported"])
def test_detection(source):
    if source == "imported":
        weights = graphs.detector("theirs.onnx")
    else:
        more = ["--preset", "detr", "--short_side", "64", "--aspect", "1"] if source == "detr" else []
        weights = trained("detection", "--steps", "2", "--mode", "pynative", *more)
    Image.open(PHOTO).resize((90, 90) if source == "detr" else (90, 70)).save(PHOTO)
    model, expected = (
        exported("detection", weights, "--min_score", "0.01"),
        stepcell.load(weights, min_score=0.01)(PHOTO),
    )
    found, again = example("onnx_detector.py", "detect")(model, Path(PHOTO)), stepcell.load(model)(PHOTO)
    assert len(expected.scores) >= 3
    np.testing.assert_allclose([row["score"] for row in found[:3]], expected.scores[:3], atol=1e-4)
    np.testing.assert_allclose(found[0]["bbox"][:2], expected.boxes[0, :2], atol=0.05)
    np.testing.assert_allclose(again.boxes[:3], expected.boxes[:3], atol=0.05)
