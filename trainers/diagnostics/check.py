"""`check`: what can be known of the data and the gradients without training."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.fastpath import stock_operators
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.events import Listener, Listing
from stepcell.runtime.io import files
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Metric, Scores
from stepcell.runtime.pictures import Row
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.samples import Sample, Samples
from stepcell.runtime.state import cells_of, restore, snapshot
from stepcell.trainers.diagnostics.diagnosis import check_terms
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.validation import validation_sample
from stepcell.trainers.step import TrainStep

log = logging.getLogger(__name__)

DRAWN = 8
LEAST_IDEAL_SCORE = 0.9
# Relative to a gradient's norm. Rounding can flip a ReLU or a sampled box; a faulty operator is off by far more.
GRADIENT_TOLERANCE = 0.02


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


def augmented(loader: Loader) -> list[Row]:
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


def gradients(assembly: Assembly, batch: Sample, emit: Listener) -> list[str]:
    """Take the gradient twice compiled and once not: some of MindSpore's go wrong from the second call on."""
    tensors, errors, rows = [ms.Tensor(array) for array in batch], [], {}
    for name, step in assembly.steps.items():
        with uncompiled():
            check_terms(step.network, tensors)
        first, second, plain = _three_gradients(assembly, step, tensors)
        names = [weight.name for weight in step.weights]
        # A bias before a norm has only rounding for a gradient.
        floor = 1e-4 * max(map(_norm, plain))
        apart = [
            max(_norm(a - c), _norm(b - c)) / max(_norm(c), floor, 1e-30)
            for a, b, c in zip(first, second, plain, strict=True)
        ]
        ways = "compiled, and uncompiled without the fast path,"
        rows[name] = f"{len(names)} tensors; {ways} differ by at most {np.max(apart):.1e}"
        if non_finite := [n for n, grad in zip(names, plain, strict=True) if not np.isfinite(grad).all()]:
            errors.append(f"build_loss: the first gradient of {listed(non_finite)} is not finite.")
        elif wrong := [n for n, value in zip(names, apart, strict=True) if not value <= GRADIENT_TOLERANCE]:
            errors.append(
                f"The gradient of {listed(wrong[::-1])} differs between two compiled calls and an uncompiled one. "
                "Suspect the operator just after the first of them. Known causes: constant ops.pad, nn.ZeroPad2d "
                "and nn.ConstantPad2d (use nn.Pad), and nn.Dropout (use stepcell.Dropout). "
                "If it passes with --fast_kernels false, train with that."
            )
        if zero := [n for n, grad in zip(names, plain, strict=True) if not grad.any()]:
            log.warning("build_loss: one batch gave no gradient to %s.", listed(zero))
    emit(Listing("gradients", rows))
    return errors


class _Gradient(ms.nn.Cell):
    def __init__(self, step: TrainStep) -> None:
        super().__init__(auto_prefix=False)
        self.step = step

    @ms.jit
    def construct(self, *batch: ms.Tensor) -> tuple[ms.Tensor, ...]:
        return self.step.differentiate(*batch)[1]


def _three_gradients(
    assembly: Assembly, step: TrainStep, batch: Sequence[ms.Tensor]
) -> Iterator[list[NDArray[Any]]]:
    # A layer that starts at zero would hide all layers before it.
    rng = np.random.default_rng(0)
    start = snapshot(assembly.model)
    start |= {w.name: rng.normal(0, 0.01, w.shape) for w in step.weights if not start[w.name].any()}
    keys = {path: cell.key for path, cell in cells_of(step.network) if isinstance(cell, Uniform)}
    gradient = _Gradient(step)
    for plain in (False, False, True):
        restore(assembly.model, start)
        restore(keys, {path: np.array(number << 32) for number, path in enumerate(keys)})
        with uncompiled(plain), stock_operators(step.network) if plain else nullcontext():
            grads = gradient(*batch)
        yield [grad.asnumpy().astype(np.float64) for grad in grads]


def _norm(array: NDArray[Any]) -> float:
    return float(np.linalg.norm(array))


def _duplicates(train: Sequence[Path], val: Sequence[Path]) -> list[str]:
    """Files of the same bytes. Only those of the same size are read."""
    by_size = defaultdict(list)
    for path in filter(Path.is_file, train):
        by_size[path.stat().st_size].append(path)
    suspects = [path for path in val if path.is_file() and path.stat().st_size in by_size]
    known = {files.sha256(p): p for size in {path.stat().st_size for path in suspects} for p in by_size[size]}
    return [f"{path} = {same}" for path in suspects if (same := known.get(files.sha256(path)))]
