"""Scoring a predictor on a split, with every sample counted once on any number of ranks."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.blame import definition
from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Breakdown, Metric, Scores
from stepcell.runtime.pictures import FigureRow
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Sample, Samples, narrowed
from stepcell.runtime.state import Weights, load_state, snapshot, state_of
from stepcell.trainers.engine.cache import KeptFeatures

log = logging.getLogger(__name__)

DRAWN = 4
"""The validation samples in `samples.png`."""
SCORES, WORST, WORST_DRAWN = "scores.csv", "worst.png", 8


def validation_sample(samples: Samples, index: int) -> Sample:
    """The same at every validation, and under every seed, so that scores compare."""
    return samples.sample(index, np.random.default_rng(index))


@attrs.define
class Validator:
    network: nn.Cell
    predictor: Predictor
    metric: Metric
    samples: Samples
    ranks: Ranks
    trained_loss: nn.Cell | None = None
    """Where the predictor runs a loss: the one in training, which may have weights of its own."""
    kept: KeptFeatures | None = None
    digest: int = attrs.field(default=0, init=False)
    """A checksum of the samples that were scored last."""

    def load(self, weights: Weights) -> None:
        if self.trained_loss is not None:
            load_state(self.predictor.network, snapshot(state_of(self.trained_loss)))
        load_state(self.network, weights)
        if self.kept:
            self.kept.follow(weights)

    def score(self, weights: Weights) -> Scores:
        self.load(weights)
        scores, _, self.digest = _scored(self.predictor, self.metric, self.samples, self.ranks)
        return scores

    def examine(self) -> tuple[Scores, dict[str, Any]]:
        """The network's scores and, on rank 0, the files that show where it goes wrong."""
        scores, records, _ = _scored(self.predictor, self.metric, self.samples, self.ranks)
        found = self.metric.breakdown(records) if self.ranks.is_main else Breakdown()
        if any(len(column) != len(records) for column in found.samples.values()):
            raise InputError(f"build_metric: breakdown must give {len(records):,} values in each column.")
        if not found.samples:
            return scores, dict(found.files)
        table = [
            (self.samples.source(index), {name: column[index] for name, column in found.samples.items()})
            for index in range(len(records))
        ]
        # A stream's next pass may hold other samples at the same places.
        worst = [] if self.samples.sequential else self._worst(*next(iter(found.samples.items())))
        return scores, {SCORES: table, **({WORST: worst} if worst else {}), **found.files}

    def _worst(self, name: str, column: Sequence[float]) -> list[FigureRow]:
        values = np.asarray(column, float) * (1 if self.metric.higher_is_better else -1)
        indices = [int(i) for i in np.argsort(values, kind="stable") if not np.isnan(values[i])][:WORST_DRAWN]
        rows = []
        for index in indices:
            sample, row = validation_sample(self.samples, index), None
            if not isinstance(self.metric, MeanLoss):  # A loss may wait for the other ranks.
                row = self.predictor.draw(*next(self.predictor.infer([sample])))
            if row := row or self.samples.draw(sample):
                title = f"{self.samples.source(index)[-36:]}: {name} {column[index]:.4g}\n{row[0].title}"
                rows.append([attrs.evolve(row[0], title=title.strip()), *row[1:]])
        return list(rows)


def _scored(
    predictor: Predictor, metric: Metric, samples: Samples, ranks: Ranks
) -> tuple[Scores, list[Any], int]:
    """The same scores, records and checksum of the samples on every rank; pictures on rank 0 alone."""
    count = len(samples)
    # Each rank takes every sample if a loss may hold collective operators, or the ranks' orders may differ.
    share = Ranks() if isinstance(metric, MeanLoss) or samples.sequential else ranks
    indices = range(count * share.rank // share.size, count * (share.rank + 1) // share.size)
    drawn = set(np.linspace(0, count - 1, DRAWN).astype(int).tolist())
    records, rows, digest = [], [], 0
    in_step = isinstance(metric, MeanLoss) and ranks.size > 1
    read = _read_in_step(samples, predictor.batch_size, ranks) if in_step else None
    with nullcontext() if in_step else ranks.together():
        predictions = predictor.infer(read or (validation_sample(samples, index) for index in indices))
        for index, (sample, prediction) in zip(indices, predictions, strict=True):
            records.append(metric.record(index, sample, prediction))
            digest += sum(zlib.crc32(np.asarray(array).tobytes(), index) for array in sample)
            if index in drawn and (row := predictor.draw(sample, prediction) or samples.draw(sample)):
                rows.append(row)
    gathered = share.gather((records, rows, digest))
    scores, records = Scores({}), [record for records, _, _ in gathered for record in records]
    with ranks.together():
        if ranks.is_main:
            scores = summary(metric, records)
            rows = list(scores.pictures) or [row for _, rows, _ in gathered for row in rows]
            scores = attrs.evolve(scores, pictures=())
    scores = attrs.evolve(ranks.share(scores), pictures=rows if ranks.is_main else ())
    return scores, records, sum(own for _, _, own in gathered)


def _read_in_step(samples: Samples, size: int, ranks: Ranks) -> Iterator[Sample]:
    """A rank that cannot read a batch must say so before the others enter a loss's collective operators."""
    for start in range(0, len(samples), size):
        with ranks.together():
            batch = [validation_sample(samples, index) for index in range(len(samples))[start : start + size]]
        yield from batch


def summary(metric: Metric, records: Sequence[Any]) -> Scores:
    scores = metric.summarise(records)
    if not isinstance(scores, Scores):
        kind = type(scores).__name__
        raise InputError(f"{definition(metric.summarise)} returned a {kind}. Return stepcell.Scores.")
    if metric.main not in scores.metrics:
        raise InputError(f"build_metric: the main score {metric.main} is not among {list(scores.metrics)}.")
    return attrs.evolve(scores, metrics={name: float(value) for name, value in scores.metrics.items()})


def beats(metric: Metric, value: float, other: float | None) -> bool:
    if other is None:
        return bool(np.isfinite(value))
    return value > other if metric.higher_is_better else value < other


def warn_if_beaten(metric: Metric, scores: Scores) -> None:
    ours = scores.metrics[metric.main]
    theirs = scores.baseline.metrics.get(metric.main) if scores.baseline else None
    if scores.baseline and theirs is not None and not beats(metric, ours, theirs):
        log.warning(
            "The model does not beat its baseline, %s: %s %.5g against %.5g. Train longer, or check the data.",
            *(scores.baseline.name, metric.main, ours, theirs),
        )


class LossPredictor(Predictor):
    """For a task without a metric: runs the loss cell, and gives each sample its batch's loss."""

    def run(self, *batch: NDArray[Any]) -> Outputs:
        terms = self.network(*(ms.Tensor(narrowed(array)) for array in batch))
        total = sum(
            float(term.asnumpy()) for term in (terms.values() if isinstance(terms, dict) else [terms])
        )
        return (np.full(len(batch[0]), total),)


class MeanLoss(Metric):
    main = "loss"
    higher_is_better = False

    def record(self, index: int, sample: Sample, prediction: Any) -> float:
        return float(prediction)

    def summarise(self, records: Sequence[float]) -> Scores:
        return Scores({"loss": float(np.mean(records))}, f"mean validation loss, {len(records):,} samples")

    def breakdown(self, records: Sequence[float]) -> Breakdown:
        return Breakdown({"loss of its batch": records})
