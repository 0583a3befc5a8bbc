"""Reading what the steps returned: the numbers for the log, skipped steps, and weights without a gradient."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from stepcell.runtime.errors import listed
from stepcell.runtime.events import Listener, Logged
from stepcell.runtime.loader import Loader
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.step import Report

log = logging.getLogger(__name__)

Outputs = list[list[tuple[Any, ...]]]  # by batch of the step, then by objective

_GRADIENT_STEPS = 20  # Behind layers that start at zero, a weight's first gradients are rightly zero.
_TIMINGS = 10
_AHEAD_SECONDS = 1.0


@attrs.frozen
class Skip:
    """A step that one objective skipped."""

    objective: str
    step: int
    consumed: int
    """The loader's position at the start of the step."""
    reports: Sequence[Report]
    """One for each batch of the step."""


class BlackBox(Protocol):
    """What keeps the evidence of skipped steps, and ends a run that has too many."""

    @property
    def assembly(self) -> Assembly: ...
    def positions(self, skip: Skip) -> Iterable[int]: ...
    def non_finite_inputs(self, skip: Skip) -> Iterable[str]: ...
    def stop(self, first: Skip, count: int) -> object: ...


class Monitor:
    """Keeps the steps' outputs on the device until they are asked for. Reading them is collective."""

    def __init__(
        self, config: TrainConfig, loader: Loader, total: int, emit: Listener, box: BlackBox
    ) -> None:
        self.config, self.loader, self.total, self.emit, self.box = config, loader, total, emit, box
        self.steps, self.per_step = box.assembly.steps, loader.stride * config.accumulate
        self.step = self.epoch = self.logged = 0
        self.unread: list[tuple[int, int, Outputs]] = []
        self.latest: list[list[Report]] = []  # by objective, then by batch
        self.first_skips: dict[str, Skip] = {}
        self.idle = {name: np.ones(len(step.weights), bool) for name, step in self.steps.items()}
        self.seen = self.applied = 0
        self.timings: deque[tuple[float, int]] = deque(maxlen=_TIMINGS)  # seconds, and the steps in them
        self.start_clock()

    @property
    def seconds_a_step(self) -> float:
        seconds, steps = np.sum(self.timings, axis=0)
        return float(seconds / steps)

    def start_clock(self) -> None:
        """Call after a validation or a save, which are no part of a step's time."""
        self.started, self.in_flight = time.perf_counter(), 0

    def add(self, step: int, consumed: int, outputs: Outputs) -> None:
        """A step, with the loader's position at its start."""
        self.step, self.epoch = step, consumed // len(self.loader.sampler) + 1
        self.unread.append((step, consumed, outputs))
        self.seen += 1
        self.in_flight += 1
        # Steps are only queued. On a CPU, queueing a second one spins on a core that the first one needs.
        # Elsewhere, a long queue would hold its batches, and delay Ctrl-C and --max_time.
        always = self.config.device_target == "CPU" or self.config.profile
        if always or self.seen <= 2 or self.in_flight * self.seconds_a_step > _AHEAD_SECONDS:
            self._wait()
        if len(self.unread) >= self.loader.most_unread:
            self.read()

    def _wait(self) -> None:
        if self.in_flight:
            self.unread[-1][2][-1][-1][-1].asnumpy()
            if self.seen == 2:
                self.timings.clear()  # The first step's time was the compiler's.
            self.timings.append((time.perf_counter() - self.started, self.in_flight))
            self.start_clock()

    def read(self) -> None:
        self._wait()
        for step, consumed, outputs in self.unread:
            self.latest = [[Report.read(batch[n]) for batch in outputs] for n in range(len(self.steps))]
            for name, reports in zip(self.steps, self.latest, strict=True):
                if reports[-1].applied:
                    self.first_skips.pop(name, None)
                    self.idle[name] &= reports[-1].squares == 0
                else:
                    self._skipped(Skip(name, step, consumed, reports))
            if not self.first_skips:
                self.applied += 1
                if self.applied == _GRADIENT_STEPS:
                    self._warn_of_idle_weights()
        self.unread.clear()
        self.loader.forget([at for skip in self.first_skips.values() for at in self.box.positions(skip)])

    def log(self) -> None:
        """The latest step, unless that has been done."""
        if self.logged == self.step:
            return
        self.logged = self.step
        self.read()
        names = [name for reports in self.latest for name in reports[0].terms]
        if len(set(names)) < len(names):  # Objectives that share a term's name are told apart by their own.
            names = [
                f"{own}.{name}" for own, r in zip(self.steps, self.latest, strict=True) for name in r[0].terms
            ]
        means = [
            np.mean([list(report.terms.values()) for report in reports], axis=0) for reports in self.latest
        ]
        ranks = self.loader.ranks
        values = ranks.sum(np.concatenate(means)).asnumpy() / ranks.size
        main, step, seconds = self.latest[0][-1], self.step, self.seconds_a_step
        self.emit(
            Logged(
                step=step,
                total=self.total,
                epoch=self.epoch,
                loss=float(values[: len(main.terms)].sum()),
                terms=dict(zip(names, values.tolist(), strict=True)),
                lr=main.lr,
                loss_scale=main.loss_scale,
                skipped=sum(reports[-1].skipped for reports in self.latest),
                samples_per_second=self.per_step / seconds if self.seen > 1 else None,
                seconds_left=(self.total - step) * seconds if self.seen > 1 else None,
            )
        )

    def conclude(self) -> None:
        """Say what a run too short for the usual checks would leave unsaid."""
        for skip in self.first_skips.values():
            if skip.step == 1 and not self.steps[skip.objective].scale.dynamic:
                self.box.stop(skip, self.seen)
        if self.seen and not self.applied:
            log.warning("Every step was skipped, since its gradient overflowed. Lower --loss_scale.value.")
        if _GRADIENT_STEPS // 4 <= self.applied < _GRADIENT_STEPS:
            self._warn_of_idle_weights()

    def _skipped(self, skip: Skip) -> None:
        first = self.first_skips.setdefault(skip.objective, skip)
        for source in self.box.non_finite_inputs(skip):
            log.warning("%s holds NaN or infinity. Steps that draw it are skipped: fix or remove it.", source)
        if skip.reports[-1].streak >= self.config.max_skips:
            self.box.stop(first, skip.reports[-1].streak)

    def _warn_of_idle_weights(self) -> None:
        idle = [s.weights[i].name for name, s in self.steps.items() for i in np.flatnonzero(self.idle[name])]
        if idle:
            log.warning(
                "build_loss: no gradient reached %s in %d steps. Use them in the loss, or list them in "
                "--optimizer.frozen.",
                *(listed(idle), self.applied),
            )
