"""The contract for scores: one record for each sample, and a summary of all records."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from stepcell.runtime.pictures import FigureRow
from stepcell.runtime.redaction import redact
from stepcell.runtime.samples import Facts, Sample, label_of


def _require_numbers(name: str, values: Any) -> None:
    try:
        for value in values.values():
            float(value)
        sound = all(isinstance(key, str) and not isinstance(value, str) for key, value in values.items())
    except (AttributeError, TypeError, ValueError):
        sound = False
    if not sound:
        raise TypeError(f"{name} must be a dict of names and numbers, not {reprlib.repr(values)}.")


@attrs.frozen
class Baseline:
    """The scores that the same protocol gives without the model."""

    name: str
    metrics: Mapping[str, float]

    def __attrs_post_init__(self) -> None:
        _require_numbers("Baseline.metrics", self.metrics)


@attrs.frozen
class Scores:
    """The outcome of one evaluation. Shares run from 0 to 1."""

    metrics: Mapping[str, float]
    protocol: str = ""
    """How the scores were measured, in a line. It calls synthetic data synthetic."""
    baseline: Baseline | None = None
    """The trainer warns when the main score is no better than the baseline's."""
    details: Mapping[str, Mapping[str, float]] = attrs.field(factory=dict)
    """A further table, by row and column: scores for each class or joint."""
    facts: Facts = attrs.field(factory=dict)
    """What was learnt here and is saved with the weights, such as a threshold."""
    pictures: Sequence[FigureRow] = ()
    """The rows of `samples.png`. Without any, the predictor draws a few validation samples."""

    def __attrs_post_init__(self) -> None:
        """Check the fields, so that a mistake is reported at the line that made it."""
        _require_numbers("Scores.metrics", self.metrics)
        if not isinstance(self.details, Mapping):
            raise TypeError(
                f"Scores.details must be {{row: {{name: number}}}}, not {reprlib.repr(self.details)}."
            )
        for name, row in self.details.items():
            _require_numbers(f"Scores.details[{name!r}]", row)
        if not isinstance(self.protocol, str) or not isinstance(self.baseline, Baseline | None):
            raise TypeError("Scores takes its metrics, a protocol as text, and then a stepcell.Baseline.")
        object.__setattr__(self, "protocol", redact(self.protocol))


@attrs.frozen
class Breakdown:
    """What `eval` writes beside the scores, to show where a model goes wrong."""

    samples: Mapping[str, Sequence[float]] = attrs.field(factory=dict)
    """The columns of `scores.csv`, with a value for each sample.

    The first column picks the samples of `worst.png`. It runs the same way as the main score; NaN is not ranked.
    """
    files: Mapping[str, Any] = attrs.field(factory=dict)
    """By file name: rows of pictures for .png, a table by row and column for .csv, JSON values for .json."""


class Metric(ABC):
    """Scores predictions. Each rank records its share of the samples; every sample is counted once."""

    main: str
    """The key in `Scores.metrics` that picks the best model."""
    higher_is_better: bool = True
    picks_best: bool = True
    """False where training gives up some of the main score on purpose, as a GAN does. Then the latest is the best."""

    @abstractmethod
    def record(self, index: int, sample: Sample, prediction: Any) -> Any:
        """What `summarise` needs of one validation sample. It travels between ranks, so keep it small."""

    @abstractmethod
    def summarise(self, records: Sequence[Any]) -> Scores:
        """The scores, from the records of all samples in the order of their indices."""

    def breakdown(self, records: Sequence[Any]) -> Breakdown:
        """A score for each sample, and any further plots and tables. Only `eval` asks, with the same records."""
        return Breakdown()


class Accuracy(Metric):
    """Top-1 accuracy, of a network that gives a score for each class. Samples are `(input, label)`, or have `label`."""

    main = "accuracy"

    def record(self, index: int, sample: Sample, prediction: Any) -> tuple[int, int]:
        return int(label_of(sample)), int(prediction.argmax())

    def summarise(self, records: Sequence[tuple[int, int]]) -> Scores:
        labels = [label for label, _ in records]
        right = sum(label == guess for label, guess in records)
        commonest = max(map(labels.count, set(labels)))
        return Scores(
            {"accuracy": right / len(records)},
            f"top-1, {len(records):,} samples",
            Baseline("commonest class", {"accuracy": commonest / len(records)}),
        )

    def breakdown(self, records: Sequence[tuple[int, int]]) -> Breakdown:
        labels, guesses = zip(*records, strict=True)
        right = [int(label == guess) for label, guess in records]
        return Breakdown({"right": right, "label": labels, "predicted": guesses})
