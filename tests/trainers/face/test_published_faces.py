"""Published face networks and whole photographs.

formats/face.npz holds what InsightFace's IResNet-18 computes from seeded weights. `record_for_tests` in
benchmarks/parity/face.py writes it.
"""

import ast
import json
import os
import runpy
from pathlib import Path

import attrs
import cv2
import numpy as np
import pytest
from distinct import distinct
from face_files import BlobDetector, blobs
from mindspore import Tensor, nn
from numpy_layers import noise, seeded
from PIL import Image

import stepcell
from stepcell.datasets.imaging.images import read_image
from stepcell.datasets.imaging.photos import held_out_photos, train_photos
from stepcell.metrics.verification import unit
from stepcell.nets.face.mobilefacenet import MobileFaceNet
from stepcell.nets.face.resnet import build
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import snapshot, state_of
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.face.config import FaceConfig
from stepcell.trainers.face.detector import open_detector
from stepcell.trainers.face.trainer import FaceTrainer
from stepcell.weights.catalog import MODELS
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.formats.reading import read_foreign
from stepcell.weights.published import state_dict
from stepcell.weights.recognition import recognise

ROOT = Path(__file__).parents[3]
RECORDED = np.load(ROOT / "tests/formats/face.npz")
SHAPES = ast.literal_eval(RECORDED["shapes"].item().decode())
POSES = [(56, 0), (90, 25), (260, -15), (130, -30), (70, 12), (200, 35), (64, -10), (150, 20), (240, 0)]


def trainer(verb, **settings):
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    return FaceTrainer(resolve(FaceConfig, settings, verb), quiet=True)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def tiny_file(path, seed=0):
    network = MobileFaceNet((32, 32), 4, 16)
    seeded(network, seed)
    net = {"name": "mobilefacenet", "width": 4, "embedding": 16}
    return write_pytorch(path, state_dict(network, FaceConfig(net=net, input_size=(32, 32)))[1])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("tiny") / "net.pth")


@pytest.fixture
def blob_flags(monkeypatch, tmp_path, tiny):
    monkeypatch.setattr(cv2, "FaceDetectorYN", BlobDetector)
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "blobs.onnx").touch()
    return {"weights": tiny, "detector": tmp_path / "blobs.onnx", "out": tmp_path / "out"}


@pytest.fixture(scope="module")
def published():
    """The folder of the published files."""
    folder = Path(os.environ.get("STEPCELL_MODELS", ""))
    if not all((folder / MODELS[name].file).is_file() for name in ("mobilefacenet", "yunet")):
        pytest.skip("needs the files of mobilefacenet and yunet in STEPCELL_MODELS")
    return folder


def test_an_iresnet_file_alone_gives_the_reference_output_and_is_exported_whole(tmp_path):
    parity = runpy.run_path(str(ROOT / "benchmarks/parity/face.py"))
    arrays = parity["seeded"](SHAPES)
    model = stepcell.load(write_pytorch(tmp_path / "backbone.pth", arrays))
    np.testing.assert_allclose(model.forward(parity["faces"]())[0], RECORDED["output"], atol=1e-4)
    exported = state_dict(model.network, model.config)[1]
    assert all(np.array_equal(exported[name], arrays[name]) for name in arrays)
    assert (model.config.net.name, model.config.detector, model.config.input_std) == ("ir18", "yunet", 127.5)


@pytest.mark.parametrize(
    ("blocks", "name"), [((3, 4, 6, 3), "ir34"), ((3, 4, 14, 3), "ir50"), ((3, 13, 30, 3), "ir100")]
)
def test_the_depth_is_counted(blocks, name):
    more = {f"layer{i}.{j}.bn1.bias": (1,) for i, count in enumerate(blocks, 1) for j in range(count)}
    assert recognise(SHAPES | more).name == name


@pytest.mark.parametrize("net", [{"name": "r9", "prelu": True, "se": False}, {"name": "ir9", "se": True}])
def test_what_insightface_cannot_build_is_not_exported_under_its_names(net):
    network = build(stage="base", size=(16, 16), width=2, embedding=16, dropout=0, **net)
    with pytest.raises(InputError, match="--format pth"):
        state_dict(network, FaceConfig(net={**net, "width": 2}, input_size=(16, 16)))


