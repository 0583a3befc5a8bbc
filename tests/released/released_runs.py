"""Tiny runs of the five tasks, and the tensors of the other networks, as each release stored them.

Run against a release, with its name as the argument, this file writes `stored/<name>/`. The first release also wrote
`tensors.txt`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import stepcell
from stepcell.runtime.state import state_of

HERE = Path(__file__).parent
FORMATS = {"4671972": 1, "781ce0f": 2}
STOPPED = "checkpoints/step-00000028"
# The floor keeps the last two steps large enough to compare.
SHARED = {"steps": 30, "save_every": 28, "val_every": 28, "batch_size": 4, "schedule.floor": 0.5}
RUNS = {
    "denoising": {"net": {"depth": 3, "width": 4}, "patch": 16},
    "editing": {"net": {"width": 4, "depth": 1}, "scale": 2, "patch": 8},
    "pose": {"backbone.width": 2, "net": {"width": 4, "stages": 2}, "input_size": [32, 32]},
    "face": {"net": {"width": 1, "embedding": 4}, "input_size": [16, 16]},
    "detection": {
        "backbone.width": 1,
        "net": {"pyramid": 4, "head": 8, "bins": 2, "candidates": 8, "proposals": 6},
        "targets": {"anchors": 16, "proposals": 8, "rois": 8},
        "image_size": 64,
    },
}
INPUTS = {"denoising": (1, 9, 12), "editing": (1, 8, 9), "pose": (3, 32, 32), "face": (3, 16, 16)}
INPUTS["detection"] = (3, 64, 64)

_BACKBONE = {"backbone": {"width": 4, "pretrained": "none"}}
_OMNIPOSE = {"name": "omnipose", "width": 8, "stem_width": 2, "modules": [1, 2], "blocks": 1}
NETWORKS = {
    "dncnn without batch norm": ("denoising", {"net": {"depth": 3, "batch_norm": False}}),
    "dncnn with a first bias": ("denoising", {"net": {"depth": 3, "first_bias": True}, "channels": 3}),
    "rrdb": ("editing", {"preset": "rrdb"}),
    "nafnet": ("editing", {"preset": "nafnet"}),
    "inpainter": ("editing", {"preset": "inpaint", "net.levels": 1}),
    "basicvsr": ("editing", {"preset": "basicvsr"}),
    "perceptual and adversarial": (
        "editing",
        {**_BACKBONE, "loss": {"perceptual": 1.0, "stages": 1}, "adversarial": True, "net.depth": 1},
    ),
    "poseresnet-50": ("pose", {**_BACKBONE, "backbone.depth": 50, "net.stages": 2}),
    "omnipose": ("pose", {"net": _OMNIPOSE}),
    "omnipose-lite": ("pose", {"net": {**_OMNIPOSE, "modules": [1], "separable": True}}),
    "face r": ("face", {"net.name": "r18"}),
    "face r, beta": ("face", {"net.name": "r9", "stage": "beta"}),
    "face ir": ("face", {"net.name": "ir9", "net.se": True}),
    "two-view": ("detection", {"two_view": True}),
}


def trainer_of(task, settings, listeners=()):
    config = stepcell.resolve(getattr(stepcell, f"{task.title()}Config"), settings)
    return getattr(stepcell, f"{task.title()}Trainer")(config, listeners, quiet=True)


def outputs(task, model):
    """What the bare network gives for a seeded input, and the predictor for a seeded image."""
    rng, predictor = np.random.default_rng(0), stepcell.load(model)
    given = rng.random(INPUTS[task], np.float32)
    found = {f"network {i}": output for i, output in enumerate(predictor.forward(given[None]))}
    image = rng.integers(0, 256, (4, 5, 3), np.uint8).repeat(5, 0).repeat(6, 1)
    if task == "detection":
        boxes = predictor(image).above(0)
        return found | {part: getattr(boxes, part) for part in ("boxes", "scores", "labels")}
    if task == "editing":
        return found | {"prediction": next(predictor.infer([(given,)]))[1]}
    answer = predictor(image)
    if task != "denoising":
        [answer] = answer.keypoints if task == "pose" else answer.embeddings
    return found | {"prediction": answer}


def tensors(name):
    """A line for each part of a network and of its loss, with the tensors that the part stores."""
    task, settings = NETWORKS[name]
    trainer = trainer_of(task, settings)
    facts = json.loads((HERE / "stored/4671972" / task / STOPPED / "manifest.json").read_text())["notes"][
        "facts"
    ]
    with mock.patch.object(type(trainer), "facts", facts):  # spares drawing the demo data
        loss = trainer.build_loss(trainer.build_network())
    parts = {}
    for path, tensor in state_of(loss).items():
        part, _, own = path.rpartition(".")
        parts.setdefault(part, []).append(f"{own}{list(tensor.shape)}".replace(" ", ""))
    return sorted(f"{part} {' '.join(sorted(own))}" for part, own in parts.items())


def record(release):
    for task, settings in RUNS.items():
        kept = HERE / "stored" / release / task
        shutil.rmtree(kept, ignore_errors=True)
        with tempfile.TemporaryDirectory() as out:
            run = trainer_of(task, {**SHARED, **settings, "mode": "pynative", "out": out}).fit().out
            shutil.copytree(run / STOPPED, kept / STOPPED)
            for name in ("config.yaml", "model.safetensors"):
                shutil.copyfile(run / name, kept / name)
        np.savez_compressed(kept / "outputs.npz", **outputs(task, kept / "model.safetensors"))


if __name__ == "__main__":
    record(sys.argv[1])
