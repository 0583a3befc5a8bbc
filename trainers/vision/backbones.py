"""Backbones from their settings, with their ImageNet weights by hub name or from a file."""

import logging
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import attrs
import cv2
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import Picture
from stepcell.nets import graphs
from stepcell.nets.architectures import IMPORTED, architecture
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import Weights
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.vision.networks import build_named, is_backbone
from stepcell.weights.file import WeightsFile, open_weights
from stepcell.weights.placing import place
from stepcell.weights.recognition import recognise
from stepcell.weights.sources import backbone_file, find

log = logging.getLogger(__name__)

_FLAG = "--backbone.pretrained"


def build_backbone(config: BackboneConfig, stages: int = 4, pyramid: bool = True) -> nn.Cell:
    """A cell that turns `normalised` pictures into a feature map for each of its `strides`, of so many `channels`.

    A new run fills it with the weights of `config.pretrained`, wherever it lies in the network.

    Args:
        stages: How many of the four stages, of strides 4 to 32, it has.
        pyramid: Without it, a transformer's maps all stay on its grid of patches.
    """
    if config.onnx.graph and not graphs.has(config.onnx.graph):
        _opened(config, config.pretrained)  # which brings the graph
    backbone = build_named(
        config, "--backbone", stages=stages, **({} if config.architecture.is_users else {"pyramid": pyramid})
    )
    if not is_backbone(backbone):
        raise InputError(
            f"--backbone.name {config.name}: reports no `strides` and `channels`. Give it both, with an entry for "
            "each feature map that it returns."
        )
    backbone.pretrained_weights = partial(pretrained_weights, config)
    for weight in () if config.from_scratch else backbone.get_parameters():
        weight.usual_rate = config.architecture.pretrained_rate
    return backbone


def normalised(picture: NDArray[Any], size: int | None = None) -> NDArray[np.float32]:
    """A picture (H, W, 3) of bytes, or of floats from 0 to 1, as the (3, H, W) that pretrained backbones take.

    With `size`, it is resized to a square of that side first.
    """
    picture = Picture(picture).resized(size, size).pixels if size else picture
    if picture.dtype == np.uint8 and picture.shape[2] == 3:  # Each byte's value is worked out once.
        table = normalised(np.arange(256, dtype=np.float32).reshape(1, -1, 1) / np.float32(255))
        return np.stack([cv2.LUT(plane, own) for plane, own in zip(cv2.split(picture), table, strict=True)])
    values = picture / np.float32(255) if picture.dtype == np.uint8 else picture
    return np.ascontiguousarray(((values - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1), np.float32)


def pretrained_weights(config: BackboneConfig, backbone: nn.Cell) -> Weights:
    """All the backbone's tensors by path, or none when it starts from scratch."""
    if (source := _source(config)) is None:
        if config.frozen_stages:
            log.warning("--backbone.frozen_stages %d keeps random weights fixed.", config.frozen_stages)
        return {}
    file, found = _opened(config, source), None
    if file.recognised and file.recognised.name == config.name == IMPORTED["backbone"]:
        found = file.recognised
    elif not architecture(config.name).is_users and not (found := recognise(file.shapes, [config.name])):
        raise InputError(
            f"{file}: holds no {config.name}. Set --backbone.name to match, or give other weights."
        )
    config = (
        attrs.evolve(config, options=getattr(backbone, "options", {}) | config.options) if found else config
    )
    weights = place(file, backbone, found=found, config=found and SimpleNamespace(backbone=config))
    log.info("The backbone, a %s, starts from %s.", "graph" if file.onnx else config.name, source)
    return weights


def pretrained_file(config: BackboneConfig) -> Path | None:
    """The file of the backbone's first weights, downloaded if need be."""
    return None if (source := _source(config)) is None else find(backbone_file(source))


def _opened(config: BackboneConfig, source: str) -> WeightsFile:
    try:
        file = open_weights(backbone_file(source), _FLAG)
    except InputError as error:
        raise InputError(
            f"{error} Give {_FLAG} a local file, or train from scratch with {_FLAG} none."
        ) from None
    return file.for_task("backbone", config.onnx.outputs) if file.onnx else file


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