def test_mobilefacenet_brings_its_preprocessing_and_goes_to_onnx(tiny, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    trainer("export", weights=tiny, format="onnx", out=tmp_path).export()
    face = blobs((32, 32), [(0, 0, 32)])
    x = np.float32((face - 127.5) / 128).transpose(2, 0, 1)[None]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    embedding = sum(session.run(None, {"input": view.copy()})[0][0] for view in (x, x[..., ::-1]))
    model = stepcell.load(tiny, detector=None)
    assert model.prepare(face)[0] == pytest.approx(x[0], abs=1e-6)
    assert embedding / np.linalg.norm(embedding) == pytest.approx(model(face).embeddings[0], abs=1e-4)


def test_every_face_gets_a_row_and_a_saved_gallery_gives_the_same(blob_flags, tmp_path, caplog):
    save(tmp_path / "known/Ann.png", blobs((90, 90), [(10, 10, 64)], identity=1))
    save(tmp_path / "known/Bob/1.png", blobs((99, 200), [(70, 10, 64), (0, 0, 20)], identity=2))
    save(tmp_path / "known/Cem.png", blobs((50, 50), []))
    save(tmp_path / "in/group.png", blobs((150, 400), [(10, 10, 50), (90, 20, 100), (250, 30, 80)]))
    save(tmp_path / "in/nobody.png", blobs((20, 300), []))
    flags = blob_flags | {"input": tmp_path / "in", "threshold": 0.5}
    trainer("predict", **flags, gallery=tmp_path / "known").predict()
    rows = json.loads((tmp_path / "out/faces.json").read_text())
    assert [row["box"] for row in rows] == [[10, 10, 60, 60], [90, 20, 190, 120], [250, 30, 330, 110]]
    assert [row["identity"] for row in rows[1:]] == ["Ann", "Bob"]
    assert np.load(tmp_path / "out/embeddings.npy").shape == (3, 16)
    assert read_image(tmp_path / "out/pictures/group.jpg").shape == (150, 400, 3)
    assert "1 of 3 images, in which no face" in caplog.text and "Of several faces" in caplog.text

    saved = tmp_path / "out/gallery.npz"
    model = trainer("predict", **flags, gallery=saved).predictor()
    group, nobody = model([tmp_path / "in/group.png", tmp_path / "in/nobody.png"])
    assert [face["similarity"] for face in json.loads(group.to_json())] == [row["similarity"] for row in rows]
    assert len(group) == 3 and not nobody and nobody.embeddings.shape == (0, 16)
    assert nobody.to_json() == "[]" and not nobody.plot().any()

    other = flags | {"weights": tiny_file(tmp_path / "other.pth", 1)}
    with pytest.raises(InputError, match=r"--gallery.*other weights"):
        trainer("predict", **other, gallery=saved).predict()
    saved.write_bytes(saved.read_bytes()[:200])
    with pytest.raises(InputError, match=r"--gallery.*damaged"):
        trainer("predict", **flags, gallery=saved).predictor()(tmp_path / "in/group.png")


def test_resuming_searches_anew_with_a_changed_detector(blob_flags, tmp_path, monkeypatch):
    def faces():
        trainer("predict", **blob_flags, input=tmp_path / "in", resume=True).predict()
        return len(json.loads((tmp_path / "out/faces.json").read_text()))

    save(tmp_path / "in/a.png", blobs((90, 90), [(10, 10, 64)]))
    assert faces() == 1
    monkeypatch.setattr(BlobDetector, "detect", lambda self, image: (1, None))
    assert faces() == 1
    blob_flags["detector"].write_text("one that finds nobody")
    assert faces() == 0


def test_photographs_are_aligned_once_and_those_without_a_face_left_out(blob_flags, tmp_path):
    for person in range(4):
        for number in range(3):
            faces = [(20 * number, 10, 40 + 20 * number)]
            for split in ("train", "val"):
                save(
                    tmp_path / f"data/{split}/{split}{person}/{number}.png", blobs((120, 160), faces, person)
                )
    save(tmp_path / "data/train/train0/wall.png", blobs((120, 160), []))
    save(tmp_path / "data/val/val0/wall.png", blobs((120, 160), []))
    for file in (tmp_path / "data").rglob("*.png"):
        distinct(file)
    first = trainer("train", **blob_flags, data=tmp_path / "data")
    train, val = first.samples("train"), first.samples("val")
    assert len(train) == 12 and "for want of a face" in val.trial.origin
    crops = [train.faces.images.read(row).astype(float) for row in train.faces.rows]
    assert np.abs(crops[0] - crops[2]).mean() < 8 < np.abs(crops[0] - crops[3]).mean()

    before = BlobDetector.searches
    assert len(trainer("train", **blob_flags, data=tmp_path / "data").samples("train")) == 12
    assert BlobDetector.searches - before <= 1  # the one that proves the detector's file
    save(tmp_path / "data/train/train0/wall.png", blobs((120, 161), [(10, 10, 50)]))
    assert len(trainer("train", **blob_flags, data=tmp_path / "data").samples("train")) == 13


def test_fine_tuning_keeps_the_statistics_of_batch_norm(tiny):
    tuning = trainer("train", weights=tiny)
    tuning.training = True
    network = tuning.build_network()
    before = snapshot(state_of(network))
    tuning.build_loss(network).set_train()(Tensor(noise(2, 3, 32, 32)), Tensor(np.int32([0, 1])))
    assert all(np.array_equal(value, before[path]) for path, value in snapshot(state_of(network)).items())


def test_without_a_detector_a_photograph_is_refused_and_a_large_crop_gets_one_warning(tiny, caplog):
    model = stepcell.load(tiny, detector=None)
    model(blobs((64, 64), []))
    assert "--detector" not in caplog.text
    model([blobs((560, 450), [])] * 2)
    assert caplog.text.count("--detector yunet") == 1
    for shape in ((480, 640), (640, 480)):
        with pytest.raises(InputError, match="--detector yunet"):
            model(blobs(shape, []))


def test_a_wrong_detector_is_named(tiny):
    for spec, cause in ((str(tiny), "is no YuNet model"), ("detr-r50", "no landmarks"), ("none", "null")):
        with pytest.raises(InputError, match=f"--detector.*{cause}"):
            open_detector(spec)


class Linear(nn.Cell):
    def __init__(self, size, length=128):
        super().__init__()
        self.dense = nn.Dense(3 * size[0] * size[1], length)

    def construct(self, x):
        return self.dense(x.reshape(x.shape[0], -1))


def test_a_class_of_the_users_must_give_embeddings_of_the_stated_length():
    own = {"net.name": f"{__file__}:Linear", "net.options": {"length": 5}}
    assert trainer("train", **own, **{"net.embedding": 5}).build_network().dense.weight.shape == (5, 3072)
    with pytest.raises(InputError, match=r"into \(2, 5\).*--net.embedding"):
        trainer("train", **own).build_network()


@pytest.mark.parametrize("preset", FaceConfig.PRESETS)
def test_without_data_every_preset_is_short_and_small(preset):
    config = resolve(FaceConfig, {"preset": preset})
    assert (config.steps, config.epochs, config.net.width, config.input_size) == (160, None, 16, (32, 32))


def test_the_published_file_is_exported_as_it_came(published):
    model, theirs = stepcell.load("mobilefacenet"), read_foreign(published / "068.ckpt")
    ours = state_dict(model.network, model.config)[1]
    assert set(ours) == set(theirs)
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs if "num_batches" not in name)


