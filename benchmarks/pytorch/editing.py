"""FSRCNN, added to the bicubic enlargement."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pytorch.layers import Peer


class Editing(Peer):
    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__(reference)
        given, target = reference["batch"]
        self.scale = target.shape[-1] // given.shape[-1]
        layers = self.source["network.body"].children()
        body = [layer.activation() if number % 2 else layer.conv() for number, layer in enumerate(layers)]
        self.correction = nn.Sequential(
            *body, self.source["network.enlarge"].deconv(self.scale, 4, self.scale - 1)
        )
        # MATLAB's bicubic kernel, which is not `interpolate`'s, at each phase of the output.
        gap = ((torch.arange(self.scale)[:, None] + 0.5) / self.scale - 0.5 - torch.arange(-2, 3)).abs()
        near, far = (1.5 * gap - 2.5) * gap**2 + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2
        taps = torch.where(gap <= 1, near, far * (gap <= 2))
        self.filters = torch.einsum("ay,bx->abyx", taps, taps).reshape(-1, 1, 5, 5)

    def bicubic(self, x: Tensor) -> Tensor:
        """Of one channel, mirrored about its edges."""
        for axis in (2, 3):
            x = torch.cat([x.narrow(axis, 0, 2).flip(axis), x, x.narrow(axis, -2, 2).flip(axis)], axis)
        return functional.pixel_shuffle(functional.conv2d(x, self.filters), self.scale)

    def forward(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"mse": functional.mse_loss(self.bicubic(given) + self.correction(given - 0.5), target)}
