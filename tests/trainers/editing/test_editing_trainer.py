"""The editing task from settings to files: every job, two objectives, and export."""

import json
import shutil

import numpy as np
import pytest
from commands import stepcell
from PIL import Image
from safetensors.numpy import load_file, save_file

from stepcell.datasets.imaging.images import read_image
from stepcell.datasets.imaging.photos import train_photos
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import snapshot, state_of
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.editing.config import EditingConfig, LossConfig
from stepcell.trainers.editing.trainer import EditingTrainer
from stepcell.trainers.engine.assembly import Assembly

TINY = {"net.width": 4, "net.depth": 1, "patch": 8, "batch_size": 2, "steps": 2, "mode": "pynative"}
OWN_NETWORK = """
from mindspore import nn

class Shuffle(nn.SequentialCell):
    def __init__(self, in_channels, scale):
        super().__init__(nn.Conv2d(in_channels, in_channels * scale**2, 3), nn.PixelShuffle(scale))

class Needy(nn.Cell):
    def __init__(self, heads):
        super().__init__()

class Same(nn.Identity):
    pass

def function():
    return "no cell"
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Parts of a photograph, each of another size, in `train` and `val`."""
    root, photo = tmp_path_factory.mktemp("photos"), read_image(train_photos()[0])
    for i, name in enumerate(["train/a", "train/b", "train/c", "train/d", "val/e"]):
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(photo[90 * i : 90 * i + 64 + i, 180:244]).save(root / f"{name}.png")
    return root


def trainer(out, verb="train", **settings):
    plain = {key: str(value) if hasattr(value, "parent") else value for key, value in settings.items()}
    return EditingTrainer(resolve(EditingConfig, {"out": str(out), **plain}, verb), quiet=True)


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_fsrcnn_beats_bicubic_then_scores_predicts_and_exports_from_its_file(photos, tmp_path):
    result = trainer(tmp_path / "run", data=photos, scale=2, steps=120, patch=16, batch_size=8).fit()
    assert result.metrics["psnr"] > result.baseline.metrics["psnr"] + 0.1
    assert result.protocol.endswith("Y channel, rounded to 8 bits, 2-pixel border crop")
    weights = tmp_path / "run/model.safetensors"
    assert trainer(tmp_path / "eval", "eval", weights=weights).evaluate().metrics == pytest.approx(
        result.metrics
    )
    [written] = trainer(tmp_path / "predict", "predict", weights=weights, input=photos / "val").predict()
    assert read_image(written).shape == (136, 128, 3)
    for kind in ("mindir", "onnx", "ckpt"):  # export raises if the file differs from the network
        trainer(tmp_path / kind, "export", weights=weights, format=kind, tile=32).export()
        assert json.loads((tmp_path / kind / "model.json").read_text())["scale"] == 2


@pytest.mark.parametrize(
    ("preset", "baseline"), [("rrdb", "bicubic"), ("nafnet", "unprocessed input"), ("inpaint", "mean fill")]
)
def test_each_job_trains_and_is_scored_beside_its_baseline(photos, tmp_path, preset, baseline):
    levels = {} if preset == "rrdb" else {"net.levels": 1}
    result = trainer(tmp_path, preset=preset, data=photos, **TINY, **levels).fit()
    assert result.baseline.name == baseline
    assert result.metrics["psnr"] == pytest.approx(result.baseline.metrics["psnr"], abs=3)
    assert ("RGB" in result.protocol) == (preset != "rrdb")


