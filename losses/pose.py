"""The losses of heat-map pose networks."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.losses.means import mean_of
from stepcell.nets.blocks import resized
from stepcell.nets.pose.light_head import LightHead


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
        return {"heat_maps": 0.5 * mean_of(errors * errors)}


class JointCrossEntropy(nn.Cell):
    """Each joint's place as a choice among the pixels of its map, against the target as a distribution.

    It takes what `JointMSE` takes. A joint counts by the share of its Gaussian that lies on the map.
    """

    def __init__(self, network: LightHead) -> None:
        super().__init__()
        self.network = network

    def construct(self, images: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
        logits = self.network.logits(images)
        batch, joints, height, width = logits.shape
        scale = targets.shape[2] * targets.shape[3] / (height * width * self.network.gaussian_area)
        wanted = resized(targets, (height, width)).reshape(batch * joints, -1)
        terms = (wanted * ops.log_softmax(logits.reshape(batch * joints, -1), 1)).sum(1)
        return {"heat_maps": -(terms * weights.reshape(-1)).mean() * scale}
