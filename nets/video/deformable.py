"""Modulated deformable convolution (Zhu, Hu, Lin and Dai, 2019), as sampling and a matrix product.

Both have gradients on every backend, and an ONNX form.
"""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal, initializer

from stepcell.nets.video.spynet import sample_at


class DeformableConv(nn.Cell):
    """A 3x3 convolution of (N, C, H, W), in which each of `groups` of channels has its own moved taps.

    `offsets` is (N, groups * 9 * 2, H, W), down and then right, in pixels. `mask` (N, groups * 9, H, W) weighs
    the taps.
    """

    def __init__(self, cin: int, cout: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = Parameter(initializer(Normal((9 * cin) ** -0.5), (cout, cin, 3, 3)))
        self.bias = Parameter(np.zeros(cout, np.float32))
        self.taps = Tensor(np.mgrid[-1:2, -1:2].reshape(2, 9).T.reshape(9, 2, 1, 1).astype(np.float32))

    def construct(self, x: Tensor, offsets: Tensor, mask: Tensor) -> Tensor:
        n, c, h, w = x.shape
        rows = n * self.groups
        down, across = ops.split(offsets.reshape(rows, 9, 2, h, w) + self.taps, 1, 2)
        taps = sample_at(x.reshape(rows, -1, h, w), across, down)
        columns = (taps * mask.reshape(rows, 1, -1)).reshape(n, c * 9, h * w)
        out = ops.matmul(ops.cast(self.weight, x.dtype).reshape(1, -1, c * 9), columns)
        return out.reshape(n, -1, h, w) + ops.cast(self.bias, x.dtype).reshape(1, -1, 1, 1)
