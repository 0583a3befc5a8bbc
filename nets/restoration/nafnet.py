"""NAFNet, a U-Net without activation functions (Chen, Chu, Zhang and Sun, 2022)."""

import numpy as np
from mindspore import Parameter, Tensor, float32, nn, ops

from stepcell.nets.architectures import Architecture
from stepcell.nets.blocks import conv
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.parts import last_conv


class ChannelNorm(nn.Cell):
    """LayerNorm over the channels of each pixel of (N, C, H, W)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = Parameter(np.ones(width, np.float32))
        self.beta = Parameter(np.zeros(width, np.float32))
        self.to_float(float32)  # in float16 the variance overflows and the epsilon is lost

    def construct(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, True)
        normal = centred / ops.sqrt((centred * centred).mean(1, True) + 1e-6)
        return normal * self.gamma.reshape(1, -1, 1, 1) + self.beta.reshape(1, -1, 1, 1)


class Gate(nn.Cell):
    """The product of the two halves of the channels."""

    def __init__(self) -> None:
        super().__init__()
        self.halves = ops.Split(1, 2)

    def construct(self, x: Tensor) -> Tensor:
        first, second = self.halves(x)
        return first * second


class ChannelAttention(nn.Cell):
    """Weighs each channel by a linear function of all the channels' means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weigh = conv(width, width, 1, bias=True)

    def construct(self, x: Tensor) -> Tensor:
        n, c = x.shape[:2]
        # On CPU this is several times faster than a mean over two axes.
        return x * self.weigh(x.reshape(n * c, -1).mean(1).reshape(n, c, 1, 1))


class NAFBlock(nn.Cell):
    """A branch that mixes pixels, then one that mixes channels. Both start switched off."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 2 * width
        self.spatial = nn.SequentialCell(
            ChannelNorm(width),
            conv(width, wide, 1, bias=True),
            conv(wide, wide, 3, bias=True, group=wide),
            Gate(),
            ChannelAttention(width),
            conv(width, width, 1, bias=True),
        )
        self.pointwise = nn.SequentialCell(
            ChannelNorm(width), conv(width, wide, 1, bias=True), Gate(), conv(width, width, 1, bias=True)
        )
        self.beta = Parameter(np.zeros((1, width, 1, 1), np.float32))
        self.gamma = Parameter(np.zeros((1, width, 1, 1), np.float32))

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.beta * self.spatial(x)
        return x + self.gamma * self.pointwise(x)


def _blocks(width: int, count: int) -> nn.SequentialCell:
    return nn.SequentialCell([NAFBlock(width) for _ in range(count)])


class Level(nn.Cell):
    """One resolution of the U, and inside it all the coarser ones. The last encoder has `depth` blocks."""

    def __init__(self, width: int, levels: int, depth: int) -> None:
        super().__init__()
        self.encode = _blocks(width, depth if levels == 1 else 1)
        self.down = conv(width, 2 * width, 2, 2, bias=True)
        self.inner = _blocks(2 * width, 1) if levels == 1 else Level(2 * width, levels - 1, depth)
        self.up = nn.SequentialCell(conv(2 * width, 4 * width, 1), nn.PixelShuffle(2))
        self.decode = _blocks(width, 1)

    def construct(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return self.decode(x + self.up(self.inner(self.down(x))))


class NAFNet(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW), added to the input. The defaults are the paper's.

    Past scale 1, the correction is pixel-shuffled and added to the bicubic enlargement.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 1,
        width: int = 32,
        depth: int = 28,
        levels: int = 4,
    ) -> None:
        super().__init__()
        self.multiple, self.scale = 2**levels, scale
        self.stem = conv(in_channels, width, bias=True)
        self.body = Level(width, levels, depth)
        self.head = last_conv(width, out_channels * scale**2)
        self.bicubic = Bicubic(out_channels, scale)

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        below, right = -h % self.multiple, -w % self.multiple
        # Concatenated, because `ops.pad` has a wrong gradient in graph mode and no ONNX form.
        padded = ops.concat((x, ops.zeros((n, c, below, w), x.dtype)), 2) if below else x
        padded = ops.concat((padded, ops.zeros((n, c, h + below, right), x.dtype)), 3) if right else padded
        correction = self.head(self.body(self.stem(padded)))[:, :, :h, :w]
        if self.scale > 1:
            correction = ops.pixel_shuffle(correction, self.scale)
        return self.bicubic(x) + correction


ARCHITECTURE = Architecture(cell=NAFNet)
