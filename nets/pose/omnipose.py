"""OmniPose (Artacho and Savakis 2021): an HRNet backbone with Gaussian modulation, and the WASPv2 head."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import (
    Architecture,
    Arrays,
    Published,
    Settings,
    Shapes,
    architecture,
    by_rules,
)
from stepcell.nets.blocks import conv, conv_bn
from stepcell.nets.pose import hrnet, published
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


_HEAD = "waspv2.last_conv.6.weight"
_ENLARGING = re.compile(rf"({hrnet.MODULE}\.fusions\.(\d)\.paths\.(\d))\.(\d)(?:\.(\d))?\.(\w+)")
_TRANSPOSED = re.compile(r"fuse_layers\.\d\.\d\.(3|8|13)\.weight")
_named = by_rules(
    {
        r"waterfall\.cascade\.(\d)\.(\d)": lambda step, layer: (
            f"waspv2.aspp{step + 1}.{('atrous_conv.spatialConv', '', 'atrous_conv.pointConv', 'bn')[layer]}"
        ),
        r"waterfall\.context\.(\d)": lambda layer: f"waspv2.global_avg_pool.{layer + 1}",
        r"waterfall\.(merge|detail)\.(\d)": lambda part, layer: (
            f"waspv2.{('conv', 'bn')[layer]}{1 + (part == 'detail')}"
        ),
        r"waterfall\.refine\.(\d)\.(\d)": lambda step, layer: f"waspv2.last_conv.{3 * step + layer}",
        **hrnet.NAMES,
        "maps": _HEAD.removesuffix(".weight"),
    }
)


def _name(path: str, network: Any) -> str | None:
    """Their enlarging path is one list, with five cells for each doubling."""
    if not (found := _ENLARGING.fullmatch(path)) or int(found[5]) < int(found[4]):
        return _named(path, network)
    step, layer = int(found[6]), found[7] and int(found[7])
    place = layer if not step else 5 * step - 3 + (0 if layer is None else 1 + 2 * int(layer))
    return f"{_named(found[1], network)}.{place}.{found[8]}"


def _settings(shapes: Shapes) -> Settings:
    if shapes["transition1.0.0.weight"] != (48, 256, 3, 3):
        raise ValueError("the script fixes the widths")
    return {**hrnet.sizes_in(shapes), "net.separable": False}


def _from_port(arrays: Arrays, network: OmniPose) -> Arrays:
    """Its transposed convolutions are 3D ones of depth 1. The last module's coarser outputs feed nothing."""
    unused = re.compile(
        rf"stage{len(network.stages) + 1}\.{len(network.stages[-1].exchanges) - 1}\.fuse_layers\.[1-9]"
    )
    return {name: x[:, :, 0] if x.ndim == 5 else x for name, x in arrays.items() if not unused.match(name)}


def _to_port(arrays: Arrays, network: OmniPose) -> Arrays:
    return {name: x[:, :, None] if _TRANSPOSED.search(name) else x for name, x in arrays.items()}


_PORT = Published(
    title="OmniPose (OmniPose-Ascend)",
    wrapper="network.",
    landmarks=(_HEAD, "waspv2.aspp1.atrous_conv.spatialConv.weight", "transition1.0.0.weight"),
    detect=_settings,
    name=_name,
    defaults={**published.DEFAULTS, "input_size": [384, 288], "sigma": 3.0, "bgr": True, "flip_shift": False},
    facts=lambda shapes: published.facts({published.HEAD: shapes[_HEAD]}),
    imported=_from_port,
    exported=_to_port,
)

# BatchNorm follows a global mean, which is one value for each sample.
ARCHITECTURE = Architecture(
    cell=OmniPose,
    smallest_batch=2,
    stride=architecture("hrnet").stride,
    ports=(_PORT,),
    fine_tuning=published.FINE_TUNING,
)
