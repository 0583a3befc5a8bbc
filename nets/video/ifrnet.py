"""IFRNet, which refines the flows and the features of the frame between two others (Kong et al., 2022)."""

from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules
from stepcell.nets.restoration.enlarge import cropped, to_multiple
from stepcell.nets.restoration.parts import FINE_TUNING, doubling_conv, he_conv, see_edges
from stepcell.nets.video.spynet import warp
from stepcell.runtime.errors import InputError

GROWTH = 1.5  # of the width from level to level, up to three times the first


def _layer(cin: int, cout: int, kernel: int = 3, stride: int = 1) -> nn.SequentialCell:
    return nn.SequentialCell(he_conv(cin, cout, kernel, stride), nn.PReLU(cout))


class SideBlock(nn.Cell):
    """A residual block of five convolutions, of which the second and fourth see only the last `side` channels."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.parts = (width - side, side)
        self.wide = nn.CellList([_layer(width, width) for _ in range(2)])
        self.narrow = nn.CellList([_layer(side, side) for _ in range(2)])
        self.last, self.prelu = he_conv(width, width, gain=0.1), nn.PReLU(width)

    def construct(self, x: Tensor) -> Tensor:
        out = x
        for index in range(2):
            kept, side = ops.split(self.wide[index](out), self.parts, 1)
            out = ops.concat((kept, self.narrow[index](side)), 1)
        return self.prelu(x + self.last(out))


def _decoder(cin: int, width: int, side: int, features: int, final: bool) -> nn.SequentialCell:
    """Gives the steps of both flows and then `features` more channels, at twice its input's size."""
    up = doubling_conv(width, 4 + features, gain=0.7)
    # Training starts with hardly any motion, near the mean of the two frames.
    start = up.weight.init_data().asnumpy().copy()
    start[:, :4] *= 0.1
    start[:, 4:] *= 0.01 if final else 1
    up.weight.set_data(Tensor(start))
    return nn.SequentialCell(_layer(cin, width), SideBlock(width, side), up)


class IFRNet(nn.Cell):
    """Two frames (N, 2C, H, W) -> the one halfway between them (N, C, H, W). The defaults are the paper's.

    IFRNet-S has a `width` of 24. IFRNet-L has 64, and a first `kernel` of 7. The last correction is divided by
    `damping`: it is far smaller than the flows, and would otherwise bear only a low learning rate. With
    `sharp`, the blur of bilinear warping is undone, which the published form takes a long run to learn.
    """

    receptive_field = None  # It subtracts the frames' mean.

    def __init__(
        self,
        out_channels: int = 3,
        width: int = 32,
        levels: int = 4,
        kernel: int = 3,
        damping: float = 1,
        sharp: bool = False,
    ) -> None:
        super().__init__()
        if levels < 2:
            raise InputError(f"IFRNet needs at least 2 levels, not {levels}.")
        self.channels, self.damping, self.size_multiple = out_channels, float(damping), 2**levels
        self.sharp = sharp
        widths = [out_channels, *(round(width * min(GROWTH**level, 3)) for level in range(levels))]
        self.encoders = nn.CellList(
            [
                nn.SequentialCell(_layer(widths[i], cout, 3 if i else kernel, 2), _layer(cout, cout))
                for i, cout in enumerate(widths[1:])
            ]
        )
        see_edges(self.encoders[0][0][0], 6)
        # The finest gives the share of each frame and a correction. The coarsest is told the time.
        finest = _decoder(3 * width + 4, 3 * width, width, 1 + out_channels, True)
        inner = [
            _decoder(3 * widths[i] + 4, 3 * widths[i], width, widths[i - 1], False) for i in range(2, levels)
        ]
        coarsest = _decoder(2 * widths[-1] + 1, 2 * widths[-1], width, widths[-2], False)
        self.decoders = nn.CellList([finest, *inner, coarsest])

    def construct(self, pair: Tensor) -> Tensor:
        n, _, h, w = pair.shape
        mean = pair.reshape(n, -1).mean(1).reshape(n, 1, 1, 1)
        frames = _as_batch(to_multiple(pair - mean, self.size_multiple))
        pyramid = [frames]
        for encoder in self.encoders:
            pyramid = pyramid + [encoder(pyramid[-1])]
        top = _as_pair(pyramid[-1])
        flows, features = _parted(
            self.decoders[-1](ops.concat((top, ops.zeros_like(top[:, :1]) + 0.5), 1)), 4
        )
        for level in range(len(self.decoders) - 1, 0, -1):
            moved = _as_pair(warp(pyramid[level], _as_batch(flows), "border"))
            steps, features = _parted(self.decoders[level - 1](ops.concat((features, moved, flows), 1)), 4)
            flows = steps + 2 * ops.interpolate(flows, steps.shape[2:], mode="bilinear")
        earlier, later = _parted(_as_pair(warp(frames, _as_batch(flows), "border")), self.channels)
        share, correction = _parted(features, 1)
        between = later + ops.sigmoid(share) * (earlier - later)
        between = _sharpened(between, flows) if self.sharp else between
        return cropped(between + correction / self.damping, h, w) + mean


