"""The training loop. It waits for an accelerator only where it logs, or has run a second ahead of it."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext

import attrs
import mindspore as ms
import numpy as np

from stepcell.runtime.events import Busy, Emitter, Stepped
from stepcell.runtime.loader import Loader
from stepcell.runtime.process import signals
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.turns import turn
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.callbacks import Callbacks
from stepcell.trainers.engine.diagnosis import explained
from stepcell.trainers.engine.monitor import Monitor
from stepcell.trainers.engine.rescue import Rescue
from stepcell.trainers.engine.resuming import AFTER_EPOCH, AFTER_STEP, VALIDATION, Progress
from stepcell.trainers.engine.run import Run

log = logging.getLogger(__name__)

SAVE_SECONDS = 600
SLOW_TO_COMPILE = 400  # trainable tensors


@attrs.define
class Loop:
    config: TrainConfig
    assembly: Assembly
    loader: Loader
    progress: Progress
    total: int
    monitor: Monitor
    emit: Emitter
    callbacks: Callbacks
    run: Run
    _rescue: Rescue = attrs.field(init=False)
    _unsaved: bool = attrs.field(default=False, init=False)

    def __attrs_post_init__(self) -> None:
        compiled = self.config.mode != "pynative"
        self._rescue = Rescue(self.assembly, self.progress, self.loader.ranks, compiled, self._save_for_error)

    def train(self, poll: "Poll") -> bool:
        """Step until the run is complete, stopped or out of patience. False if `poll` paused it before that."""
        progress, ranks = self.progress, self.loader.ranks
        count = (self.total - progress.step) * self.config.accumulate
        batches = self.loader.stream(progress.consumed, count, self.config.workers)
        done = progress.step == self.total or self._out_of_patience()
        self.assembly.scale_rates(progress.lr_factor)
        self.callbacks.start()
        with closing(batches), self.emit.holding_errors():
            if progress.due:
                done = self._follow_step(poll)
            self.emit(Busy(self._first_wait()))
            while not done and not poll.stop:
                self._step(batches, waits=not poll.lags or len(self.callbacks) > 0)
                done = self._follow_step(poll)
            with self._rescue.between_steps(), ranks.together():
                self.emit.raise_held()
        with self._rescue.between_steps():
            self.callbacks.end()
        if done and progress.step < self.total:
            stale = f"no new best score in {progress.stale} validations"
            log.info("Stopped early: %s.", stale if self._out_of_patience() else "a callback asked for it")
        if done:
            self.monitor.conclude()
        return done

    def _step(self, stream: Iterator[list[ms.Tensor]], waits: bool) -> None:
        """All its batches are read first, and if the ranks may wait for each other, they tell of any failure."""
        progress = self.progress
        with self._rescue.between_steps():
            self.callbacks.before_step()
            began = time.perf_counter()
            with self.loader.ranks.together() if waits else nullcontext():
                self.emit.raise_held()
                batches = [next(stream) for _ in range(self.config.accumulate)]
        waited, outputs = time.perf_counter() - began, []
        with self._rescue.in_step(batches):
            for batch in batches:
                with turn(), explained(list(self.assembly.steps.values()), batch):
                    outputs.append(self.assembly(batch))
        progress.step += 1
        progress.due, self._unsaved = [AFTER_STEP, VALIDATION, AFTER_EPOCH, VALIDATION], True
        self.monitor.add(progress.step, progress.consumed, outputs)
        progress.consumed += self.loader.stride * len(outputs)
        self.emit(Stepped(progress.step, self.total, self.monitor.epoch, time.perf_counter() - began, waited))
        self.callbacks.stepped(outputs[-1][0])

    def _follow_step(self, poll: "Poll") -> bool:
        """Do what is due after a step, and save if it is time. True if the run is done."""
        config, progress, step, validated = self.config, self.progress, self.progress.step, False
        while progress.due:
            task = progress.due[0]
            if task == VALIDATION:
                self._log_if_due()
            with self._rescue.between_steps():
                if task == AFTER_STEP:
                    self.callbacks.after_step()
                elif task == AFTER_EPOCH:
                    self.callbacks.after_epoch()
                elif validated := self._validates():
                    self._validate()
            progress.due = [later for later in progress.due[1:] if not (validated and later == VALIDATION)]
            self._unsaved = True
        poll.take()
        asked, progress.asked, progress.loss = progress.asked, [], None
        done = step == self.total or "stop" in asked or self._out_of_patience()
        saves = done or poll.stop or poll.save or "save" in asked
        if saves := saves or step % (config.save_every or self._val_every()) == 0:
            self._save()
            poll.saved()
        if validated or saves:
            self.monitor.start_clock()
        return done

    def _validates(self) -> bool:
        step, asked = self.progress.step, self.progress.asked
        return step == self.total or step % self._val_every() == 0 or "validate" in asked or "stop" in asked

    def _log_if_due(self) -> None:
        step = self.progress.step
        if step == 1 or step % self.config.log_every == 0 or self._validates():
            self.monitor.log()

    def _validate(self) -> None:
        if (scores := self.run.validate()) is not None:
            self._reduce_on_plateau()
            self.callbacks.after_validation(scores)

    def _save(self) -> None:
        self.monitor.read()
        self.run.save()
        self._unsaved = False

    def _save_for_error(self) -> None:
        if self.progress.due:
            self._log_if_due()  # A resumed run no longer has the step's numbers.
            self.callbacks.keep_loss()
        if self._unsaved:
            self._save()
        if self.progress.step:
            self.run.tell_of_rescue(self.total)

    def _reduce_on_plateau(self) -> None:
        schedule, progress = self.config.schedule, self.progress
        if schedule.name != "plateau" or not progress.stale or progress.stale % schedule.patience:
            return
        if (factor := max(progress.lr_factor * schedule.gamma, schedule.floor)) < progress.lr_factor:
            progress.lr_factor = factor
            self.assembly.scale_rates(factor)
            message = "No new best score in %d validations: the learning rate falls to %.3g times --lr."
            log.info(message, progress.stale, factor)

    def _first_wait(self) -> str:
        if self.config.mode == "pynative":
            return "Starting"
        if (count := sum(len(step.weights) for step in self.assembly.steps.values())) > SLOW_TO_COMPILE:
            log.info(
                "Compiling %d trainable tensors can take minutes. --mode pynative starts at once.", count
            )
        return "Compiling the train step"

    def _val_every(self) -> int:
        if self.config.val_every:
            return self.config.val_every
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
        self.ballots = [self.ranks.sum([0] * (len(signals.STOPS) + 2))] if self.lags else []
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
        if self.ranks.size > 1:
            self.ballots.append(self.ranks.sum(votes))
            votes = (self.ballots.pop(0).asnumpy() > 0).tolist()
        *received, late, self.save = votes
        self.signal = next(
            (number for number, seen in zip(signals.STOPS, received, strict=True) if seen), None
        )
        self.stop = late or self.signal is not None
