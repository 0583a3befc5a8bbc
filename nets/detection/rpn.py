"""The region proposal network of Ren et al. 2015: its head, its anchors, and the choice of proposals."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal
from numpy.typing import NDArray

from stepcell.nets.blocks import conv
from stepcell.nets.detection.boxes import (
    MAX_LOG_GROWTH,
    centre_and_size,
    clip,
    decode,
    grid_anchors,
    torchvision_anchors,
)
from stepcell.runtime.blocks import Fusable, Kernel, Shape
from stepcell.runtime.errors import InputError
from stepcell.runtime.gather import take

TIE_BREAK = 0.02
LEAST_SIDE = 1e-3
NMS_LIMIT = 2864  # the most boxes that NMSWithMask takes on Ascend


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


@attrs.frozen
class Anchors:
    """Where the anchors lie. Their side is `scale` strides of their level, and ratios are height / width."""

    strides: tuple[int, ...]
    scale: float
    ratios: Sequence[float]
    torchvision: bool = False

    def on(self, canvas: tuple[int, int], shapes: Sequence[tuple[int, int]]) -> list[NDArray[np.float32]]:
        """(A, 4) for each level, from the height and width of the canvas and of the levels."""
        levels = [
            (shape, stride, self.scale * stride) for shape, stride in zip(shapes, self.strides, strict=True)
        ]
        if self.torchvision:
            return [torchvision_anchors(shape, canvas, side, self.ratios) for shape, _, side in levels]
        return [grid_anchors(shape, stride, side, self.ratios) for shape, stride, side in levels]


class Proposals(Fusable):
    """The head's outputs -> the best boxes (N, count, 4) and which slots hold one (N, count), as 0 or 1.

    An empty slot holds zeros.

    Args:
        anchors: (A, 4) for each level.
        canvas: Height and width of the images.
        per_level: How many of each level's best anchors are decoded.
        count: How many boxes are kept after suppression within each level.
        overlap: The IoU above which the lesser of two boxes is suppressed.
        tie_break: How much a level's last anchor is held back against its first. Flat areas give equal
            logits, and each runtime would order those in its own way.
    """

    def __init__(
        self,
        anchors: Sequence[NDArray[np.float32]],
        canvas: tuple[int, int],
        per_level: int,
        count: int,
        overlap: float = 0.7,
        tie_break: float = TIE_BREAK,
    ) -> None:
        super().__init__()
        self.per_level, self.wanted, self.overlap, self.hold_back = per_level, count, overlap, tie_break
        sizes = [len(level) for level in anchors]
        starts, quotas = np.cumsum([0, *sizes[:-1]]).tolist(), [min(per_level, size) for size in sizes]
        self.levels = tuple(zip(starts, sizes, quotas, strict=True))
        self.candidates, self.count = sum(quotas), min(count, sum(quotas))
        self.anchors = Tensor(np.concatenate(anchors))
        self.canvas, self.limits = (canvas[0], canvas[1]), Tensor(canvas[::-1] * 2, ms.float32)
        self.starts = Tensor(np.repeat(starts, quotas), ms.int32)
        # Moving each level's boxes to a place of their own lets one suppression serve all levels.
        self.places = Tensor(np.repeat(np.arange(len(sizes)) * (max(canvas) + 1), sizes)[:, None], ms.float32)
        self.runs = _runs(quotas)
        self.level_keys = Tensor(np.repeat(np.arange(len(sizes)) * self.candidates, sizes), ms.float32)
        self.tie_break = Tensor(np.concatenate([np.linspace(0, tie_break, n) for n in sizes]), ms.float32)
        self.ranks = Tensor(np.arange(self.candidates, 0, -1), ms.float32)
        self.top, self.nms, self.slice = ops.TopK(), ops.NMSWithMask(overlap), ops.Slice()
        self.to_float(ms.float32)  # float16 is too coarse for pixels

    def construct(
        self, logits: Tensor, deltas: Tensor, limits: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """With each image's own `limits` (N, 1, 4), boxes are cut to those, and any left empty is dropped."""
        best, ranks = self.best_anchors(ops.stop_gradient(logits) - self.tie_break), self.ranks
        if len(self.runs) > 1:  # level by level, each still in falling order
            order = self.top(ranks - ops.gather(self.level_keys, best, 0), self.candidates)[1]
            best, ranks = take(best, order), ops.gather(ranks, order, 0)
        boxes = decode(take(ops.stop_gradient(deltas), best), ops.gather(self.anchors, best, 0))
        boxes = self.cut(boxes, self.limits if limits is None else limits)
        ranks = self.survivors(boxes + ops.gather(self.places, best, 0)) * ranks
        if limits is not None:
            ranks = ranks * (ops.ReduceMin()(centre_and_size(boxes)[1], 2) > LEAST_SIDE).astype(ms.float32)
        rank, kept = self.top(ranks, self.count)
        filled = ops.minimum(rank, 1.0)
        return take(boxes, kept) * filled.reshape(-1, self.count, 1), filled

    def cut(self, boxes: Tensor, limits: Tensor) -> Tensor:
        return clip(boxes, limits)

    def kernel(self) -> Kernel:
        settings = self.count, self.nms.iou_threshold, MAX_LOG_GROWTH, *sum(self.levels, ())
        return Kernel("Propose", self.output, self.fits, settings)

    def fused(self, run: Callable[..., Tensor], *inputs: Any) -> tuple[Tensor, Tensor]:
        own = len(inputs) > 2 and inputs[2] is not None
        limits, least = inputs[2] if own else self.limits, Tensor([LEAST_SIDE if own else -1.0], ms.float32)
        logits, deltas = ops.stop_gradient(inputs[:2])
        found = ops.stop_gradient(run(logits, deltas, self.anchors, self.tie_break, limits, least))
        slots = found.shape[:2]
        filled = self.slice(found, (0, 0, 4), slots + (1,))
        return self.slice(found, (0, 0, 0), slots + (4,)), ops.reshape(filled, slots)

    @staticmethod
    def output(settings: Any, logits: Shape, *_: Shape) -> Shape:
        return logits[0], settings[0], 5

    @staticmethod
    def fits(settings: Any, logits: Shape, deltas: Shape, limits: Shape = (4,)) -> bool:
        anchors = settings[-3] + settings[-2]
        return deltas == (*logits, 4) and logits[1:] == (anchors,) and limits in ((4,), (logits[0], 1, 4))

    def with_quota(self, count: int) -> "Proposals":
        """The same, with `count` boxes from each level and in all."""
        anchors = np.split(self.anchors.asnumpy(), [start for start, _, _ in self.levels[1:]])
        return Proposals(anchors, self.canvas, count, count, self.overlap, self.hold_back)

    def with_anchors(self, anchors: Sequence[NDArray[np.float32]], canvas: tuple[int, int]) -> "Proposals":
        """The same, for another canvas."""
        return type(self)(anchors, canvas, self.per_level, self.wanted, self.overlap, self.hold_back)

    def best_anchors(self, logits: Tensor) -> Tensor:
        """(N, candidates) each level's best anchors, in one falling order."""
        scores: tuple[Tensor, ...] = ()
        indices: tuple[Tensor, ...] = ()
        for start, size, quota in self.levels:
            score, index = self.top(self.slice(logits, (0, start), (logits.shape[0], size)), quota)
            scores, indices = scores + (score,), indices + (index,)
        return take(ops.concat(indices, 1) + self.starts, self.top(ops.concat(scores, 1), self.candidates)[1])

    def survivors(self, boxes: Tensor) -> Tensor:
        """(N, candidates) 1 for each box that no earlier one of its run suppresses.

        NMSWithMask answers in an order of its own making. With ranks for scores, that is the given one.
        """
        masks: tuple[Tensor, ...] = ()
        for i in range(boxes.shape[0]):
            rows = ops.concat((boxes[i], self.ranks.reshape(-1, 1)), 1)
            for start, size in self.runs:
                masks += (self.nms(self.slice(rows, (start, 0), (size, 5)))[2].astype(ms.float32),)
        return ops.concat(masks, 0).reshape(-1, self.candidates)


def _runs(quotas: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """The start and size of each run of whole levels' candidates that one suppression can take."""
    if max(quotas) > NMS_LIMIT and ms.get_context("device_target") == "Ascend":
        raise InputError(f"Ascend takes at most {NMS_LIMIT:,} proposals from a level, not {max(quotas):,}.")
    runs = [(0, quotas[0])]
    for quota in quotas[1:]:
        start, size = runs.pop()
        runs += (
            [(start, size + quota)] if size + quota <= NMS_LIMIT else [(start, size), (start + size, quota)]
        )
    return tuple(runs)
