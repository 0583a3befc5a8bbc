"""Eightfold enlargement. test_published_restoration.py compares ESRGAN's and SwinIR's with spandrel."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from stored_models import STORED

import stepcell
from stepcell.cli import main
from stepcell.weights.formats.reading import read_foreign

RNG = np.random.default_rng(0)
NETWORKS = {
    "rrdb": {"width": 4, "depth": 1},
    "swinir": {"width": 4, "depth": 1, "options": "{blocks: 1, heads: 1, upsampler: lightweight}"},
    "fsrcnn": {"width": 4, "depth": 1},
}


def esrgan(file, doublings, names):
    """The same seeded network under ESRGAN's `old` or `new` names, or `basicsr`'s."""
    steps = range(1, doublings + 1)
    stem, dense, rest = {
        "old": (
            "model.0",
            "model.1.sub.0.RDB{}.conv{}.0",
            [
                f"model.{n}"
                for n in ("1.sub.1", *(3 * n for n in steps), 3 * doublings + 2, 3 * doublings + 4)
            ],
        ),
        "new": (
            "conv_first",
            "RRDB_trunk.0.RDB{}.conv{}",
            ["trunk_conv", *(f"upconv{n}" for n in steps), "HRconv", "conv_last"],
        ),
        "basicsr": (
            "conv_first",
            "body.0.rdb{}.conv{}",
            ["conv_body", *(f"conv_up{n}" for n in steps), "conv_hr", "conv_last"],
        ),
    }[names]
    sizes = {stem: (4, 3)}
    sizes |= {dense.format(b + 1, k + 1): (4 if k == 4 else 2, 4 + 2 * k) for b, k in np.ndindex(3, 5)}
    sizes |= dict.fromkeys(rest[:-1], (4, 4)) | {rest[-1]: (3, 4)}
    rng, arrays = np.random.default_rng(0), {}
    for name, size in sizes.items():
        arrays[f"{name}.weight"] = rng.normal(0, 0.2, (*size, 3, 3)).astype("f")
        arrays[f"{name}.bias"] = rng.normal(0, 0.1, size[0]).astype("f")
    np.savez(file, **arrays)
    return arrays


@pytest.mark.parametrize("names", ["new", "basicsr"])
def test_esrgan_is_read_under_any_names_and_written_under_the_old(tmp_path, names):
    """BasicSR's own code has no third doubling."""
    old, x = esrgan(tmp_path / "old.npz", 3, "old"), RNG.random((1, 3, 5, 6), np.float32)
    esrgan(file := tmp_path / "other.npz", 3, names)
    [found], [expected] = (stepcell.load(path).forward(x) for path in (file, tmp_path / "old.npz"))
    assert found.shape == (1, 3, 40, 48)
    np.testing.assert_array_equal(found, expected)
    assert main(["editing", "export", f"--weights={file}", "--format=pth", f"--out={tmp_path / 'out'}"]) == 0
    np.testing.assert_equal(read_foreign(tmp_path / "out/model.pth"), old)


@pytest.mark.parametrize(
    ("doublings", "settings", "cause"),
    [(4, {}, r"net.npz: its settings .* not 16"), (2, {"scale": 8}, "which needs --scale 4, not 8")],
)
def test_an_esrgan_of_another_scale_is_refused_for_it(tmp_path, doublings, settings, cause):
    esrgan(tmp_path / "net.npz", doublings, "old")
    with pytest.raises(stepcell.InputError, match=cause):
        stepcell.load(tmp_path / "net.npz", **settings)


@pytest.mark.parametrize(("scale", "unshuffle"), [(4, 2), (2, 4)])
def test_an_esrgan_that_unshuffles_keeps_the_layers_of_its_stored_models(scale, unshuffle):
    net = {"name": "rrdb", "width": 4, "depth": 1, "options": {"unshuffle": unshuffle}}
    config = stepcell.resolve(stepcell.EditingConfig, {"scale": scale, "net": net})
    names = stepcell.EditingTrainer(config).build_network().parameters_dict()
    assert [name for name in names if name.startswith("head") and name.endswith("weight")] == [
        f"head.{index}.weight" for index in (1, 3, 5)
    ]


@pytest.mark.parametrize("name", NETWORKS)
def test_it_trains_predicts_and_exports(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for number in range(3):
        Image.fromarray(RNG.integers(256, size=(64, 72, 3), dtype=np.uint8)).save(f"photos/{number}.png")
    net = [f"--net.{key}={value}" for key, value in {"name": name, **NETWORKS[name]}.items()]
    run = ["--scale=8", "--channels=3", "--data=photos", "--patch=8", "--steps=2", "--batch_size=2"]
    assert main(["editing", *run, *net, "--out=run"]) == 0
    weights = "--weights=run/model.safetensors"
    assert main(["editing", "predict", weights, "--input=photos/0.png", "--out=large"]) == 0
    assert Image.open("large/0.png").size == (576, 512)
    assert main(["editing", "export", weights, "--format=onnx", "--tile=32", "--out=exported"]) == 0
    session, x = onnxruntime.InferenceSession("exported/model.onnx"), RNG.random((1, 3, 32, 32), np.float32)
    [found] = session.run(None, {session.get_inputs()[0].name: x})
    assert found.shape == (1, 3, 256, 256)
    np.testing.assert_allclose(found, stepcell.load("run/model.safetensors").forward(x)[0], atol=1e-4)


def test_a_model_is_not_run_at_another_scale_that_has_the_same_tensors():
    with pytest.raises(stepcell.InputError, match=r"was trained for scale .*--resize 8"):
        stepcell.load(STORED / "editing/model.safetensors", scale=8)
