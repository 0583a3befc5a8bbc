"""DnCNN."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pytorch.layers import Peer


class Denoising(Peer):
    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__(reference)
        first, *middle, last = self.source["network.noise"].children()
        layers = [layer.conv_bn(act=True) for layer in middle]
        self.noise = nn.Sequential(first[0].conv(), nn.ReLU(inplace=True), *layers, last.conv())

    def forward(self, noisy: Tensor, clean: Tensor) -> dict[str, Tensor]:
        return {"mse": functional.mse_loss(noisy - self.noise(noisy), clean)}
