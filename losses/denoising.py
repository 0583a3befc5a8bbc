"""The loss of denoising."""

import mindspore as ms
from mindspore import Tensor, nn

from stepcell.losses.means import mean_of


class DenoisingLoss(nn.Cell):
    """The squared error of the restored image, which is that of the estimated noise.

    A mean in float32: the published sum over a batch overflows float16, and Adam ignores the factor.
    """

    def __init__(self, network: nn.Cell) -> None:
        super().__init__()
        self.network = network

    def construct(self, noisy: Tensor, clean: Tensor) -> dict[str, Tensor]:
        error = self.network(noisy).astype(ms.float32) - clean
        return {"mse": mean_of(error * error)}
