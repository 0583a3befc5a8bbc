"""The train step: scale, differentiate, all-reduce, agree on overflow, unscale and clip, update, average."""

import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from numpy.typing import NDArray

from stepcell.kernels.updates import StepKernels, UpdateKernel
from stepcell.runtime import internals
from stepcell.runtime.errors import InputError
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.state import cells_of, is_sharded, running_statistics
from stepcell.trainers.configs.base import LossScaleConfig
from stepcell.trainers.step_parts import (
    Average,
    FusedSum,
    LossScale,
    OverflowRegister,
    Packer,
    Tensors,
    counter,
)

_DRAWS = 2**16  # How often one `Uniform` may be called in a forward pass before its keys repeat.
EXACT_RATES = 2**21


def rate_stride(steps: int) -> int:
    """The steps that share a rate after the first `EXACT_RATES`, so that no table is longer than twice that."""
    return max(1, -(-(steps - EXACT_RATES) // EXACT_RATES))


@attrs.frozen(eq=False)
class Report:
    """What a call of the step returned, on the host."""

    terms: dict[str, float]
    applied: bool
    lr: float
    loss_scale: float
    skipped: int
    streak: int
    """The steps skipped in a row, up to this one."""
    squares: NDArray[np.float32]
    """The squared norm of each weight's scaled gradient."""

    @classmethod
    def read(cls, outputs: tuple[Any, ...]) -> "Report":
        """This waits for the device."""
        _, names, values, status = outputs
        status = status.asnumpy()
        applied, lr, scale, skipped, streak = status[:5].tolist()
        terms = dict(zip(names, values.asnumpy().tolist(), strict=True))
        return cls(terms, bool(applied), lr, scale, int(skipped), int(streak), status[5:])


class TrainStep(nn.TrainOneStepCell):
    """One batch in, and on every `accumulate`-th call one update. A stock `mindspore.Model` can drive it.

    A gradient, loss or BatchNorm statistic that is not finite on any rank skips the update on all ranks,
    and leaves weights, moments, average and statistics as they were.

    Args:
        loss: `(*batch) -> {name: scalar}` or a bare scalar, each a mean over samples. The terms are summed.
        optimizer: Built with constant rates, which are its peak rates.
        rates: The schedule, a rate for each step. Each of the optimizer's rates follows its shape.
        scaling: The loss scale.
        clip_norm: The largest global norm of the unscaled, all-reduced gradient.
        accumulate: The calls in one step.
        ema: The decay of an average of `averaged`, by default of the optimizer's weights.
        seed: With the step and the rank, it decides what the loss's `Uniform` cells draw.
        stride: The steps for each of the `rates` after the first `EXACT_RATES`.
        jit_level: `O1` lets MindSpore fuse operators.
        fast_kernels: Use the CPU's kernels for what is done to every tensor. All must be float32.
    """

    def __init__(
        self,
        loss: nn.Cell,
        optimizer: nn.Optimizer,
        rates: NDArray[np.float32] | None = None,
        *,
        scaling: LossScaleConfig | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        ema: float | None = None,
        averaged: Sequence[Parameter] | None = None,
        seed: int | Sequence[int] = 0,
        stride: int = 1,
        jit_level: str = "O0",
        fast_kernels: bool = False,
    ) -> None:
        super().__init__(loss, optimizer)
        if jit_level != "O0":  # The decorator's level overrides the context's.
            plain = inspect.unwrap(type(self).construct)
            self.construct = MethodType(ms.jit(plain, jit_level=jit_level), self)
        ranks = Ranks.current()
        self.world, self.accumulate, self.clip_norm = ranks.size, accumulate, clip_norm or 0.0
        self.steps, self.skipped, self.streak = counter("steps"), counter("skipped"), counter("streak")
        self.calls = counter("calls")  # since the last update
        self.scale = LossScale(scaling or LossScaleConfig(name="none"))
        self.register = OverflowRegister() if self.scale.enabled and internals.saturates() else None
        self.rescales = bool(self.scale.enabled or clip_norm or self.world * accumulate > 1)
        self.average = Average(self.weights if averaged is None else averaged, ema) if ema else None
        self.differentiate = ms.value_and_grad(self.scaled_loss, None, self.weights, has_aux=True)
        self.each, self.assign, self.add_to = ops.Map(), ops.Assign(), ops.AssignAdd()
        self.times, self.stack, self.reshape = ops.Mul(), ops.Stack(), ops.Reshape()
        self.half_square, self.dot = ops.L2Loss(), ops.MatMul(transpose_b=True)
        self.rows = tuple((1, weight.size) for weight in self.weights)

        self.rate_holders = _rate_holders(optimizer)
        self.peaks = tuple(Tensor(holder.asnumpy().copy()) for holder in self.rate_holders)
        self.schedule = Tensor(np.ones(1) if rates is None else rates / rates.max(), ms.float32)
        self.stride, self.rate_factor = stride, counter("rate_factor", 1, ms.float32)

        self.keys = tuple({id(c): c.key for _, c in cells_of(loss) if isinstance(c, Uniform)}.values())
        streams = np.random.default_rng([ranks.rank, *np.atleast_1d(seed)]).integers(
            2**62, size=len(self.keys)
        )
        self.streams = tuple(Tensor(int(stream), ms.int64) for stream in streams)

        self.statistics = tuple(running_statistics(loss))
        self.packer = Packer(self.statistics)
        self.kernels = StepKernels(len(self.weights), self.packer.size) if fast_kernels else None
        self.fused = fast_kernels and isinstance(getattr(optimizer, "fused", None), UpdateKernel)
        if self.world > 1:
            sharded = [is_sharded(weight) for weight in self.weights]
            self.reduce, self.sum = FusedSum(self.weights, sharded), ops.AllReduce()
            # Summed over the ranks, these shares count each shard once and each replicated weight once.
            self.shares = Tensor([1.0 if own else 1 / self.world for own in sharded], ms.float32)
        if accumulate > 1:
            self.sums = self.weights.clone("sum", "zeros")
            self.faults = counter("faults", dtype=ms.float32)
            self.kept = Parameter(ops.zeros(max(1, self.packer.size)), "kept", requires_grad=False)

    @ms.jit
    def construct(self, *batch: Tensor) -> tuple[Tensor, tuple[str, ...], Tensor, Tensor]:
        """The loss, the names and values of its terms, and the status that `Report.read` decodes."""
        if self.keys:
            draws = (self.steps * self.accumulate + self.calls) * _DRAWS
            self.each(ops.partial(self.set_key, draws), self.keys, self.streams)
        before = self.packed_statistics()
        if self.register is not None:
            batch = self.register.cleared(batch)
        (_, names, values), grads = self.differentiate(*batch)
        loss = values.sum()
        faults = 1 - ops.isfinite(loss).astype(ms.float32)
        if self.register is not None:
            faults = faults + self.register(grads)
        if self.accumulate == 1:
            return loss, names, values, self.update(grads, faults, before)
        return loss, names, values, self.collect(grads, faults, before)

    def scaled_loss(self, *batch: Tensor) -> tuple[Tensor, tuple[str, ...], Tensor]:
        terms = self.network(*batch)
        if not isinstance(terms, dict):
            terms = {"loss": terms}
        values = self.stack(tuple([term.astype(ms.float32).reshape(()) for term in terms.values()]))
        return values.sum() * self.scale(), tuple(terms.keys()), values

    def collect(self, grads: Tensors, faults: Tensor, before: Tensor) -> Tensor:
        """Add one batch to the running sums, and update when they are complete."""
        self.assign(self.kept, ops.where(self.calls == 0, before, self.kept))
        self.each(self.add_to, self.sums, grads)
        self.add_to(self.faults, faults)
        self.assign(self.calls, (self.calls + 1) % self.accumulate)
        status = ops.zeros(5 + len(self.weights), ms.float32)
        if self.calls == 0:
            status = self.update(self.sums, self.faults, self.kept)
            self.each(self.clear, self.sums + (self.faults,))
        return status

    def update(self, grads: Tensors, faults: Tensor, before: Tensor) -> Tensor:
        after = self.packed_statistics()
        if self.world > 1:
            grads = self.reduce(grads)
        squares = self.squares(grads)
        if self.world > 1:
            # One more message makes the verdict and the running statistics the same on every rank.
            count = len(self.weights)
            agreed = self.sum(ops.concat((squares * self.shares, faults.reshape(1), after / self.world)))
            squares, faults, after = agreed[:count], agreed[count], agreed[count + 1 :]
        norm = ops.sqrt(squares.sum())
        ok = ops.logical_and(ops.isfinite(norm + after.sum()), faults == 0)

        scale = self.scale()
        factor = 1 / (scale * (self.world * self.accumulate))
        if self.clip_norm:
            factor = factor / ops.maximum(norm * factor / self.clip_norm, ops.ones_like(norm))
        updates = self.steps - self.skipped
        status = ops.concat((self.advance(ok, scale), squares))
        if ok:
            if self.fused:
                self.optimizer.update_all(grads, factor)
            else:
                self.optimizer(self.each(ops.partial(self.times, factor), grads) if self.rescales else grads)
            if self.world > 1:
                self.set_statistics(after)
            if self.average is not None:
                self.average(updates)
        else:
            self.set_statistics(before)
        return status

    def advance(self, ok: Tensor, scale: Tensor) -> Tensor:
        """Set this step's rate, then move the counters and the loss scale on, after a skip too."""
        entry = self.steps
        if self.stride > 1:
            entry = ops.minimum(entry, EXACT_RATES + ops.maximum(entry - EXACT_RATES, 0) // self.stride)
        position = self.schedule[ops.minimum(entry, self.schedule.size - 1)] * self.rate_factor
        self.each(ops.partial(self.set_rate, position), self.rate_holders, self.peaks)
        self.scale.adjust(ok)
        skip = 1 - ok.astype(ms.int64)
        skipped, streak = self.skipped + skip, (self.streak + 1) * skip
        self.each(self.assign, (self.steps, self.skipped, self.streak), (self.steps + 1, skipped, streak))
        status = (ok, position * self.peaks[0], scale, skipped, streak)
        return self.stack(tuple([x.astype(ms.float32) for x in status]))

    def squares(self, grads: Tensors) -> Tensor:
        """The squared norms. `L2Loss` is the quickest way, but too rough on large tensors to clip by."""
        if self.kernels is not None:
            return self.kernels.squares(*grads)
        if self.clip_norm:
            rows = self.each(self.reshape, grads, self.rows)
            return self.stack(self.each(self.dot, rows, rows)).reshape(-1)
        return self.stack(self.each(self.half_square, grads)) * 2

    def packed_statistics(self) -> Tensor:
        if not self.statistics:
            return ops.zeros(1, ms.float32)
        return self.packer(self.statistics) if self.kernels is None else self.kernels.pack(*self.statistics)

    def set_statistics(self, packed: Tensor) -> Tensor:
        if self.statistics and self.kernels is not None:
            self.kernels.unpack(packed, *self.statistics)
        elif self.statistics:
            self.each(self.assign, self.statistics, self.packer.unpack(packed))
        return packed

    def set_rate(self, position: Tensor, holder: Parameter, peak: Tensor) -> Tensor:
        return self.assign(holder, peak * position)

    def set_key(self, draws: Tensor, key: Parameter, stream: Tensor) -> Tensor:
        return self.assign(key, stream + draws)

    def clear(self, total: Parameter) -> Tensor:
        return self.assign(total, ops.zeros_like(total))


def _rate_holders(optimizer: nn.Optimizer) -> tuple[Parameter, ...]:
    if optimizer.dynamic_lr:
        raise InputError("build_optimizer: give the optimizer a constant rate, and the schedule in build_lr.")
    if optimizer.loss_scale != 1:
        raise InputError("build_optimizer: leave loss_scale at 1. The step scales and unscales by itself.")
    holders = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
    return tuple({id(holder): holder for holder in holders}.values())
