"""SimpleBaseline (Xiao, Wu and Wei 2018): a ResNet backbone, three transposed convolutions and heat maps."""

from collections.abc import Callable

from mindspore import Tensor, nn
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.backbones.resnet import resnet_settings, torchvision_name
from stepcell.nets.blocks import conv
from stepcell.nets.pose import published

INIT_STD = 0.001


def heat_map_layer(cin: int, joints: int) -> nn.Conv2d:
    """The 1x1 convolution that gives a map per joint. It starts near zero, like most of a target."""
    return conv(cin, joints, 1, bias=True, weight_init=Normal(INIT_STD), bias_init="zeros")


class PoseResNet(nn.Cell):
    """(N, 3, H, W) -> (N, joints, H/4, W/4), on any backbone whose last stride divides H and W."""

    def __init__(self, backbone: nn.Cell, joints: int, width: int = 256) -> None:
        super().__init__()
        self.backbone = backbone
        stride = backbone.strides[-1] if hasattr(backbone, "strides") else 2 ** (len(backbone.channels) + 1)
        *inputs, last = [backbone.channels[-1]] + [width] * (int(stride).bit_length() - 3)
        self.upsample = nn.SequentialCell([_doubling(cin, width) for cin in inputs])
        self.maps = heat_map_layer(last, joints)

    def construct(self, image: Tensor) -> Tensor:
        return self.maps(self.upsample(self.backbone(image)[-1]))


def _doubling(cin: int, cout: int) -> nn.SequentialCell:
    up = nn.Conv2dTranspose(cin, cout, 4, 2, pad_mode="pad", padding=1, weight_init=Normal(INIT_STD))
    return nn.SequentialCell([up, nn.BatchNorm2d(cout), nn.ReLU()])


def build(build_backbone: Callable[[], nn.Cell], joints: int, width: int = 128) -> PoseResNet:
    """By default the head has half the published width, which is quicker on a CPU."""
    return PoseResNet(build_backbone(), joints, width)


def _settings(shapes: Shapes) -> Settings:
    return {
        "backbone.name": "resnet",
        **resnet_settings(shapes),
        "net.width": shapes[published.HEAD][1],
        "net.stages": count(shapes, r"layer(\d)\."),
    }


_head_name = by_rules(
    {r"upsample\.(\d)\.(\d)": lambda step, part: f"deconv_layers.{3 * step + part}", "maps": "final_layer"}
)

ARCHITECTURE = Architecture(
    cell=PoseResNet,
    stride=lambda net: int(2 ** (net.stages + 1)),
    build=build,
    published=[
        Published(
            title="Simple Baselines",
            landmarks=("deconv_layers.0.weight", published.HEAD, "layer1.0.conv1.weight"),
            detect=_settings,
            name=lambda path, net: (
                _head_name(path, net) or torchvision_name(path.removeprefix("backbone."), net)
            ),
            defaults={**published.DEFAULTS, "bgr": True},  # as OpenCV read them
            hinted=published.hinted,
            facts=published.facts,
        )
    ],
    fine_tuning=published.FINE_TUNING,
)
