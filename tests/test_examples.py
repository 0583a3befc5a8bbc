"""The examples run as their docstrings say."""

import os
import subprocess
import sys

import numpy as np
from commands import ROOT
from mindspore.graph.api import ms_compile_cache
from toy import fit, notices

import stepcell
from stepcell.cli import main
from stepcell.runtime.locate import locate

EXAMPLES = ROOT / "examples"


def test_classify_learns_resumes_and_exports(tmp_path):
    task = f"{EXAMPLES}/classify.py:Classify"
    assert sum(bool(line.strip()) for line in (EXAMPLES / "classify.py").read_text().splitlines()) <= 45
    assert main([task, "--out", str(tmp_path), "--steps", "250"]) == 0
    result, events = fit(tmp_path, trainer=locate(task), resume=True, steps=300, mode="graph")
    assert "step-00000250" in notices(events)
    assert result.metrics["accuracy"] >= 0.8
    model = str(tmp_path / "model.safetensors")
    assert main([task, "export", "--weights", model, "--format", "onnx", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "model.onnx").exists()


def test_the_gan_draws_a_ring(tmp_path):
    result, _ = fit(
        tmp_path, trainer=locate(f"{EXAMPLES}/gan.py:Ring"), mode="graph", val_every=1500, log_every=500
    )
    assert result.metrics["distance"] < 0.25
    generator = stepcell.load(tmp_path / "model.safetensors")
    [points] = generator.forward(np.random.default_rng(0).standard_normal((400, 4), np.float32))
    assert np.histogram(np.arctan2(*points.T), 4, (-np.pi, np.pi))[0].min() > 40


def test_a_swapped_network_denoises(tmp_path):
    task = locate(f"{EXAMPLES}/swap_network.py:DilatedDenoising")
    result, _ = fit(tmp_path, trainer=task, mode="graph", steps=60, patch=24, **{"net.width": 8})
    assert result.metrics["psnr"] > result.baseline.metrics["psnr"] + 2


def test_a_stock_model_drives_the_step(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    script = [sys.executable, EXAMPLES / "stock_model.py"]
    done = subprocess.run(script, capture_output=True, text=True, env=env, cwd=tmp_path)
    assert "epoch: 10 step: 16, loss is" in done.stdout, done.stderr
    assert "weights: [[1.0, -2.0, 3.0]]" in done.stdout


def test_sequences_compile_once_for_each_padded_length(tmp_path):
    task, lengths = locate(f"{EXAMPLES}/sequences.py:Waves"), []

    class Counting(task):
        def collate(self, samples):
            batch = super().collate(samples)
            lengths.extend([batch["signal"].shape[1]] * (len(samples) > 1))
            return batch

    before = set(ms_compile_cache)
    result, _ = fit(tmp_path, trainer=Counting, mode="graph", steps=100, lr=0.02, val_every=100)
    assert len(ms_compile_cache - before) == len(set(lengths)) == 3
    assert result.metrics["accuracy"] > 0.95
    predictor = stepcell.load(tmp_path / "model.safetensors", task)
    assert predictor({"mask": np.ones(40), "signal": np.sin(1.5 * np.arange(40))}).argmax() == 2
