"""The denoising task, from the network to the command's results."""

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from stepcell.datasets.imaging.images import read_picture
from stepcell.nets.restoration.dncnn import DnCNN
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.denoising.config import DenoisingConfig
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.denoising.trainer import DenoisingTrainer

RNG = np.random.default_rng(0)


def trainer(**settings):
    flat = {key.replace("__", "."): str(v) if hasattr(v, "parts") else v for key, v in settings.items()}
    return DenoisingTrainer(resolve(DenoisingConfig, flat))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("denoising") / "run"
    return trainer(out=out, steps=150, val_every=150, net__depth=4, net__width=16, lr=1e-2).fit()


@pytest.fixture
def foreign(tmp_path):
    """Eleven random convolutions with bias, saved as `conv1` to `conv11`."""
    widths, arrays = [1, *[4] * 10, 1], {}
    for n in range(1, 12):
        arrays[f"conv{n}.weight"] = RNG.normal(0, 0.2, (widths[n], widths[n - 1], 3, 3)).astype(np.float32)
        arrays[f"conv{n}.bias"] = RNG.normal(0, 0.1, widths[n]).astype(np.float32)
    np.savez(tmp_path / "theirs.npz", **arrays)
    return arrays


def test_the_paper_preset_has_the_published_size():
    config = resolve(DenoisingConfig, {"preset": "paper"})
    assert sum(p.size for p in DenoisingTrainer(config).build_network().trainable_params()) == 556_032
    assert sum(p.size for p in DnCNN(first_bias=True).trainable_params()) == 556_096


def test_a_short_run_beats_the_noisy_input_and_eval_repeats_its_score(run, tmp_path):
    assert run.metrics["psnr"] > run.baseline.metrics["psnr"] + 5
    assert run.metrics["ssim"] > run.baseline.metrics["ssim"]
    again = trainer(weights=run.out / "model.safetensors", out=tmp_path).evaluate()
    assert again.metrics == pytest.approx(run.metrics)


def test_foreign_weights_in_tiles_give_what_scipy_gives_for_the_whole_image(foreign, tmp_path):
    image = RNG.random((45, 70), np.float32)
    Image.fromarray(image).save(tmp_path / "a.tif")
    net = {"net__depth": 11, "net__width": 4, "net__batch_norm": False}
    trainer(
        weights=tmp_path / "theirs.npz", input=tmp_path / "a.tif", out=tmp_path / "out", tile=32, **net
    ).predict()
    x = image[None]
    for n in range(1, 12):
        x = np.maximum(x, 0)
        kernels = zip(foreign[f"conv{n}.weight"], foreign[f"conv{n}.bias"], strict=True)
        x = [
            b + sum(ndimage.correlate(c, k, mode="constant") for c, k in zip(x, w, strict=True))
            for w, b in kernels
        ]
    np.testing.assert_allclose(
        read_picture(tmp_path / "out" / "a.tif").pixels[..., 0], image - x[0], atol=1e-5
    )


def test_weights_of_another_network_are_refused(foreign, tmp_path):
    with pytest.raises(InputError, match=r"theirs.npz: is DnCNN.*needs --net.batch_norm False"):
        trainer(weights=tmp_path / "theirs.npz", out=tmp_path / "out", net__batch_norm=True).evaluate()


def test_predict_keeps_size_depth_colour_and_alpha(run, tmp_path):
    colour = np.array([0.3, 0.5, 0.7])
    noisy = (colour + RNG.normal(0, 25 / 255, (33, 47, 3))).clip(0, 1)
    deep = (np.dstack([noisy, RNG.random((33, 47))]) * 65535).astype(np.uint16)
    (tmp_path / "sub").mkdir()
    cv2.imwrite(str(tmp_path / "sub" / "deep.png"), deep)
    Image.new("L", (1, 2), 128).save(tmp_path / "tiny.jpg")
    trainer(weights=run.out / "best.safetensors", input=tmp_path, out=tmp_path / "out").predict()
    restored = cv2.imread(str(tmp_path / "out" / "sub" / "deep.png"), cv2.IMREAD_UNCHANGED)
    assert (restored.shape, restored.dtype) == (deep.shape, np.uint16)
    np.testing.assert_array_equal(restored[..., 3], deep[..., 3])
    assert np.abs(restored[..., :3] / 65535 - colour).mean() < np.abs(noisy - colour).mean() / 2
    assert read_picture(tmp_path / "out" / "tiny.png").pixels.shape == (2, 1, 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_called_from_python_it_answers_in_kind(channels):
    predictor = DenoisingPredictor(DnCNN(channels, 2, 4), DenoisingConfig(channels=channels))
    for image in (RNG.integers(0, 256, (5, 7), np.uint8), RNG.random((5, 7, 3))):
        restored = predictor(image)  # an untrained network is close to the identity
        assert restored.dtype == image.dtype
        np.testing.assert_allclose(restored, image.astype(float), atol=0.05 * image.max())
    with pytest.raises(InputError, match=r"not \(3, 5, 7\)"):
        predictor(np.zeros((3, 5, 7)))


def test_a_trained_model_exports_at_the_size_of_a_tile(run, tmp_path):
    import onnxruntime

    trainer(weights=run.out / "model.safetensors", out=tmp_path, format="onnx", tile=48).export()
    noisy = RNG.normal(0.5, 25 / 255, (1, 1, 48, 48)).astype(np.float32)
    [clean] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": noisy})
    assert clean.std() < noisy.std() / 2


def test_the_authors_weights_give_the_published_score(data, tmp_path):
    weights = data / "dncnn_weights" / "sigma25.npz"
    result = trainer(
        preset="paper", net__batch_norm=False, weights=weights, val_data=data / "Set12", out=tmp_path
    ).evaluate()
    assert result.metrics["psnr"] == pytest.approx(30.436, abs=0.05)


def test_a_network_of_ones_own_is_built_with_the_channels(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from mindspore import nn\n"
        "class Mine(nn.Conv2d):\n"
        "    def __init__(self, channels):\n"
        "        super().__init__(channels, channels, 5)\n"
    )
    network = trainer(net__name=f"{tmp_path / 'mine.py'}:Mine", channels=3).build_network()
    assert network.weight.shape == (3, 3, 5, 5)
