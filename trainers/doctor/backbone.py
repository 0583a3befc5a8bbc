"""A backbone with a ResNet's operators and strides, and so few tensors that it compiles in a moment."""

from mindspore import Tensor, nn

from stepcell.nets.blocks import conv_bn


class SmallBackbone(nn.Cell):
    """(N, 3, H, W) -> a map of 8 channels at stride 4 and one at stride 8."""

    strides, channels = (4, 8), (8, 8)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.SequentialCell([conv_bn(3, 8, 3, 2, act=nn.ReLU()), nn.MaxPool2d(2, 2)])
        self.stage = conv_bn(8, 8, 3, 2, act=nn.ReLU())

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.stem(x)
        return fine, self.stage(fine)
