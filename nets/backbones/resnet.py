"""ResNet backbones (He et al. 2016) as torchvision and timm build them, so that their weights fit."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn
from mindspore.common.initializer import HeNormal, initializer

from stepcell.nets.architectures import Architecture, Arrays, Published, Settings, Shapes, by_rules, count
from stepcell.nets.blocks import conv_bn
from stepcell.runtime.blocks import Paths, Shortcut

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# A new residual branch starts small, so that a deep backbone trains from scratch even with frozen BatchNorm.
BRANCH_GAIN = 0.25


def he_conv_bn(cin: int, cout: int, kernel: int = 3, stride: int = 1, **options: Any) -> nn.SequentialCell:
    """`conv_bn`, with weights that keep the variance through a ReLU."""
    return conv_bn(cin, cout, kernel, stride, weight_init=HeNormal(nonlinearity="relu"), **options)


class Residual(Shortcut):
    """ReLU(branch(x) + shortcut(x)), where `branch` is a list of conv-BN runs."""

    def __init__(self, branch: list[nn.SequentialCell], cin: int, cout: int, stride: int = 1) -> None:
        super().__init__()
        gamma = branch[-1][-1].gamma
        gamma.set_data(initializer(BRANCH_GAIN, gamma.shape, gamma.dtype))
        self.branch = nn.SequentialCell(branch)
        self.shortcut = he_conv_bn(cin, cout, 1, stride) if stride != 1 or cin != cout else None
        self.relu = nn.ReLU()

    def paths(self) -> Paths:
        return (self.branch,), (self.shortcut,), (self.relu,)


def basic_block(cin: int, width: int, stride: int = 1) -> Residual:
    """Two 3x3 convolutions, giving `width` channels."""
    branch = [he_conv_bn(cin, width, 3, stride, act=nn.ReLU()), he_conv_bn(width, width, 3)]
    return Residual(branch, cin, width, stride)


def bottleneck(cin: int, width: int, stride: int = 1, early: bool = False) -> Residual:
    """1x1, 3x3 (which strides, unless the first does `early`) and 1x1 convolutions, giving `4 * width` channels."""
    branch = [
        he_conv_bn(cin, width, 1, stride if early else 1, act=nn.ReLU()),
        he_conv_bn(width, width, 3, 1 if early else stride, act=nn.ReLU()),
        he_conv_bn(width, 4 * width, 1),
    ]
    return Residual(branch, cin, 4 * width, stride)


def stem_pool(device: str) -> nn.Cell:
    """3x3 max pooling of stride 2 after a ReLU, padded by a pixel all round: "same" is one pixel off."""
    if device == "CPU":
        return nn.MaxPool2d(3, 2, pad_mode="pad", padding=1)
    # That runs as MaxPool3DWithArgmax, which Ascend may leave to its AI CPU. A zero never beats a ReLU's output.
    return nn.SequentialCell([nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), nn.MaxPool2d(3, 2)])


class ResNet(nn.Cell):
    """(N, 3, H, W) -> the output of each stage, at `strides` and with `channels`.

    Args:
        depth: 18, 34, 50, 101 or 152.
        width: Channels of the stem. Published weights have 64.
        stages: Build only the first few stages.
        frozen_norm: BatchNorm always uses its stored statistics, and its scale and shift do not train.
        frozen_stages: How many parts, of the stem and the stages in order, do not train at all.
        form: The model zoo's two pool a pixel further right and down, and `zoo_v1` strides in a block's first layer.
    """

    def __init__(
        self,
        depth: int = 50,
        width: int = 64,
        *,
        stages: int = 4,
        frozen_norm: bool = False,
        frozen_stages: int = 0,
        form: str = "torchvision",
    ) -> None:
        super().__init__()
        block: Callable[..., Residual]
        block, expansion = (
            (basic_block, 1) if depth < 50 else (partial(bottleneck, early=form == "zoo_v1"), 4)
        )
        self.channels = tuple(expansion * width * 2**i for i in range(stages))
        self.strides = tuple(4 * 2**i for i in range(stages))
        self.stem = he_conv_bn(3, width, 7, 2, act=nn.ReLU())
        self.pool = (
            stem_pool(ms.get_context("device_target"))
            if form == "torchvision"
            else nn.MaxPool2d(3, 2, "same")
        )
        layers = []
        for i, cin in enumerate((width, *self.channels[:-1])):
            first = block(cin, width * 2**i, 2 if i else 1)
            rest = [block(self.channels[i], width * 2**i) for _ in range(BLOCKS_PER_STAGE[depth][i] - 1)]
            layers.append(nn.SequentialCell([first, *rest]))
        self.stages = nn.CellList(layers)
        if frozen_norm:
            freeze_norm(self)
        for part in [self.stem, *layers][:frozen_stages]:
            freeze(part)

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.pool(self.stem(x))
        outputs: tuple[Tensor, ...] = ()
        for stage in self.stages:
            x = stage(x)
            outputs += (x,)
        return outputs


def freeze_norm(network: nn.Cell) -> None:
    """Make each BatchNorm in `network` a fixed affine map, in training too."""
    for _, cell in network.cells_and_names():
        if isinstance(cell, nn.BatchNorm2d):
            cell.use_batch_statistics = False
            cell.gamma.requires_grad = cell.beta.requires_grad = False


def freeze(network: nn.Cell) -> None:
    """Keep all weights and statistics of `network` as they are."""
    freeze_norm(network)
    for parameter in network.get_parameters():
        parameter.requires_grad = False


# One pattern for timm, torchvision, mindcv and the MindSpore model zoo.
_FOREIGN_NAME = re.compile(
    r"(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?:(?P<kind>conv|bn)(?P<run>\d)d?|(?:downsample|down_sample|down_sample_layer)\.(?P<part>[01])"
    r"|(?P<shortcut>conv|bn)_down_sample)\.(?P<leaf>\w+)"
)
_NORM_LEAVES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_KINDS = ("conv", "bn")

torchvision_name = by_rules(
    {
        r"stem\.(\d)": lambda part: f"{_KINDS[part]}1",
        r"stages\.(\d)\.(\d+)\.branch\.(\d)\.(\d)": lambda s, b, run, part: (
            f"layer{s + 1}.{b}.{_KINDS[part]}{run + 1}"
        ),
        r"stages\.(\d)\.(\d+)\.shortcut": lambda stage, block: f"layer{stage + 1}.{block}.downsample",
    }
)


def backbone_path(name: str) -> str | None:
    """The attribute path in `ResNet` for another library's name, or None for what is no part of a backbone."""
    match = _FOREIGN_NAME.fullmatch(name)
    if not match or name.endswith("num_batches_tracked"):
        return None
    is_norm = "bn" in (match["kind"], match["shortcut"]) or match["part"] == "1"
    leaf = f"1.{_NORM_LEAVES.get(match['leaf'], match['leaf'])}" if is_norm else f"0.{match['leaf']}"
    if match["stage"] is None:
        return f"stem.{leaf}" if match["run"] == "1" else None
    run = f"branch.{int(match['run']) - 1}" if match["run"] else "shortcut"
    return f"stages.{int(match['stage']) - 1}.{match['block']}.{run}.{leaf}"


