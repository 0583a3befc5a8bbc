"""Small networks with seeded weights, in their authors' file layouts, for published models that are not at hand."""

import os
from functools import partial
from pathlib import Path

import mindspore as ms
import onnx_graphs
import pytest

import stepcell
from stepcell.weights.catalog import MODELS
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.published import state_dict


def seeded(trainer, settings, path):
    ms.set_seed(0)
    config = stepcell.resolve(trainer.config_class(), settings)
    write_pytorch(path, state_dict(trainer(config).build_network(), config)[1])


def upscaler(scale=4, **net):
    settings = {"channels": 3, "scale": scale, "net": {"residual": False, **net}}
    return partial(seeded, stepcell.EditingTrainer, settings)


def _dncnn(channels):
    net = {"depth": 4, "width": 16, "batch_norm": False}
    return partial(seeded, stepcell.DenoisingTrainer, {"channels": channels, "net": net})


_FASTER_RCNN = {
    "backbone": {"depth": 18, "width": 16, "pretrained": "none", "frozen_norm": True},
    "net": {"torchvision": True, "anchor_scale": 8.0, "bin_samples": 2, "pyramid": 16, "head": 32},
}
STAND_INS = {
    **dict.fromkeys(["dncnn-gray", "dncnn3"], _dncnn(1)),
    "dncnn-color": _dncnn(3),
    "nbsn-sidd": partial(
        seeded, stepcell.DenoisingTrainer, {"channels": 3, "net": {"name": "unet", "width": 8}}
    ),
    **{f"imdn-x{scale}": upscaler(scale, name="imdn", width=16, depth=2) for scale in (2, 3, 4)},
    "realesrgan-x4": upscaler(name="rrdb", width=16, depth=1),
    "realesrgan-compact-x4": upscaler(name="srvgg", width=16, depth=2),
    "simplepose-lite": partial(onnx_graphs.heat_maps, size=(256, 192)),
    "fasterrcnn-r50": partial(seeded, stepcell.DetectionTrainer, _FASTER_RCNN),
}
"""A face model has none: it needs YuNet, which random weights cannot stand in for."""


def provide_model(name):
    """Unless it is at hand, write its stand-in into the current folder: a file of a model's name takes its place.

    Tests download from the Hugging Face hub, and from nowhere else.
    """
    model, folder = MODELS[name], os.environ.get("STEPCELL_MODELS")
    if (
        model.url.startswith("hf://")
        or (folder and Path(folder, model.file).is_file())
        or Path(name).exists()
    ):
        return
    if name not in STAND_INS:
        pytest.skip(f"needs {model.file} in STEPCELL_MODELS: {name} has no stand-in")
    STAND_INS[name](Path(name))
