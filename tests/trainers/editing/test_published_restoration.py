"""Published restoration networks, from the file to the output and back.

formats/restoration.npz holds what spandrel and BasicSR compute from seeded weights. `record_for_tests` in
benchmarks/parity/restoration.py writes it.
"""

import ast
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy_layers import conv, join, leaky_relu, per_channel, pixel_shuffle, relu, sigmoid

import stepcell
from stepcell.nets.restoration.imdn import IMDN
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.nets.restoration.srvgg import SRVGG
from stepcell.nets.video.basicvsr import BasicVSR
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import snapshot, state_of
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.denoising.trainer import DenoisingTrainer
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.trainer import EditingTrainer
from stepcell.trainers.editing.weights import flow_weights
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict
from stepcell.weights.recognition import recognise

ROOT = Path(__file__).parents[3]
RECORDED = dict(np.load(ROOT / "tests/formats/restoration.npz"))
CASES = {
    name.removesuffix("/shapes"): ast.literal_eval(value.item().decode())
    for name, value in RECORDED.items()
    if name.endswith("/shapes")
}
seeded, picture, FIXED = map(
    runpy.run_path(str(ROOT / "benchmarks/parity/restoration.py")).get, ("seeded", "picture", "FIXED")
)
NEW_ESRGAN = {
    r"body\.(\d+)\.rdb": r"RRDB_trunk.\1.RDB",
    "conv_body": "trunk_conv",
    "conv_up": "upconv",
    "conv_hr": "HRconv",
}
MMEDITING = {
    "_trunk": "_resblocks",
    r"upconv(\d)": r"upsample\1.upsample_conv",
    r"(\d\.basic_module)\.(\d)": lambda match: f"{match[1]}.{int(match[2]) // 2}.conv",
    "^": "generator.",
}


def weights_of(case, renames=None):
    arrays = seeded(CASES[case]["weights"])
    for old, new in (renames or {}).items():
        arrays = {re.sub(old, new, name): array for name, array in arrays.items()}
    return arrays


def opened(folder, arrays, task=None, **settings):
    return stepcell.load(write_pytorch(folder / "net.pth", arrays), task, mode="pynative", **settings)


def assert_as_recorded(model, case):
    output, expected = model.forward(picture(CASES[case]["input"]))[0], RECORDED[f"{case}/output"]
    assert output.shape == CASES[case]["output"]
    found = output.flat[np.linspace(0, output.size - 1, len(expected)).astype(int)]
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.std(), rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_file_alone_gives_the_reference_output_and_is_exported_whole(tmp_path, case, caplog):
    arrays = weights_of(case)
    model = opened(tmp_path, arrays)
    assert "--net.residual" not in caplog.text
    assert_as_recorded(model, case)
    exported = state_dict(model.network, model.config)[1]
    if "conv_up2.weight" in exported and case.startswith("esrgan_old"):
        assert sorted(x.tobytes() for x in exported.values()) == sorted(x.tobytes() for x in arrays.values())
    else:
        np.testing.assert_equal({name: exported.pop(name) for name in arrays}, arrays)
        assert all(name.endswith(FIXED) for name in exported)


@pytest.mark.parametrize(
    ("case", "renames"),
    [
        ("realesrgan_x4", NEW_ESRGAN),
        ("basicvsr", MMEDITING),
        ("dncnn_colour", {r"model\.(\d+)": lambda match: f"conv{int(match[1]) // 2 + 1}"}),
        ("dncnn_colour", {"model": "module.dncnn"}),
    ],
)
def test_other_names_for_the_same_network(tmp_path, case, renames):
    assert_as_recorded(opened(tmp_path, weights_of(case, renames)), case)


@pytest.mark.parametrize("case", ["swinir_denoising_colour", "nafnet_uneven"])
def test_denoising_takes_the_published_networks_of_scale_1(tmp_path, case):
    model = opened(tmp_path, weights_of(case), DenoisingTrainer)
    assert_as_recorded(model, case)
    assert set(state_dict(model.network, model.config)[1]) >= set(weights_of(case))
    assert resolve(type(model.config), {"weights": str(tmp_path / "net.pth"), "data": "photos"}).lr == 1e-5
    with pytest.raises(InputError, match="a model of the task editing"):
        opened(tmp_path, weights_of("srvgg_x4"), DenoisingTrainer)


