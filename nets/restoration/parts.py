"""What the restoration networks share: initialisation, fine-tuning, and the frame that makes one inpaint.

A network's `receptive_field` is the input pixels that an output pixel sees to each side, or None if it sees all.
"""

import math

from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Settings
from stepcell.nets.blocks import conv
from stepcell.runtime.blocks import Paths, Shortcut

# About the learning rate at which the authors' schedules end. Adam's first steps have the full size whatever the
# gradient, hence the warm-up.
GENTLY: Settings = {"steps": 1000, "lr": 1e-5, "schedule.name": "cosine", "schedule.warmup": 0.1}
# The loss and the patch that IMDN and its like were trained with.
FINE_TUNING: Settings = {**GENTLY, "loss.name": "l1", "patch": 48, "batch_size": 4}


def enlarging(channels: int, scale: int) -> Settings:
    """The editing task's settings for a published image network."""
    if channels not in (1, 3):
        raise ValueError("neither grey nor RGB")
    return {"job": "sr" if scale > 1 else "restore", "scale": scale, "channels": channels}


def shuffled_scale(many: int, channels: int) -> int:
    """The scale of the pixel shuffle between `many` channels and `channels`."""
    scale = math.isqrt(many // max(channels, 1))
    if not scale or channels * scale**2 != many:
        raise ValueError("no pixel shuffle")
    return scale


def he_conv(
    cin: int, cout: int, kernel: int = 3, stride: int = 1, *, gain: float = 1.0, bias: bool = True
) -> nn.Conv2d:
    """A convolution with bias and He's initialisation times `gain`. With the stock one, signals fade."""
    deviation = gain * (2 / (cin * kernel**2)) ** 0.5
    return conv(cin, cout, kernel, stride, bias=bias, weight_init=Normal(deviation), bias_init="zeros")


def last_conv(cin: int, cout: int, kernel: int = 3) -> nn.Conv2d:
    """The convolution that ends a correction. It starts near zero, so training starts from the baseline."""
    return conv(cin, cout, kernel, bias=True, weight_init=Normal(0.001), bias_init="zeros")


def doubling_conv(cin: int, cout: int, *, gain: float = 1.0) -> nn.Conv2dTranspose:
    """A 4x4 transposed convolution at stride 2, initialised as `he_conv`: each output pixel gets four taps."""
    start = Normal(gain * (2 / (4 * cin)) ** 0.5)
    return nn.Conv2dTranspose(cin, cout, 4, 2, "pad", 1, has_bias=True, weight_init=start, bias_init="zeros")


def see_edges(first: nn.Conv2d, gain: float) -> None:
    """Makes a first layer start blind to flat colour, which would drown the detail that blur and motion show in."""
    start = first.weight.init_data().asnumpy()
    first.weight.set_data(Tensor(gain * (start - start.mean((2, 3), keepdims=True))))


class ResidualBlock(Shortcut):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.SequentialCell(
            he_conv(width, width, gain=0.1), nn.ReLU(), he_conv(width, width, gain=0.1)
        )

    def paths(self) -> Paths:
        return (self.body,), (), ()


class Inpainter(nn.Cell):
    """Takes `body`'s answer inside the holes and the input elsewhere: (N, C + 1, H, W) -> (N, C, H, W).

    The last input channel is 1 in a hole and 0 outside. Whatever the image holds in a hole is ignored.
    """

    def __init__(self, body: nn.Cell) -> None:
        super().__init__()
        self.body = body
        self.receptive_field = getattr(body, "receptive_field", None)

    def construct(self, x: Tensor) -> Tensor:
        holes = x[:, -1:]
        known = x[:, :-1] * (1 - holes)
        return known + holes * self.body(ops.concat((known + 0.5 * holes, holes), 1))
