"""The training loop. It waits for an accelerator only where it logs, or has run a second ahead of it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import attrs
import mindspore as ms
import numpy as np

from stepcell.runtime.events import Busy, Listener, Stepped
from stepcell.runtime.loader import Loader
from stepcell.runtime.process import signals
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.diagnostics.diagnosis import explained
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.monitor import Monitor
from stepcell.trainers.engine.resuming import Progress

log = logging.getLogger(__name__)

SAVE_SECONDS = 600
SLOW_TO_COMPILE = 400  # trainable tensors


@attrs.frozen
class Loop:
    config: TrainConfig
    assembly: Assembly
    loader: Loader
    progress: Progress
    total: int
    monitor: Monitor
    emit: Listener

    def train(self, poll: "Poll", validate: Callable[[], None], save: Callable[[], None]) -> bool:
        """Step until the run is complete or out of patience. False if `poll` paused it before that."""
        config, progress, monitor = self.config, self.progress, self.monitor
        val_every = config.val_every or self._default_interval()
        count = (self.total - progress.step) * config.accumulate
        batches = self.loader.stream(progress.consumed, count, config.workers)
        with closing(batches):
            self.emit(Busy(self._first_wait()))
            while progress.step < self.total and not self._out_of_patience():
                self._step(batches)
                step, last = progress.step, progress.step == self.total
                poll.take()
                validates = last or step % val_every == 0
                saves = last or poll.stop or poll.save or step % (config.save_every or val_every) == 0
                if validates or step == 1 or step % config.log_every == 0:
                    monitor.log()
                if validates:
                    validate()
                if saves or self._out_of_patience():
                    monitor.read()
                    save()
                    poll.saved()
                if validates or saves:
                    monitor.start_clock()
                if poll.stop and not last and not self._out_of_patience():
                    return False
        if progress.step < self.total:
            log.info("Stopped early: no new best score in %d validations.", progress.stale)
        monitor.conclude()
        return True

    def _step(self, batches: Iterator[list[ms.Tensor]]) -> None:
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
            return max(1, len(self.loader.sampler) // (self.loader.stride * self.config.accumulate))
        return max(50, -(-self.total // 4))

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
