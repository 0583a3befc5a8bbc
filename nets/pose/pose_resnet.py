"""SimpleBaseline (Xiao, Wu and Wei 2018): a ResNet backbone, three transposed convolutions and heat maps."""

from mindspore import Tensor, nn
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture
from stepcell.nets.backbones.resnet import ResNet
from stepcell.nets.blocks import conv

INIT_STD = 0.001


def heat_map_layer(cin: int, joints: int) -> nn.Conv2d:
    """The 1x1 convolution that gives a map per joint. It starts near zero, like most of a target."""
    return conv(cin, joints, 1, bias=True, weight_init=Normal(INIT_STD), bias_init="zeros")


class PoseResNet(nn.Cell):
    """(N, 3, H, W) -> (N, joints, H/4, W/4), for H and W that are multiples of 32."""

    def __init__(self, trunk: ResNet, joints: int, width: int = 256) -> None:
        super().__init__()
        self.trunk = trunk
        inputs = [trunk.channels[-1]] + [width] * (len(trunk.channels) - 2)
        self.upsample = nn.SequentialCell([_doubling(cin, width) for cin in inputs])
        self.maps = heat_map_layer(width, joints)

    def construct(self, image: Tensor) -> Tensor:
        return self.maps(self.upsample(self.trunk(image)[-1]))


def _doubling(cin: int, cout: int) -> nn.SequentialCell:
    up = nn.Conv2dTranspose(cin, cout, 4, 2, pad_mode="pad", padding=1, weight_init=Normal(INIT_STD))
    return nn.SequentialCell([up, nn.BatchNorm2d(cout), nn.ReLU()])


ARCHITECTURE = Architecture(cell=PoseResNet)
