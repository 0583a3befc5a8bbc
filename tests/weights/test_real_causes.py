"""Weights that cannot serve a command are refused for the real cause, and under the flag that gave them."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from published_stand_ins import STAND_INS
from stored_models import STORED

import stepcell
from stepcell.cli import main
from stepcell.weights.model_file import read_model

SPAN = {"conv_1.sk": (16, 3, 1), "conv_1.eval_conv": (16, 3, 3), "conv_cat": (16, 64, 1)}
SPAN |= {"upsampler.0": (12, 16, 3)}
NO_DOWNLOAD = ["--backbone.pretrained", "none", "--backbone.width", "8"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).save("a.png")


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main([*map(str, arguments)]) == 2
        message = capsys.readouterr().err.rpartition("error: ")[2]
        assert not re.match(r"--\S+ --", message)
        return message

    return run


def convolutions(sizes, file="net.npz"):
    """By layer: its outputs, inputs and side."""
    arrays = {f"{name}.weight": np.ones((*size, size[-1]), np.float32) for name, size in sizes.items()}
    np.savez(file, **arrays)
    return file


def compact(scale):
    """Real-ESRGAN's compact network."""
    kernels = {0: (4, 3), 2: (4, 4), 4: (3 * scale**2, 4)}
    arrays = {f"body.{n}.weight": np.zeros((*size, 3, 3), "f") for n, size in kernels.items()}
    arrays |= {f"body.{n}.bias": np.zeros(size[0], "f") for n, size in kernels.items()}
    np.savez("compact.npz", **arrays, **{f"body.{n}.weight": np.ones(4, "f") for n in (1, 3)})
    return "compact.npz"


@pytest.mark.parametrize(
    "command",
    [
        *([task, "predict", "--input", "a.png"] for task in ("editing", "denoising", "face")),
        ["pose", "predict", "--input", "a.png", *NO_DOWNLOAD],
        ["detection", "predict", "--input", "a.png"],
        ["detection", "export"],
        ["detection", "predict", "--input", "a.png", "--classes", "[cat]", *NO_DOWNLOAD],
        *(["editing", verb] for verb in ("train", "check", "find_lr", "eval", "export")),
        ["editing", "predict", "--input", "a.png", "--net.residual", "false"],
    ],
    ids=" ".join,
)
def test_an_unknown_architecture_is_called_unknown(refusal, command):
    message = refusal(*command, "--weights", convolutions(SPAN))
    assert message.startswith(
        "--weights net.npz: is no model that stepcell knows. Its architecture is unknown"
    )
    assert "nearest" not in message and "--net.residual" not in message


@pytest.mark.parametrize(
    ("layers", "near"),
    [
        ("conv1 conv2 conv3", None),
        ("model.0 model.2 model.4", None),
        ("body.0 body.1 body.2 body.3", None),
        ("conv_first body.0.conv1 body.0.conv2 conv_after_body upsample.0 conv_last", None),
        ("intro ending downs.0 ups.0.conv", "NAFNet"),
    ],
)
def test_only_a_relative_is_called_near(refusal, layers, near):
    file = convolutions({name: (5, 7, side) for side, name in enumerate(layers.split(), 1)})
    message = refusal("editing", "predict", "--input", "a.png", "--weights", file)
    assert "unknown" in message
    assert re.findall(r"nearest known architecture is (\w+)", message) == ([near] if near else [])


@pytest.mark.parametrize("residual", ["true", "false"])
def test_a_file_that_fills_a_part_is_not_said_to_need_only_a_flag(refusal, residual):
    STAND_INS["imdn-x4"](Path("whole.pth"))
    whole = stepcell.load("whole.pth").network.parameters_dict()
    np.savez("part.npz", **{name: value.asnumpy() for name, value in whole.items() if "head" not in name})
    net = ["--net.name", "imdn", "--net.width", 16, "--net.depth", 2, "--net.residual", residual]
    message = refusal("editing", "predict", "--input", "a.png", "--weights", "part.npz", *net)
    assert "has nothing for head.0.weight" in message and "Pass" not in message


def test_a_backbone_under_an_unknown_head_is_no_model(refusal):
    sizes = {"conv1": (8, 3, 7)}
    for stage, block, conv in np.ndindex(4, 2, 2):
        sizes[f"layer{stage + 1}.{block}.conv{conv + 1}"] = (8 << stage, 8 << stage, 3)
    file = convolutions({f"encoder.{name}": size for name, size in sizes.items()} | {"masks": (2, 64, 1)})
    message = refusal("editing", "predict", "--input", "a.png", "--weights", file)
    assert "architecture is unknown" in message and "It holds a ResNet backbone" in message


