"""The region proposal network of Ren et al. 2015: its head, its anchors, and the choice of proposals."""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal
from numpy.typing import NDArray

from stepcell.nets.blocks import conv
from stepcell.nets.detection.boxes import clip, decode
from stepcell.runtime.gather import take


class RpnHead(nn.Cell):
    """Pyramid levels -> logits (N, A) and deltas (N, A, 4), by level, row, column and anchor shape."""

    def __init__(self, width: int, shapes: int) -> None:
        super().__init__()
        options = {"weight_init": Normal(0.01), "bias_init": "zeros"}
        self.hidden = nn.SequentialCell([conv(width, width, 3, 1, bias=True, **options), nn.ReLU()])
        self.logits = conv(width, shapes, 1, 1, bias=True, **options)
        self.deltas = conv(width, 4 * shapes, 1, 1, bias=True, **options)

    def construct(self, levels: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        batch, width = levels[0].shape[:2]
        hidden = tuple([self.hidden(level).reshape(batch, width, -1, 1) for level in levels])
        column = ops.concat(hidden, 2)  # 1x1 convolutions take all levels at once, which compiles sooner
        logits = self.logits(column).transpose(0, 2, 3, 1).reshape(batch, -1)
        deltas = self.deltas(column).transpose(0, 2, 3, 1).reshape(batch, -1, 4)
        return logits.astype(ms.float32), deltas.astype(ms.float32)


class Proposals(nn.Cell):
    """The head's outputs -> the best boxes (N, count, 4) and which slots hold one (N, count), as 0 or 1.

    Args:
        anchors: (A, 4) for each level.
        canvas: Height and width of the images.
        per_level: How many of each level's best anchors are decoded.
        count: How many boxes are kept after suppression within each level.
        overlap: The IoU above which the lesser of two boxes is suppressed.
    """

    def __init__(
        self,
        anchors: Sequence[NDArray[np.float32]],
        canvas: tuple[int, int],
        per_level: int,
        count: int,
        overlap: float = 0.7,
    ) -> None:
        super().__init__()
        sizes = [len(level) for level in anchors]
        starts, quotas = np.cumsum([0, *sizes[:-1]]).tolist(), [min(per_level, size) for size in sizes]
        self.levels = tuple(zip(starts, sizes, quotas, strict=True))
        self.candidates, self.count = sum(quotas), min(count, sum(quotas))
        self.anchors = Tensor(np.concatenate(anchors))
        self.limits = Tensor(canvas[::-1] * 2, ms.float32)
        self.starts = Tensor(np.repeat(starts, quotas), ms.int32)
        # Moving each level's boxes to a place of their own lets one suppression serve all levels.
        self.places = Tensor(np.repeat(np.arange(len(sizes)) * (max(canvas) + 1), sizes)[:, None], ms.float32)
        # Flat areas give equal logits, and each runtime orders those in its own way.
        self.tie_break = Tensor(np.concatenate([np.linspace(0, 0.02, size) for size in sizes]), ms.float32)
        self.ranks = Tensor(np.arange(self.candidates, 0, -1), ms.float32)
        self.top, self.nms, self.slice = ops.TopK(), ops.NMSWithMask(overlap), ops.Slice()
        self.to_float(ms.float32)  # float16 is too coarse for pixels

    def construct(self, logits: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        best = self.best_anchors(ops.stop_gradient(logits) - self.tie_break)
        boxes = decode(take(ops.stop_gradient(deltas), best), ops.gather(self.anchors, best, 0))
        boxes = clip(boxes, self.limits)
        rank, kept = self.top(
            self.survivors(boxes + ops.gather(self.places, best, 0)) * self.ranks, self.count
        )
        return take(boxes, kept), ops.minimum(rank, 1.0)

    def best_anchors(self, logits: Tensor) -> Tensor:
        """(N, candidates) each level's best anchors, in one falling order."""
        scores: tuple[Tensor, ...] = ()
        indices: tuple[Tensor, ...] = ()
        for start, size, quota in self.levels:
            score, index = self.top(self.slice(logits, (0, start), (logits.shape[0], size)), quota)
            scores, indices = scores + (score,), indices + (index,)
        return take(ops.concat(indices, 1) + self.starts, self.top(ops.concat(scores, 1), self.candidates)[1])

    def survivors(self, boxes: Tensor) -> Tensor:
        """(N, candidates) 1 for each box that no earlier one suppresses.

        NMSWithMask answers in an order of its own making. With ranks for scores, that is the given one.
        """
        masks: tuple[Tensor, ...] = ()
        for i in range(boxes.shape[0]):
            mask = self.nms(ops.concat((boxes[i], self.ranks.reshape(-1, 1)), 1))[2]
            masks += (mask.astype(ms.float32).reshape(1, -1),)
        return ops.concat(masks, 0)
