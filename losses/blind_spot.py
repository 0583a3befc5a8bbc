"""Learning to denoise from noisy pictures alone: a blind-spot network teaches an ordinary one."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal, initializer
from numpy.typing import NDArray

from stepcell.losses.means import mean_of
from stepcell.nets.blocks import conv
from stepcell.runtime.blocks import Paths, Shortcut

_WIDTH = 48
_LEAST_VARIANCE = 0.5  # of a guess's error, over the measured noise's: that may have been measured too high


class _Block(Shortcut):
    def __init__(self, first: nn.Conv2d) -> None:
        super().__init__()
        self.body = nn.SequentialCell(first, nn.ReLU(), conv(_WIDTH, _WIDTH, 1, bias=True))

    def paths(self) -> Paths:
        return (self.body,), (), ()


class BlindSpotNetwork(nn.Cell):
    """Guesses each pixel without seeing its `spot` (C, k, k), so it cannot learn noise that is related within that.

    (N, C, H + k - 1, W + k - 1), in deviations of the noise -> the guess (N, C, H, W), and the logarithm of its doubt.
    """

    def __init__(self, spot: NDArray[np.bool_]) -> None:
        super().__init__()
        self.channels, side, _ = spot.shape
        near = np.arange(side) - side // 2
        distance = np.hypot(near, near[:, None])
        nearest = np.where(spot, np.inf, distance).min((1, 2), keepdims=True)
        mean = np.exp(-0.5 * (distance / (0.3 + 0.5 * nearest)) ** 2) * ~spot
        mean /= mean.sum((1, 2), keepdims=True)
        self.visible, self.mean = Tensor(~spot[None], ms.float32), Tensor(mean[None], ms.float32)
        self.means = Tensor(np.eye(self.channels)[:, :, None, None] * mean, ms.float32)
        self.weight = Parameter(initializer(Normal((3 * spot.size) ** -0.5), (_WIDTH, *spot.shape)))
        self.filter = ops.Conv2D(
            _WIDTH + self.channels, (side, side), 1, "valid", (0,) * 4, (1,) * 4, (1,) * 4
        )
        # Windows this far away do not reach the spot. Those on a hidden row or column hide it too.
        hidden = spot.any(0)
        rows, columns = np.nonzero(hidden & ~hidden.all(0) & ~hidden.all(1, keepdims=True))
        away = side // 2 + 1 + int(np.abs(near[np.r_[rows, columns]]).max(initial=0))
        self.body = nn.SequentialCell(
            nn.ReLU(),
            conv(_WIDTH, _WIDTH, 1, bias=True),
            nn.ReLU(),
            _Block(conv(_WIDTH, _WIDTH, 3, bias=True, dilation=away)),
            _Block(conv(_WIDTH, _WIDTH, 1, bias=True)),
            conv(_WIDTH, 2 * self.channels, 1, bias=True, weight_init=Normal(0.01), bias_init="zeros"),
        )

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.weight * self.visible
        weight = (
            weight - weight.sum((2, 3), keepdims=True) * self.mean
        )  # blind to brightness, which `means` carries
        seen = self.filter(x, ops.concat((weight, self.means)))
        learnt = self.body(seen[:, :_WIDTH]).astype(ms.float32)
        return seen[:, _WIDTH:] + learnt[:, : self.channels], learnt[:, self.channels :]


class BlindSpotLoss(nn.Cell):
    """The teacher learns each noisy pixel's likelihood. `network` learns its picture back from under fresh noise.

    The teacher's picture is its guess, and as much of the pixel itself as its doubt asks for (Laine et al. 2019).

    Args:
        network: Noisy in, clean out, with `channels` channels. A grey patch is repeated for it.
        spot: The teacher's blind spot, for each opponent colour.
        opponents: The rotation to those.
    """

    def __init__(
        self, network: nn.Cell, channels: int, spot: NDArray[np.bool_], opponents: NDArray[np.float32]
    ) -> None:
        super().__init__()
        self.network, self.teacher = network, BlindSpotNetwork(spot)
        self.margin, self.repeats = spot.shape[1] // 2, channels // len(spot)
        self.forth, self.back = (Tensor(x[None, :, :, None, None].copy()) for x in (opponents, opponents.T))

    def construct(self, noisy: Tensor, fresh: Tensor, variance: Tensor) -> dict[str, Tensor]:
        """Patches (N, C, ...) with their margin; fresh noise; and the noise's variance in each opponent colour."""
        unit = variance.mean((1, 2, 3), keep_dims=True)
        deviation, variance, margin = ops.sqrt(unit), variance / unit, self.margin
        seen = _rotated(self.forth, noisy - noisy.mean((2, 3), keep_dims=True)) / deviation
        guess, doubt = self.teacher(seen)
        error = seen[:, :, margin:-margin, margin:-margin] - guess
        spread = _LEAST_VARIANCE + ops.exp(ops.minimum(doubt, 8.0))
        # Weighted by the deviation, or it would give up on edges (Seitzer et al. 2022).
        surprise = (error * error / (variance * spread) + ops.log(2 * spread)) * ops.stop_gradient(
            ops.sqrt(spread)
        )
        noise = _rotated(self.back, error / ops.maximum(spread, 1.0)) * deviation
        clean = ops.stop_gradient(noisy[:, :, margin:-margin, margin:-margin] - noise)
        missed = (
            self.network(ops.tile(clean + fresh, (1, self.repeats, 1, 1))).astype(ms.float32) - clean
        ) / deviation
        return {"blind_spot": mean_of(surprise), "distilled": mean_of(missed * missed)}


def _rotated(matrix: Tensor, planes: Tensor) -> Tensor:
    return (matrix * planes.expand_dims(1)).sum(2)