@pytest.mark.parametrize(
    "flags",
    [
        ["--preset", "basicvsr", "--flow_weights"],
        ["--adversarial", "true", "--discriminator.name", "unet", "--discriminator_weights"],
    ],
)
def test_a_damaged_file_is_named_by_its_own_flag(refusal, flags):
    data = bytearray((STORED / "editing/model.safetensors").read_bytes())
    data[-1] ^= 1
    Path("bad.safetensors").write_bytes(data)
    message = refusal("editing", *flags, "bad.safetensors")
    assert message.startswith(f"{flags[-1]} bad.safetensors: is damaged") and "--net" not in message


@pytest.mark.parametrize(
    ("task", "flag", "value"),
    [
        *(("editing", "--job", job) for job in ("inpaint", "restore", "video", "interpolate")),
        ("editing", "--preset", "inpaint"),
        ("editing", "--holes", "a.png"),
        ("editing", "--scale", 8),
        ("editing", "--scale", 1),
        ("editing", "--channels", 1),
        ("editing", "--net.name", "swinir"),
        ("denoising", "--net.name", "nafnet"),
        ("face", "--net.name", "r50"),
        ("detection", "--net.name", "fasterrcnn"),
    ],
)
def test_without_weights_what_no_default_serves_is_refused_before_a_download(
    refusal, monkeypatch, task, flag, value
):
    monkeypatch.setattr("stepcell.weights.sources.find", pytest.fail)
    message = refusal(task, "predict", "--input", "a.png", flag, value)
    assert message.startswith(f"{flag} {value}: there is no such model")
    assert re.findall(r"--[\w.]+\w", message) == [flag, "--weights"]


def test_a_damaged_default_is_not_blamed_on_a_flag(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPCELL_MODELS", str(tmp_path))
    Path("IMDN_x2.pth").write_bytes(b"cut")
    message = refusal("editing", "predict", "--input", "a.png", "--scale", 2)
    assert message.startswith("The default model imdn-x2: ") and "SHA-256 differs" in message


def test_without_weights_a_size_that_the_default_lacks_is_refused(refusal):
    STAND_INS["imdn-x4"](Path("imdn-x4"))
    message = refusal("editing", "predict", "--input", "a.png", "--net.width", 24)
    assert message.startswith("--net.width 24: there is no such model")


@pytest.mark.parametrize(
    ("command", "name", "size"),
    [
        (["editing"], "imdn-x4", (32, 24)),
        (["editing", "--scale", "2"], "imdn-x2", (16, 12)),
        (["editing", "--scale", "3", "--job", "sr"], "imdn-x3", (24, 18)),
        (["denoising", "--channels", "1"], "dncnn-gray", (8, 6)),
    ],
)
def test_without_weights_the_settings_choose_the_model(caplog, command, name, size):
    STAND_INS[name](Path(name))
    assert main([command[0], "predict", *command[1:], "--input", "a.png", "--out", "out"]) == 0
    assert Image.open("out/a.png").size == size
    assert f"taking {name}." in caplog.text


@pytest.mark.parametrize(
    ("scale", "command", "cause"),
    [
        (5, ["predict"], "its settings cannot be used here: scale takes 1|2|3|4|8, not 5."),
        (4, ["train", "--job", "restore"], "its settings cannot be used here: scale must be 1 with --job"),
        (4, ["predict", "--job", "inpaint"], "is a model for --job sr, not inpaint."),
        (4, ["predict", "--job", "video"], "is a model for --job sr, not video."),
        (4, ["export", "--scale", 2], "is SRVGG compact (Real-ESRGAN), which needs --scale 4, not 2."),
    ],
)
def test_the_file_is_blamed_for_its_own_settings(refusal, scale, command, cause):
    message = refusal("editing", *command, "--weights", compact(scale))
    assert message.startswith(f"--weights compact.npz: {cause}")


def test_a_flag_that_was_given_is_still_blamed(refusal):
    assert refusal("editing", "predict", "--weights", compact(4), "--tile", 3).startswith("--tile must be")


def test_a_model_file_with_a_setting_out_of_range_is_blamed(refusal):
    source = STORED / "editing/model.safetensors"
    model = read_model(source)[0]
    model.settings["net"]["levels"] = 9
    model.write(Path("deep.safetensors"), read_model(source)[1])
    message = refusal("editing", "predict", "--weights", "deep.safetensors")
    assert message.startswith("--weights deep.safetensors: its settings cannot be used here: net.levels must")


def test_the_model_of_another_task_is_named_as_such(refusal):
    message = refusal("face", "predict", "--weights", STORED / "editing/model.safetensors")
    assert "model.safetensors, a model of the task editing: " in message
