"""ResNet backbones from their settings, and their ImageNet weights by hub name or from a file."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.nets.backbones.resnet import ResNet
from stepcell.runtime.errors import InputError
from stepcell.runtime.weights.matching import read_foreign
from stepcell.trainers.configs.backbone import BackboneConfig

log = logging.getLogger(__name__)

# What the weights expect: RGB in [0, 1], less this mean, over this deviation.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_FROM_SCRATCH = ("none", "false", "")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".npz", ".ckpt", ".pth", ".pt", ".bin")
# One pattern for timm, torchvision, mindcv and the MindSpore model zoo.
_FOREIGN_NAME = re.compile(
    r"(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?:(?P<kind>conv|bn)(?P<run>\d)d?|(?:downsample|down_sample|down_sample_layer)\.(?P<part>[01])"
    r"|(?P<shortcut>conv|bn)_down_sample)\.(?P<leaf>\w+)"
)
_NORM_LEAVES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def build_backbone(config: BackboneConfig, stages: int = 4) -> ResNet:
    """The backbone that `config` describes, with random weights: `backbone_weights` gives the pretrained ones."""
    return ResNet(
        config.depth,
        config.width,
        stages=stages,
        frozen_norm=config.frozen_norm,
        frozen_stages=config.frozen_stages,
    )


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
    if config.pretrained.lower() in _FROM_SCRATCH:
        if config.frozen_stages:
            log.warning("%s.frozen_stages %d keeps random weights fixed.", flag, config.frozen_stages)
        return {}
    source = config.pretrained
    if source.lower() == "imagenet":
        source = f"timm/resnet{config.depth}.a1_in1k"
        if config.width != 64:
            raise InputError(
                f"{flag}.width {config.width}: ImageNet weights exist only for width 64. "
                f"Train from scratch with {flag}.pretrained none."
            )
    found = _renamed(read_foreign(_locate(source, flag)))
    wanted = {path: value.shape for path, value in build_backbone(config, stages).state_dict().items()}
    unfit = [path for path, shape in wanted.items() if path not in found or found[path].shape != shape]
    # A deeper ResNet holds all of a shallower one's names and shapes, but not its function.
    built = tuple(f"stages.{stage}." for stage in range(stages))
    unfit += [path for path in found if path.startswith(built) and path not in wanted]
    if unfit:
        raise InputError(
            f"{source}: not the weights of a ResNet-{config.depth} of width {config.width}: {len(unfit)} "
            f"tensors are missing, surplus or of another shape, such as {unfit[0]}. "
            f"Set {flag}.depth to match, or give other weights to {flag}.pretrained."
        )
    log.info("The ResNet-%d backbone starts from %s.", config.depth, source)
    start = f"{prefix.rstrip('.')}." if prefix else ""
    return {start + path: found[path].astype(np.float32) for path in wanted}


def backbone_path(name: str) -> str | None:
    """The attribute path in `ResNet` for another library's name, or None for what is no part of a backbone."""
    match = _FOREIGN_NAME.fullmatch(name)
    if not match or name.endswith("num_batches_tracked"):
        return None
    is_norm = "bn" in (match["kind"], match["shortcut"]) or match["part"] == "1"
    leaf = f"1.{_NORM_LEAVES.get(match['leaf'], match['leaf'])}" if is_norm else f"0.{match['leaf']}"
    if match["stage"] is None:
        return f"stem.{leaf}" if match["run"] == "1" else None
    run = f"branch.{int(match['run']) - 1}" if match["run"] else "shortcut"
    return f"stages.{int(match['stage']) - 1}.{match['block']}.{run}.{leaf}"


def _renamed(weights: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The backbone among `weights`, by attribute path, under whatever prefix it was saved."""
    landmark = "layer1.0.conv1.weight"
    # The shortest prefix is the network's: an optimizer's moments add theirs to it.
    prefixes = [name.removesuffix(landmark) for name in weights if name.endswith(landmark)]
    prefix = min(prefixes, key=len, default="")
    paths = {name: backbone_path(name.removeprefix(prefix)) for name in weights if name.startswith(prefix)}
    return {path: weights[name] for name, path in paths.items() if path}


def _locate(source: str, flag: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    if path.is_file():
        return path
    ways = f"Give {flag}.pretrained a local file, or train from scratch with {flag}.pretrained none."
    if path.suffix in _FILE_SUFFIXES or not _HUB_NAME.fullmatch(source):
        raise InputError(f"{flag}.pretrained: there is no file {path}. {ways}")
    from huggingface_hub import hf_hub_download  # slow to import, and most runs do without

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        cause = type(error).__name__
        raise InputError(
            f"{source}: cannot be fetched from the Hugging Face hub ({cause}). {ways}"
        ) from error