def test_editing_takes_dncnn():
    config = resolve(EditingConfig, {"job": "restore", "net": {"name": "dncnn", "depth": 3, "width": 4}})
    assert state_of(EditingTrainer(config).build_network())["noise.0.0.weight"].shape == (4, 3, 3, 3)


@pytest.mark.parametrize("renames", [{}, MMEDITING])
@pytest.mark.parametrize("alone", [True, False])
def test_spynet_from_its_own_file_or_from_basicvsr(tmp_path, renames, alone):
    arrays = weights_of("basicvsr", renames)
    if alone:
        arrays = {name.partition("spynet.")[2]: array for name, array in arrays.items() if "spynet" in name}
    found = flow_weights(str(write_pytorch(tmp_path / "flow.pth", arrays)), BasicVSR(width=2, depth=1))
    theirs = {r"spynet\.basic_module\.(\d)\.basic_module": r"flow.refiners.\1"}
    np.testing.assert_equal(found, {k: v for k, v in weights_of("basicvsr", theirs).items() if "flow" in k})


def layer(arrays, name, x):
    return conv(x, arrays[f"{name}.weight"]) + per_channel(arrays.get(f"{name}.bias", 0), x)


def convolutions(sizes):
    kernels = {f"{name}.weight": (out, cin, side, side) for name, (out, cin, side) in sizes.items()}
    return seeded(kernels | {f"{name}.bias": size[:1] for name, size in sizes.items()})


@pytest.mark.parametrize(
    ("names", "biased", "eps"),
    [
        (("dncnn.0", "dncnn.2", "dncnn.3", "dncnn.5"), [0], 1e-4),
        (("dncnn.0", "dncnn.2", "dncnn.3", "dncnn.5"), [], 1e-5),
        (("layers.0.0", "layers.1.0", "layers.1.1", "layers.2"), [0, 1, 3], 1e-5),
    ],
)
def test_each_dncnn_has_its_own_biases_and_epsilon(tmp_path, names, biased, eps):
    first, middle, norm, last = names
    arrays = convolutions({first: (4, 1, 3), middle: (4, 4, 3), last: (1, 4, 3)})
    arrays = {k: v for k, v in arrays.items() if "weight" in k or k in [f"{names[i]}.bias" for i in biased]}
    statistics = seeded(
        {f"{norm}.{role}": (4,) for role in ("bias", "running_mean", "running_var", "weight")}
    )
    noisy = picture((1, 6, 7))
    shift, mean, variance, gain = (per_channel(values, noisy) for values in statistics.values())
    x = layer(arrays, middle, relu(layer(arrays, first, noisy)))
    expected = noisy - layer(arrays, last, relu((x - mean) / np.sqrt(variance + eps) * gain + shift))
    model = opened(tmp_path, arrays | statistics)
    np.testing.assert_allclose(model.forward(noisy)[0], expected, atol=2e-6)
    again = opened(tmp_path, state_dict(model.network, model.config)[1])
    np.testing.assert_allclose(again.forward(noisy)[0], expected, atol=2e-6)


def test_what_only_looks_like_dncnn_is_not_taken_for_it(tmp_path):
    ircnn = [(64, 1), *[(64, 64)] * 5, (1, 64)]
    assert not recognise({f"model.{2 * i}.weight": (*size, 3, 3) for i, size in enumerate(ircnn)})
    assert not recognise({"model.0.weight": (8, 2, 3, 3), "model.2.weight": (1, 8, 3, 3)})
    same = np.pad(np.ones((1, 1, 1, 1), np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)])
    with pytest.raises(InputError, match="predicts the clean image"):
        opened(tmp_path, {"dncnn.0.weight": same, "dncnn.2.weight": same})


