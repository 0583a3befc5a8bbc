"""Checkpoints of the model-zoo scripts, with wrappers and optimizer slots, against what their own classes computed."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import zoo_files
from zoo_files import checkpoint, output, picture

import stepcell
from stepcell.cli import main
from stepcell.runtime.state import snapshot, state_of
from stepcell.weights.formats.reading import read_foreign
from stepcell.weights.matching import is_training_state
from stepcell.weights.published import state_dict

CASES = {
    "dncnn": {},
    "dncnn_gpu": {},
    **{
        name: {"detector": None, "flip_test": False}
        for name in ("face_base", "face_beta", "face_prelu", "mindface")
    },
    "omnipose": {"input_size": [64, 64], "flip_test": False},
    **{name: {} for name in ("fsrcnn", "rrdb", "nafnet", "mimo", "basicvsr")},
    "rcnn": {"image_size": 256, "aspect": 4 / 3, "net.proposals": 200, "classes": ["a", "b", "c"]},
}
CASES["rcnn_v1"] = CASES["rcnn"] | {"backbone.form": "zoo_v1"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planes(image):
    return image.transpose(2, 0, 1)[None].astype(np.float32) / 255


def answer(case, model):
    """In the form of the recorded output."""
    if case.startswith("dncnn"):
        return model.forward(planes(picture(24, 30))[:, :1])[0]
    if "face" in case:
        return model(picture(112, 112)).embeddings * np.linalg.norm(output(case))
    if case == "omnipose":
        return model.forward(model.prepare(picture(64, 64))[0][None])[0]
    if case == "basicvsr":
        return model.forward(np.stack([planes(frame) for frame in zoo_files.clip()], 1))[0][..., ::5, ::5]
    if case.startswith("rcnn"):
        found = model(picture(*((150, 100) if case == "rcnn_v1" else (100, 150)))).above(0)
        return np.c_[found.boxes / 150, found.scores, found.labels][:30]
    return model.forward(planes(picture(24, 32))[:, : model.config.colours])[0]


def expected(case):
    if not case.startswith("rcnn"):
        return output(case)
    rows = output(case).copy()  # Theirs reach into the padding.
    rows[:, :4] = rows[:, :4].clip(0, (100, 150) * 2 if case == "rcnn_v1" else (150, 100) * 2) / 150
    return rows[(rows[:, 2:4] > rows[:, :2]).all(1)][:30]


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_their_class_does_and_is_exported_under_their_names(case):
    file, settings = checkpoint(case, "theirs.ckpt"), CASES[case]
    model = stepcell.load(file, **settings)
    np.testing.assert_allclose(answer(case, model), expected(case), atol=1e-4)

    flags = {**settings, "weights": file, "format": "ckpt", "zoo_names": True, "out": "exported"}
    trainer = getattr(stepcell, f"{model.config.TASK.title()}Trainer")
    [written] = [
        path
        for path in trainer(stepcell.resolve(trainer.config_class(), flags, "export"), quiet=True).export()
        if path.suffix == ".ckpt"
    ]
    theirs = {
        name.removeprefix("_backbone."): x
        for name, x in read_foreign(Path(file)).items()
        if name != "fc.weight"
    }
    ours = read_foreign(written)
    spare = [name for name in theirs.keys() - ours.keys() if not is_training_state(name)]
    assert all(any(part in name for part in ("fc.weight", "stage4.0.fuse_layers")) for name in spare), spare
    for name, array in ours.items():
        if not name.startswith("network.backbone.head."):  # Its last BatchNorm is folded.
            np.testing.assert_array_equal(array, theirs[name], name)
    if case != "dncnn_gpu":  # whose optimizer tells it from the other script's
        np.testing.assert_allclose(
            answer(case, stepcell.load(written, **settings)), expected(case), atol=1e-4
        )


def test_the_beta_stage_starts_from_their_base():
    settings = {
        "weights": checkpoint("face_base", "base.ckpt"),
        "stage": "beta",
        "detector": None,
        "lr": 1e-20,
    }
    settings |= {"steps": 1, "batch_size": 2, "mode": "pynative", "out": "run"}

    class Unvalidated(stepcell.FaceTrainer):
        def build_dataset(self, split):
            return super().build_dataset(split) if split == "train" else None

    (trainer := Unvalidated(stepcell.resolve(stepcell.FaceConfig, settings), quiet=True)).fit()
    weights = snapshot(state_of(trainer.predictor().network))
    theirs = zoo_files.seeded("network.backbone.layer2.layers.1.conv2.weight", (128, 128, 3, 3))
    np.testing.assert_allclose(weights["stages.1.1.branch.1.0.weight"], theirs, atol=1e-9)
    assert not any(".se." in name or ".norm." in name for name in weights)
    with pytest.raises(stepcell.InputError, match="has nothing for head"):
        stepcell.load("base.ckpt", stage="beta", detector=None)
    with pytest.raises(stepcell.InputError, match="also has"):
        stepcell.load("base.ckpt", net={"se": False}, detector=None)


def test_an_older_detector_of_81_rows_has_cocos_names(caplog):
    shapes = {name.replace("neck", "ncek"): shape for name, shape in zoo_files.shapes("rcnn").items()}
    for layer, rows in ("cls_scores", 81), ("reg_scores", 4 * 81):
        shapes |= {f"rcnn.{layer}.weight": (1024, rows), f"rcnn.{layer}.bias": (rows,)}
    arrays = {name: zoo_files.seeded(name, shape) for name, shape in shapes.items()}
    model = stepcell.load(zoo_files.saved("old.ckpt", arrays), image_size=128)
    assert (model.classes[0], model.classes[-1], model.class_ids[-1]) == ("person", "toothbrush", 90)
    np.testing.assert_array_equal(
        model.network.head.deltas.bias.asnumpy(), arrays["rcnn.reg_scores.bias"][4:]
    )
    assert "For resnet_v1_50, give --backbone.form zoo_v1" in caplog.text


def test_nafnet_from_ascend_weighs_each_pixel_by_itself():
    model = stepcell.load(
        checkpoint("nafnet", "n.ckpt"), net={"options": {"blocks": [1, 2, 1, 1, 1], "pooled": False}}
    )
    np.testing.assert_allclose(answer("nafnet", model), output("nafnet_ascend"), atol=1e-4)


def test_mindspores_leaves_serve_any_architecture():
    """SwinIR has no port, and has LayerNorms."""
    settings = {
        "net": {"name": "swinir", "width": 8, "depth": 1, "residual": False},
        "channels": 3,
        "scale": 2,
    }
    ms.set_seed(0)
    config = stepcell.resolve(stepcell.EditingConfig, settings | {"net.options": {"blocks": 2, "heads": 2}})
    arrays = state_dict(stepcell.EditingTrainer(config).build_network(), config)[1]
    leaves = {"weight": "gamma", "bias": "beta"}
    renamed = {
        f"{n.rpartition('.')[0]}.{leaves[n.rpartition('.')[2]]}" if "norm" in n else n: x
        for n, x in arrays.items()
    }
    assert renamed.keys() != arrays.keys()
    first, second = (stepcell.load(zoo_files.saved(f"{n}.ckpt", x)) for n, x in enumerate((arrays, renamed)))
    np.testing.assert_array_equal(first(picture(16, 16)), second(picture(16, 16)))


def test_a_network_that_the_script_would_compute_differently_is_not_exported(capsys):
    assert main(["editing", "--steps", "1", "--mode", "pynative", "--val_every", "9", "--out", "run"]) == 0
    export = ["editing", "export", "--weights", "run/model.safetensors", "--zoo_names", "true"]
    assert main([*export, "--format", "ckpt"]) == main([*export, "--format", "onnx"]) == 2
    assert "FSRCNN (MindEditing) has --net.residual False, not True" in capsys.readouterr().err
