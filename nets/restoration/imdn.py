"""IMDN, a light network of information multi-distillation blocks (Hui, Gao, Yang and Wang, 2019)."""

from typing import Any

from mindspore import Tensor, float32, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.blocks import conv
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging, he_conv, last_conv, shuffled_scale
from stepcell.runtime.blocks import Channelwise, Fusable, Join, Kernel, Shape

SLOPE = 0.05
_LEAST_VARIANCE = 1e-12  # The root's gradient is infinite for a flat channel.


class Contrast(Fusable):
    """Each channel's mean plus its standard deviation: (N, C, H, W) -> (N, C, 1, 1)."""

    def __init__(self) -> None:
        super().__init__()
        self.shifted = Channelwise()
        self.to_float(float32)  # in float16 the variance overflows

    def construct(self, x: Tensor) -> Tensor:
        n, c = x.shape[:2]
        mean = x.reshape(n * c, -1).mean(1, True)
        centred = self.shifted(x, None, -mean.reshape(n, c, 1, 1)).reshape(n * c, -1)
        return (mean + ops.sqrt((centred * centred).mean(1, True) + _LEAST_VARIANCE)).reshape(n, c, 1, 1)

    def kernel(self) -> Kernel:
        return Kernel("Contrast", self.output, self.fits, (_LEAST_VARIANCE,), gradients=1)

    @staticmethod
    def output(settings: Any, x: Shape) -> Shape:
        return *x[:2], 1, 1

    @staticmethod
    def fits(settings: Any, x: Shape) -> bool:
        return len(x) == 4


class DistillationBlock(nn.Cell):
    """Four convolutions, each of which sets a quarter of the width aside. The rest goes on to the next."""

    def __init__(self, width: int, attention: bool) -> None:
        super().__init__()
        kept = max(1, width // 4)
        self.refine = nn.CellList(
            [
                nn.SequentialCell([he_conv(cin, width), nn.LeakyReLU(SLOPE)])
                for cin in (width, width - kept, width - kept)
            ]
        )
        self.last = he_conv(width - kept, kept)
        self.rest, self.join = Join((kept, None)), Join(*[(0, kept)] * 3, (0, None))
        narrow = max(1, kept // 4)
        weigh = [conv(4 * kept, narrow, 1, bias=True), nn.ReLU(), conv(narrow, 4 * kept, 1, bias=True)]
        self.attention = nn.SequentialCell([Contrast(), *weigh, nn.Sigmoid()]) if attention else None
        self.scaled = Channelwise()
        self.merge = he_conv(4 * kept, width, 1, gain=0.1)

    def construct(self, x: Tensor) -> Tensor:
        rest = x
        parts: tuple[Tensor, ...] = ()
        for layer in self.refine:
            features = layer(rest)
            parts += (features,)
            rest = self.rest(features)
        joined = self.join(*parts, self.last(rest))
        if self.attention is not None:
            joined = self.scaled(joined, self.attention(joined))
        return x + self.merge(joined)


class IMDN(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW). The defaults are the paper's.

    With `residual`, it sees a centred input and its output is added to the bicubic enlargement. The `simplified`
    form, which won the AIM 2019 challenge, has no attention and passes on only its last block's output.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 4,
        width: int = 64,
        depth: int = 6,
        residual: bool = False,
        simplified: bool = False,
    ) -> None:
        super().__init__()
        self.receptive_field = 4 * depth + 3 if simplified else None
        self.stem = he_conv(in_channels, width)
        self.blocks = nn.CellList([DistillationBlock(width, not simplified) for _ in range(depth)])
        self.fuse = (
            None if simplified else nn.SequentialCell([he_conv(depth * width, width, 1), nn.LeakyReLU(SLOPE)])
        )
        self.join = Join(*[(0, None)] * depth)
        self.smooth = he_conv(width, width, gain=0.5)
        self.head = nn.SequentialCell([last_conv(width, out_channels * scale**2), nn.PixelShuffle(scale)])
        self.bicubic = Bicubic(out_channels, scale) if residual else None

    def construct(self, x: Tensor) -> Tensor:
        first = self.stem(x if self.bicubic is None else x - 0.5)
        features = first
        outputs: tuple[Tensor, ...] = ()
        for block in self.blocks:
            features = block(features)
            outputs += (features,)
        if self.fuse is not None:
            features = self.fuse(self.join(*outputs))
        out = self.head(first + self.smooth(features))
        return out if self.bicubic is None else out + self.bicubic(x)


def _settings(shapes: Shapes, stem: str, head: str, blocks: str, simplified: bool) -> Settings:
    width, channels, _, _ = shapes[stem]
    return {
        **enlarging(channels, shuffled_scale(shapes[head][0], channels)),
        "net.width": width,
        "net.depth": count(shapes, blocks),
        "net.residual": False,
        "net.options": {"simplified": simplified},
    }


_AUTHORS = Published(
    title="IMDN",
    landmarks=("IMDB1.cca.conv_du.0.weight", "fea_conv.weight", "LR_conv.weight", "upsampler.0.weight"),
    detect=lambda shapes: _settings(shapes, "fea_conv.weight", "upsampler.0.weight", r"IMDB(\d+)\.", False),
    name=by_rules(
        {
            "stem": "fea_conv",
            r"blocks\.(\d+)\.refine\.(\d)\.0": lambda block, layer: f"IMDB{block + 1}.c{layer + 1}",
            r"blocks\.(\d+)\.last": lambda block: f"IMDB{block + 1}.c4",
            r"blocks\.(\d+)\.merge": lambda block: f"IMDB{block + 1}.c5",
            r"blocks\.(\d+)\.attention\.(\d)": lambda block, layer: (
                f"IMDB{block + 1}.cca.conv_du.{layer - 1}"
            ),
            "fuse": "c",
            "smooth": "LR_conv",
            "head": "upsampler",
        }
    ),
)


def _kair_name(path: str, network: IMDN) -> str | None:
    rules: dict[str, Any] = {
        "stem": "model.0",
        r"blocks\.(\d+)\.refine\.(\d)": lambda block, layer: f"model.1.sub.{block}.conv{layer + 1}",
        r"blocks\.(\d+)\.last": r"model.1.sub.\1.conv4",
        r"blocks\.(\d+)\.merge": r"model.1.sub.\1.conv1x1",
        "smooth": f"model.1.sub.{len(network.blocks)}",
        r"head\.0": "model.2",
    }
    return by_rules(rules)(path, network)


_KAIR = Published(
    title="IMDN (KAIR)",
    landmarks=(
        "model.1.sub.0.conv1x1.weight",
        "model.1.sub.0.conv1.0.weight",
        "model.0.weight",
        "model.2.weight",
    ),
    detect=lambda shapes: _settings(
        shapes, "model.0.weight", "model.2.weight", r"model\.1\.sub\.(\d+)\.conv4", True
    ),
    name=_kair_name,
)

ARCHITECTURE = Architecture(cell=IMDN, published=(_AUTHORS, _KAIR), fine_tuning=FINE_TUNING)