def resnet_settings(shapes: Shapes, prefix: str = "") -> Settings:
    """The depth and width of the ResNet that a file holds under `prefix`, in torchvision's names."""
    blocks = tuple(count(shapes, rf"{re.escape(prefix)}layer{stage}\.(\d+)\.") for stage in range(1, 5))
    narrowed = f"{prefix}layer1.0.conv3.weight" in shapes
    # A backbone may have been saved without its last stages.
    fitting = [
        depth
        for depth, known in BLOCKS_PER_STAGE.items()
        if (depth >= 50) == narrowed
        and all(found in (0, due) for found, due in zip(blocks, known, strict=True))
    ]
    width, *kernel = shapes[f"{prefix}conv1.weight"]
    if kernel != [3, 7, 7]:
        raise ValueError("another network's stem, such as HRNet's")
    return {"backbone.depth": fitting[0], "backbone.width": width}


def _in_torchvision_names(arrays: Arrays, network: nn.Cell) -> Arrays:
    leaves = {ours: theirs for theirs, ours in _NORM_LEAVES.items()}
    renamed = {}
    for name, array in arrays.items():
        layer, _, leaf = (backbone_path(name) or "").rpartition(".")
        renamed[torchvision_name(f"{layer}.{leaves.get(leaf, leaf)}", network) or name] = array
    return renamed


def _name_on_hub(settings: Any) -> str:
    if settings.width != 64:
        raise ValueError(f"width {settings.width}: ImageNet weights exist only for width 64")
    return f"timm/resnet{settings.depth}.a1_in1k"


ARCHITECTURE = Architecture(
    cell=ResNet,
    published=[
        Published(
            title="a ResNet backbone",
            landmarks=("layer1.0.conv1.weight", "layer1.0.conv2.weight", "conv1.weight"),
            detect=resnet_settings,
            name=torchvision_name,
            imported=_in_torchvision_names,
        )
    ],
    pretrained=_name_on_hub,
)
