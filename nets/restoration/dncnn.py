"""DnCNN (Zhang et al., TIP 2017)."""

import math

from mindspore import Tensor, nn
from mindspore.common.initializer import Orthogonal

from stepcell.nets.architectures import Architecture
from stepcell.nets.blocks import conv


class DnCNN(nn.Cell):
    """(N, C, H, W) noisy images to clean ones: 3x3 convolutions estimate the noise, which is subtracted.

    An output pixel sees `depth` pixels to each side. Without BatchNorm, every convolution has a bias.
    """

    def __init__(
        self,
        channels: int = 1,
        depth: int = 17,
        width: int = 64,
        batch_norm: bool = True,
        first_bias: bool = False,
    ) -> None:
        super().__init__()
        bias = not batch_norm
        # Without BatchNorm, the gain makes up for the half that each ReLU drops.
        start = Orthogonal(1.0 if batch_norm else math.sqrt(2))

        def layer(cin: int, norm: bool, bias: bool) -> nn.SequentialCell:
            filters = conv(cin, width, bias=bias, weight_init=start, bias_init="zeros")
            return nn.SequentialCell(
                [filters, *([nn.BatchNorm2d(width, eps=1e-4)] if norm else []), nn.ReLU()]
            )

        self.noise = nn.SequentialCell(
            layer(channels, False, bias or first_bias),
            *(layer(width, batch_norm, bias) for _ in range(depth - 2)),
            # Nearly zero: training starts from the noisy image, not from something far worse.
            conv(width, channels, bias=bias, weight_init=Orthogonal(0.01), bias_init="zeros"),
        )

    def construct(self, noisy: Tensor) -> Tensor:
        return noisy - self.noise(noisy)


ARCHITECTURE = Architecture(cell=DnCNN)
