"""Scoring a predictor on a split, with every sample counted once on any number of ranks."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Metric, Scores
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Sample, Samples, narrowed
from stepcell.runtime.state import Weights, load_state, snapshot, state_of

log = logging.getLogger(__name__)

DRAWN = 4
"""The validation samples in `samples.png`."""


def validation_sample(samples: Samples, index: int) -> Sample:
    """The same at every validation, and under every seed, so that scores compare."""
    return samples.sample(index, np.random.default_rng(index))


@attrs.frozen
class Validator:
    network: nn.Cell
    predictor: Predictor
    metric: Metric
    samples: Samples
    ranks: Ranks
    trained_loss: nn.Cell | None = None
    """Where the predictor runs a loss: the one in training, which may have weights of its own."""

    def score(self, weights: Weights) -> Scores:
        if self.trained_loss is not None:
            load_state(self.predictor.network, snapshot(state_of(self.trained_loss)))
        load_state(self.network, weights)
        return score(self.predictor, self.metric, self.samples, self.ranks)


def score(predictor: Predictor, metric: Metric, samples: Samples, ranks: Ranks) -> Scores:
    """The same scores on every rank; pictures on rank 0 alone."""
    count = len(samples)
    # A loss may hold collective operators, so each rank then takes every sample.
    share = Ranks() if isinstance(metric, MeanLoss) else ranks
    indices = range(count * share.rank // share.size, count * (share.rank + 1) // share.size)
    drawn = set(np.linspace(0, count - 1, DRAWN).astype(int).tolist())
    records, rows = [], []
    predictions = predictor.infer(validation_sample(samples, index) for index in indices)
    for index, (sample, prediction) in zip(indices, predictions, strict=True):
        records.append(metric.record(index, sample, prediction))
        if index in drawn and (row := predictor.draw(sample, prediction)):
            rows.append(row)
    gathered = share.gather((records, rows))
    scores = Scores({})
    if ranks.is_main:
        scores = metric.summarise([record for records, _ in gathered for record in records])
        if metric.main not in scores.metrics:
            raise InputError(
                f"build_metric: the main score {metric.main} is not among {list(scores.metrics)}."
            )
        rows = list(scores.pictures) or [row for _, rows in gathered for row in rows]
        rows = rows or [row for i in sorted(drawn) if (row := samples.draw(validation_sample(samples, i)))]
        metrics = {name: float(value) for name, value in scores.metrics.items()}
        scores = attrs.evolve(scores, metrics=metrics, pictures=())
    return attrs.evolve(ranks.share(scores), pictures=rows if ranks.is_main else ())


def beats(metric: Metric, value: float, other: float | None) -> bool:
    if other is None:
        return bool(np.isfinite(value))
    return value > other if metric.higher_is_better else value < other


def warn_if_beaten(metric: Metric, scores: Scores) -> None:
    ours = scores.metrics[metric.main]
    if scores.baseline and beats(metric, theirs := scores.baseline.metrics.get(metric.main, ours), ours):
        log.warning(
            "The model loses to its baseline, %s: %s %.5g against %.5g. Train longer, or check the data.",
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
