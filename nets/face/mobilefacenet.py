"""MobileFaceNet, a face network of a million parameters (Chen, Liu, Gao and Han, 2018)."""

import math
from collections.abc import Sequence

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules
from stepcell.nets.blocks import conv_bn
from stepcell.nets.face.recipes import FINE_TUNING, PUBLISHED
from stepcell.runtime.blocks import Paths, Shortcut

# Expansion, channels as a multiple of the width, blocks, and the first block's stride.
STAGES = ((2, 1, 5, 2), (4, 2, 1, 2), (2, 2, 6, 1), (4, 2, 1, 2), (2, 2, 2, 1))
STRIDE = 16


def _activated(cin: int, cout: int, kernel: int, stride: int = 1, group: int = 1) -> nn.SequentialCell:
    return conv_bn(cin, cout, kernel, stride, act=nn.PReLU(cout, 0.25), group=group)


class InvertedResidual(Shortcut):
    """A wider 1x1, a depthwise 3x3 and a linear 1x1, plus the input where the shape stays."""

    def __init__(self, cin: int, cout: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = cin * expansion
        self.branch = nn.SequentialCell(
            [_activated(cin, wide, 1), _activated(wide, wide, 3, stride, wide), conv_bn(wide, cout, 1)]
        )
        self.residual = stride == 1 and cin == cout

    def paths(self) -> Paths:
        return (self.branch,), () if self.residual else None, ()


class MobileFaceNet(nn.Cell):
    """(N, 3, H, W) from -1 to 1 -> embeddings (N, E). The defaults are those of the published weights.

    In place of average pooling, a depthwise convolution as large as the last feature map weighs each position.
    """

    def __init__(self, size: Sequence[int] = (112, 96), width: int = 64, embedding: int = 128) -> None:
        super().__init__()
        self.stem = nn.SequentialCell([_activated(3, width, 3, 2), _activated(width, width, 3, 1, width)])
        blocks, channels, wide = [], width, 8 * width
        for expansion, multiple, count, stride in STAGES:
            for step in (stride, *[1] * (count - 1)):
                blocks.append(InvertedResidual(channels, multiple * width, step, expansion))
                channels = multiple * width
        self.blocks = nn.SequentialCell(blocks)
        cells = tuple(math.ceil(side / STRIDE) for side in size)
        pooling = [nn.Conv2d(wide, wide, cells, pad_mode="valid", group=wide), nn.BatchNorm2d(wide)]
        self.head = nn.SequentialCell(
            [_activated(channels, wide, 1), nn.SequentialCell(pooling), conv_bn(wide, embedding, 1)]
        )
        self.embedding = embedding
        self.reshape = ops.Reshape()

    def construct(self, x: Tensor) -> Tensor:
        return self.reshape(self.head(self.blocks(self.stem(x))), (-1, self.embedding))


def _settings(shapes: Shapes) -> Settings:
    _, _, rows, columns = shapes["linear7.conv.weight"]
    return {
        "net.width": shapes["conv1.conv.weight"][0],
        "net.embedding": shapes["linear1.conv.weight"][0],
        "input_size": [STRIDE * rows, STRIDE * columns],
    }


_LAYERS = ("conv", "bn", "prelu")
_XIAO = Published(
    title="MobileFaceNet",
    wrapper="net_state_dict",
    landmarks=(
        "linear7.conv.weight",
        "dw_conv1.conv.weight",
        "blocks.0.conv.0.weight",
        "linear1.conv.weight",
    ),
    detect=_settings,
    name=by_rules(
        {
            r"stem\.(\d)\.(\d)": lambda part, layer: f"{('conv1', 'dw_conv1')[part]}.{_LAYERS[layer]}",
            r"blocks\.(\d+)\.branch\.(\d)\.(\d)": lambda block, part, layer: (
                f"blocks.{block}.conv.{3 * part + layer}"
            ),
            r"head\.(\d)\.(\d)": lambda part, layer: (
                f"{('conv2', 'linear7', 'linear1')[part]}.{_LAYERS[layer]}"
            ),
        }
    ),
    defaults={**PUBLISHED, "input_std": 128.0},
)

ARCHITECTURE = Architecture(cell=MobileFaceNet, published=(_XIAO,), fine_tuning=FINE_TUNING)
