"""Faster R-CNN (Ren et al. 2015) from replaceable parts, with static shapes."""

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture
from stepcell.nets.detection.boxes import clip, decode
from stepcell.nets.detection.rpn import Proposals

DELTA_STD = (0.1, 0.1, 0.2, 0.2)  # the box head's deltas are in these units


class BoxHead(nn.Cell):
    """Pooled features (M, F) -> logits (M, 1 + classes), background first, and deltas (M, classes, 4)."""

    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.features, self.width = features, width
        self.hidden = nn.SequentialCell(
            nn.Dense(features, width, "xavier_uniform", "zeros"),
            nn.ReLU(),
            nn.Dense(width, width, "xavier_uniform", "zeros"),
            nn.ReLU(),
        )
        self.logits = nn.Dense(width, 1 + classes, Normal(0.01), "zeros")
        self.deltas = nn.Dense(width, 4 * classes, Normal(0.001), "zeros")

    def construct(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(pooled)
        deltas = self.deltas(hidden).reshape(pooled.shape[0], -1, 4)
        return self.logits(hidden).astype(ms.float32), deltas.astype(ms.float32)


class FasterRCNN(nn.Cell):
    """Images (N, 3, H, W) -> boxes (N, R, classes, 4) and scores (N, R, classes), before the final NMS.

    Boxes are corners as fractions of the canvas. A slot without a proposal has scores of 0.

    Args:
        trunk: Images -> stages.
        neck: Stages -> pyramid levels.
        rpn: Levels -> a logit and four deltas for each anchor.
        proposals: Those -> boxes worth a closer look.
        pool: Levels and boxes -> a feature vector for each box.
        head: Those -> class logits, and deltas for each class.
    """

    def __init__(
        self, trunk: nn.Cell, neck: nn.Cell, rpn: nn.Cell, proposals: Proposals, pool: nn.Cell, head: nn.Cell
    ) -> None:
        super().__init__()
        self.trunk, self.neck, self.rpn = trunk, neck, rpn
        self.proposals, self.pool, self.head = proposals, pool, head
        self.delta_std = Tensor(DELTA_STD, ms.float32)

    def construct(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.neck(self.trunk(images))
        rois, filled = self.proposals(*self.rpn(levels))
        logits, deltas = self.head(self.pool(levels, rois))
        batch, count = filled.shape
        scores = ops.softmax(logits, -1)[:, 1:].reshape(batch, count, -1) * filled.reshape(batch, count, 1)
        boxes = decode(deltas.reshape(batch, count, -1, 4) * self.delta_std, rois.reshape(batch, count, 1, 4))
        return clip(boxes, self.proposals.limits) / self.proposals.limits, scores


ARCHITECTURE = Architecture(cell=FasterRCNN)
