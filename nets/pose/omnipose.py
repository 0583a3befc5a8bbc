"""OmniPose (Artacho and Savakis 2021): an HRNet backbone with Gaussian modulation, and the WASPv2 head."""

from collections.abc import Callable, Sequence

import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture
from stepcell.nets.backbones.resnet import Residual, bottleneck
from stepcell.nets.blocks import conv, conv_bn
from stepcell.nets.pose.pose_resnet import heat_map_layer

ConvFactory = Callable[..., nn.SequentialCell]
MODULATION_SIGMA = 3.0
WATERFALL = ((1, 1), (3, 6), (3, 12), (3, 18))  # kernel and dilation


def separable_bn(
    cin: int, cout: int, kernel: int = 3, stride: int = 1, *, act: nn.Cell | None = None, dilation: int = 1
) -> nn.SequentialCell:
    """What stands in for `conv_bn`: a depthwise convolution, ReLU, a 1x1 convolution and BatchNorm."""
    depthwise = conv(cin, cin, kernel, stride, group=cin, dilation=dilation)
    return nn.SequentialCell([depthwise, nn.ReLU(), *conv_bn(cin, cout, 1, act=act)])


def gaussian_modulation(channels: int) -> nn.Conv2d:
    """A fixed 3x3 blur of each channel, which evens out the transposed convolutions' checkerboard."""
    taps = np.exp(-np.square([-1, 0, 1]) / (2 * MODULATION_SIGMA**2))
    kernel = np.tile(np.outer(taps, taps) / taps.sum() ** 2, (channels, 1, 1, 1))
    blur = conv(channels, channels, 3, group=channels, weight_init=Tensor(kernel.astype(np.float32)))
    blur.weight.requires_grad = False
    return blur


def doubling(channels: int) -> nn.SequentialCell:
    """A 3x3 transposed convolution of stride 2, with BatchNorm and ReLU."""
    # This uneven padding is PyTorch's padding=1, output_padding=1. MindSpore's output_padding appends zeros.
    up = nn.Conv2dTranspose(channels, channels, 3, 2, pad_mode="pad", padding=(1, 0, 1, 0))
    return nn.SequentialCell([up, nn.BatchNorm2d(channels), nn.ReLU()])


class Fusion(nn.Cell):
    """Every branch, brought to the size and width of branch `target` and summed."""

    def __init__(self, widths: Sequence[int], target: int, conv3: ConvFactory) -> None:
        super().__init__()
        self.target = target
        self.sources = tuple(source for source in range(len(widths)) if source != target)
        self.paths = nn.CellList([self._path(widths, source, conv3) for source in self.sources])
        self.add = ops.Add()
        self.relu = nn.ReLU()

    def _path(self, widths: Sequence[int], source: int, conv3: ConvFactory) -> nn.SequentialCell:
        cin, cout = widths[source], widths[self.target]
        if source < self.target:
            down = [conv3(cin, cin, 3, 2, act=nn.ReLU()) for _ in range(self.target - source - 1)]
            return nn.SequentialCell([*down, conv3(cin, cout, 3, 2)])
        up = [doubling(cout) for _ in range(source - self.target)]
        return nn.SequentialCell([conv_bn(cin, cout, 1), *up, gaussian_modulation(cout)])

    def construct(self, branches: tuple[Tensor, ...]) -> Tensor:
        total = branches[self.target]
        for i, path in enumerate(self.paths):
            total = self.add(total, path(branches[self.sources[i]]))
        return self.relu(total)


