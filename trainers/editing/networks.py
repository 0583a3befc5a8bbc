"""The restoration network that the settings name, built in or the user's own."""

from mindspore import nn

from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.editing.jobs import job_of
from stepcell.trainers.vision.networks import build_named, require_output


def make_network(config: EditingConfig) -> nn.Cell:
    """The class gets those of the settings that its constructor names."""
    job = job_of(config)
    given, wanted = ((1, *shape) for shape in job.shapes())
    needs = {"in_channels": given[-3], "out_channels": wanted[-3], "scale": config.enlargement}
    if not config.net.architecture.is_users:  # A user's class may call its width so.
        needs["channels"] = config.colours
    network = build_named(config.net, "--net", **needs)
    if config.net.architecture.is_users:
        require_output(
            network, given, wanted, f"--net.name {config.net.name}", "Check --job, --scale and --channels."
        )
    return job.wrapped(network)
