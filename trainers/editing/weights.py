"""Starting weights: SPyNet's and the discriminator's, and the check that a file fits `--net.residual`."""

import inspect
import logging
from collections.abc import Collection

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.architectures import ARCHITECTURES, architecture
from stepcell.nets.restoration.discriminator import unet_names
from stepcell.runtime.errors import InputError, about, listed
from stepcell.runtime.state import Weights, restore, state_of
from stepcell.trainers.editing.config import JOBS, EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.weights.file import open_weights
from stepcell.weights.matching import Match, match_weights
from stepcell.weights.model_file import ModelFile

log = logging.getLogger(__name__)


def flow_weights(source: str, network: nn.Cell) -> Weights:
    """From SPyNet's own file, or from a whole BasicVSR's."""
    wanted = {path: value.shape for path, value in state_of(network.flow).items()}
    origin = open_weights(source, "--flow_weights")
    with about("--flow_weights", "Check --net.levels and --net.flow_width."):
        match = match_weights(origin.tensors(), wanted, origin.label)
        if match.missing:
            raise InputError(f"{origin.label}: has nothing for {match.missing[0]} of SPyNet.")
    return {f"flow.{path}": value for path, value in match.loaded.items()}


def discriminator_weights(source: str, discriminator: nn.Cell) -> Weights:
    """From Real-ESRGAN's file of its U-Net."""
    origin, names = open_weights(source, "--discriminator_weights"), unet_names()
    tensors = origin.tensors()
    weights = {}
    for path, parameter in state_of(discriminator).items():
        found = [array for name, array in tensors.items() if f".{name}".endswith(f".{names[path]}")]
        if not found or found[0].shape != parameter.shape:
            raise InputError(
                f"--discriminator_weights {origin.label}: has no {names[path]} of {tuple(parameter.shape)}. "
                "Give Real-ESRGAN's netD file, and check --discriminator.width."
            )
        weights[path] = found[0]
    return weights


def require_same_scale(config: EditingConfig, trained: ModelFile) -> None:
    """Some networks have the same tensors at several scales."""
    scale = trained.settings.get("scale") or JOBS[trained.settings.get("job", config.job)].scales[0]
    if scale != config.zoom:
        raise InputError(
            f"--weights {config.weights}: was trained for scale {scale}, not {config.zoom}. "
            f"Leave out --scale; for `predict`, --resize {config.zoom} gives that size."
        )


def require_same_residual(
    weights: Weights, network: nn.Cell, config: EditingConfig, origin: ModelFile | None
) -> None:
    """`--net.residual` changes no shape, so weights would load under the wrong one and give wrong pictures."""
    if config.net.name not in ARCHITECTURES or "residual" not in _arguments(config.net.name):
        return
    if getattr(network, "always_residual", False):  # The setting changes nothing.
        return
    residual = config.net.residual
    stored = origin.settings.get("net", {}) if origin else {}
    if "residual" in stored and stored["name"] == config.net.name:
        trained = stored["residual"]
    elif not all(any(f".{name}".endswith(f".{path}") for name in weights) for path in state_of(network)):
        trained = False  # No other code base has this form.
    elif residual and _doubles_contrast(weights, network, config):
        trained = False
    else:
        log.warning(
            "%s does not say how it was trained: taking --net.residual %s.",
            config.weights,
            str(residual).lower(),
        )
        return
    if trained == residual:
        return
    said, fix = f"--weights {config.weights}", f"--net.residual {str(trained).lower()}"
    if missing := _match(weights, network, config).missing:  # Another network's weights are refused as such.
        raise InputError(
            f"{said}: fits only a part of this network, and has nothing for {listed(missing)}. "
            f"It can only start a training, and with {fix}."
        )
    gives = "a correction to bicubic" if trained else "the whole picture"
    raise InputError(f"{said}: gives {gives}, and would give wrong pictures here. Pass {fix}.")


def _match(weights: Weights, network: nn.Cell, config: EditingConfig) -> Match:
    shapes = {path: value.shape for path, value in state_of(network).items()}
    return match_weights(weights, shapes, str(config.weights))


def _arguments(name: str) -> Collection[str]:
    return inspect.signature(architecture(name).cell.__init__).parameters  # type: ignore[misc]


def _doubles_contrast(weights: Weights, network: nn.Cell, config: EditingConfig) -> bool:
    """As it does when a whole picture is added to the bicubic one."""
    restore(state_of(network), _match(weights, network, config).loaded)
    shape = (1, *job_of(config).shapes()[0])
    dark, light = (network(Tensor(np.full(shape, grey, np.float32))).asnumpy() for grey in (0.3, 0.7))
    return bool(np.median(light - dark) > 1.5 * (0.7 - 0.3))
