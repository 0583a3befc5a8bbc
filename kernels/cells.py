"""Subclasses of the stock cells that run the C++ kernels. `fastpath` turns built cells into these.

An input that a kernel cannot take goes to the stock operator, which runs it or says what is wrong with it.
"""

import mindspore as ms
from mindspore import Tensor, nn, ops


def _fits(x: Tensor, channels: int) -> bool:
    return x.dtype == ms.float32 and x.ndim == 4 and x.shape[1] == channels


class FastConv2d(nn.Conv2d):
    def construct(self, x: Tensor) -> Tensor:
        if not _fits(x, self.in_channels):
            return super().construct(x)
        return self.kernel(x, self.weight, self.bias if self.has_bias else self.no_bias, self.settings)


class FastConv2dTranspose(nn.Conv2dTranspose):
    def construct(self, x: Tensor) -> Tensor:
        if not _fits(x, self.in_channels):
            return super().construct(x)
        return self.kernel(x, self.weight, self.bias if self.has_bias else self.no_bias, self.settings)


class FastBatchNorm2d(nn.BatchNorm2d):
    def construct(self, x: Tensor) -> Tensor:
        if not _fits(x, self.num_features):
            return super().construct(x)
        return self.normalize(x, self.no_slope)

    def normalize(self, x: Tensor, slope: Tensor) -> Tensor:
        """BatchNorm, then an activation with this slope on its negative side."""
        mean, variance = self.moving_mean, self.moving_variance
        if self.training if self.use_batch_statistics is None else self.use_batch_statistics:
            out = self.batch_kernel(x, self.gamma, self.beta, slope, mean, variance, self.settings)
            self.assign(mean, ops.stop_gradient(out[1]))
            self.assign(variance, ops.stop_gradient(out[2]))
            return out[0]
        return self.frozen_kernel(x, self.gamma, self.beta, slope, mean, variance, self.settings)


class FastPReLU(nn.PReLU):
    def construct(self, x: Tensor) -> Tensor:
        if x.dtype != ms.float32:
            return super().construct(x)
        return self.kernel(x, self.w)


class FastLeakyReLU(nn.LeakyReLU):
    def construct(self, x: Tensor) -> Tensor:
        if x.dtype != ms.float32:
            return super().construct(x)
        return self.kernel(x, self.w)


class FastMaxPool2d(nn.MaxPool2d):
    def construct(self, x: Tensor) -> Tensor:
        if x.dtype != ms.float32 or x.ndim != 4:
            return super().construct(x)
        return self.kernel(x, self.settings)


class NormActivation(nn.Cell):
    """Runs two neighbours of a SequentialCell as one. They stay its children, and still work alone."""

    def __init__(self, norm: FastBatchNorm2d, activation: nn.Cell, slope: Tensor) -> None:
        super().__init__(auto_prefix=False)
        self.norm, self.activation, self.slope = norm, activation, slope

    def construct(self, x: Tensor) -> Tensor:
        if not _fits(x, self.norm.num_features):
            return self.activation(self.norm(x))
        return self.norm.normalize(x, self.slope)