@pytest.mark.parametrize("authors", [True, False])
def test_imdn_as_its_authors_and_kair_have_it(tmp_path, authors):
    if authors:
        stem, smooth, head = "fea_conv", "LR_conv", "upsampler.0"
        blocks = [[f"IMDB{b}.c{i}" for i in range(1, 6)] for b in (1, 2)]
        sizes = {
            f"IMDB{b}.cca.conv_du.{i}": size for b in (1, 2) for i, size in ((0, (2, 32, 1)), (2, (32, 2, 1)))
        }
        sizes["c.0"] = (32, 64, 1)
    else:
        stem, smooth, head, sizes = "model.0", "model.1.sub.2", "model.2", {}
        blocks = [[f"model.1.sub.{b}.conv{i}" for i in ("1.0", "2.0", "3.0", "4", "1x1")] for b in (0, 1)]
    sizes |= {stem: (32, 3, 3), smooth: (32, 32, 3), head: (27, 32, 3)}
    for names in blocks:
        sizes |= zip(names, [(32, 32, 3), (32, 24, 3), (32, 24, 3), (8, 24, 3), (32, 32, 1)], strict=True)
    w, image = convolutions(sizes), picture((3, 6, 7))
    outputs = [layer(w, stem, image)]
    for b, names in enumerate(blocks, 1):
        x, kept = outputs[-1], []
        for name in names[:3]:
            part, x = np.split(leaky_relu(layer(w, name, x), 0.05), [8], 1)
            kept.append(part)
        x = join(*kept, layer(w, names[3], x))
        if authors:
            contrast = (x.mean((2, 3)) + x.std((2, 3)))[..., None, None]
            x = x * sigmoid(
                layer(w, f"IMDB{b}.cca.conv_du.2", relu(layer(w, f"IMDB{b}.cca.conv_du.0", contrast)))
            )
        outputs.append(outputs[-1] + layer(w, names[4], x))
    x = leaky_relu(layer(w, "c.0", join(*outputs[1:])), 0.05) if authors else outputs[-1]
    expected = pixel_shuffle(layer(w, head, outputs[0] + layer(w, smooth, x)), 3)
    model = opened(tmp_path, w)
    np.testing.assert_allclose(model.forward(image)[0], expected, atol=2e-5)
    np.testing.assert_equal(state_dict(model.network, model.config)[1], w)


@pytest.mark.parametrize(("network", "count"), [(IMDN, 715_176), (SRVGG, 1_213_296)])
def test_published_sizes(network, count):
    assert sum(parameter.size for parameter in network().trainable_params()) == count


def test_weights_never_load_under_the_wrong_residual(tmp_path, caplog):
    with pytest.raises(InputError, match=r"net\.residual"):
        opened(tmp_path, weights_of("realesrgan_x4"), **{"net.residual": True})
    # An FSRCNN that enlarges an even grey to itself.
    sizes = {"net.name": "fsrcnn", "net.width": 4, "net.depth": 1, "scale": 2, "net.residual": False}
    network = EditingTrainer(resolve(EditingConfig, sizes, "train")).build_network()
    ours = {name: np.zeros_like(array) for name, array in snapshot(state_of(network)).items()}
    for name, array in ours.items():
        if name.endswith("weight"):
            middle = slice(array.shape[2] // 2, array.shape[2] // 2 + 1 + ("enlarge" in name))
            array[0, 0, middle, middle] = 1
        array += name.endswith(".w")
    theirs = {name.replace("body", "part").replace("enlarge", "tail"): array for name, array in ours.items()}
    for arrays in (theirs, ours):
        with pytest.raises(InputError, match=r"Pass --net\.residual false"):
            opened(tmp_path, arrays, EditingTrainer, **sizes | {"net.residual": True})
        model = opened(tmp_path, arrays, EditingTrainer, **sizes)
        np.testing.assert_allclose(model.forward(np.full((1, 1, 5, 5), 0.6, np.float32))[0], 0.6)
    assert caplog.text.count("taking --net.residual false") == 1


def test_a_residual_network_has_no_published_form():
    config = resolve(EditingConfig, {"net.name": "rrdb", "net.width": 4, "net.depth": 1}, "train")
    with pytest.raises(InputError, match=r"net\.residual"):
        state_dict(RRDB(width=4, depth=1, residual=True), config)


@pytest.mark.parametrize(
    ("trainer", "file", "folder", "psnr"),
    [
        (DenoisingTrainer, "GD_Gray_Blind.mat", "Set12", 30.36),
        (DenoisingTrainer, "GD_Color_Blind.mat", "Set5/HR", 31.90),
        (EditingTrainer, "IMDN_x4.pth", "Set5", 32.21),
    ],
)
def test_published_scores(data, tmp_path, trainer, file, folder, psnr):
    settings = {"weights": data / "published" / file, "val_data": data / folder, "out": tmp_path}
    config = resolve(trainer.config_class(), {name: str(path) for name, path in settings.items()}, "eval")
    assert trainer(config, quiet=True).evaluate().metrics["psnr"] == pytest.approx(psnr, abs=0.05)
