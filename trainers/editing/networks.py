"""The restoration network that the settings name, built in or the user's own."""

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.architectures import ARCHITECTURES
from stepcell.runtime.errors import InputError
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.vision.networks import build_named


def make_network(config: EditingConfig) -> nn.Cell:
    """The class gets those of the settings that its constructor names."""
    job = job_of(config)
    given, wanted = ((1, *shape) for shape in job.shapes())
    needs = {"in_channels": given[-3], "out_channels": wanted[-3], "scale": config.zoom}
    if config.net.name == "dncnn":
        needs["channels"] = config.colours
    network = build_named(config.net, "--net", **needs)
    if config.net.name not in ARCHITECTURES:
        # A wrong size would fail deep in the compiler, and wrong channels would be broadcast without a word.
        network.init_parameters_data()
        found = getattr(network(Tensor(np.zeros(given, np.float32))), "shape", "no single tensor")
        if found != wanted:
            raise InputError(
                f"--net.name {config.net.name}: turns {given} into {found}, not {wanted}. "
                "Check --job, --scale and --channels."
            )
    return job.wrapped(network)
