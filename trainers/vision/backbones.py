"""Backbones from their settings, and their ImageNet weights by hub name or from a file."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.nets.architectures import ARCHITECTURES, architecture
from stepcell.runtime.errors import InputError, about, listed
from stepcell.runtime.state import Weights, state_of
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.vision.networks import build_named, is_backbone
from stepcell.weights import sources
from stepcell.weights.formats.reading import read_foreign
from stepcell.weights.matching import match_weights
from stepcell.weights.published import disagreements, translated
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


def build_backbone(config: BackboneConfig, stages: int = 4) -> nn.Cell:
    """The backbone that `config` describes, with random weights: `backbone_weights` gives the pretrained ones."""
    backbone = build_named(config, "--backbone", stages=stages)
    if not is_backbone(backbone):
        raise InputError(
            f"--backbone.name {config.name}: reports no `strides` and `channels`. Give it both, with an entry for "
            "each feature map that it returns."
        )
    return backbone


def backbone_weights(
    config: BackboneConfig, prefix: str = "trunk", *, flag: str = "--backbone", stages: int = 4
) -> dict[str, NDArray[np.float32]]:
    """The pretrained weights of `build_backbone(config, stages)`: all of them, or none when from scratch.

    Args:
        config: The backbone's settings.
        prefix: The backbone's attribute path in its network, which the keys start with. May be empty.
        flag: The flag under which the user sets `config`, for messages.
        stages: As given to `build_backbone`.
    """
    source = _source(config, flag)
    if source is None:
        if config.frozen_stages:
            log.warning("%s.frozen_stages %d keeps random weights fixed.", flag, config.frozen_stages)
        return {}
    ways = f"Give {flag}.pretrained a local file, or train from scratch with {flag}.pretrained none."
    with about(f"{flag}.pretrained", ways):
        arrays = read_foreign(_file(source))
    backbone = build_backbone(config, stages)
    found, unfit = _placed(arrays, backbone, config, source)
    title = f"ResNet-{config.depth} of width {config.width}" if config.name == "resnet" else config.name
    if unfit:
        raise InputError(
            f"{source}: not the weights of a {title}: {listed(unfit, 1)} are missing, surplus or of another shape. "
            f"Set {flag}.name and {flag}.depth to match, or give other weights to {flag}.pretrained."
        )
    log.info("The backbone, a %s, starts from %s.", title, source)
    start = f"{prefix.rstrip('.')}." if prefix else ""
    return {start + path: array.astype(np.float32) for path, array in found.items()}


def _source(config: BackboneConfig, flag: str) -> str | None:
    if config.from_scratch:
        return None
    if config.pretrained.lower() != "imagenet":
        return config.pretrained
    if config.name not in ARCHITECTURES:
        log.info("%s starts as it builds itself. %s.pretrained can name a file for it.", config.name, flag)
        return None
    if config.name == "resnet" and config.width != 64:
        raise InputError(
            f"{flag}.width {config.width}: ImageNet weights exist only for width 64. "
            f"Train from scratch with {flag}.pretrained none."
        )
    return architecture(config.name).pretrained[config.name].format(**attrs.asdict(config))


def _file(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists() and _HUB_NAME.fullmatch(source):
        source = f"hf://{source}@{_REVISIONS.get(source, 'main')}/model.safetensors"
    if "://" in source:
        return sources.find(source)
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{source}: there is no file {path}.")
    return path


def _placed(
    arrays: Weights, backbone: nn.Cell, config: BackboneConfig, source: str
) -> tuple[Weights, list[str]]:
    """The backbone's tensors among `arrays`, by attribute path, and the names that do not fit."""
    wanted = {path: tuple(parameter.shape) for path, parameter in state_of(backbone).items()}
    if config.name not in ARCHITECTURES:
        match = match_weights(arrays, wanted, source)
        return match.loaded, list(match.missing)
    found = recognise({key: array.shape for key, array in arrays.items()}, [config.name])
    if found is None:
        return {}, list(wanted)
    # The options of a network change what it computes, and show in no shape.
    for difference in disagreements(found.needs, SimpleNamespace(backbone=config), ["backbone.options"]):
        raise InputError(f"{source}: is {found.published.title}, which needs {difference}.")
    own = translated(found, arrays, backbone)
    # A deeper network holds all of a shallower one's names and shapes, but not its function. Heads may go.
    stages = {_stage(key) for key in own.used}
    surplus = [key for key in own.surplus if _stage(key) in stages]
    unfit = [path for path, array in own.weights.items() if array.shape != wanted[path]]
    return own.weights, [*own.lacking, *surplus, *unfit]


def _stage(name: str) -> str:
    """A tensor's name up to its first number: `layer3`, or `blocks.3`."""
    return re.split(r"(?<=\d)\.", name)[0]
