"""What the restoration networks share: their initialisation, and the frame that makes one inpaint."""

from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal

from stepcell.nets.blocks import conv


def he_conv(cin: int, cout: int, kernel: int = 3, stride: int = 1, *, gain: float = 1.0) -> nn.Conv2d:
    """A convolution with bias and He's initialisation times `gain`. With the stock one, signals fade."""
    deviation = gain * (2 / (cin * kernel**2)) ** 0.5
    return conv(cin, cout, kernel, stride, bias=True, weight_init=Normal(deviation), bias_init="zeros")


def last_conv(cin: int, cout: int, kernel: int = 3) -> nn.Conv2d:
    """The convolution that ends a correction. It starts near zero, so training starts from the baseline."""
    return conv(cin, cout, kernel, bias=True, weight_init=Normal(0.001), bias_init="zeros")


class Inpainter(nn.Cell):
    """Takes `body`'s answer inside the holes and the input elsewhere: (N, C + 1, H, W) -> (N, C, H, W).

    The last input channel is 1 in a hole and 0 outside. Whatever the image holds in a hole is ignored.
    """

    def __init__(self, body: nn.Cell) -> None:
        super().__init__()
        self.body = body

    def construct(self, x: Tensor) -> Tensor:
        holes = x[:, -1:]
        known = x[:, :-1] * (1 - holes)
        return known + holes * self.body(ops.concat((known + 0.5 * holes, holes), 1))
