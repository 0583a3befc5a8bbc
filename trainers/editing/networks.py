"""The restoration network that the settings name, built in or the user's own."""

import inspect

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.restoration.basicvsr import BasicVSR
from stepcell.nets.restoration.fsrcnn import FSRCNN
from stepcell.nets.restoration.nafnet import NAFNet
from stepcell.nets.restoration.parts import Inpainter
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate
from stepcell.trainers.configs.editing import EditingConfig

_BUILT_IN = {"fsrcnn": FSRCNN, "rrdb": RRDB, "nafnet": NAFNet, "basicvsr": BasicVSR}


def make_network(config: EditingConfig) -> nn.Cell:
    """The class gets those of the settings that its constructor names."""
    net, inpaints = config.net, config.job == "inpaint"
    kind = _BUILT_IN.get(net.name) or locate(net.name, "--net.name")
    if not (isinstance(kind, type) and issubclass(kind, nn.Cell)):
        raise InputError(f"--net.name {net.name}: is not a subclass of mindspore.nn.Cell.")
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]
    sizes = {"width": net.width, "depth": net.depth, "levels": net.levels, "flow_width": net.flow_width}
    offered = {name: size for name, size in sizes.items() if size is not None}
    if unknown := [name for name in offered if name not in signature.parameters]:
        raise InputError(f"--net.{unknown[0]}: {net.name} has no such setting. Pass --net.{unknown[0]} null.")
    offered |= {"in_channels": config.colours + inpaints, "out_channels": config.colours}
    offered |= {"scale": config.zoom, "residual": net.residual}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        raise InputError(f"--net.name {net.name}: {error}. It can be given {', '.join(offered)}.") from None
    network = kind(**arguments)
    if net.name not in _BUILT_IN:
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
