"""Face embedding networks: the model zoo's ResNets with SE and pre-BN, and InsightFace's IResNet."""

import math
from collections.abc import Sequence

import attrs
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal, Uniform, initializer

from stepcell.nets.architectures import Architecture
from stepcell.nets.blocks import conv_bn
from stepcell.nets.face.recipes import FINE_TUNING
from stepcell.nets.face.resnet_names import BLOCKS_PER_STAGE, INSIGHTFACE, MINDFACE, MODEL_ZOO
from stepcell.runtime.blocks import Channelwise, Paths, Shortcut
from stepcell.runtime.randomness import Dropout


@attrs.frozen(kw_only=True)
class Style:
    """What the layers are made of."""

    se: bool = True
    pre_bn: bool = True
    prelu: bool = False
    last_bn: bool = True
    insightface: bool = False
    """IResNet's initial weights, and its learned shift of the embedding."""

    def activation(self, channels: int) -> nn.Cell:
        return nn.PReLU(channels, 0.25) if self.prelu else nn.ReLU()

    def conv_bn(self, cin: int, cout: int, kernel: int, stride: int, act: bool = False) -> nn.SequentialCell:
        init = Normal(0.1) if self.insightface else Uniform(1 / math.sqrt(cout * kernel**2))
        return conv_bn(
            cin, cout, kernel, stride, act=self.activation(cout) if act else None, weight_init=init
        )

    def dense(self, cin: int, cout: int) -> nn.Dense:
        if self.insightface:
            return nn.Dense(cin, cout)
        return nn.Dense(cin, cout, weight_init=Normal(1 / math.sqrt(3 * cout)), bias_init="zeros")


class SqueezeExcite(nn.Cell):
    """Scales each channel of (N, C, H, W) by a gate that sees the means of all channels."""

    def __init__(self, channels: int, style: Style) -> None:
        super().__init__()
        hidden = max(channels // 16, 1)
        self.gate = nn.SequentialCell(
            [
                style.dense(channels, hidden),
                style.activation(hidden),
                style.dense(hidden, channels),
                nn.Sigmoid(),
            ]
        )
        self.channels = channels
        self.reshape, self.mean, self.scaled = ops.Reshape(), ops.ReduceMean(), Channelwise()

    def construct(self, x: Tensor) -> Tensor:
        # On a CPU, a mean over one axis is several times faster than over two.
        rows = self.reshape(x, (-1, x.shape[2] * x.shape[3]))
        gate = self.gate(self.reshape(self.mean(rows, 1), (-1, self.channels)))
        return self.scaled(x, self.reshape(gate, (-1, self.channels, 1, 1)))


class Block(Shortcut):
    """[BN], conv-BN-activation, conv-BN with the stride, [SE], plus the shortcut. No activation follows."""

    def __init__(self, cin: int, cout: int, stride: int, style: Style) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(cin) if style.pre_bn else None
        self.branch = nn.SequentialCell(
            [style.conv_bn(cin, cout, 3, 1, act=True), style.conv_bn(cout, cout, 3, stride)]
        )
        self.se = SqueezeExcite(cout, style) if style.se else None
        self.shortcut = style.conv_bn(cin, cout, 1, stride) if stride != 1 else None
        if not style.insightface:
            gamma = self.branch[1][1].gamma
            gamma.set_data(initializer("zeros", gamma.shape, gamma.dtype))

    def paths(self) -> Paths:
        return (self.norm, self.branch, self.se), (self.shortcut,), ()


class Head(nn.Cell):
    """(N, C, H, W) -> (N, E). The last BatchNorm stays at inference, since its statistics shape the embedding."""

    def __init__(self, channels: int, cells: int, embedding: int, dropout: float, style: Style) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels) if style.pre_bn else None
        self.dropout = Dropout(dropout)
        self.features = channels * cells
        self.dense = style.dense(self.features, embedding)
        self.out = nn.BatchNorm1d(embedding, affine=False)
        self.out.beta.requires_grad = style.insightface
        self.reshape, self.last_bn = ops.Reshape(), style.last_bn

    def construct(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x)
        x = self.dense(self.dropout(self.reshape(x, (-1, self.features))))
        return self.out(x) if self.last_bn else x


class FaceNet(nn.Cell):
    """(N, 3, H, W) from -1 to 1 -> embeddings (N, E), which are compared by their cosine.

    Args:
        depth: A key of `BLOCKS_PER_STAGE`.
        style: What the layers are made of.
        size: The input's height and width.
        width: Channels of the first stage. Each further stage has twice as many.
        embedding: E.
        dropout: The share of features dropped before the dense layer.
    """

    is_beta = False

    def __init__(
        self,
        depth: int,
        style: Style,
        *,
        size: Sequence[int] = (112, 112),
        width: int = 64,
        embedding: int = 512,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.stem = style.conv_bn(3, width, 3, 1, act=True)
        stages = []
        channels = width
        for stage, blocks in enumerate(BLOCKS_PER_STAGE[depth]):
            cin, channels = channels, width * 2**stage
            rest = [Block(channels, channels, 1, style) for _ in range(blocks - 1)]
            stages.append(nn.SequentialCell([Block(cin, channels, 2, style), *rest]))
        self.stages = nn.SequentialCell(stages)
        cells = math.prod(math.ceil(side / 2 ** len(stages)) for side in size)
        self.head = Head(channels, cells, embedding, dropout, style)

    def construct(self, x: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(x)))

    def backbone_paths(self) -> list[str]:
        """The attribute paths of the layers that both stages have: stem, branches and shortcuts."""
        blocks = [path for path, cell in self.cells_and_names() if isinstance(cell, Block)]
        return ["stem", *(f"{block}.{part}" for block in blocks for part in ("branch", "shortcut"))]


def build(
    name: str,
    stage: str,
    size: Sequence[int],
    width: int,
    embedding: int,
    dropout: float,
    se: bool | None = None,
    pre_bn: bool | None = None,
    prelu: bool | None = None,
    last_bn: bool = True,
) -> FaceNet:
    """`r50` or `ir50`. The name and the stage choose the style, where the settings leave it open."""
    iresnet, base = name.startswith("ir"), stage == "base"
    style = Style(
        se=base and not iresnet if se is None else se,
        pre_bn=base if pre_bn is None else pre_bn,
        prelu=iresnet if prelu is None else prelu,
        last_bn=last_bn,
        insightface=iresnet,
    )
    network = FaceNet(
        int(name.lstrip("ir")), style, size=size, width=width, embedding=embedding, dropout=dropout
    )
    network.is_beta = not base
    return network


ARCHITECTURE = Architecture(
    cell=FaceNet, build=build, published=(INSIGHTFACE,), ports=(MODEL_ZOO, MINDFACE), fine_tuning=FINE_TUNING
)
