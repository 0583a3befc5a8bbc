"""The denoising network that the settings name, built in or the user's own."""

from typing import Any

import attrs
from mindspore import nn

from stepcell.nets.architectures import ARCHITECTURES
from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate
from stepcell.trainers.denoising.config import DenoiserConfig, DenoisingConfig
from stepcell.trainers.vision.networks import build_named, parameters_of

_ARGUMENTS = ("depth", "width", "levels", "residual", "batch_norm", "first_bias")
"""The settings that a constructor may name."""


def make_network(config: DenoisingConfig) -> nn.Cell:
    """A user's class gets the count of channels, and the settings that differ from their defaults."""
    channels, net = config.channels, config.net
    if net.name in ARCHITECTURES:
        return build_named(net, channels=channels, in_channels=channels, out_channels=channels, scale=1)
    make, default = locate(net.name, "--net.name"), DenoiserConfig()
    given = {name: getattr(net, name) for name in _ARGUMENTS if getattr(net, name) != getattr(default, name)}
    if "depth" not in parameters_of(make):  # Then it is only the tiles' margin.
        given.pop("depth", None)
    if unknown := [name for name in given if name not in parameters_of(make)]:
        raise InputError(
            f"--net.{unknown[0]}: {net.name} has no such argument. Add it, or leave the flag out."
        )
    return make(channels, **given | net.options)


def as_trained(config: DenoisingConfig, stored: dict[str, Any]) -> DenoisingConfig:
    """The config without the `stored` settings, by dotted name, that never reached the user's class.

    Those of a run or a model that has no `net.reach` did not.
    """
    if "net.reach" in stored or ":" not in stored.get("net.name", ""):
        return config
    net, default = config.net, DenoiserConfig()
    unused = [name for name in _ARGUMENTS if getattr(net, name) == stored.get(f"net.{name}")]
    return attrs.evolve(config, net=attrs.evolve(net, **{name: getattr(default, name) for name in unused}))
