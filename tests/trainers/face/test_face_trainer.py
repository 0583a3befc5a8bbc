"""The face task from end to end, on a tiny network."""

import json
import shutil

import numpy as np
import pytest
from face_files import picture, write_people

from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.face.config import FaceConfig
from stepcell.trainers.face.trainer import FaceTrainer
from stepcell.weights.model_file import read_model

TINY = {"net.name": "r9", "net.width": 4, "input_size": [16, 8], "batch_size": 8, "mode": "pynative"}


def trainer(verb="train", **settings):
    settings = {k: v if isinstance(v, str | int | float | list) else str(v) for k, v in settings.items()}
    return FaceTrainer(resolve(FaceConfig, settings, verb), quiet=True)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("people"), ["Ann", "Bob", "Cem", "Dee", "Eve", "Fay"], each=6)


@pytest.fixture(scope="module")
def base(people, tmp_path_factory):
    out = tmp_path_factory.mktemp("base")
    return trainer(**TINY, data=people, out=out, steps=6, val_every=6, per_identity=2, seed=3).fit()


def test_eval_repeats_the_runs_score_on_its_hold_out(base, tmp_path):
    result = trainer("eval", weights=base.out / "model.safetensors", out=tmp_path).evaluate()
    assert result.metrics == pytest.approx(base.metrics)
    assert "2 held-out identities (seed 3)" in result.protocol


def test_beta_needs_a_base_model(people, tmp_path):
    with pytest.raises(InputError, match=r"--stage beta.*--weights"):
        trainer(**TINY, data=people, out=tmp_path, stage="beta").fit()


def test_beta_takes_over_the_backbone_and_nothing_else(base, people, tmp_path):
    source = base.out / "model.safetensors"
    settings = {"mode": "pynative", "batch_size": 8, "steps": 1, "beta_rate": 1e-9}
    trainer(**settings, data=people, out=tmp_path, stage="beta", weights=source).fit()
    old, new = read_model(source)[1], read_model(tmp_path / "model.safetensors")[1]
    backbone = [name for name in new if not name.startswith("head.") and "moving" not in name]
    assert len(backbone) == 13 * 3  # convolutions, each with a BatchNorm's scale and shift
    assert all(np.allclose(new[name], old[name], atol=1e-6) for name in backbone)
    assert (old["head.dense.bias"].shape, new["head.dense.bias"].shape) == ((32,), (16,))
    assert "(head, stages.*.norm, stages.*.se)" in (tmp_path / "train.log").read_text()
    assert trainer("predict", weights=tmp_path / "model.safetensors").config.stage == "beta"


def test_predict_names_the_nearest_person_or_nobody(base, people, tmp_path):
    weights, gallery, probes = base.out / "model.safetensors", tmp_path / "gallery", tmp_path / "probes"
    shutil.copytree(people / "Ann", gallery / "Ann")
    (gallery / "Zoe.png").write_bytes(picture(9))
    probes.mkdir()
    for name, image in {
        "a.png": picture(0, 2),
        "b.png": picture(9),
        "c.png": picture(7, 1, (30, 20)),
    }.items():
        (probes / name).write_bytes(image)
    out = tmp_path / "out"
    trainer("predict", weights=weights, input=probes, gallery=gallery, threshold=0.99999, out=out).predict()
    records = json.loads((out / "faces.json").read_text())
    assert [record["identity"] for record in records] == ["Ann", "Zoe", "unknown"]
    assert records[0] == {"file": "a.png", "identity": "Ann", "similarity": 1, "nearest": "Ann/Ann_0002.png"}
    assert np.linalg.norm(np.load(out / "embeddings.npy"), axis=1) == pytest.approx([1, 1, 1])

    for name in ("Ann", "Bob"):
        shutil.copytree(people / "Ann", tmp_path / "unpacked/staff" / name)
    wrapped = trainer("predict", weights=weights, gallery=tmp_path / "unpacked", out=out).predictor().gallery
    assert (wrapped.people, wrapped.files[0].rpartition("/")[0]) == (["Ann", "Bob"], "staff/Ann")

    predictor = trainer("predict", weights=weights, out=out).predictor()
    assert predictor.threshold == read_model(weights)[0].facts["threshold"]
    face = np.random.default_rng(0).integers(256, size=(16, 8, 3), dtype=np.uint8)
    assert predictor(face).embeddings == pytest.approx(predictor(face[:, ::-1]).embeddings, abs=1e-5)


def test_identification_lists_give_their_own_scores(base, people, tmp_path):
    lists = {"zj": ["Ann/Ann_0001.png 0"], "jk": ["Ann/Ann_0001.png 0"], "dis": ["Bob/Bob_0001.png"]}
    (tmp_path / "lists").mkdir()
    for name, lines in lists.items():
        (tmp_path / "lists" / f"{name}_list.txt").write_text("".join(f"{people}/{line}\n" for line in lines))
    weights = base.out / "model.safetensors"
    result = trainer("eval", weights=weights, val_data=tmp_path, out=tmp_path / "out").evaluate()
    assert [result.metrics[name] for name in ("accuracy", "zj2jk", "jk2zj")] == [1, 1, 1]


def test_onnx_needs_only_what_its_json_says(base, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    weights = base.out / "model.safetensors"
    trainer("export", weights=weights, format="onnx", out=tmp_path).export()
    face = np.random.default_rng(0).integers(256, size=(16, 8, 3), dtype=np.uint8)
    x = np.float32(face / 127.5 - 1).transpose(2, 0, 1)[None]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    embedding = sum(session.run(None, {"input": view.copy()})[0][0] for view in (x, x[..., ::-1]))
    predictor = trainer("predict", weights=weights, out=tmp_path).predictor()
    assert embedding / np.linalg.norm(embedding) == pytest.approx(predictor(face).embeddings[0], abs=1e-4)
    assert json.loads((tmp_path / "model.json").read_text())["threshold"] == predictor.threshold


def test_the_paper_preset_warms_up_for_two_epochs_and_drops_at_8_14_and_18():
    for stage, peak in (("base", 0.4), ("beta", 0.04)):
        paper = trainer(preset="paper", data="faces", stage=stage)
        paper.total_steps = 10 * paper.config.epochs
        rates = paper.build_lr(10) / peak
        assert rates[[0, 19, 79, 80, 140, 180]] == pytest.approx([0.05, 1, 1, 0.1, 0.01, 0.001])
