"""The heat-map network that the settings name, built in or the user's own, and the weights that it starts from."""

import logging
import re
from collections.abc import Sequence
from functools import partial

import attrs
from mindspore import nn

from stepcell.datasets.pose.geometry import map_size
from stepcell.nets.pose import pose_resnet
from stepcell.runtime.errors import listed
from stepcell.runtime.state import Weights, state_of
from stepcell.trainers.pose.config import PoseConfig
from stepcell.trainers.vision.backbones import build_backbone, pretrained_weights
from stepcell.trainers.vision.networks import build_named, is_backbone, require_output

log = logging.getLogger(__name__)

HEAD = ("maps.weight", "maps.bias")
"""The tensors with a row for each joint."""
_ADVICE = (
    "A network takes `joints` and gives a map for each at a quarter of the size. A backbone reports `strides` and "
    "`channels`, and its last stride is 4, 8, 16, ... and divides --input_size."
)


def make_network(config: PoseConfig, joints: int) -> nn.Cell:
    """The class gets those of the settings that its constructor names. A backbone gets PoseResNet's head."""
    net = config.net
    width = {"width": net.width} if net.width else {}  # A backbone need not take it, since its head does.
    backbone = partial(build_backbone, config.backbone, net.stages)
    network = built = build_named(
        net, "--net", joints=joints, build_backbone=backbone, target_sigma=config.sigma, **width
    )
    if is_backbone(built):
        own = attrs.evolve(config.backbone, name=net.name, options=net.options)
        built.pretrained_weights = partial(pretrained_weights, own)
        network = pose_resnet.build(lambda: built, joints, **width)
    for flag, group in (("--net", net), ("--backbone", config.backbone)):
        if group.architecture.is_users and (group is net or isinstance(network, pose_resnet.PoseResNet)):
            shapes = (1, 3, *config.input_size), (1, joints, *map_size(config.input_size))
            require_output(network, *shapes, f"{flag}.name {group.name}", _ADVICE)
    return network


def with_new_joints(
    weights: Weights, network: nn.Cell, known: Sequence[str], joints: Sequence[str]
) -> Weights:
    """`weights` for the joints `known`, with their rows moved to the places of the same names among `joints`."""
    old, new = ([re.sub(r"[\W_]", "", name).casefold() for name in names] for names in (known, joints))
    if old == new or (len(old) == len(new) and "joint1" in (old[0], new[0])):  # Unnamed joints go by place.
        return weights
    state = state_of(network)
    if not (head := [path for path in HEAD if path in weights and path in state]):
        log.warning(
            "A new skeleton, but the last layer is not called `maps`: joints are not matched by name."
        )
        return weights
    rows = {row: old.index(name) for row, name in enumerate(new) if name in old}
    adapted = dict(weights)
    for path in head:
        adapted[path] = state[path].asnumpy().copy()
        if adapted[path].shape[1:] != weights[path].shape[1:]:
            rows = {}
        if rows:
            adapted[path][list(rows)] = weights[path][list(rows.values())]
    fresh = [name for row, name in enumerate(joints) if row not in rows]
    kept = f"{len(rows)} of its {len(joints)} joints keep their output weights"
    log.info("A new skeleton: %s%s.", kept, f", but not {listed(fresh)}" if fresh else "")
    return adapted
