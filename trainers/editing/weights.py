"""Starting weights: SPyNet's and the discriminator's, and the check that a file fits `--net.residual`."""

import logging

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.restoration.discriminator import REAL_ESRGAN
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.state import Weights, restore, state_of
from stepcell.trainers.editing.config import JOBS, EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.vision.networks import parameters_of
from stepcell.weights.file import open_weights
from stepcell.weights.matching import Match, match_weights
from stepcell.weights.model_file import ModelFile
from stepcell.weights.placing import place
from stepcell.weights.recognition import recognise_as

log = logging.getLogger(__name__)


def flow_weights(source: str, network: nn.Cell) -> Weights:
    """From SPyNet's own file, or from a whole BasicVSR's."""
    weights = place(open_weights(source, "--flow_weights"), network.flow)
    return {f"flow.{path}": value for path, value in weights.items()}


def discriminator_weights(config: EditingConfig, discriminator: nn.Cell) -> Weights:
    """From Real-ESRGAN's file of its U-Net."""
    file = open_weights(str(config.discriminator_weights), "--discriminator_weights")
    if (found := recognise_as(REAL_ESRGAN, file.shapes)) is None:
        raise InputError(f"{file}: is not {REAL_ESRGAN.title}. Give its netD file.")
    return place(file, discriminator, found=found, config=config)


def require_same_scale(config: EditingConfig, trained: ModelFile) -> None:
    """Some networks have the same tensors at several scales."""
    scale = trained.settings.get("scale") or JOBS[trained.settings.get("job", config.job)].scales[0]
    if scale != config.enlargement:
        raise InputError(
            f"--weights {config.weights}: was trained for scale {scale}, not {config.enlargement}. "
            f"Leave out --scale; for `predict`, --resize {config.enlargement} gives that size."
        )


def require_same_residual(
    weights: Weights, network: nn.Cell, config: EditingConfig, origin: ModelFile | None
) -> None:
    """`--net.residual` changes no shape, so weights would load under the wrong one and give wrong pictures."""
    if config.net.architecture.is_users or "residual" not in parameters_of(config.net.architecture.cell):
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


def _doubles_contrast(weights: Weights, network: nn.Cell, config: EditingConfig) -> bool:
    """As it does when a whole picture is added to the bicubic one."""
    restore(state_of(network), _match(weights, network, config).loaded)
    shape = (1, *job_of(config).shapes()[0])
    dark, light = (network(Tensor(np.full(shape, grey, np.float32))).asnumpy() for grey in (0.3, 0.7))
    return bool(np.median(light - dark) > 1.5 * (0.7 - 0.3))