@pytest.mark.parametrize(
    ("preset", "baseline", "protocol"),
    [
        ("swinir", "bicubic", "inputs made by bicubic"),
        ("mimo", "unprocessed input", "inputs made by jpeg 10"),
        ("ifrnet", "mean of the neighbours", "1 moved still"),
        ("basicvsrpp", "bicubic", "stills moved to make clips"),
    ],
)
def test_the_newer_networks_train_and_export(photos, tmp_path, preset, baseline, protocol):
    settings = (
        TINY | {"steps": 1, "frames": 3, "lr": 1e-4} | ({"net.depth": None} if preset == "ifrnet" else {})
    )
    settings |= {"degrade": [{"jpeg": 10}]} if preset == "mimo" else {}
    result = trainer(tmp_path / "run", preset=preset, data=photos, **settings).fit()
    assert result.baseline.name == baseline and protocol in result.protocol
    assert 0 < abs(result.metrics["psnr"] - result.baseline.metrics["psnr"]) < 1
    settings = {"weights": tmp_path / "run/model.safetensors", "format": "onnx", "tile": 35, "tile_frames": 3}
    trainer(tmp_path / "out", "export", **settings).export()  # raises if the file differs from the network


def test_basicvsr_exports_as_onnx(photos, tmp_path):
    trainer(tmp_path / "run", preset="basicvsr", data=photos, lr=0.01, **TINY).fit()
    settings = {"weights": tmp_path / "run/model.safetensors", "format": "onnx", "tile": 33, "tile_frames": 3}
    trainer(tmp_path / "out", "export", **settings).export()  # raises if the file differs from the network
    assert json.loads((tmp_path / "out/model.json").read_text())["input_shape"] == [1, 3, 3, 33, 33]


@pytest.mark.parametrize("loaded", [False, True])
def test_the_flow_has_its_own_rate_and_is_frozen_at_first_if_it_was_loaded(photos, tmp_path, loaded):
    settings = TINY | {"preset": "basicvsr", "data": photos, "steps": 1, "schedule.warmup": 0, "lr": 0.01}
    settings |= {"net.flow_width": 2, "optimizer.eps": 1e-20}
    if loaded:  # under the names that BasicSR gives SPyNet's layers
        flow = snapshot(state_of(trainer(tmp_path, **settings).build_network().flow))
        foreign = {
            "basic_module." + key.split(".", 1)[1].replace(".", ".basic_module.", 1): key for key in flow
        }
        save_file({name: flow[key] for name, key in foreign.items()}, tmp_path / "spynet.safetensors")
        settings["flow_weights"] = tmp_path / "spynet.safetensors"
    trainer(tmp_path / "run", **settings).fit()
    weights = load_file(tmp_path / "run/model.safetensors")
    # Biases start at 0, and Adam's first step is as long as its rate.
    assert np.abs(weights["head.0.bias"]).max() == pytest.approx(0.01, rel=1e-3)
    assert np.abs(weights["flow.refiners.1.8.bias"]).max() == pytest.approx(
        0 if loaded else 0.00125, rel=1e-3
    )
    if loaded:
        np.testing.assert_array_equal(weights["flow.refiners.1.2.weight"], flow["refiners.1.2.weight"])


class Watched(EditingTrainer):
    """Notes which parts each optimizer's step changed."""

    def build_objectives(self, network, loss, lr):
        self.parts = {
            "generator": network,
            "discriminator": loss.term("adversarial"),
            "backbone": loss.term("perceptual"),
        }
        return super().build_objectives(network, loss, lr)


def test_each_objective_moves_only_its_own_weights(photos, tmp_path, monkeypatch):
    moved = []

    def step_by_step(assembly, batch):
        outputs = []
        for name, step in assembly.steps.items():
            before = {part: snapshot(state_of(cell)) for part, cell in run.parts.items()}
            outputs.append(step(*batch))
            for part, cell in run.parts.items():
                after = snapshot(state_of(cell))  # Any pass improves the singular vectors `u`.
                if any((after[key] != before[part][key]).any() for key in after if not key.endswith(".u")):
                    moved.append((name, part))
        return outputs

    monkeypatch.setattr(Assembly, "__call__", step_by_step)
    settings = TINY | {"adversarial": True, "discriminator.width": 2, "loss.perceptual": 0.1, "mode": "graph"}
    settings |= {
        "discriminator.name": "unet",
        "backbone.pretrained": "none",
        "backbone.width": 4,
        "loss.stages": 1,
        "schedule.name": "constant",
    }
    run = Watched(trainer(tmp_path, data=photos, **settings).config, quiet=True)
    run.fit()
    assert moved == [("generator", "generator"), ("discriminator", "discriminator")] * 2
    assert {"mse", "perceptual", "adversarial", "discriminator"} <= set(logged(tmp_path)[0])


