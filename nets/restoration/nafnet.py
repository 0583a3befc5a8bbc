"""NAFNet, a U-Net without activation functions (Chen, Chu, Zhang and Sun, 2022)."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, float32, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.blocks import conv
from stepcell.nets.restoration.enlarge import Bicubic, cropped
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging, last_conv
from stepcell.runtime.blocks import (
    Channelwise,
    Fusable,
    Kernel,
    ScaledBranches,
    Shape,
    first_shape,
    layer_norm_kernel,
)
from stepcell.runtime.errors import InputError
from stepcell.runtime.internals import is_wrapped

EPSILON = 1e-6


class ChannelNorm(Fusable):
    """LayerNorm over the channels of each pixel of (N, C, H, W)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = Parameter(np.ones(width, np.float32))
        self.beta = Parameter(np.zeros(width, np.float32))
        self.affine = Channelwise()
        self.to_float(float32)  # in float16 the variance overflows and the epsilon is lost

    def construct(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, True)
        normal = centred / ops.sqrt((centred * centred).mean(1, True) + EPSILON)
        return self.affine(normal, self.gamma.reshape(1, -1, 1, 1), self.beta.reshape(1, -1, 1, 1))

    def kernel(self) -> Kernel:
        return layer_norm_kernel(self.gamma.size, EPSILON, channels_last=False)

    def kernel_weights(self) -> tuple[Tensor, ...]:
        return self.gamma, self.beta


class Gate(Fusable):
    """The product of the two halves of the channels."""

    def __init__(self) -> None:
        super().__init__()
        self.halves = ops.Split(1, 2)

    def construct(self, x: Tensor) -> Tensor:
        first, second = self.halves(x)
        return first * second

    def kernel(self) -> Kernel:
        return Kernel("Gate", self.output, self.fits, gradients=1)

    @staticmethod
    def output(settings: Any, x: Shape) -> Shape:
        return x[0], x[1] // 2, *x[2:]

    @staticmethod
    def fits(settings: Any, x: Shape) -> bool:
        return len(x) == 4 and x[1] % 2 == 0


class ChannelAttention(Fusable):
    """Weighs each channel by a linear function of all the channels' means."""

    pooled = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weigh, self.scaled = conv(width, width, 1, bias=True), Channelwise()

    def construct(self, x: Tensor) -> Tensor:
        n, c = x.shape[:2]
        if not self.pooled:
            return x * self.weigh(x)
        # On CPU this is several times faster than a mean over two axes.
        return self.scaled(x, self.weigh(x.reshape(n * c, -1).mean(1).reshape(n, c, 1, 1)))

    def kernel(self) -> Kernel | None:
        weigh = self.weigh
        if not (
            self.pooled and type(weigh) is nn.Conv2d and weigh.has_bias and weigh.weight.dtype == float32
        ):
            return None
        width = weigh.bias.size
        if weigh.weight.shape != (width, width, 1, 1) or any(map(is_wrapped, self.cells())):
            return None
        return Kernel("WeighChannels", first_shape, self.fits, (width,), gradients=3)

    def kernel_weights(self) -> tuple[Tensor, ...]:
        return self.weigh.weight, self.weigh.bias

    @staticmethod
    def fits(settings: Any, x: Shape) -> bool:
        return len(x) == 4 and x[1:2] == settings


class NAFBlock(ScaledBranches):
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

    def branches(self) -> tuple[tuple[nn.Cell, Tensor], ...]:
        return (self.spatial, self.beta), (self.pointwise, self.gamma)


def _blocks(width: int, count: int) -> nn.SequentialCell:
    return nn.SequentialCell([NAFBlock(width) for _ in range(count)])


