"""Margin softmax over identities, with the class weights whole or split over ranks."""

import math

import attrs
import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import NDArray

from stepcell.runtime.randomness import Uniform

ROW_MULTIPLE = 16
_DRAW_ROWS = 4096
_LARGEST_COSINE = 1 - 1e-6  # The slope of arccos is infinite at 1 and -1.
_ABSENT = -1e4  # A logit that softmax gives no share. Infinity would make NaN of a shard that is all padding.


@attrs.frozen
class Shard:
    """One of `count` equal parts of the class weights. The padding rows lie at the end of the whole."""

    index: int = 0
    count: int = 1

    def rows(self, classes: int) -> range:
        size = math.ceil(classes / (ROW_MULTIPLE * self.count)) * ROW_MULTIPLE
        return range(self.index * size, (self.index + 1) * size)


def initial_rows(rows: range, classes: int, embedding: int, seed: int) -> NDArray[np.float32]:
    """Class weights from N(0, 0.01²), and zeros for padding.

    They are drawn in blocks, so that a class starts the same on any number of ranks, and no rank holds all.
    """
    weights = np.zeros((len(rows), embedding), np.float32)
    stop = min(rows.stop, classes)
    for block in range(rows.start - rows.start % _DRAW_ROWS, stop, _DRAW_ROWS):
        first, last = max(block, rows.start), min(block + _DRAW_ROWS, stop)
        if first < last:
            drawn = np.random.default_rng([seed, block]).standard_normal(
                (last - block, embedding), np.float32
            )
            weights[first - rows.start : last - rows.start] = 0.01 * drawn[first - block :]
    return weights


class Margin(nn.Cell):
    """The margin: cos θ -> cos(a·θ + m) - b. Past a·θ + m = π, where that would rise again, it falls with cos θ."""

    def __init__(self, a: float = 1.0, m: float = 0.0, b: float = 0.0) -> None:
        super().__init__()
        self.a, self.m, self.b = float(a), float(m), float(b)
        rest = max(math.pi - (math.pi - m) / a, 0.0)
        self.turn = -math.cos(rest)
        # The first is ArcFace's m·sin m. The second keeps the curve falling at any margin.
        self.drop = max(rest * math.sin(rest), 1 - math.cos(rest))

    def construct(self, cosine: Tensor) -> Tensor:
        if self.a == 1 and self.m == 0:
            return cosine - self.b
        angle = ops.acos(ops.clamp(cosine, -_LARGEST_COSINE, _LARGEST_COSINE))
        bent = ops.cos(self.a * angle + self.m)
        return ops.select(cosine > self.turn, bent, cosine - self.drop) - self.b


class AcrossRanks(nn.Cell):
    """The three collectives of a sharded softmax. With a single shard, each gives back its input."""

    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self.alone = shard.count == 1
        self.count = shard.count
        if not self.alone:
            self.all_reduce, self.all_gather = ops.AllReduce(), ops.AllGather()
            self.slot = Tensor(np.eye(shard.count, dtype=np.float32)[shard.index].reshape(-1, 1, 1))

    def sum(self, x: Tensor) -> Tensor:
        return x if self.alone else self.all_reduce(x)

    def max(self, x: Tensor) -> Tensor:
        """The maximum (N,) over the ranks, without a gradient. On a CPU, AllReduce can only sum."""
        x = ops.stop_gradient(x)
        if self.alone:
            return x
        return ops.stop_gradient(ops.amax(self.all_gather(x).reshape(self.count, -1), 0))

    def join(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks' (B, E) and (B,). AllGather has no gradient on a CPU, so the embeddings are summed in."""
        if self.alone:
            return embeddings, labels
        joined = self.all_reduce(self.slot * embeddings).reshape(-1, embeddings.shape[1])
        return joined, ops.stop_gradient(self.all_gather(labels))


class MarginSoftmax(nn.Cell):
    """Embeddings (B, E) and labels (B,) -> the mean cross-entropy of scaled cosines, in float32.

    With several shards, every rank gets the loss of all ranks' samples. Each gradient then comes out times
    the number of ranks, which the train step divides by.

    Args:
        classes: The number of identities.
        embedding: The length E of an embedding.
        margin: What the true class's cosine goes through.
        scale: The factor from cosines to logits.
        shard: This rank's part of the class weights.
        sample_rate: Partial FC: the share of this rank's classes that a step uses, with the batch's own.
        seed: The seed of the initial weights.
    """

    def __init__(
        self,
        classes: int,
        embedding: int,
        margin: Margin,
        *,
        scale: float = 64.0,
        shard: Shard | None = None,
        sample_rate: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        rows = (shard or Shard()).rows(classes)
        weights = Tensor(initial_rows(rows, classes, embedding, seed))
        self.weight = ms.Parameter(weights, name="weight", layerwise_parallel=shard is not None)
        self.ids = Tensor(np.arange(rows.start, rows.stop, dtype=np.int32))
        self.classes, self.first, self.rows = classes, rows.start, len(rows)
        self.sampled = int(sample_rate * len(rows))
        self.scale = float(scale)
        self.margin = margin
        self.ranks = AcrossRanks(shard or Shard())
        self.uniform = Uniform()
        self.dot = ops.MatMul(transpose_b=True)

    def construct(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        x = embeddings.astype(ms.float32)
        x, labels = self.ranks.join(x * self.inverse_length(x).reshape(-1, 1), labels)
        weight, ids = self.weight, self.ids
        count = max(self.sampled, labels.shape[0])
        if count < self.rows:
            chosen = self.choose(labels, count)
            weight, ids = ops.gather(weight, chosen, 0), chosen + self.first
        # Scaling the products spares a normalised copy of the weights, and its gradient.
        cosines = self.dot(x, weight) * self.inverse_length(weight)
        is_true = (labels.reshape(-1, 1) == ids).astype(ms.float32)
        true = self.scale * self.margin(self.ranks.sum((cosines * is_true).sum(1)))
        others = self.scale * cosines + _ABSENT * (is_true + (ids >= self.classes).astype(ms.float32))
        # Not `others.max(1)`: that gives a tensor when compiled, and values with indices when not.
        top = self.ranks.max(ops.maximum(ops.amax(others, 1), true))
        total = self.ranks.sum(ops.exp(others - top.reshape(-1, 1)).sum(1)) + ops.exp(true - top)
        return (ops.log(total) + (top - true)).mean()

    def inverse_length(self, rows: Tensor) -> Tensor:
        return ops.rsqrt(ops.square(rows).sum(1) + 1e-12)

    def choose(self, labels: Tensor, count: int) -> Tensor:
        """`count` of this shard's rows: those of the labels, then random others, and padding last."""
        local = labels - self.first
        mine = ops.logical_and(local >= 0, local < self.rows)
        wanted = ops.unsorted_segment_sum(mine.astype(ms.float32), local * mine.astype(ms.int32), self.rows)
        priority = self.uniform((self.rows,)) + wanted - (self.ids >= self.classes).astype(ms.float32)
        return ops.stop_gradient(ops.topk(priority, count)[1])


class IdentityLoss(nn.Cell):
    """Images (B, 3, H, W) and labels (B,) -> {"identity": loss}."""

    def __init__(self, network: nn.Cell, classifier: MarginSoftmax) -> None:
        super().__init__()
        self.network = network
        self.classifier = classifier

    def construct(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"identity": self.classifier(self.network(images), labels)}
