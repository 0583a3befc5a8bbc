"""ESRGAN's generator, of residual-in-residual dense blocks (Wang et al., 2018)."""

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture
from stepcell.nets.restoration.enlarge import Bicubic, Nearest, enlargement_steps
from stepcell.nets.restoration.parts import he_conv, last_conv


class DenseBlock(nn.Cell):
    """Five convolutions, each of which sees the input and all earlier outputs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        growth = max(1, width // 2)
        self.grow = nn.CellList(
            [
                nn.SequentialCell([he_conv(width + i * growth, growth, gain=0.1), nn.LeakyReLU(0.2)])
                for i in range(4)
            ]
        )
        self.merge = he_conv(width + 4 * growth, width, gain=0.1)

    def construct(self, x: Tensor) -> Tensor:
        seen = x
        for layer in self.grow:
            seen = ops.concat((seen, layer(seen)), 1)
        return x + 0.2 * self.merge(seen)


class NestedBlock(nn.Cell):
    """Three dense blocks with a skip around them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.SequentialCell([DenseBlock(width) for _ in range(3)])

    def construct(self, x: Tensor) -> Tensor:
        return x + 0.2 * self.body(x)


class RRDB(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW). The defaults are the paper's.

    With `residual`, it sees a centred input and its output is added to the bicubic enlargement.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 64,
        depth: int = 23,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.stem = he_conv(in_channels, width)
        # Every block multiplies its input by about 1.2 at the start; the gain takes that out again.
        self.body = nn.SequentialCell(
            [*(NestedBlock(width) for _ in range(depth)), he_conv(width, width, gain=0.5 / 1.2**depth)]
        )
        head: list[nn.Cell] = []
        for step in enlargement_steps(scale):
            head += [Nearest(step), he_conv(width, width), nn.LeakyReLU(0.2)]
        self.head = nn.SequentialCell(
            [*head, he_conv(width, width), nn.LeakyReLU(0.2), last_conv(width, out_channels)]
        )
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, x: Tensor) -> Tensor:
        features = self.stem(x if self.bicubic is None else x - 0.5)
        out = self.head(features + self.body(features))
        return out if self.bicubic is None else out + self.bicubic(x)


ARCHITECTURE = Architecture(cell=RRDB)
