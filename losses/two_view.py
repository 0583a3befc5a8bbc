"""Detection on an image and on its perturbed copy, with heads that drive the features of both together."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.losses.detection import DetectionLoss, Terms
from stepcell.nets.detection.domain_heads import VIEWS, image_views, instance_views


class ViewTerms(nn.Cell):
    """One level's terms, summed over its views and both domains.

    Takes features (M, C, ...), and each row's domain (M, 1) and share (M, 1) of the mean. Gives the domain,
    reconstruction and diversity terms, and each row's mean probability (M, 1) of the second domain.
    """

    def __init__(self, views: nn.CellList) -> None:
        super().__init__()
        self.views = views
        self.cross_entropy = ops.SigmoidCrossEntropyWithLogits()

    def construct(
        self, features: Tensor, domains: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        # Raw features grow without bound as they chase their own reconstruction, and swamp the detector.
        features = _standardised(features.astype(ms.float32)).reshape(features.shape)
        target = ops.stop_gradient(features)
        domain, reconstruction, distance, probability = 0.0, 0.0, 0.0, 0.0
        codes: tuple[Tensor, ...] = ()
        for view in self.views:
            code, rebuilt, logits = view(features)
            logits = logits.reshape(features.shape[0], -1)
            domain = domain + _row_means(self.cross_entropy(logits, ops.broadcast_to(domains, logits.shape)))
            reconstruction = reconstruction + _row_means(ops.square(rebuilt - target))
            probability = probability + _row_means(ops.sigmoid(logits)) / VIEWS
            codes = codes + (_standardised(code),)
        for i in range(VIEWS):
            distance = distance + _row_means(ops.square(codes[i] - codes[i - 1]))
        diversity = ops.exp(-(distance * shares).sum())
        return (domain * shares).sum(), (reconstruction * shares).sum(), diversity, probability


class TwoViewLoss(nn.Cell):
    """A detection batch and its second view (N, 3, H, W) -> both views' four terms, added, and four more.

    Args:
        detection: The plain loss, whose detector has a `BoxHead`.
        channels: Channels of the pyramid.
        weight: The weight of the domain, reconstruction, diversity and consistency terms.
    """

    def __init__(self, detection: DetectionLoss, channels: int, weight: float = 0.1) -> None:
        super().__init__()
        head = detection.network.head
        self.detection, self.weight = detection, weight
        self.image_level = ViewTerms(image_views(channels))
        self.embed = nn.SequentialCell(nn.Dense(head.features, head.width), nn.ReLU())
        self.instance_level = ViewTerms(instance_views(head.width))
        self.domains = Tensor([[0.0], [1.0]], ms.float32)

    def construct(
        self, images: Tensor, boxes: Tensor, labels: Tensor, crowds: Tensor, second: Tensor
    ) -> Terms:
        batch = images.shape[0]
        terms, level, pooled, filled = self.detection.detect(
            ops.concat((images, second)), _twice(boxes), _twice(labels), _twice(crowds)
        )
        shares = filled / ops.maximum(filled.sum(1, keepdims=True), 1.0) / batch
        whole = self.image_level(level, self.domain_of(2 * batch), Tensor(1 / batch, ms.float32))
        parts = self.instance_level(
            self.embed(pooled), self.domain_of(pooled.shape[0]), shares.reshape(-1, 1)
        )
        disagreement = ops.square(parts[3].reshape(filled.shape) - ops.stop_gradient(whole[3]))
        return {
            "rpn_class": 2 * terms["rpn_class"],
            "rpn_box": 2 * terms["rpn_box"],
            "roi_class": 2 * terms["roi_class"],
            "roi_box": 2 * terms["roi_box"],
            "domain": self.weight * (whole[0] + parts[0]),
            "reconstruction": self.weight * (whole[1] + parts[1]),
            "diversity": self.weight * (whole[2] + parts[2]),
            "consistency": self.weight * (disagreement * shares).sum(),
        }

    def domain_of(self, rows: int) -> Tensor:
        """Each row's domain (rows, 1): 0 for the first half and 1 for the second."""
        return ops.broadcast_to(self.domains, (2, rows // 2)).reshape(rows, 1)


def _twice(x: Tensor) -> Tensor:
    return ops.concat((x, x))


def _row_means(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1).mean(1, True)


def _standardised(code: Tensor) -> Tensor:
    """(M, ...) -> (M, F), each row with mean 0 and variance 1."""
    code = code.reshape(code.shape[0], -1)
    centred = code - _row_means(code)
    return centred * ops.rsqrt(_row_means(ops.square(centred)) + 1e-5)