class Level(nn.Cell):
    """One resolution of the U, and inside it all the coarser ones. `blocks` is as for `NAFNet`."""

    def __init__(self, width: int, levels: int, depth: int, blocks: Sequence[int] | None = None) -> None:
        super().__init__()
        first, *inner, last = blocks or [*[1] * (levels - 1), depth, *[1] * (levels + 1)]
        self.encode = _blocks(width, first)
        self.down = conv(width, 2 * width, 2, 2, bias=True)
        self.inner = (
            _blocks(2 * width, inner[0]) if levels == 1 else Level(2 * width, levels - 1, depth, inner)
        )
        self.up = nn.SequentialCell(conv(2 * width, 4 * width, 1), nn.PixelShuffle(2))
        self.decode = _blocks(width, last)

    def construct(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return self.decode(x + self.up(self.inner(self.down(x))))


class NAFNet(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW), added to the input. The defaults are the paper's.

    Past scale 1, the correction is pixel-shuffled and added to the bicubic enlargement. The last encoder
    has `depth` blocks and every other stage one, unless `blocks` lists them all along the U: the encoders', the
    middle's and the decoders'. Unless `pooled`, attention weighs by each pixel's own values, as MindEditing's does
    on Ascend.
    """

    receptive_field = None

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 1,
        width: int = 32,
        depth: int = 28,
        levels: int = 4,
        blocks: Sequence[int] | None = None,
        pooled: bool = True,
    ) -> None:
        super().__init__()
        if blocks and len(blocks) != 2 * levels + 1:
            raise InputError(
                f"NAFNet with {levels} levels needs {2 * levels + 1} counts of blocks: {blocks}."
            )
        self.size_multiple, self.scale = 2**levels, scale
        self.stem = conv(in_channels, width, bias=True)
        self.body = Level(width, levels, depth, blocks)
        self.head = last_conv(width, out_channels * scale**2)
        self.bicubic = Bicubic(out_channels, scale)
        for _, cell in self.cells_and_names():
            if isinstance(cell, ChannelAttention):
                cell.pooled = pooled

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        below, right = -h % self.size_multiple, -w % self.size_multiple
        # Concatenated, because `ops.pad` has a wrong gradient in graph mode.
        padded = ops.concat((x, ops.zeros((n, c, below, w), x.dtype)), 2) if below else x
        padded = ops.concat((padded, ops.zeros((n, c, h + below, right), x.dtype)), 3) if right else padded
        correction = cropped(self.head(self.body(self.stem(padded))), h, w)
        if self.scale > 1:
            correction = ops.pixel_shuffle(correction, self.scale)
        return self.bicubic(x) + correction


def _settings(shapes: Shapes) -> Settings:
    width, channels, _, _ = shapes["intro.weight"]
    if shapes["ending.weight"][0] != channels:
        raise ValueError("the authors' network keeps the size")
    levels = count(shapes, r"downs\.(\d+)")
    stages = [
        *(f"encoders.{n}" for n in range(levels)),
        "middle_blks",
        *(f"decoders.{n}" for n in range(levels)),
    ]
    blocks = [count(shapes, rf"{stage}\.(\d+)") for stage in stages]
    return {
        **enlarging(channels, 1),
        "net.width": width,
        "net.levels": levels,
        "net.options": {"blocks": blocks},
    }


_IN_BLOCK = by_rules(
    {
        r"(spatial|pointwise)\.0\.(gamma|beta)": lambda branch, role: (
            f"norm{1 if branch == 'spatial' else 2}.{'weight' if role == 'gamma' else 'bias'}"
        ),
        r"spatial\.([12])": r"conv\1",
        r"spatial\.4\.weigh": "sca.1",
        r"spatial\.5": "conv3",
        r"pointwise\.1": "conv4",
        r"pointwise\.3": "conv5",
    }
)


def _name(path: str, network: NAFNet) -> str | None:
    """The authors' encoders count from the finest level, and their decoders from the coarsest."""
    level = path.count(".inner")
    rising = network.size_multiple.bit_length() - 2 - level
    rules = {
        "stem": "intro",
        "head": "ending",
        r"body(\.inner)*\.encode": f"encoders.{level}",
        r"body(\.inner)*\.down": f"downs.{level}",
        r"body(\.inner)*\.up": f"ups.{rising}",
        r"body(\.inner)*\.decode": f"decoders.{rising}",
        r"body(\.inner)+": "middle_blks",
    }
    path = re.sub(r"(spatial|pointwise)\..*", lambda layer: str(_IN_BLOCK(layer[0], network)), path)
    return by_rules(rules)(path, network)


_AUTHORS = Published(
    title="NAFNet",
    wrapper="params",
    landmarks=("intro.weight", "ending.weight", "downs.0.weight", "ups.0.0.weight"),
    detect=lambda shapes: {
        **(found := _settings(shapes)),
        "net.options": {**found["net.options"], "pooled": True},
    },
    name=_name,
)
_MINDEDITING = Published(
    title="NAFNet (MindEditing)",
    landmarks=(*_AUTHORS.landmarks[:3], "ups.0.weight"),
    detect=_settings,
    name=lambda path, network: re.sub(r"(sca|ups\.\d+)\.\d", r"\1", _name(path, network) or ""),
    assumed={
        "net.options": "Taking it as trained on a GPU or CPU. From Ascend, give --net.options '{pooled: false}'."
    },
    imported=lambda arrays, _: {name: x[None] if x.ndim == 3 else x for name, x in arrays.items()},
    exported=lambda arrays, _: {n: x[0] if n.endswith(("beta", "gamma")) else x for n, x in arrays.items()},
)

# Its attention weighs by a patch's means, so a small patch would teach it other statistics than an image has.
ARCHITECTURE = Architecture(
    cell=NAFNet,
    published=(_AUTHORS,),
    ports=(_MINDEDITING,),
    fine_tuning={**FINE_TUNING, "loss.name": "psnr", "patch": 256, "batch_size": 2, "optimizer.beta2": 0.9},
)
