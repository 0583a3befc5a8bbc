"""The metrics of `mindspore.train`, as a `Metric`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mindspore import train
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Breakdown, Metric, Scores
from stepcell.runtime.predictor import batches
from stepcell.runtime.samples import DictSample, Sample, label_of, stack

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = (train.MAE, train.MSE, train.Perplexity)
_NO_SCORE = "gives no single score"
_OTHER_INPUTS = "takes more than predictions and labels"
_REFUSED = {
    train.Loss: "is not needed: without a metric, the validation loss is the score",
    **dict.fromkeys([train.ROC, train.ConfusionMatrix, train.OcclusionSensitivity], _NO_SCORE),
    **dict.fromkeys([train.BleuScore, train.CosineSimilarity, train.HausdorffDistance], _OTHER_INPUTS),
    **dict.fromkeys([train.MeanSurfaceDistance, train.RootMeanSquareDistance], _OTHER_INPUTS),
}


def as_metric(found: Any, batch_size: int) -> Metric | None:
    """What `build_metric` returned: ours, a stock one, or a dict of stock ones, of which the first is the main."""
    if found is None or hasattr(found, "summarise"):
        return found
    metrics = dict(found) if isinstance(found, Mapping) else {type(found).__name__.lower(): found}
    for metric in metrics.values() or [found]:
        name = type(metric).__name__
        if not isinstance(metric, train.Metric):
            raise InputError(
                f"build_metric: returned a {name}. Return a stepcell.Metric, a mindspore.train.Metric, "
                "or a dict of the latter."
            )
        if reasons := [reason for kind, reason in _REFUSED.items() if isinstance(metric, kind)]:
            raise InputError(f"build_metric: {name} {reasons[0]}.")
    return _Stock(metrics, batch_size)


class _Stock(Metric):
    """MindSpore's metrics. Their sums cannot be joined across ranks, so a record is a prediction and its label."""

    def __init__(self, metrics: Mapping[str, train.Metric], batch_size: int) -> None:
        self._metrics, self._batch_size = metrics, batch_size
        self.main, first = next(iter(metrics.items()))
        self.higher_is_better = getattr(first, "higher_is_better", not isinstance(first, _LOWER_IS_BETTER))
        if not hasattr(first, "higher_is_better") and not type(first).__module__.startswith("mindspore."):
            way = "higher" if self.higher_is_better else "lower"
            log.info("A %s %s counts as better. Its attribute higher_is_better decides.", way, self.main)

    def record(self, index: int, sample: Sample, prediction: Any) -> Sample:
        if isinstance(prediction, tuple):
            raise InputError(f"build_metric: {self.main} takes one output. Pick it in Predictor.decode.")
        if len(sample) != 2 and not (isinstance(sample, DictSample) and "label" in sample.names):
            raise InputError(
                f"build_metric: {self.main} needs samples (input, label), or with a key `label`."
            )
        return np.array(prediction), np.asarray(label_of(sample))

    def summarise(self, records: Sequence[Sample]) -> Scores:
        scores: dict[str, float] = {}
        details: dict[str, dict[str, float]] = {}
        for name, metric in self._metrics.items():
            values = self._values(metric, records)
            scores[name] = float(values.mean())
            for number, value in enumerate(values.tolist() if values.size > 1 else ()):
                details.setdefault(f"class {number}", {})[name] = value
        protocol = f"{len(records):,} samples"
        if details:
            protocol += ", the mean over the classes"
        return Scores(scores, protocol, details=details)

    def breakdown(self, records: Sequence[Sample]) -> Breakdown:
        main = self._metrics[self.main]
        with suppress(InputError):  # Not every metric can score one sample.
            return Breakdown({self.main: [float(self._values(main, [own]).mean()) for own in records]})
        return Breakdown()

    def _values(self, metric: train.Metric, records: Sequence[Sample]) -> NDArray[np.float64]:
        """One score, or one for each class."""
        try:
            metric.clear()
            for group in batches(records, lambda _: self._batch_size):
                metric.update(*stack(group))
            values = np.asarray(metric.eval(), float)
        except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
            raise InputError(f"build_metric: {type(metric).__name__} failed: {error}") from error
        if values.ndim > 1:
            raise InputError(f"build_metric: {type(metric).__name__} {_NO_SCORE}.")
        return values
