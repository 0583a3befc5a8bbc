"""Ways to enlarge an image, in operators that every export format has."""

from typing import Literal

import numpy as np
from mindspore import Tensor, int32, nn, ops


class Bicubic(nn.Cell):
    """MATLAB's bicubic enlargement of the first `channels` channels: (N, C, H, W) -> (N, channels, sH, sW).

    Each of the s x s phases of the output is a fixed 5x5 filter of the input.
    """

    def __init__(self, channels: int, scale: int) -> None:
        super().__init__()
        self.channels, self.scale = channels, scale
        phases = (np.arange(scale) + 0.5) / scale - 0.5
        gap = np.abs(phases[:, None] - np.arange(-2, 3))
        taps = np.select(
            [gap <= 1, gap <= 2], [np.polyval([1.5, -2.5, 0, 1], gap), np.polyval([-0.5, 2.5, -4, 2], gap)]
        )
        kernel = np.einsum("cd,ay,bx->cabdyx", np.eye(channels), taps, taps).reshape(-1, channels, 5, 5)
        self.kernel = Tensor(kernel.astype(np.float32))
        self.filter = ops.Conv2D(len(kernel), (5, 5), 1, "pad", (0,) * 4, (1,) * 4, (1,) * 4)
        self.shuffle = nn.PixelShuffle(scale)

    def construct(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.channels:
            x = x[:, : self.channels]
        if self.scale == 1:
            return x
        x = ops.gather(x, _padded(x.shape[2], 2, 2, "symmetric"), 2)
        x = ops.gather(x, _padded(x.shape[3], 2, 2, "symmetric"), 3)
        return self.shuffle(self.filter(x, ops.cast(self.kernel, x.dtype)))


def _padded(length: int, before: int, after: int, mode: Literal["symmetric", "reflect"]) -> Tensor:
    """The indices that pad a line. In operators, so that an exported model can follow its input's size."""
    edge = 1 if mode == "symmetric" else 0
    period = max(2 * (length - 1 + edge), 1)
    spots = ops.arange(-before, length + after, dtype=int32) % period
    return ops.minimum(spots, period - edge - spots)


def to_multiple(x: Tensor, rows: int, columns: int = 0) -> Tensor:
    """(N, C, H, W), mirrored at the bottom and the right until `rows` divides H, and `columns` or else `rows` W."""
    for axis, multiple in ((2, rows), (3, columns or rows)):
        if x.shape[axis] % multiple:
            x = ops.gather(x, _padded(x.shape[axis], 0, -x.shape[axis] % multiple, "reflect"), axis)
    return x


def cropped(x: Tensor, height: int, width: int) -> Tensor:
    """The top left of (N, C, H, W). A slice of everything would still be copied, slowly."""
    return x if x.shape[2] == height and x.shape[3] == width else x[:, :, :height, :width]


class Nearest(nn.Cell):
    """Each pixel becomes a square: (N, C, H, W) -> (N, C, sH, sW)."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale, self.shuffle = scale, nn.PixelShuffle(scale)

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        copies = ops.concat((x,) * self.scale**2, 2)
        return self.shuffle(copies.reshape(n, c * self.scale**2, h, w))


class Bilinear(nn.Cell):
    """(N, C, H, W) -> (N, C, sH, sW)."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def construct(self, x: Tensor) -> Tensor:
        return ops.interpolate(x, (x.shape[2] * self.scale, x.shape[3] * self.scale), mode="bilinear")


class Unshuffle(nn.Cell):
    """Squares of pixels become channels: (N, C, H, W) -> (N, ssC, H/s, W/s). Mirroring fills the last squares."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def construct(self, x: Tensor) -> Tensor:
        side = self.side
        x = to_multiple(x, side)
        n, c, h, w = x.shape
        squares = x.reshape(n * c, h // side, side, w // side, side).transpose(0, 2, 4, 1, 3)
        return squares.reshape(n, c * side * side, h // side, w // side)


def enlargement_steps(scale: int) -> tuple[int, ...]:
    """The factors by which a network reaches `scale`: it doubles where it can."""
    return {1: (), 4: (2, 2), 8: (2, 2, 2)}.get(scale, (scale,))
