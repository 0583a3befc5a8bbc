"""`check`'s test of the gradient: as training takes it, against MindSpore's plain operators, uncompiled.

The two round differently, and rounding decides near-ties: the order of two proposals, a matching, a ReLU's sign.
One such choice can move a gradient by a tenth. But a tie belongs to one set of weights, and a faulty operator is
wrong at all of them. So a gradient that differs is taken again nearby.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.fastpath import stock_operators
from stepcell.runtime.errors import listed
from stepcell.runtime.events import Listener, Listing
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.samples import Sample
from stepcell.runtime.state import Weights, cells_of, restore, snapshot
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.diagnosis import check_terms
from stepcell.trainers.step import TrainStep

log = logging.getLogger(__name__)

Gradients = list[NDArray[np.float64]]

TOLERANCE = 0.02
"""Of a gradient's norm."""
NEARBY_POINTS, NEARBY = 4, 1e-2
"""How often a gradient that differs is taken again, and by what share each weight is moved for that."""
ROUNDING = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
"""A share by which to move each weight, so that the activations move somewhat more than rounding moves them."""


def check_gradients(assembly: Assembly, batch: Sample, config: TrainConfig, emit: Listener) -> list[str]:
    """Report on each objective, and return the errors."""
    tensors, errors, rows = [ms.Tensor(array) for array in batch], [], {}
    rounding = ROUNDING["float32" if config.amp == "O0" else config.amp_dtype]
    for name, step in assembly.steps.items():
        with uncompiled():
            check_terms(step.network, tensors)
        probe, names = _Probe(assembly, step, tensors), np.array([weight.name for weight in step.weights])
        probe.lower_loss_scale()
        plain = probe.plain(probe.start)
        if zero := [n for n, grad in zip(names, plain, strict=True) if not grad.any()]:
            log.warning("build_loss: one batch gave no gradient to %s.", listed(zero))
        if non_finite := [n for n, grad in zip(names, plain, strict=True) if not np.isfinite(grad).all()]:
            rows[name] = f"{len(names)} tensors; not finite"
            errors.append(f"build_loss: the first gradient of {listed(non_finite)} is not finite.")
            continue
        gaps, noise = _compare(probe, plain, rounding)
        ways = "compiled, and uncompiled without the fast path,"
        rows[name] = f"{len(names)} tensors; {ways} differ by at most {gaps.max():.1e}"
        if noise.max() > TOLERANCE / 2:
            rows[name] += f", where rounding alone moves them by up to {noise.max():.1e}"
        if wrong := names[gaps > np.maximum(TOLERANCE, 2 * noise)].tolist():
            errors.append(
                f"The gradient of {listed(wrong[::-1])} differs between compiled calls and uncompiled ones. "
                "Suspect the operator just after the first of them. Known causes: constant ops.pad, nn.ZeroPad2d "
                "and nn.ConstantPad2d (use nn.Pad). If it passes with --fast_kernels false, train with that."
            )
    emit(Listing("gradients", rows))
    return errors


def _compare(probe: "_Probe", plain: Gradients, rounding: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each weight: the least gap at any point, and, if gaps remain, how far rounding moves the plain gradient."""
    point, gaps = probe.start, np.full(len(plain), np.inf)
    for number in range(1 + NEARBY_POINTS):
        if number:
            point = probe.moved(probe.start, NEARBY)
            plain = probe.plain(point)
        # Some of MindSpore's gradients go wrong from the second call on, and may hang in a later one.
        (loss, first), (again, second) = probe.compiled(point), probe.compiled(point)
        if loss != again:  # The network is random, so such a fault cannot be ruled out for this graph.
            probe.forget_graph()
        elif (drift := _gaps(second, first)).max() > TOLERANCE:  # An equal loss had no tie fall otherwise.
            return drift, np.zeros_like(drift)
        gaps = np.minimum(gaps, np.maximum(_gaps(first, plain), _gaps(second, plain)))
        if gaps.max() <= TOLERANCE:
            return gaps, np.zeros_like(gaps)
    # Among thousands of proposals, some tie at every point. Then the plain gradient does not repeat itself either.
    noise = np.max([_gaps(probe.plain(probe.moved(point, rounding)), plain) for _ in range(3)], axis=0)
    return gaps, np.nan_to_num(noise, posinf=0)


def _gaps(found: Gradients, plain: Gradients) -> NDArray[np.float64]:
    """Relative to each plain gradient's norm. Infinite for one that is not finite."""
    norms = np.array([np.linalg.norm(grad) for grad in plain])
    floor = max(1e-4 * norms.max(), 1e-30)  # A bias before a norm has only rounding for a gradient.
    gaps = [np.linalg.norm(a - b) for a, b in zip(found, plain, strict=True)] / np.maximum(norms, floor)
    return np.where(np.isfinite(gaps), gaps, np.inf)


class _Gradient(ms.nn.Cell):
    def __init__(self, step: TrainStep) -> None:
        super().__init__(auto_prefix=False)
        self.step = step

    @ms.jit
    def construct(self, *batch: ms.Tensor) -> tuple[ms.Tensor, tuple[ms.Tensor, ...]]:
        (loss, _, _), grads = self.step.differentiate(*batch)
        return loss, grads


class _Probe:
    """One batch's gradient at any weights, always with the same random draws."""

    def __init__(self, assembly: Assembly, step: TrainStep, batch: Sequence[ms.Tensor]) -> None:
        self._assembly, self._step, self._batch = assembly, step, batch
        self._keys = {path: cell.key for path, cell in cells_of(step.network) if isinstance(cell, Uniform)}
        self._gradient, self._rng = _Gradient(step), np.random.default_rng(0)
        for _, cell in cells_of(step.network):
            if type(cell).__module__.startswith("mindspore.") and "Dropout" in type(cell).__name__:
                cell.set_train(False)  # Its draws cannot be repeated.
        self.start = snapshot(assembly.model)
        for weight in step.weights:
            if not self.start[weight.name].any():  # A layer that starts at zero would hide all before it.
                self.start[weight.name] = self._rng.normal(0, 0.01, weight.shape)

    def lower_loss_scale(self) -> None:
        """A dynamic scale may overflow at first, as training lowers it. Leave room for the points nearby."""
        scale, finite = self._step.scale, False
        while scale.dynamic and not finite and scale.value > scale.floor:
            finite = all(np.isfinite(grad).all() for grad in self.plain(self.start))
            ms.ops.assign(scale.value, scale.value / 8)

    def moved(self, point: Weights, share: float) -> Weights:
        weights = self._step.weights
        return point | {
            w.name: np.asarray(point[w.name] * self._rng.normal(1, share, w.shape)) for w in weights
        }

    def forget_graph(self) -> None:
        self._gradient = _Gradient(self._step)

    def compiled(self, point: Weights) -> tuple[float, Gradients]:
        """The loss and its gradient."""
        return self._at(point, plain=False)

    def plain(self, point: Weights) -> Gradients:
        return self._at(point, plain=True)[1]

    def _at(self, point: Weights, plain: bool) -> tuple[float, Gradients]:
        restore(self._assembly.model, point)
        restore(self._keys, {path: np.array(number << 32) for number, path in enumerate(self._keys)})
        operators = stock_operators(self._step.network) if plain else nullcontext()
        with uncompiled(plain), operators, self._assembly.using_cache():
            loss, grads = self._assembly.with_fallback(lambda: self._gradient(*self._batch))
        return float(loss.asnumpy()), [grad.asnumpy().astype(np.float64) for grad in grads]
