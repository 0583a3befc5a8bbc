"""The denoising network that the settings name, built in or the user's own."""

from mindspore import nn

from stepcell.runtime.errors import InputError
from stepcell.trainers.denoising.config import DenoiserConfig, DenoisingConfig
from stepcell.trainers.vision.networks import build_named, constructor_of, parameters_of, require_output

_ARGUMENTS = ("depth", "width", "levels", "residual", "batch_norm", "first_bias")
"""The settings that a constructor may name."""


def make_network(config: DenoisingConfig) -> nn.Cell:
    """A user's class gets the count of channels, and the settings that differ from their defaults."""
    channels, net = config.channels, config.net
    if not net.architecture.is_users:
        return build_named(net, channels=channels, in_channels=channels, out_channels=channels, scale=1)
    make, default = constructor_of(net), DenoiserConfig()
    given = {name: getattr(net, name) for name in _ARGUMENTS if getattr(net, name) != getattr(default, name)}
    if "depth" not in parameters_of(make):  # Then it is only the tiles' margin.
        given.pop("depth", None)
    if unknown := [name for name in given if name not in parameters_of(make)]:
        raise InputError(
            f"--net.{unknown[0]}: {net.name} has no such argument. Add it, or leave the flag out."
        )
    network, shape = make(channels, **given | net.options), (1, channels, config.patch, config.patch)
    require_output(
        network, shape, shape, f"--net.name {net.name}", "Return the clean image, and check --channels."
    )
    return network
