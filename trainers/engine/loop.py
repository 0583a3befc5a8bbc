"""The training loop. It waits for an accelerator only where it logs, or has run a second ahead of it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import attrs
import mindspore as ms
import numpy as np

from stepcell.runtime.events import Busy, Listener, Stepped
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Scores
from stepcell.runtime.process import signals
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.control.callbacks import Callbacks
from stepcell.trainers.diagnostics.diagnosis import explained
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.monitor import Monitor
from stepcell.trainers.engine.resuming import Progress

log = logging.getLogger(__name__)

SAVE_SECONDS = 600
SLOW_TO_COMPILE = 400  # trainable tensors
_VALIDATING = {"validate", "stop"}


@attrs.frozen
class Loop:
    config: TrainConfig
    assembly: Assembly
    loader: Loader
    progress: Progress
    total: int
    monitor: Monitor
    emit: Listener
    callbacks: Callbacks

    def train(self, poll: "Poll", validate: Callable[[], Scores | None], save: Callable[[], None]) -> bool:
        """Step until the run is complete, stopped or out of patience. False if `poll` paused it before that."""
        config, progress, monitor, callbacks = self.config, self.progress, self.monitor, self.callbacks
        val_every, asked = config.val_every or self._default_interval(), callbacks.agreed
        count = (self.total - progress.step) * config.accumulate
        batches = self.loader.stream(progress.consumed, count, config.workers)
        done = progress.step == self.total or self._out_of_patience()
        self.assembly.scale_rates(progress.lr_factor)
        callbacks.start()
        with closing(batches):
            self.emit(Busy(self._first_wait()))
            while not done and not poll.stop:
                callbacks.before_step()
                callbacks.after_step(self._step(batches))
                step = progress.step
                poll.take()
                validates = step == self.total or step % val_every == 0 or bool(asked & _VALIDATING)
                if validates:
                    self._validate(validate)
                elif step == 1 or step % config.log_every == 0:
                    monitor.log()
                callbacks.after_epoch()
                if not validates and (validates := bool(asked & _VALIDATING)):
                    self._validate(validate)
                done = step == self.total or "stop" in asked or self._out_of_patience()
                saves = done or poll.stop or poll.save or "save" in asked
                if saves := saves or step % (config.save_every or val_every) == 0:
                    monitor.read()
                    save()
                    poll.saved()
                if validates or saves:
                    monitor.start_clock()
                callbacks.close_step()
        callbacks.end()
        if done and progress.step < self.total:
            stale = f"no new best score in {progress.stale} validations"
            log.info("Stopped early: %s.", stale if self._out_of_patience() else "a callback asked for it")
        if done:
            monitor.conclude()
        return done

    def _validate(self, validate: Callable[[], Scores | None]) -> None:
        self.monitor.log()
        if (scores := validate()) is not None:
            self._reduce_on_plateau()
            self.callbacks.after_validation(scores)

    def _reduce_on_plateau(self) -> None:
        schedule, progress = self.config.schedule, self.progress
        if schedule.name != "plateau" or not progress.stale or progress.stale % schedule.patience:
            return
        if (factor := max(progress.lr_factor * schedule.gamma, schedule.floor)) < progress.lr_factor:
            progress.lr_factor = factor
            self.assembly.scale_rates(factor)
            message = "No new best score in %d validations: the learning rate falls to %.3g times --lr."
            log.info(message, progress.stale, factor)

    def _step(self, batches: Iterator[list[ms.Tensor]]) -> tuple[Any, ...]:
        """Returns what the first objective gave for the last batch."""
        progress, began, waited, outputs = self.progress, time.perf_counter(), 0.0, []
        for _ in range(self.config.accumulate):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            with explained(self.assembly, batch):
                outputs.append(self.assembly(batch))
        progress.step += 1
        self.monitor.add(progress.step, progress.consumed, outputs)
        progress.consumed += self.loader.stride * len(outputs)
        self.emit(Stepped(progress.step, self.total, self.monitor.epoch, time.perf_counter() - began, waited))
        return outputs[-1][0]

    def _first_wait(self) -> str:
        if self.config.mode == "pynative":
            return "Starting"
        if (count := sum(len(step.weights) for step in self.assembly.steps.values())) > SLOW_TO_COMPILE:
            log.info(
                "Compiling %d trainable tensors can take minutes. --mode pynative starts at once.", count
            )
        return "Compiling the train step"

    def _default_interval(self) -> int:
        if self.config.epochs is not None:
            return self.loader.steps_per_epoch(self.config.accumulate, self.total)
        return max(50, -(-self.total // (20 if self.config.schedule.name == "plateau" else 4)))

    def _out_of_patience(self) -> bool:
        return self.config.patience is not None and self.progress.stale >= self.config.patience


class Poll:
    """Signals and clocks differ between ranks. Polled together, they act on all ranks at the same step."""

    def __init__(self, config: TrainConfig, ranks: Ranks, stops: list[int], began: float) -> None:
        self.ranks, self.stops = ranks, stops
        self.deadline = began + (config.max_time or np.inf)
        self.interval = np.inf if config.save_every else SAVE_SECONDS
        # An accelerator's answer is read a step later, when it is there without a wait.
        self.lags = self.ranks.size > 1 and config.device_target != "CPU"
        self.ballot = self.ranks.sum([0] * (len(signals.STOPS) + 2))
        self.signal: int | None = None
        self.stop = self.save = False
        self.saved()

    def saved(self) -> None:
        self.next_save = time.monotonic() + self.interval

    def take(self) -> None:
        now = time.monotonic()
        votes = [
            *(number in self.stops for number in signals.STOPS),
            now > self.deadline,
            now > self.next_save,
        ]
        earlier, self.ballot = self.ballot, self.ranks.sum(votes)
        *received, late, self.save = ((earlier if self.lags else self.ballot).asnumpy() > 0).tolist()
        self.signal = next(
            (number for number, seen in zip(signals.STOPS, received, strict=True) if seen), None
        )
        self.stop = late or self.signal is not None
