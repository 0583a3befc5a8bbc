"""MobileNetV3 (Howard et al. 2019), a light backbone, under timm's and torchvision's names."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mindspore import Tensor, nn
from mindspore.common.initializer import HeNormal

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes
from stepcell.nets.backbones.resnet import freeze, freeze_norm
from stepcell.nets.blocks import conv
from stepcell.runtime.blocks import Channelwise, Paths, Shortcut

STEM_WIDTH = 16
LAST_EXPANSION = 6


class Group(NamedTuple):
    """Blocks of one width. The first has the stride."""

    kernel: int
    hidden: tuple[int, ...]
    """Each block's expanded width."""
    width: int
    stride: int
    gated: bool
    hard_swish: bool


GROUPS = {
    "mobilenetv3_large": (
        Group(3, (16,), 16, 1, False, False),
        Group(3, (64, 72), 24, 2, False, False),
        Group(5, (72, 120, 120), 40, 2, True, False),
        Group(3, (240, 200, 184, 184), 80, 2, False, True),
        Group(3, (480, 672), 112, 1, True, True),
        Group(5, (672, 960, 960), 160, 2, True, True),
    ),
    "mobilenetv3_small": (
        Group(3, (16,), 16, 2, True, False),
        Group(3, (72, 88), 24, 2, False, False),
        Group(5, (96, 240, 240), 40, 2, True, True),
        Group(5, (120, 144), 48, 1, True, True),
        Group(5, (288, 576, 576), 96, 2, True, True),
    ),
}


def _layer(
    cin: int, cout: int, kernel: int, stride: int = 1, *, eps: float, act: type | None = None, group: int = 1
) -> nn.SequentialCell:
    start = HeNormal(nonlinearity="relu")
    layers = [conv(cin, cout, kernel, stride, group=group, weight_init=start), nn.BatchNorm2d(cout, eps)]
    return nn.SequentialCell([*layers, act()] if act else layers)


