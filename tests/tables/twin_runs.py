"""Two steps on the fast path beside two on the stock operators, and then the other verbs."""

import json
import os
import resource
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from onnx_graphs import in_onnxruntime
from PIL import Image
from safetensors.numpy import load_file
from skimage import data
from video_files import save_video

import stepcell
from stepcell.cli import main
from stepcell.runtime.export.outputs import flatten
from stepcell.runtime.locate import locate
from stepcell.runtime.state import restore, snapshot
from stepcell.trainers.tasks import trainer_spec

STEPS = {"steps": 2, "log_every": 1, "save_every": 1}
# Shares of a tensor's change in one step. Rounding can flip a ReLU, which shows in a few tensors.
TYPICAL, WORST = 3e-3, 0.1
LOSS_TOLERANCE = 1e-4
CLIP_JOBS = ("video", "interpolate")
MOMENTS = ("moment1", "velocity")


def command(task, verb, settings):
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    assert main([task, verb, *flags]) == 0


class Follower(stepcell.Callback):
    """Compares each step with the fast run's, and then goes on from that one's state, so that no error compounds."""

    def __init__(self):
        self.differences = []

    def before_step(self, run):
        self.before = snapshot(run._assembly.state)

    def after_step(self, run):
        fast = load_file(f"fast/checkpoints/step-{run.step:08}/state.safetensors")
        line = json.loads(Path("fast/metrics.jsonl").read_text().splitlines()[run.step - 1])
        apart = distances(self.before, snapshot(run._assembly.state), fast)
        worst = max(apart, key=apart.get)
        for name, distance, limit in [
            ("the loss", abs(line["loss"] / run.loss - 1), LOSS_TOLERANCE),
            ("the median tensor", np.median(list(apart.values())), TYPICAL),
            (worst, apart[worst], WORST),
        ]:
            if not distance < limit:
                self.differences.append(f"step {run.step}: {name} differs by {distance:.1e}")
        assert not line["skipped"] and np.isfinite(list(apart.values())).all()
        restore(run._assembly.state, fast)


def distances(before, stock, fast):
    """For each tensor that either step changed: how far apart they are, as a share of the change."""
    changes = {name: _norm(stock[name] - before[name].astype(float)) for name in stock}
    moments = {name.split("/")[-1]: name for name in stock if _kind(name).endswith(MOMENTS)}
    assert any(changes[weight] for weight in moments), "No weight has moved."
    largest, found = {}, {}
    for name, change in changes.items():
        largest[_kind(name)] = max(change, largest.get(_kind(name), 0))
    for name in stock:
        gap, scale = fast[name] - stock[name].astype(float), changes[name]
        if name in moments:
            # Adam takes a full step along a gradient that is only rounding. The moment's own distance covers those.
            moment = stock[moments[name]]
            gap = gap * (np.abs(fast[moments[name]] - moment) <= 0.01 * np.abs(moment))
        else:  # The gradient of a bias before a norm is only rounding, and so is the mean after one.
            scale = max(scale, 1e-3 * largest[_kind(name)])
        if changes[name] or gap.any():
            found[name] = _norm(gap) / (scale + 1e-4 * _norm(stock[name]) + 1e-30)
    return found


def _kind(name):
    """Such as `main/moment1` or `moving_mean`."""
    return name.rpartition("/")[0] or name.rpartition(".")[2]


def _norm(array):
    return np.linalg.norm(np.ravel(array))


def differences(row, seed):
    """Between a run as a user starts it and one on the stock operators. Also the former's peak memory in bytes."""

    class Unvalidated(locate(trainer_spec(row.task))):
        def build_dataset(self, split):
            return super().build_dataset(split) if split == "train" else None

    for out in ("fast", "stock"):
        shutil.rmtree(out, ignore_errors=True)
    settings, follower = STEPS | ({"seed": seed} if seed else {}), Follower()
    command(row.task, "train", row.settings | settings | {"out": "fast"})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    stock = Unvalidated(
        row.config(**settings, fast_kernels=False, out="stock"), quiet=True, callbacks=[follower]
    )
    assert stock.fit().steps == 2
    return follower.differences, peak


def use_the_model(row):
    """`eval` scores it, `predict` writes a result, and `export` proves both kinds of graph."""
    config, model = row.config(), {"weights": "fast/model.safetensors"}
    picture, takes_clips = data.astronaut()[40:200:2, 140:300:2], getattr(config, "job", "") in CLIP_JOBS
    (source := Path("inputs")).mkdir()
    if takes_clips:
        save_video(source / "clip.mp4", [picture[:48, n : n + 64] for n in range(4)])
    else:
        opacity = np.full(picture.shape[:2], 255, np.uint8)
        opacity[:4, :4] = 0  # a hole to inpaint
        Image.fromarray(np.dstack([picture, opacity])).save(source / "picture.png")

    restores = row.task in ("denoising", "editing")  # Their demos' whole photographs would take long.
    command(row.task, "eval", model | {"out": "scored"} | ({"val_data": source} if restores else {}))
    trained, scored = (
        json.loads(Path(out, "result.json").read_text())["metrics"] for out in ("fast", "scored")
    )
    if restores:
        assert trained.keys() in (scored.keys(), {"noise_left"}) and 0 < scored["psnr"] < 100
    else:
        assert scored == pytest.approx(trained, abs=1e-4)

    command(row.task, "predict", model | {"input": source, "out": "predicted"})
    assert any(file.stat().st_size for file in Path("predicted").rglob("[!.]*") if file.is_file())

    small = {"tile": 48} | ({"tile_frames": 3} if takes_clips else {}) if restores else {}
    for kind in ("mindir", "onnx"):
        command(row.task, "export", model | small | {"format": kind, "out": kind})
        assert Path(kind, f"model.{kind}").stat().st_size
    assert_imports_again(Path("onnx/model.onnx"), row.task == "detection")


def assert_imports_again(file, has_rows):
    """Rounding may swap a detector's rows, so its values are compared in order of size, and a few may differ."""
    ports, rng = (
        json.loads(file.with_suffix(".json").read_text())["tensors"]["inputs"],
        np.random.default_rng(0),
    )
    inputs = [rng.random(ports[0]["shape"], np.float32), np.array([ports[0]["shape"][:-3:-1]], np.int32)][
        : len(ports)
    ]
    outputs = flatten(stepcell.import_onnx(file)(*map(ms.Tensor, inputs)))
    for ours, theirs in zip(outputs, in_onnxruntime(file, *inputs), strict=True):
        gaps = np.abs(
            np.sort(ours.asnumpy(), None) - np.sort(theirs, None) if has_rows else ours.asnumpy() - theirs
        )
        assert np.quantile(gaps, 0.9 if has_rows else 1) <= (1e-3 if has_rows else 1e-4) * max(
            np.abs(theirs).max(), 1
        )


def run(row, folder):
    """All of it, in a process of its own. Returns the peak memory of the training."""
    os.chdir(folder)
    found, peak = differences(row, 0)
    if found:  # Rounding can swap two of a detector's proposals. That goes with the seed, and a fault stays.
        print("With the first seed:", found)
        found, _ = differences(row, 7)
    assert not found, found
    use_the_model(row)
    return peak
