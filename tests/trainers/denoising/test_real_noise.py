"""Noise that is not white, or has no clean pictures: choosing a model, and learning from it."""

import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from commands import stepcell as cli
from made_noise import noise, scene, shot
from PIL import Image
from published_stand_ins import STAND_INS
from video_files import save_video

import stepcell
from stepcell.datasets.denoising.clean_images import Repeat
from stepcell.datasets.imaging.images import read_image
from stepcell.metrics.fidelity import psnr

SMALL = {
    "weights": None,
    "channels": 1,
    "net.width": 8,
    "net.levels": 2,
    "lr": 5e-3,
    "patch": 32,
    "val_every": None,
}


def trainer(verb="train", **settings):
    return stepcell.DenoisingTrainer(stepcell.resolve(stepcell.DenoisingConfig, settings, verb=verb))


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.squeeze()).save(path)
    return path


@pytest.fixture
def models(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "stepcell")
    for name in ("dncnn-color", "dncnn-gray", "nbsn-sidd", "dncnn3", "imdn-x4"):
        STAND_INS[name](tmp_path / name)


def test_each_picture_gets_the_model_for_its_own_noise(models, tmp_path):
    pictures = {
        "a": ("nbsn-sidd", shot(box=3, channels=3)),
        "b": ("dncnn-color", shot(channels=3)),
        "c": ("dncnn-gray", shot()),
        "d": ("nbsn-sidd", shot(box=3)),
        "e": ("dncnn-gray", shot().repeat(3, 2)),
    }
    for name, (_, pixels) in pictures.items():
        save(tmp_path / f"in/{name}.png", pixels)
    said = cli("denoising", "predict", "--input", "in", "--out", "out")
    for name, (model, pixels) in pictures.items():
        assert f"Taking {model} for" in said.stdout + said.stderr
        found = read_image(tmp_path / f"out/{name}.png", pixels.shape[2])
        np.testing.assert_allclose(found, stepcell.load(model)(pixels), atol=1)


def test_a_stack_keeps_one_model(models, tmp_path, caplog):
    stack = np.stack([shot(box=box, seed=n)[..., 0] for n, box in enumerate((1, 3, 3, 3, 1))])
    tifffile.imwrite("a.tif", stack)
    [result] = stepcell.load("dncnn-color", choose_model=True).predict("a.tif", "out")
    np.testing.assert_allclose(tifffile.imread(result), stepcell.load("nbsn-sidd")(list(stack)), atol=1)
    assert caplog.text.count("Taking") == 1


def test_a_named_model_is_used_as_named_with_a_warning(models, caplog):
    stepcell.load("dncnn-color")(shot(box=3, channels=3))
    assert "take nbsn-sidd" in caplog.text and "Taking" not in caplog.text


def test_a_program_without_logging_hears_once_what_load_warns_of(models):
    code = "import stepcell; stepcell.load('dncnn-color', amp_dtype='bfloat16', fast_kernels=False)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stderr.count("Predicting in float32") == 1 and not said.stdout


def test_only_compressed_inputs_of_the_default_upscaler_are_cleaned_first(models, tmp_path):
    clean = Image.fromarray(shot(3, 3, 64, channels=3))
    (tmp_path / "in").mkdir()
    clean.save("in/a.png")
    clean.save("in/b.jpg", quality=50)
    said = cli("editing", "predict", "--input", "in", "--out", "out", "--format", "png")
    assert "b.jpg is visibly compressed" in said.stdout + said.stderr
    named = [read_image(path) for path in stepcell.load("imdn-x4", format="png").predict("in", "named")]
    assert (read_image(tmp_path / "out/a.png") == named[0]).all()
    assert (read_image(tmp_path / "out/b.png") != named[1]).any()


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.float32, 0.05)])
def test_one_noisy_picture_teaches_a_network_that_keeps_range_and_mean(tmp_path, dtype, white):
    clean = scene(192)[..., 0]
    noisy = (white * (clean + noise((192, 192, 1), 15)[..., 0])).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", noisy)
    run = trainer(
        preset="noisy_only", data=tmp_path / "a.tif", out=tmp_path / "run", steps=300, **SMALL
    ).fit()
    [path] = stepcell.load(run.out / "best.safetensors").predict(tmp_path / "a.tif", tmp_path / "out")
    found = tifffile.imread(path)
    left = np.mean((found / white - clean) ** 2) / (15 / 255) ** 2
    assert found.dtype == dtype and found.mean() == pytest.approx(noisy.mean(), rel=0.01)
    assert left < 0.3 and run.metrics["noise_left"] == pytest.approx(left, abs=0.15)