class Exchange(nn.Cell):
    """One HRNet module: residual blocks on each branch, then fusions into the first `outputs` branches."""

    def __init__(self, widths: Sequence[int], outputs: int, blocks: int, conv3: ConvFactory) -> None:
        super().__init__()

        def block(width: int) -> Residual:
            return Residual([conv3(width, width, act=nn.ReLU()), conv3(width, width)], width, width)

        self.branches = nn.CellList([nn.SequentialCell([block(w) for _ in range(blocks)]) for w in widths])
        self.fusions = nn.CellList([Fusion(widths, target, conv3) for target in range(outputs)])

    def construct(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        branches = tuple([branch(inputs[i]) for i, branch in enumerate(self.branches)])
        return tuple([fusion(branches) for fusion in self.fusions])


class Stage(nn.Cell):
    """Adds a coarser branch, made from a map of `cin` channels, and runs `exchanges` on all of them."""

    def __init__(self, cin: int, cout: int, exchanges: list[Exchange], conv3: ConvFactory) -> None:
        super().__init__()
        self.coarser = conv3(cin, cout, 3, 2, act=nn.ReLU())
        self.exchanges = nn.CellList(exchanges)

    def construct(self, branches: tuple[Tensor, ...], source: Tensor) -> tuple[Tensor, ...]:
        branches += (self.coarser(source),)
        for exchange in self.exchanges:
            branches = exchange(branches)
        return branches


class Waterfall(nn.Cell):
    """WASPv2: a cascade of dilated convolutions and a global mean, joined with the stem's features."""

    def __init__(self, width: int, stem_channels: int) -> None:
        super().__init__()
        detail = max(width // 8, 1)
        self.cascade = nn.CellList(
            [separable_bn(width, width, k, act=nn.ReLU(), dilation=d) for k, d in WATERFALL]
        )
        self.context = conv_bn(width, width, 1, act=nn.ReLU())
        self.merge = conv_bn((len(WATERFALL) + 1) * width, width, 1, act=nn.ReLU())
        self.detail = conv_bn(stem_channels, detail, 1, act=nn.ReLU())
        self.refine = nn.SequentialCell([conv_bn(c, width, act=nn.ReLU()) for c in (width + detail, width)])
        self.mean = ops.ReduceMean(keep_dims=True)
        self.concat = ops.Concat(1)
        self.tile = ops.Tile()

    def construct(self, x: Tensor, stem: Tensor) -> Tensor:
        context = self.tile(self.context(self.mean(x, (2, 3))), (1, 1, x.shape[2], x.shape[3]))
        scales: tuple[Tensor, ...] = ()
        for step in self.cascade:
            x = step(x)
            scales += (x,)
        merged = self.merge(self.concat(scales + (context,)))
        return self.refine(self.concat((merged, self.detail(stem))))


class OmniPose(nn.Cell):
    """(N, 3, H, W) -> (N, joints, H/4, W/4), for H and W that are multiples of 32.

    The published network also fuses into its last module's coarser branches. Those feed nothing, so they are
    not built.

    Args:
        joints: Heat maps to give.
        width: Channels of the finest branch; each coarser one has twice as many.
        stem_width: Channels of the stem.
        modules: Modules of each stage. The first stage has two branches, and each later stage one more.
        blocks: Residual blocks in the stem and on each branch of a module.
        separable: Make the 3x3 convolutions after the stem separable: OmniPose-Lite.
    """

    def __init__(
        self,
        joints: int,
        width: int = 48,
        *,
        stem_width: int = 64,
        modules: Sequence[int] = (1, 4, 3),
        blocks: int = 4,
        separable: bool = False,
    ) -> None:
        super().__init__()
        conv3: ConvFactory = separable_bn if separable else conv_bn
        stem_channels = 4 * stem_width
        self.stem = nn.SequentialCell(
            [conv_bn(cin, stem_width, 3, 2, act=nn.ReLU()) for cin in (3, stem_width)]
            + [bottleneck(stem_channels if i else stem_width, stem_width) for i in range(blocks)]
        )
        self.finest = conv3(stem_channels, width, act=nn.ReLU())
        stages = []
        for i, count in enumerate(modules):
            widths = [width * 2**branch for branch in range(i + 2)]
            outputs = [len(widths)] * (count - 1) + [1 if i == len(modules) - 1 else len(widths)]
            exchanges = [Exchange(widths, n, blocks, conv3) for n in outputs]
            stages.append(Stage(widths[-2] if i else stem_channels, widths[-1], exchanges, conv3))
        self.stages = nn.CellList(stages)
        self.waterfall = Waterfall(width, stem_channels)
        self.maps = heat_map_layer(width, joints)

    def construct(self, image: Tensor) -> Tensor:
        stem = source = self.stem(image)
        branches: tuple[Tensor, ...] = (self.finest(stem),)
        for stage in self.stages:
            branches = stage(branches, source)
            source = branches[-1]
        return self.maps(self.waterfall(branches[0], stem))


ARCHITECTURE = Architecture(cell=OmniPose)
