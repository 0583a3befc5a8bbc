"""Faster R-CNN's four losses, and the matching and sampling of anchors and RoIs that they rest on."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.nets.detection.boxes import centre_and_size, encode, overlaps
from stepcell.nets.detection.faster_rcnn import FasterRCNN
from stepcell.nets.detection.rpn import Proposals
from stepcell.nets.detection.zoo import LAST_PIXEL
from stepcell.runtime.blocks import Fusable, Kernel, Shape
from stepcell.runtime.gather import take
from stepcell.runtime.randomness import Uniform

Terms = dict[str, Tensor]
CROWDED = 0.5  # a candidate with more of its area in a crowd region is not background


class BoxSampler(Fusable):
    """Matches candidate boxes to true ones, and draws a fixed number of them at random.

    Args:
        count: Slots for each image. Those that positives leave go to negatives.
        positive_share: The share of the slots that positives may take.
        positive: The IoU from which a candidate is positive.
        negative: The IoU below which it is negative.
        rescue: If given, each true box's best candidates are positive too, where their IoU is above this.
    """

    def __init__(
        self, count: int, positive_share: float, positive: float, negative: float, rescue: float | None = None
    ) -> None:
        super().__init__()
        self.count, self.most_positives = count, max(1, round(count * positive_share))
        self.positive, self.negative, self.rescue = positive, negative, rescue
        self.uniform, self.top, self.best = Uniform(), ops.TopK(), ops.ArgMaxWithValue(2)

    def construct(
        self, candidates: Tensor, usable: Tensor, boxes: Tensor, crowds: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Takes (N, A, 4), (N, A) as 0 or 1, (N, G, 4) and (N, C, 4); empty slots hold boxes of no size.

        Gives, each (N, count): the candidates drawn, their true boxes, and 1 where a slot is filled and
        where it is positive.
        """
        matches, positive, negative = self.match(candidates, boxes, crowds)
        draws, total = self.uniform(matches.shape) * usable, matches.shape[1]
        bar = self.top(positive * draws, min(self.most_positives, total))[0][:, -1:]
        chosen = (positive * draws >= ops.maximum(bar, 1e-9)).astype(ms.float32)
        priority, drawn = self.top(2 * chosen + negative * draws, min(self.count, total))
        filled, is_positive = (priority > 0).astype(ms.float32), (priority > 1).astype(ms.float32)
        return ops.stop_gradient((drawn, take(matches, drawn), filled, is_positive))

    def match(self, candidates: Tensor, boxes: Tensor, crowds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each (N, A): the true box that a candidate overlaps most; 1 if it is positive; 1 if negative."""
        table = overlaps(candidates, boxes)
        matches, iou = self.best(table)
        positive = (iou >= self.positive).astype(ms.float32)
        if self.rescue is not None:
            bar = ops.maximum(ops.amax(table, 1, True), self.rescue + 1e-6)
            positive = ops.maximum(positive, (table >= bar).any(2).astype(ms.float32))
        clear = ops.amax(overlaps(candidates, crowds, True), 2) <= CROWDED
        negative = ops.logical_and(iou < self.negative, clear).astype(ms.float32) * (1 - positive)
        return matches.astype(ms.int32), positive, negative

    def kernel(self) -> Kernel:
        rescue = 2 if self.rescue is None else self.rescue + 1e-6
        settings = self.count, self.most_positives, self.positive, self.negative, rescue, CROWDED
        return Kernel("SampleBoxes", self.output, self.fits, settings)

    def fused(self, run: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        candidates, usable, boxes, crowds = inputs
        found = run(candidates, self.uniform(candidates.shape[:2]) * usable, boxes, crowds)
        drawn, matches, filled, positive = ops.unstack(ops.stop_gradient(found))
        return ops.cast(drawn, ms.int32), ops.cast(matches, ms.int32), filled, positive

    @staticmethod
    def output(settings: Any, candidates: Shape, *_: Shape) -> Shape:
        return 4, candidates[0], min(settings[0], candidates[1])

    @staticmethod
    def fits(settings: Any, candidates: Shape, usable: Shape, *others: Shape) -> bool:
        lists = all(len(x) == 3 and x[::2] == (candidates[0], 4) for x in (candidates, *others))
        return lists and usable in (candidates[:2], candidates[1:2])


class DetectionLoss(nn.Cell):
    """Images, boxes (N, G, 4), labels (N, G) from 1 and crowd regions (N, C, 4) -> the four terms.

    Args:
        network: The detector.
        proposals: Chooses the proposals to train on, usually more than the detector's own.
        anchor_sampler: Draws anchors for the RPN.
        roi_sampler: Draws proposals and true boxes for the box head.
        inside_only: Train on no anchor that crosses the canvas's edge.
        beta: Where the box head's smooth L1 loss turns from square to linear.
    """

    def __init__(
        self,
        network: FasterRCNN,
        proposals: Proposals,
        anchor_sampler: BoxSampler,
        roi_sampler: BoxSampler,
        inside_only: bool = False,
        beta: float = 1.0,
    ) -> None:
        super().__init__()
        self.network, self.proposals = network, proposals
        self.anchor_sampler, self.roi_sampler = anchor_sampler, roi_sampler
        anchors = proposals.anchors.asnumpy()
        inside = ((anchors >= 0) & (anchors <= proposals.limits.asnumpy())).all(1)
        self.usable_anchors = Tensor(inside | (not inside_only), ms.float32)
        self.sigmoid_loss, self.softmax_loss = (
            ops.SigmoidCrossEntropyWithLogits(),
            ops.SoftmaxCrossEntropyWithLogits(),
        )
        self.rpn_distance, self.head_distance = ops.SmoothL1Loss(1 / 9), ops.SmoothL1Loss(float(beta))

    def construct(self, images: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor) -> Terms:
        return self.detect(images, boxes, labels, crowds)[0]

    def detect(
        self, images: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor
    ) -> tuple[Terms, Tensor, Tensor, Tensor]:
        """The terms; then the finest level, the RoIs' features (N * R, F) and which RoIs are real (N, R)."""
        if self.network.is_zoos:  # It takes that pixel off its answers again.
            boxes = boxes + LAST_PIXEL * (labels > 0).astype(ms.float32).expand_dims(2)
        levels = self.network.neck(self.network.backbone(images))
        logits, deltas = self.network.rpn(levels)
        rpn_class, rpn_box = self.rpn_terms(logits, deltas, boxes, crowds)
        rois, classes, targets, filled = self.draw_rois(logits, deltas, boxes, labels, crowds)
        pooled = self.network.pool(levels, rois)
        head_class, head_box = self.head_terms(pooled, classes, targets, filled)
        terms = {"rpn_class": rpn_class, "rpn_box": rpn_box, "roi_class": head_class, "roi_box": head_box}
        return terms, levels[0], pooled, filled

    def rpn_terms(
        self, logits: Tensor, deltas: Tensor, boxes: Tensor, crowds: Tensor
    ) -> tuple[Tensor, Tensor]:
        anchors = ops.broadcast_to(self.proposals.anchors, deltas.shape)
        drawn, matches, filled, positive = self.anchor_sampler(anchors, self.usable_anchors, boxes, crowds)
        targets = ops.stop_gradient(encode(take(boxes, matches), take(anchors, drawn)))
        wrong = self.sigmoid_loss(take(logits, drawn), positive) * filled
        distance = self.rpn_distance(take(deltas, drawn), targets).sum(2) * positive
        return wrong.mean(), distance.mean()

    def draw_rois(
        self, logits: Tensor, deltas: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """RoIs (N, R, 4), their classes (N, R) with 0 for background, their deltas, and 1 where filled."""
        proposed, kept = self.proposals(logits, deltas)
        candidates = ops.concat((proposed, boxes), 1)
        has_size = (ops.amin(centre_and_size(candidates)[1], 2) > 0).astype(ms.float32)
        usable = ops.concat((kept, (labels > 0).astype(ms.float32)), 1) * has_size
        drawn, matches, filled, positive = self.roi_sampler(candidates, usable, boxes, crowds)
        rois, classes = take(candidates, drawn), take(labels, matches) * positive.astype(ms.int32)
        targets = encode(take(boxes, matches), rois) / self.network.delta_std
        return ops.stop_gradient((rois, classes, targets, filled))

    def head_terms(
        self, pooled: Tensor, classes: Tensor, targets: Tensor, filled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Means within each image, so that splitting a batch among ranks leaves the loss as it is."""
        logits, deltas = self.network.head(pooled)
        truth = ops.one_hot(classes.reshape(-1), logits.shape[1]).astype(ms.float32)
        share = (filled / ops.maximum(filled.sum(1, keepdims=True), 1.0)).reshape(-1) / filled.shape[0]
        own = take(deltas, ops.maximum(classes.reshape(-1, 1) - 1, 0)).reshape(-1, 4)
        distance = self.head_distance(own, targets.reshape(-1, 4)).sum(1) * (1 - truth[:, 0])
        return (self.softmax_loss(logits, truth)[0] * share).sum(), (distance * share).sum()