def test_clean_pictures_only_score_and_the_run_resumes_and_exports(tmp_path):
    for n in range(2):
        save(tmp_path / f"noisy/{n}.png", shot(seed=n, side=64))
        save(tmp_path / f"clean/{n}.png", shot(0, seed=n, side=64))
    common = {"preset": "noisy_only", "data": tmp_path / "noisy", "steps": 6, "deterministic": True, **SMALL}
    alone = trainer(out=tmp_path / "a", **common).fit()
    scored = trainer(out=tmp_path / "b", val_data=tmp_path / "clean", **common | {"val_every": 3}).fit()
    assert "psnr" not in alone.metrics and scored.baseline.metrics["psnr"] == pytest.approx(28.13, abs=0.2)
    assert scored.metrics["noise_left"] == alone.metrics["noise_left"]

    shutil.rmtree(tmp_path / "b/checkpoints/step-00000006")
    cli("denoising", "--resume", "--out", tmp_path / "b")
    assert json.loads((tmp_path / "b/result.json").read_text())["metrics"] == scored.metrics
    cli(
        "denoising",
        "export",
        "--weights",
        alone.out / "model.safetensors",
        "--format",
        "onnx",
        "--out",
        tmp_path / "c",
    )
    assert (tmp_path / "c/model.onnx").stat().st_size < 100_000  # without the teacher


@pytest.mark.parametrize("kind", ["stack", "video"])
def test_frames_are_noisy_shots(tmp_path, kind):
    frames = np.stack([shot(20, seed=n, side=64) for n in range(4)])
    path = tmp_path / ("a.tif" if kind == "stack" else "a.mp4")
    tifffile.imwrite(path, frames[..., 0], photometric="minisblack") if kind == "stack" else save_video(
        path, frames.repeat(3, 3)
    )
    assert trainer(preset="noisy_only", data=path, **SMALL).build_dataset("train").describe().startswith("4 ")


def test_noisy_pictures_are_not_taken_for_clean_ones(tmp_path):
    for n in range(3):
        save(tmp_path / f"in/{n}.png", shot(seed=n))
    with pytest.raises(stepcell.InputError, match=r"about sigma 10.*--preset noisy_only"):
        trainer(data=tmp_path / "in", out=tmp_path / "run").fit()
    cli(
        "denoising",
        "--data",
        tmp_path / "in",
        "--data_format",
        "clean",
        "--steps",
        1,
        "--out",
        tmp_path / "run",
    )


@pytest.mark.parametrize("layout", ["folders", "stack"])
def test_two_shots_of_one_scene_are_each_others_target(tmp_path, layout):
    shots = [np.uint8(255 * (scene(64, n // 2) + noise((64, 64, 1), 10, n))) for n in range(8)]
    if layout == "stack":
        tifffile.imwrite(tmp_path / "a.tif", np.stack(shots)[..., 0])
    for n, pixels in enumerate(shots if layout == "folders" else ()):
        save(tmp_path / f"take{n % 2}/{n // 2}.png", pixels)
    samples = trainer(data=tmp_path, data_format="repeats").build_dataset("train")
    assert samples.pairs and all(isinstance(pair, Repeat) for pair in samples.pairs)
    for index in range(len(samples)):
        first, second = samples.sample(index, np.random.default_rng(index))
        assert 255 * np.std(first - second) == pytest.approx(10 * 2**0.5, rel=0.1)


def test_the_default_cleans_camera_shots_and_leaves_clean_photographs_sharp(data, monkeypatch):
    monkeypatch.setenv("STEPCELL_MODELS", str(data / "published"))
    denoise = stepcell.load("dncnn-color", choose_model=True)

    def score(given, clean):
        return psnr(denoise(read_image(given, 3)) / 255, read_image(clean, 3) / 255)

    shots = sorted((data / "CC15/noisy").iterdir())
    assert np.mean([score(file, data / "CC15/clean" / file.name) for file in shots]) > 36
    assert min(score(file, file) for file in (data / "Set5/HR").iterdir()) > 35


def test_nbsn_gives_its_value_in_pytorch_on_real_cameras(data, tmp_path):
    result = trainer(
        "eval", weights=data / "published/NBSN_SIDD.pth", val_data=data / "CC15", out=tmp_path
    ).evaluate()
    assert result.metrics["psnr"] == pytest.approx(36.07, abs=0.03)
