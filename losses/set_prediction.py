"""DETR's loss: each object is matched with one query, and the other queries learn to say "no object"."""

import sys

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.losses.detection import CROWDED, Terms
from stepcell.nets.detection.boxes import centre_and_size, corners
from stepcell.nets.detection.detr import SetDetector
from stepcell.runtime.gather import take

L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0  # in the matching and in the loss, where the class has 1
UNWANTED = 100.0  # a cost above that of any real pair


class Hungarian(nn.Cell):
    """Costs (N, A, B) -> rows and columns (N, min(A, B)) of the one-to-one pairs that cost least in all."""

    def __init__(self) -> None:
        from mindspore.scipy.ops import LinearSumAssignment  # its package logs a warning on import

        super().__init__()
        self.solver, self.no_limit = LinearSumAssignment(), Tensor(sys.maxsize, ms.int64)
        if ms.get_context("device_target") == "GPU":  # which has no kernel for it
            self.solver.set_device("CPU")
        self.each, self.stack, self.unstack = ops.Map(), ops.Stack(), ops.Unstack()

    def construct(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        # The solver raises on NaN, where the train step would only skip the update.
        costs = ops.stop_gradient(ops.where(ops.isfinite(costs), costs, ops.zeros_like(costs)))
        pairs = ops.stop_gradient(self.stack(self.each(self.solve, self.unstack(costs))).astype(ms.int32))
        return pairs[:, 0], pairs[:, 1]

    def solve(self, costs: Tensor) -> Tensor:
        return self.stack(self.solver(costs, self.no_limit, False))


class SetLoss(nn.Cell):
    """Images, boxes (N, G, 4), labels (N, G) from 1, crowd regions (N, C, 4) and sizes (N, 2) -> the terms.

    `class`, `l1` and `giou` are the last decoder layer's. `auxiliary` is their sum over the earlier layers,
    each with a matching of its own.

    Args:
        network: The detector.
        objects: The mean number of objects in an image. The paper divides by each batch's own count, which
            would make the loss depend on how the batch is split among ranks.
        auxiliary: Whether the earlier layers are trained to detect too.
        class_weight: The weight of the class term. The matching does not follow it.
        idle_weight: In that term, the weight of a query without an object, over that of one with.
    """

    def __init__(
        self,
        network: SetDetector,
        objects: float,
        auxiliary: bool = True,
        class_weight: float = 1.0,
        idle_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.network, self.hungarian = network, Hungarian()
        self.layers = network.depth if auxiliary else 1
        queries = network.query_count
        self.objects, self.idle_weight = float(min(objects, queries)), idle_weight
        self.class_share = class_weight / (self.objects + idle_weight * (queries - self.objects))
        self.product = ops.BatchMatMul(transpose_b=True)

    def construct(
        self, images: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor, sizes: Tensor
    ) -> Terms:
        layers = self.layers
        logits, predicted = self.network.head(ops.concat(self.network.states(images, sizes)[-layers:]))
        extents = ops.concat((sizes, sizes), 1).astype(ms.float32).reshape(-1, 1, 4)
        boxes, crowds = ops.tile(boxes / extents, (layers, 1, 1)), ops.tile(crowds / extents, (layers, 1, 1))
        by_image = self.terms(logits, predicted, boxes, ops.tile(labels, (layers, 1)), crowds)
        by_layer = by_image.reshape(layers, -1, 3).mean(1)
        terms = {"class": by_layer[-1, 0], "l1": by_layer[-1, 1], "giou": by_layer[-1, 2]}
        if layers > 1:
            terms["auxiliary"] = by_layer[:-1].sum()
        return terms

    def terms(
        self, logits: Tensor, predicted: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor
    ) -> Tensor:
        """(N, 3) each image's terms, from the head's outputs and boxes as fractions of the image."""
        truth = ops.one_hot(ops.maximum(labels - 1, 0), logits.shape[2]).astype(ms.float32)
        real = (labels > 0).astype(ms.float32)
        slots, queries = self.match(self.probabilities(logits), predicted, truth, boxes, real)
        real = take(real, slots)
        chosen, boxes, truth = take(predicted, queries), take(boxes, slots), take(truth, slots)
        l1, giou = box_costs(chosen, boxes)
        taken = (ops.one_hot(queries, logits.shape[1]).astype(ms.float32) * real.expand_dims(2)).sum(1)
        idle = ops.stop_gradient((1 - taken) * outside(corners(predicted), crowds))
        matched = (self.matched_costs(take(logits, queries), truth, chosen, boxes) * real).sum(1)
        wrong, shares = matched + (self.idle_costs(logits) * idle).sum(1), real / self.objects
        return ops.stack((wrong * self.class_share, (l1 * shares).sum(1), (giou * shares).sum(1)), 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return ops.exp(ops.log_softmax(logits, -1))

    def matched_costs(self, logits: Tensor, truth: Tensor, predicted: Tensor, boxes: Tensor) -> Tensor:
        """(N, G): the class term of each pair of a query and an object."""
        return -(ops.log_softmax(logits, -1) * truth).sum(2)

    def idle_costs(self, logits: Tensor) -> Tensor:
        """(N, Q): that of each query, if it has no object."""
        return -self.idle_weight * ops.log_softmax(logits, -1)[:, :, -1]

    def match(
        self, probabilities: Tensor, predicted: Tensor, truth: Tensor, boxes: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pairs of a slot and a query. An empty slot costs the same with any query, so it takes one left over."""
        l1, giou = box_costs(ops.stop_gradient(predicted).expand_dims(1), boxes.expand_dims(2))
        costs, real = l1 + giou - self.product(truth, ops.stop_gradient(probabilities)), real.expand_dims(2)
        return self.hungarian(costs * real + UNWANTED * (1 - real))


class VarifocalSetLoss(SetLoss):
    """For a sigmoid on each class, as in RT-DETR: a score learns its box's IoU (Zhang et al. 2021)."""

    def __init__(self, network: SetDetector, objects: float, class_weight: float = 1.0) -> None:
        super().__init__(network, objects, auxiliary=False)
        self.class_share = class_weight / self.objects
        self.is_class = Tensor([1.0] * network.classes + [0.0], ms.float32)

    def probabilities(self, logits: Tensor) -> Tensor:
        return 2 * ops.sigmoid(logits)  # The matching weighs the class as it does the GIoU.

    def matched_costs(self, logits: Tensor, truth: Tensor, predicted: Tensor, boxes: Tensor) -> Tensor:
        predicted = corners(predicted)
        shared = _area(ops.maximum(predicted, boxes), ops.minimum(predicted, boxes))
        iou = shared / (_area(predicted, predicted) + _area(boxes, boxes) - shared + 1e-12)
        target = truth * ops.stop_gradient(iou).expand_dims(2)
        return (target * (ops.Softplus()(logits) - target * logits) + (1 - truth) * self._absent(logits)).sum(
            2
        )

    def idle_costs(self, logits: Tensor) -> Tensor:
        return self._absent(logits).sum(2)

    def _absent(self, logits: Tensor) -> Tensor:
        score = ops.stop_gradient(ops.sigmoid(logits))
        return 0.75 * score * score * ops.Softplus()(logits) * self.is_class


def box_costs(predicted: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and sizes (..., 4) against corners (..., 4): the weighted L1 distance and 1 - generalised IoU."""
    l1 = ops.abs(predicted - ops.concat(centre_and_size(boxes), -1)).sum(-1)
    predicted = corners(predicted)
    inner, outer = ops.minimum(predicted, boxes), ops.maximum(predicted, boxes)
    shared = _area(outer, inner)
    union = _area(predicted, predicted) + _area(boxes, boxes) - shared + 1e-12
    hull = _area(inner, outer) + 1e-12
    return L1_WEIGHT * l1, GIOU_WEIGHT * (2 - shared / union - union / hull)


def outside(boxes: Tensor, crowds: Tensor) -> Tensor:
    """(N, Q, 4), (N, C, 4) -> (N, Q) 1 for each box that does not lie mostly in a crowd region."""
    boxes, crowds = boxes.expand_dims(2), crowds.expand_dims(1)
    shared = _area(ops.maximum(boxes, crowds), ops.minimum(boxes, crowds))
    return (shared <= CROWDED * _area(boxes, boxes)).all(2).astype(ms.float32)


def _area(first: Tensor, second: Tensor) -> Tensor:
    """The area of the box from `first`'s top left corner to `second`'s bottom right one; 0 if there is none."""
    left, top, _, _ = ops.Unstack(-1)(first)
    _, _, right, bottom = ops.Unstack(-1)(second)
    return ops.relu(right - left) * ops.relu(bottom - top)
