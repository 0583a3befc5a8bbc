"""The critic of adversarial restoration."""

from mindspore import Tensor, nn

from stepcell.nets.restoration.parts import he_conv


class PatchDiscriminator(nn.Cell):
    """(N, C, H, W) -> logits (N, 1, H/8, W/8): how real each patch looks.

    It has no BatchNorm, whose statistics the generator's step would move as well.
    """

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width]
        layers = [
            layer for i in range(3) for layer in (he_conv(widths[i], widths[i + 1], 4, 2), nn.LeakyReLU(0.2))
        ]
        self.body = nn.SequentialCell([*layers, he_conv(widths[-1], 1, gain=0.1)])

    def construct(self, x: Tensor) -> Tensor:
        return self.body(2 * x - 1)
