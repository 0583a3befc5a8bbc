"""OmniPose (Artacho and Savakis 2021): an HRNet backbone with Gaussian modulation, and the WASPv2 head."""

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, architecture
from stepcell.nets.blocks import conv, conv_bn
from stepcell.nets.pose import hrnet
from stepcell.nets.pose.pose_resnet import heat_map_layer

ConvFactory, Stage = hrnet.ConvFactory, hrnet.Stage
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


class Fusion(hrnet.Fusion):
    """Enlarges by transposed convolutions and a blur, where HRNet repeats pixels."""

    def enlarging(self, cin: int, cout: int, octaves: int) -> nn.SequentialCell:
        up = [doubling(cout) for _ in range(octaves)]
        return nn.SequentialCell([conv_bn(cin, cout, 1), *up, gaussian_modulation(cout)])


class Exchange(hrnet.Exchange):
    FUSION = Fusion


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


class OmniPose(hrnet.Branches):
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
        super().__init__(width, stem_width, modules, blocks, separable_bn if separable else conv_bn, Exchange)
        self.waterfall = Waterfall(width, 4 * stem_width)
        self.maps = heat_map_layer(width, joints)

    def construct(self, image: Tensor) -> Tensor:
        finest, stem = self.features(image)
        return self.maps(self.waterfall(finest, stem))


# BatchNorm follows a global mean, which is one value for each sample.
ARCHITECTURE = Architecture(cell=OmniPose, smallest_batch=2, stride=architecture("hrnet").stride)