def _sharpened(image: Tensor, flows: Tensor) -> Tensor:
    """Nearly what cubic warping would have given. Sampling a share s past a pixel blurs by s(1 - s)."""
    past = flows - ops.floor(ops.stop_gradient(flows))
    across, down, other_across, other_down = ops.split(0.375 * past * (1 - past), 1, 1)
    return image - (across + other_across) * _curvature(image, 3) - (down + other_down) * _curvature(image, 2)


def _curvature(image: Tensor, axis: int) -> Tensor:
    inner = image.shape[axis] - 1
    (first, after), (before, last) = ops.split(image, (1, inner), axis), ops.split(image, (inner, 1), axis)
    return ops.concat((first, before), axis) + ops.concat((after, last), axis) - 2 * image


def _parted(x: Tensor, first: int) -> tuple[Tensor, ...]:
    return ops.split(x, (first, x.shape[1] - first), 1)


def _as_batch(pair: Tensor) -> Tensor:
    """(N, 2C, H, W) -> (2N, C, H, W)."""
    return pair.reshape((2 * pair.shape[0], -1) + pair.shape[2:])


def _as_pair(batch: Tensor) -> Tensor:
    return batch.reshape((batch.shape[0] // 2, -1) + batch.shape[2:])


def _settings(shapes: Shapes) -> Settings:
    width, channels, kernel, _ = shapes["encoder.pyramid1.0.0.weight"]
    if (
        "decoder5.convblock.2.weight" in shapes
        or channels != 3
        or shapes["decoder1.convblock.2.weight"][1] != 8
    ):
        raise ValueError("the authors' network takes RGB, and has four levels")
    options = {"kernel": kernel, "damping": 1, "sharp": False}
    return {"job": "interpolate", "channels": 3, "net.width": width, "net.levels": 4, "net.options": options}


def _in_block(level: int, kind: str, index: int) -> str:
    return f"decoder{level + 1}.convblock.1.conv{2 * index + (1 if kind == 'wide' else 2)}"


_AUTHORS = Published(
    title="IFRNet",
    landmarks=("encoder.pyramid1.0.0.weight", "decoder4.convblock.2.weight", "decoder1.convblock.2.weight"),
    detect=_settings,
    name=by_rules(
        {
            r"encoders\.(\d)": lambda level: f"encoder.pyramid{level + 1}",
            r"decoders\.(\d)\.1\.(wide|narrow)\.(\d)": _in_block,
            r"decoders\.(\d)\.1\.last": lambda level: f"decoder{level + 1}.convblock.1.conv5",
            r"decoders\.(\d)": lambda level: f"decoder{level + 1}.convblock",
        }
    ),
)

ARCHITECTURE = Architecture(
    cell=IFRNet,
    preset="ifrnet",
    published=(_AUTHORS,),
    fine_tuning={**FINE_TUNING, "loss.name": "charbonnier", "loss.census": 1, "patch": 224, "batch_size": 2},
)