def test_an_adversarial_run_on_two_ranks_resumes_to_the_bit(photos, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    settings = TINY | {"mode": "graph", "steps": 6, "save_every": 3, "val_every": 6, "data": photos}
    settings |= {"adversarial": "true", "discriminator.width": 2, "loss_scale.name": "dynamic"}
    settings |= {"loss_scale.window": 2, "ranks": 2, "deterministic": "true"}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    stepcell("editing", *flags, "--out", whole)
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step-00000006", "result.json", "model.*"))
    assert "step-00000003" in stepcell("editing", *flags, "--out", resumed, "--resume").stdout
    expected, found = (
        {
            key: value
            for file in run.glob("checkpoints/*6/*.safetensors")
            for key, value in load_file(file).items()
        }
        for run in (whole, resumed)
    )
    np.testing.assert_equal(found, expected)
    assert found["generator/scale"] == found["discriminator/scale"] == 65536 * 2**3
    assert any(key.startswith("discriminator/moment2/") and value.any() for key, value in found.items())


def test_a_network_of_ones_own_trains_and_is_found_again_from_its_weights(photos, tmp_path, caplog):
    (tmp_path / "own_net.py").write_text(OWN_NETWORK)
    settings = {"data": photos, "steps": 1, "patch": 8, "batch_size": 2, "mode": "pynative"}
    result = trainer(tmp_path / "run", **settings, **{"net.name": f"{tmp_path}/own_net.py:Shuffle"}).fit()
    assert result.metrics["psnr"] < result.baseline.metrics["psnr"]
    assert "bicubic" in next(r.getMessage() for r in caplog.records if r.levelname == "WARNING")
    predictor = trainer(tmp_path / "again", weights=tmp_path / "run/model.safetensors").predictor()
    assert predictor(np.zeros((5, 6, 3))).shape == (20, 24, 3)
    for name, message in (
        ("Needy", "heads"),
        ("function", "not a subclass"),
        ("Same", r"not \(1, 3, 96, 96\)"),
    ):
        with pytest.raises(InputError, match=message):
            trainer(tmp_path, **{"net.name": f"{tmp_path}/own_net.py:{name}"}).build_network()


def test_check_passes_and_draws(photos, tmp_path):
    trainer(tmp_path, data=photos, job="inpaint", **TINY).check()
    assert Image.open(tmp_path / "samples.png").width > 500


@pytest.mark.parametrize("preset", EditingConfig.PRESETS)
def test_every_preset_resolves_to_a_consistent_job(preset):
    config = resolve(EditingConfig, {"preset": preset, "data": "somewhere"})
    same_size = ("nafnet", "inpaint", "mimo", "jpeg", "video_denoise", "ifrnet")
    assert config.enlargement == (1 if preset.startswith(same_size) else 4)
    assert config.net.residual != preset.endswith(("paper", "realworld"))


def test_loss_terms_combine_with_the_named_one():
    assert LossConfig(name="l1", perceptual=0.1).weights == {"l1": 1, "perceptual": 0.1}
    assert LossConfig(mse=0, psnr=2).weights == {"psnr": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": 1}, "--job restore"),
        ({"job": "inpaint", "scale": 2}, "must be 1"),
        ({"job": "video"}, "--preset basicvsr"),
        ({"net.name": "edsr"}, "fsrcnn, rrdb"),
        ({"net.levels": 2}, "fsrcnn has no such setting"),
        ({"loss.mse": 0}, "no other term"),
        ({"job": "interpolate"}, "--preset ifrnet"),
        ({"factor": 4}, "--job interpolate"),
        ({"degrade": "[jpeg: 0]"}, "--degrade gives jpeg 0"),
        ({"masks": "folder"}, "--job inpaint"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        trainer(tmp_path, **settings).build_network()
