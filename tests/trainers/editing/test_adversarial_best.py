"""PSNR does not pick the model of a run that gives up PSNR for texture."""

import numpy as np
from PIL import Image

import stepcell
from stepcell.weights.model_file import read_model


def test_the_best_model_of_an_adversarial_run_is_its_latest(tmp_path, caplog):
    def fit(out, **settings):
        tiny = {"net.width": 4, "net.depth": 1, "patch": 8, "batch_size": 2, "mode": "pynative"}
        config = stepcell.resolve(
            stepcell.EditingConfig, tiny | settings | {"data": tmp_path / "data", "out": tmp_path / out}
        )
        return stepcell.EditingTrainer(config, quiet=True).fit()

    (tmp_path / "data").mkdir()
    for seed in range(3):
        blocks = np.random.default_rng(seed).integers(0, 256, (4, 4), np.uint8)
        Image.fromarray(blocks).resize((48, 48)).save(tmp_path / f"data/{seed}.png")
    start = fit("start", steps=1, lr=1e-6)
    adversarial = {"adversarial": True, "discriminator.width": 4, "loss.adversarial": 100.0, "lr": 0.03}
    result = fit("gan", weights=tmp_path / "start/model.safetensors", steps=3, val_every=1, **adversarial)
    assert result.metrics["psnr"] < start.metrics["psnr"]
    assert read_model(tmp_path / "gan/best.safetensors")[0].step == 3
    assert "lower --lr" not in caplog.text