def test_fine_tuning_keeps_the_published_threshold(published):
    metric = trainer("train", weights="mobilefacenet").build_metric()
    vectors = unit(np.random.default_rng(0).normal(size=(metric.pairs.max() + 1, 128)))
    metric = attrs.evolve(metric, picture=lambda _: np.zeros((2, 2, 3), np.uint8))
    scores = metric.summarise(list(vectors))
    assert scores.metrics["threshold"] < scores.facts["threshold"] == 0.5


def test_the_faces_in_real_photographs_are_counted(published, data):
    counts = {233771: 4, 329323: 11, 252219: 3, 85329: 1}
    files = [next((data / "tiny_coco").rglob(f"{number:012}.jpg")) for number in counts]
    cat, strip = held_out_photos()[1], np.full((5, 900, 3), 99, np.uint8)
    found = stepcell.load("mobilefacenet")([*files, cat, strip])
    assert [len(faces) for faces in found] == [*counts.values(), 0, 0]


def test_faces_pasted_into_a_scene_are_matched_and_strangers_are_not(published, data, tmp_path):
    """The gallery has the first three photographs of the first six people."""
    people = [sorted(folder.iterdir()) for folder in sorted((data / "lfwcrop_subset/train").iterdir())[:9]]
    known = [files[0].parent.name for files in people[:6]]
    for file in (file for files in people[:6] for file in files[:3]):
        save(tmp_path / file.parent.name / f"{file.stem}.png", read_image(file))
    model = stepcell.load("mobilefacenet", gallery=str(tmp_path))

    def matches(photograph):
        scene = Image.open(train_photos()[1]).resize((1200, 1200))
        for number, (files, (side, angle)) in enumerate(zip(people, POSES, strict=True)):
            face = Image.open(files[photograph]).convert("RGBA").resize((side, side))
            face = face.rotate(angle, Image.BICUBIC, expand=True)
            scene.paste(face, (number % 3 * 400 + 20, number // 3 * 400 + 20), face)
        found = model(scene)
        places = [int(y // 400 * 3 + x // 400) for x, y in found.landmarks[:, 2]]
        assert sorted(places) == list(range(9))
        return [found.matches[row] for row in np.argsort(places)]

    assert [match.identity for match in matches(0)] == known + ["unknown"] * 3
    unseen = matches(3)
    assert [match.nearest.partition("/")[0] for match in unseen[:6]] == known
    assert [match.identity for match in unseen[6:]] == ["unknown"] * 3
    assert sum(match.identity != "unknown" for match in unseen[:6]) >= 5  # One is shouting, and scores 0.34.
