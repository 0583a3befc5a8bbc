"""Ways to enlarge, in operators that ONNX can export (`ops.interpolate` is not one)."""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal, initializer


def _convolution(cout: int, kernel: int, padding: int = 0) -> ops.Conv2D:
    # The ONNX exporter fails on a kernel size, stride or dilation that is a single number.
    return ops.Conv2D(cout, (kernel, kernel), 1, "pad", (padding,) * 4, (1, 1, 1, 1), (1, 1, 1, 1))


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
        self.filter = _convolution(len(kernel), 5)

    def construct(self, x: Tensor) -> Tensor:
        x = x[:, : self.channels]
        if self.scale == 1:
            return x
        x = ops.concat((x[:, :, 1:2], x[:, :, :1], x, x[:, :, -1:], x[:, :, -2:-1]), 2)
        x = ops.concat((x[:, :, :, 1:2], x[:, :, :, :1], x, x[:, :, :, -1:], x[:, :, :, -2:-1]), 3)
        return ops.pixel_shuffle(self.filter(x, ops.cast(self.kernel, x.dtype)), self.scale)


class Nearest(nn.Cell):
    """Each pixel becomes a square: (N, C, H, W) -> (N, C, sH, sW)."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        copies = ops.concat((x,) * self.scale**2, 2)
        return ops.pixel_shuffle(copies.reshape(n, c * self.scale**2, h, w), self.scale)


class Deconvolution(nn.Cell):
    """A transposed convolution with an odd kernel, (N, cin, H, W) -> (N, cout, sH, sW), which starts near 0.

    Weights and result are those of PyTorch's, with padding `kernel // 2` and output padding `s - 1`.
    MindSpore's own needs uneven padding for that, which it exports wrongly. So the weights are dealt out
    to one plain filter for each of the s x s phases of the output.
    """

    def __init__(self, cin: int, cout: int, kernel: int, scale: int) -> None:
        super().__init__()
        self.weight = Parameter(initializer(Normal(0.001), (cin, cout, kernel, kernel)))
        self.bias = Parameter(np.zeros(cout, np.float32))
        half = kernel // 2
        offsets = np.arange(-(half // scale), (half + scale - 1) // scale + 1)  # of the inputs that count
        taps = np.arange(kernel)[:, None, None] == half + np.arange(scale)[:, None] - scale * offsets
        self.deal = Tensor(np.einsum("iay,jbx->ijabyx", taps, taps).reshape(kernel**2, -1).astype(np.float32))
        self.filters = (cout * scale**2, cin, len(offsets), len(offsets))
        self.filter = _convolution(self.filters[0], len(offsets), int(offsets[-1]))
        self.surplus, self.scale = int(offsets[-1] + offsets[0]), scale

    def construct(self, x: Tensor) -> Tensor:
        cout, cin, side, _ = self.filters
        dealt = ops.matmul(self.weight.reshape(-1, self.deal.shape[0]), self.deal)
        filters = dealt.reshape(cin, cout, side, side).transpose(1, 0, 2, 3)
        phases = self.filter(x, ops.cast(filters, x.dtype))[:, :, self.surplus :, self.surplus :]
        return ops.bias_add(ops.pixel_shuffle(phases, self.scale), ops.cast(self.bias, x.dtype))


def enlargement_steps(scale: int) -> tuple[int, ...]:
    """The factors by which a network reaches `scale`: it doubles where it can."""
    return {1: (), 4: (2, 2)}.get(scale, (scale,))
