"""The multi-view adversarial discriminator (Xu et al. 2023): heads that tell two domains apart."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.nets.blocks import conv, conv_bn

VIEWS = 3


class ReverseGradient(nn.Cell):
    """The identity, whose gradient is multiplied by `-strength`."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def construct(self, x: Tensor) -> Tensor:
        fixed = ops.stop_gradient(x)
        return fixed + (fixed - x) * self.strength


class View(nn.Cell):
    """Features -> their code, their reconstruction from it, and the logit of the second domain."""

    def __init__(self, encoder: nn.Cell, decoder: nn.Cell, classifier: nn.Cell, reversal: float) -> None:
        super().__init__()
        self.encoder, self.decoder, self.classifier = encoder, decoder, classifier
        self.reverse = ReverseGradient(reversal)

    def construct(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = self.encoder(features)
        rebuilt, logit = self.decoder(code), self.classifier(self.reverse(code))
        return code.astype(ms.float32), rebuilt.astype(ms.float32), logit.astype(ms.float32)


def image_views(channels: int, reversal: float = 0.1) -> nn.CellList:
    """Views of a pyramid level (N, channels, H, W). It is signed, so the decoders end without a ReLU."""
    code, hidden = max(channels // 2, 1), max(channels // 4, 1)

    def view() -> View:
        classifier = nn.SequentialCell(
            conv(code, hidden, 1, bias=True), nn.ReLU(), conv(hidden, 1, 1, bias=True)
        )
        return View(conv_bn(channels, code, act=nn.ReLU()), conv_bn(code, channels), classifier, reversal)

    return nn.CellList([view() for _ in range(VIEWS)])


def instance_views(width: int, reversal: float = 0.2) -> nn.CellList:
    """Views of RoI features (M, width)."""

    def view() -> View:
        classifier = nn.SequentialCell(nn.Dense(width, width), nn.ReLU(), nn.Dense(width, 1))
        return View(nn.Dense(width, width), nn.Dense(width, width), classifier, reversal)

    return nn.CellList([view() for _ in range(VIEWS)])
