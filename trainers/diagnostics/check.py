"""`check`: what can be known of the data without training."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.events import Listener, Listing
from stepcell.runtime.io import files
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Metric, Scores
from stepcell.runtime.pictures import FigureRow
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.samples import Samples
from stepcell.trainers.engine.validation import validation_sample

log = logging.getLogger(__name__)

DRAWN = 8
LEAST_IDEAL_SCORE = 0.9


def refuse(errors: Sequence[str], most: int = 20) -> None:
    if errors:
        more = [f"... and {len(errors) - most:,} more."] if len(errors) > most else []
        raise InputError("\n".join([*errors[:most], *more]))


def audit(splits: Mapping[str, Samples], emit: Listener) -> list[str]:
    """Report on each split, and return the errors."""
    audits = {name: samples.audit() for name, samples in splits.items()}
    for name, found in audits.items():
        rows = {"data": splits[name].describe()} | {key: str(value) for key, value in found.counts.items()}
        emit(Listing(name, rows))
        for warning in found.warnings:
            log.warning("%s", warning)
    if len(audits) == 2 and (duplicates := _duplicates(*(found.files for found in audits.values()))):
        log.warning(
            "Validation images that are in training too, and flatter the score: %s.", listed(duplicates)
        )
    return [error for found in audits.values() for error in found.errors]


def augmented(loader: Loader) -> list[FigureRow]:
    """The first samples that training would see."""
    batches = (loader.batch(position) for position in range(0, DRAWN, loader.batch_size))
    samples = [tuple(map(np.asarray, sample)) for batch in batches for sample in zip(*batch, strict=True)]
    return [row for sample in samples[:DRAWN] if (row := loader.samples.draw(sample))]


def ideal_scores(
    predictor: Predictor, metric: Metric | None, samples: Samples | None
) -> tuple[Scores, list[str]]:
    """The scores of the true labels, sent through the real transforms, decoder and metric; and any error."""
    if metric is None or samples is None:
        return Scores({}), []
    records = []
    for index in range(len(samples)):
        sample = validation_sample(samples, index)
        if (outputs := predictor.ideal(sample)) is None:
            return Scores({}), []
        records.append(metric.record(index, sample, predictor.decode(sample, outputs)))
    scores = metric.summarise(records)
    scores = attrs.evolve(
        scores, baseline=None, protocol=f"the true labels as predictions; {scores.protocol}"
    )
    if (value := scores.metrics[metric.main]) >= LEAST_IDEAL_SCORE:
        return scores, []
    return scores, [
        f"The true labels score only {metric.main} {value:.3f}, so no model can do better. Likely causes: labels "
        "outside their image or box, labels in other units, or objects too small for the input size. "
        "Look at samples.png."
    ]


def _duplicates(train: Sequence[Path], val: Sequence[Path]) -> list[str]:
    """Files of the same bytes. Only those of the same size are read."""
    by_size = defaultdict(list)
    for path in filter(Path.is_file, train):
        by_size[path.stat().st_size].append(path)
    suspects = [path for path in val if path.is_file() and path.stat().st_size in by_size]
    known = {files.sha256(p): p for size in {path.stat().st_size for path in suspects} for p in by_size[size]}
    return [f"{path} = {same}" for path in suspects if (same := known.get(files.sha256(path)))]
