"""The network of the fault benchmark: it has every kind of state, BatchNorm's and dropout's among them."""

from mindspore import Tensor, nn

import stepcell
from stepcell.nets.blocks import conv, conv_bn


class DropoutDenoiser(nn.Cell):
    def __init__(self, channels: int, width: int = 8) -> None:
        super().__init__()
        layers = [conv_bn(channels, width, act=nn.ReLU()), stepcell.Dropout(0.2), conv(width, channels)]
        self.noise = nn.SequentialCell(layers)

    def construct(self, noisy: Tensor) -> Tensor:
        return noisy - self.noise(noisy)