class Gate(nn.Cell):
    """Squeeze and excitation: each channel is scaled by a function of all channels' means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        narrow = 8 * math.ceil(channels / 32)
        self.reduce = conv(channels, narrow, 1, bias=True)
        self.restore = conv(narrow, channels, 1, bias=True)
        self.relu, self.squash, self.scaled = nn.ReLU(), nn.HSigmoid(), Channelwise()

    def construct(self, x: Tensor) -> Tensor:
        n, c = x.shape[:2]
        means = x.reshape(n * c, -1).mean(1).reshape(n, c, 1, 1)  # several times faster than two axes
        return self.scaled(x, self.squash(self.restore(self.relu(self.reduce(means)))))


class InvertedResidual(Shortcut):
    """Widens, filters each channel on its own, and narrows again without an activation."""

    def __init__(self, cin: int, hidden: int, stride: int, group: Group, eps: float) -> None:
        super().__init__()
        act = nn.HSwish if group.hard_swish else nn.ReLU
        self.expand = _layer(cin, hidden, 1, eps=eps, act=act) if hidden != cin else None
        self.depthwise = _layer(hidden, hidden, group.kernel, stride, eps=eps, act=act, group=hidden)
        self.gate = Gate(hidden) if group.gated else None
        self.project = _layer(hidden, group.width, 1, eps=eps)
        self.skips = stride == 1 and cin == group.width

    def paths(self) -> Paths:
        return (self.expand, self.depthwise, self.gate, self.project), () if self.skips else None, ()


class MobileNetV3(nn.Cell):
    """(N, 3, H, W) -> the last features of each of `strides`, with `channels`.

    Args:
        name: mobilenetv3_large or mobilenetv3_small.
        stages: Build only the first few of the strides 4, 8, 16 and 32.
        frozen_norm: BatchNorm always uses its stored statistics, and its scale and shift do not train.
        frozen_stages: How many parts, of the stem and the stages in order, do not train at all.
        eps: BatchNorm's. timm's weights were trained with 1e-5, and torchvision's with 1e-3.
    """

    def __init__(
        self,
        name: str = "mobilenetv3_large",
        *,
        stages: int = 4,
        frozen_norm: bool = False,
        frozen_stages: int = 0,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.groups = GROUPS[name]
        self.strides = tuple(4 * 2**i for i in range(stages))
        self.stem = _layer(3, STEM_WIDTH, 3, 2, eps=eps, act=nn.HSwish)
        layers: dict[int, list[nn.Cell]] = {stride: [] for stride in self.strides}
        widths, cin, stride = {}, STEM_WIDTH, 2
        for group in self.groups:
            if (stride := stride * group.stride) > self.strides[-1]:
                break
            for i, hidden in enumerate(group.hidden):
                block = InvertedResidual(cin, hidden, 1 if i else group.stride, group, eps)
                layers[max(stride, 4)].append(block)
                cin = widths[max(stride, 4)] = group.width
        if 32 in layers:
            widths[32] = LAST_EXPANSION * cin
            layers[32].append(_layer(cin, widths[32], 1, eps=eps, act=nn.HSwish))
        self.channels = tuple(widths.values())
        self.stages = nn.CellList([nn.SequentialCell(blocks) for blocks in layers.values()])
        if frozen_norm:
            freeze_norm(self)
        for part in [self.stem, *self.stages][:frozen_stages]:
            freeze(part)

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(x)
        outputs: tuple[Tensor, ...] = ()
        for stage in self.stages:
            x = stage(x)
            outputs += (x,)
        return outputs


def _name(layer_name: Callable[..., str], path: str, network: MobileNetV3) -> str:
    """`layer_name` gets the network, a block's number from the stem's 0, the block, and the path within it."""
    layer, _, leaf = path.rpartition(".")
    if not (match := re.fullmatch(r"stages\.(\d)\.(\d+)\.(.+)", layer)):
        return f"{layer_name(network, 0, network.stem, layer.removeprefix('stem.'))}.{leaf}"
    stage, place = int(match[1]), int(match[2])
    number = 1 + place + sum(len(network.stages[i]) for i in range(stage))
    return f"{layer_name(network, number, network.stages[stage][place], match[3])}.{leaf}"


def _timm_layer(network: MobileNetV3, number: int, block: Any, layer: str) -> str:
    if not isinstance(block, InvertedResidual):
        last = f"blocks.{len(network.groups)}.0"
        return ((f"{last}.conv", f"{last}.bn1") if number else ("conv_stem", "bn1"))[int(layer)]
    places = [f"blocks.{g}.{i}" for g, group in enumerate(network.groups) for i in range(len(group.hidden))]
    names = {"gate.reduce": "se.conv_reduce", "gate.restore": "se.conv_expand"}
    convolutions = {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl"}
    if block.expand is None:
        convolutions = {"depthwise": "conv_dw", "project": "conv_pw"}
    for i, (ours, theirs) in enumerate(convolutions.items(), 1):
        names |= {f"{ours}.0": theirs, f"{ours}.1": f"bn{i}"}
    return f"{places[number - 1]}.{names[layer]}"


def _torchvision_layer(network: MobileNetV3, number: int, block: Any, layer: str) -> str:
    if not isinstance(block, InvertedResidual):
        return f"features.{number}.{layer}"
    parts = [part for part in ("expand", "depthwise", "gate", "project") if getattr(block, part) is not None]
    part, inner = layer.split(".")
    inner = {"reduce": "fc1", "restore": "fc2"}.get(inner, inner)
    return f"features.{number}.block.{parts.index(part)}.{inner}"


def _settings(shapes: Shapes, gate: str, eps: float) -> Settings:
    """The fourth block's gate tells the two sizes apart, and both from EfficientNet and other widths."""
    name = {(24, 72): "mobilenetv3_large", (24, 96): "mobilenetv3_small"}[shapes[gate][0], shapes[gate][1]]
    return {"backbone.name": name, "backbone.options": {"eps": eps}}


_TIMM_GATE, _TORCHVISION_GATE = "blocks.2.0.se.conv_reduce.weight", "features.4.block.2.fc1.weight"

ARCHITECTURE = Architecture(
    cell=MobileNetV3,
    published=[
        Published(
            title="a MobileNetV3 backbone (timm)",
            landmarks=(_TIMM_GATE, "conv_stem.weight"),
            detect=partial(_settings, gate=_TIMM_GATE, eps=1e-5),
            name=partial(_name, _timm_layer),
        ),
        Published(
            title="a MobileNetV3 backbone (torchvision)",
            landmarks=(_TORCHVISION_GATE, "features.0.0.weight"),
            detect=partial(_settings, gate=_TORCHVISION_GATE, eps=1e-3),
            name=partial(_name, _torchvision_layer),
        ),
    ],
    pretrained=lambda settings: (
        f"timm/{settings.name}_100.{'ra' if 'large' in settings.name else 'lamb'}_in1k"
    ),
)
