"""The loss of heat-map pose networks."""

import mindspore as ms
from mindspore import Tensor, nn, ops


class JointMSE(nn.Cell):
    """Half the mean squared error of the heat maps, each weighted by its joint.

    Takes images (N, 3, H, W), targets (N, K, h, w) and weights (N, K), which are 0 for unlabelled joints.
    """

    def __init__(self, network: nn.Cell) -> None:
        super().__init__()
        self.network = network

    def construct(self, images: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
        # In float16 the squares of these small errors would vanish.
        maps = ops.cast(self.network(images), ms.float32)
        errors = (maps - targets) * weights.reshape(weights.shape + (1, 1))
        return {"heat_maps": 0.5 * (errors * errors).mean()}
