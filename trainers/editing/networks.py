"""The restoration network that the settings name, built in or the user's own."""

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.architectures import ARCHITECTURES
from stepcell.nets.restoration.parts import Inpainter
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.editing import EditingConfig
from stepcell.trainers.networks import build_named


def make_network(config: EditingConfig) -> nn.Cell:
    """The class gets those of the settings that its constructor names."""
    colours, inpaints = config.colours, config.job == "inpaint"
    network = build_named(config.net, in_channels=colours + inpaints, out_channels=colours, scale=config.zoom)
    if config.net.name not in ARCHITECTURES:
        _check_output(network, config)
    return Inpainter(network) if inpaints else network


def _check_output(network: nn.Cell, config: EditingConfig) -> None:
    """A wrong size would fail deep in the compiler, and wrong channels would be broadcast without a word."""
    batch = (1, config.frames) if config.job == "video" else (1,)
    given = (*batch, config.colours + (config.job == "inpaint"), config.patch, config.patch)
    wanted = (*batch, config.colours, config.patch * config.zoom, config.patch * config.zoom)
    network.init_parameters_data()
    found = getattr(network(Tensor(np.zeros(given, np.float32))), "shape", "no single tensor")
    if found != wanted:
        raise InputError(
            f"--net.name {config.net.name}: turns {given} into {found}, not {wanted}. "
            "Check --job, --scale and --channels."
        )
