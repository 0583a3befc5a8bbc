"""Backbones from their settings, with their ImageNet weights by hub name or from a file."""

import logging
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import Picture
from stepcell.nets.architectures import architecture
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import Weights
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.vision.networks import build_named, is_backbone
from stepcell.weights.file import open_weights
from stepcell.weights.placing import place
from stepcell.weights.recognition import recognise

log = logging.getLogger(__name__)

# What the weights expect: RGB in [0, 1], less this mean, over this deviation.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# A run repeats only if its backbone does. Other names follow the hub's main branch.
_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.npz)(?<!\.ckpt)(?<!\.pth)(?<!\.pt)(?<!\.bin)(?<!\.safetensors)"
)
_FLAG = "--backbone.pretrained"


def build_backbone(config: BackboneConfig, stages: int = 4) -> nn.Cell:
    """A cell that turns `normalised` pictures into a feature map for each of its `strides`, of so many `channels`.

    A new run fills it with the weights of `config.pretrained`, wherever it lies in the network.

    Args:
        stages: How many of the four stages, of strides 4 to 32, it has.
    """
    backbone = build_named(config, "--backbone", stages=stages)
    if not is_backbone(backbone):
        raise InputError(
            f"--backbone.name {config.name}: reports no `strides` and `channels`. Give it both, with an entry for "
            "each feature map that it returns."
        )
    backbone.pretrained_weights = partial(pretrained_weights, config)
    return backbone


def normalised(picture: NDArray[Any], size: int | None = None) -> NDArray[np.float32]:
    """A picture (H, W, 3) of bytes, or of floats from 0 to 1, as the (3, H, W) that pretrained backbones take.

    With `size`, it is resized to a square of that side first.
    """
    picture = Picture(picture).resized(size, size).pixels if size else picture
    values = picture / np.float32(255) if picture.dtype == np.uint8 else picture
    return np.ascontiguousarray(((values - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1), np.float32)


def pretrained_weights(config: BackboneConfig, backbone: nn.Cell) -> Weights:
    """All the backbone's tensors by path, or none when it starts from scratch."""
    if (source := _source(config)) is None:
        if config.frozen_stages:
            log.warning("--backbone.frozen_stages %d keeps random weights fixed.", config.frozen_stages)
        return {}
    try:
        file = open_weights(_file(source), _FLAG)
    except InputError as error:
        raise InputError(
            f"{error} Give {_FLAG} a local file, or train from scratch with {_FLAG} none."
        ) from None
    found = None
    if not architecture(config.name).is_users and not (found := recognise(file.shapes, [config.name])):
        raise InputError(
            f"{file}: holds no {config.name}. Set --backbone.name to match, or give other weights."
        )
    weights = place(file, backbone, found=found, config=found and SimpleNamespace(backbone=config))
    log.info("The backbone, a %s, starts from %s.", config.name, source)
    return weights


def _source(config: BackboneConfig) -> str | None:
    if config.from_scratch:
        return None
    if config.pretrained.lower() != "imagenet":
        return config.pretrained
    if (name_on_hub := architecture(config.name).pretrained) is None:
        log.info("%s starts as it builds itself. %s can name a file for it.", config.name, _FLAG)
        return None
    try:
        return name_on_hub(config)
    except ValueError as error:
        raise InputError(f"--backbone.{error}. Train from scratch with {_FLAG} none.") from None


def _file(source: str) -> str:
    """A hub's name and a folder stand for the `model.safetensors` in them."""
    path = Path(source).expanduser()
    if not path.exists() and _HUB_NAME.fullmatch(source):
        return f"hf://{source}@{_REVISIONS.get(source, 'main')}/model.safetensors"
    return str(path / "model.safetensors") if path.is_dir() else source
