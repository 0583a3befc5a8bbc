"""SimpleBaseline."""

from typing import Any

from torch import Tensor, nn

from benchmarks.pytorch.layers import Peer
from benchmarks.pytorch.resnet import ResNet


class Pose(Peer):
    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__(reference)
        network = self.source["network"]
        self.backbone = ResNet(network["backbone"])
        doublings = [
            nn.Sequential(step[0].deconv(2, 1), step[1].norm(), nn.ReLU(inplace=True))
            for step in network["upsample"].children()
        ]
        self.head = nn.Sequential(*doublings, network["maps"].conv())

    def forward(self, images: Tensor, targets: Tensor, weights: Tensor) -> dict[str, Tensor]:
        errors = (self.head(self.backbone(images)[-1]) - targets) * weights[:, :, None, None]
        return {"heat_maps": 0.5 * errors.square().mean()}
