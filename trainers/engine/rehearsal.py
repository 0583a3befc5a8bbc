"""A couple of validation samples through the predictor, metric, pictures and log, before any step is taken."""

import copy
import io
import logging
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn

from stepcell.runtime.blame import blame, definition, describe, is_ours
from stepcell.runtime.errors import InputError, StepcellError
from stepcell.runtime.events import Validated
from stepcell.runtime.io.files import to_json
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Scores
from stepcell.runtime.pictures import require_drawable
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.reporting.lines import PlainLog
from stepcell.runtime.samples import narrowed, stack
from stepcell.runtime.sources.streams import Stream, rewind
from stepcell.runtime.state import Weights, cells_of, restore, snapshot
from stepcell.trainers.engine.diagnosis import check_terms
from stepcell.trainers.engine.parts import Parts
from stepcell.trainers.engine.validation import MeanLoss, Validator, summary, validation_sample

log = logging.getLogger(__name__)

WHOLE_SECONDS = 10.0
"""What `train` may spend on the whole split, to tell a slip in a metric from too few samples."""
_LARGE = 2**22  # values in a sample, such as a clip, of which one is enough
_SLIPS = (NameError, AttributeError, TypeError, ImportError)
"""What no lack of samples explains."""


def rehearse(
    parts: Parts, validator: Validator, weights: Weights, loader: Loader, seconds: float = WHOLE_SECONDS
) -> None:
    """Raise now what the first validation would. Nothing is written or emitted, and the run stays as it is."""
    with _leaving_no_trace(parts, validator.predictor.network):
        validator.load(weights)
        try:
            doubt = _try(partial(_stand_in, parts, validator), seconds)
        except _NoStandIn:
            return
        except Exception:
            loader.batch(0)  # If the training data has the same fault, its message says more.
            raise
    if doubt:
        log.warning("%s", doubt)


class _NoStandIn(Exception):
    """A hook always returns the same object, which cannot be copied."""


def _stand_in(parts: Parts, validator: Validator) -> Validator:
    """With a predictor and a metric of its own, since they may keep state."""
    if isinstance(validator.metric, MeanLoss):
        return validator
    second = parts.validator(validator.network)
    for name in ("predictor", "metric"):
        if (kept := getattr(second, name)) is getattr(validator, name):
            try:
                setattr(second, name, copy.deepcopy(kept, {id(second.network): second.network}))
            except TypeError as error:  # It holds an open file or the like.
                raise _NoStandIn from error
    return second


def _try(stand_in: Callable[[], Validator], seconds: float) -> str | None:
    """Returns a warning if the metric failed, but the samples or the weights may be the reason."""
    validator = stand_in()
    count, (indices, records) = len(validator.samples), _first_records(validator)
    if not validator.ranks.is_main or (error := _failure(validator, records)) is None:
        return None
    if not isinstance(error, StepcellError) and not blame(error):
        return None  # Our own metrics of pairs, boxes and poses need every sample.
    if len(indices) < count:
        began = time.monotonic()
        _records(validator, indices)  # The first time was mostly MindSpore's start.
        if (time.monotonic() - began) * count / len(indices) > seconds:
            if isinstance(error, _SLIPS):
                raise error
            return (
                f"The metric could not be tried on {len(indices)} samples, which may be too few for it. "
                f"`check` tries it on all. {_one_line(error)}"
            )
        validator = stand_in()
        if (error := _failure(validator, _records(validator, range(count)))) is None:
            return None
    if _may_be_the_weights(error):
        return f"The metric fails on the starting weights, and will unless training changes that. {_one_line(error)}"
    raise error


def _first_records(validator: Validator) -> tuple[Sequence[int], list[Any]]:
    """Of two samples or, as a network may be built for one batch size, of a whole batch."""
    samples, count, size = validator.samples, len(validator.samples), validator.predictor.batch_size
    first = validation_sample(samples, 0)
    other = min(1, count - 1) if samples.sequential else count - 1  # Data is often sorted by class.
    few = [0] if sum(map(np.size, first)) > _LARGE else sorted({0, other})
    with suppress(Exception):
        return few, _records(validator, few, draws=True)
    batch = range(min(count, size))
    if isinstance(validator.metric, MeanLoss):
        check_terms(
            validator.predictor.network, [ms.Tensor(narrowed(x)) for x in stack([first] * len(batch))]
        )
    indices = few if len(batch) <= len(few) else [*batch[:-1], max(batch[-1], few[-1])]
    return indices, _records(validator, indices, draws=True)


def _records(validator: Validator, indices: Sequence[int], draws: bool = False) -> list[Any]:
    predictor, metric, samples, records = validator.predictor, validator.metric, validator.samples, []
    predictions = predictor.infer(validation_sample(samples, index) for index in indices)
    for index, (sample, prediction) in zip(indices, predictions, strict=True):
        with _using_result(predictor.decode):
            records.append(metric.record(index, sample, prediction))
            row = predictor.draw(sample, prediction) if draws else None
        if draws:
            with _using_result(predictor.draw):
                require_drawable([row or samples.draw(sample)])
    return records


def _failure(validator: Validator, records: Sequence[Any]) -> Exception | None:
    """What `summarise` raises. A fault in the scores that it returns is raised at once."""
    try:
        scores = summary(validator.metric, records)
    except Exception as error:
        return error
    with _using_result(validator.metric.summarise):
        _report(scores)
    return None


def _report(scores: Scores) -> None:
    require_drawable(scores.pictures)
    PlainLog(io.StringIO())(Validated(0, scores, best=False))
    to_json([scores.facts, scores.details, scores.baseline and attrs.asdict(scores.baseline)])


def _may_be_the_weights(error: Exception) -> bool:
    """An untrained network may predict nothing, or one class: a division by zero, an empty array, a lost key."""
    if isinstance(error, KeyError):
        return not any(
            f"[{key!r}]" in describe(error).replace('"', "'") for key in error.args if isinstance(key, str)
        )
    return isinstance(error, ArithmeticError | ValueError | IndexError | AssertionError)


def _one_line(error: Exception) -> str:
    return " ".join(describe(error).split())


@contextmanager
def _using_result(hook: Any) -> Iterator[None]:
    """No line of the user's is in the traceback when our code fails on what their hook returned."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StepcellError) or is_ours(hook) or blame(error):
            raise
        raise InputError(f"{definition(hook)} returned what cannot be used. {describe(error)}") from error


@contextmanager
def _leaving_no_trace(parts: Parts, network: nn.Cell) -> Iterator[None]:
    """Random generators and a stream go back to where they were. Warnings about so few samples are dropped."""
    keys = {path: cell.key for path, cell in cells_of(network) if isinstance(cell, Uniform)}
    draws, python, numpy, level = (
        snapshot(keys),
        random.getstate(),
        np.random.get_state(),
        logging.root.manager.disable,
    )
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        if isinstance(stream := parts.split("val"), Stream):
            rewind(stream)
        restore(keys, draws)
        random.setstate(python)
        np.random.set_state(numpy)
