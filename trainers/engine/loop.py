"""The training loop. It waits for an accelerator only where it logs, or has run a second ahead of it."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing

import mindspore as ms
import numpy as np

from stepcell.runtime.errors import Interrupted
from stepcell.runtime.events import Busy, Result, Stepped
from stepcell.runtime.process import signals
from stepcell.trainers.diagnostics.diagnosis import explained
from stepcell.trainers.engine.monitor import Monitor
from stepcell.trainers.engine.run import Run

log = logging.getLogger(__name__)

SAVE_SECONDS = 600
SLOW_TO_COMPILE = 400  # trainable tensors


def train(run: Run, began: float) -> Result:
    """Step until the run is complete, out of patience, out of time, or told to stop."""
    config, progress = run.session.config, run.progress
    val_every = config.val_every or _default_interval(run)
    monitor = Monitor(run)
    batches = run.loader.stream(
        progress.consumed, (run.total - progress.step) * config.accumulate, config.workers
    )
    with signals.deferred() as stops, closing(batches):
        poll = _Poll(run, stops, began)
        run.session.emit(Busy(_first_wait(run)))
        while progress.step < run.total and not _out_of_patience(run):
            _step(run, batches, monitor)
            step, last = progress.step, progress.step == run.total
            poll.take()
            validates = last or step % val_every == 0
            saves = last or poll.stop or poll.save or step % (config.save_every or val_every) == 0
            if validates or step == 1 or step % config.log_every == 0:
                monitor.log()
            if validates:
                run.validate()
            if saves or _out_of_patience(run):
                monitor.read()
                run.save()
                poll.saved()
            if validates or saves:
                monitor.start_clock()
            if poll.stop and not last and not _out_of_patience(run):
                return _pause(run, poll.signal)
        if progress.step < run.total:
            log.info("Stopped early: no new best score in %d validations.", progress.stale)
        monitor.conclude()
        return run.finish(complete=True)


def _step(run: Run, batches: Iterator[list[ms.Tensor]], monitor: Monitor) -> None:
    progress, began, waited, outputs = run.progress, time.perf_counter(), 0.0, []
    for _ in range(run.session.config.accumulate):
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        with explained(run.assembly, batch):
            outputs.append(run.assembly(batch))
    progress.step += 1
    progress.consumed += run.loader.stride * len(outputs)
    monitor.add(outputs)
    seconds = time.perf_counter() - began
    run.session.emit(Stepped(progress.step, run.total, monitor.epoch, seconds, waited))


def _first_wait(run: Run) -> str:
    if run.session.config.mode == "pynative":
        return "Starting"
    count = sum(len(step.weights) for step in run.assembly.steps.values())
    if count > SLOW_TO_COMPILE:
        log.info("Compiling %d trainable tensors can take minutes. --mode pynative starts at once.", count)
    return "Compiling the train step"


def _default_interval(run: Run) -> int:
    config = run.session.config
    if config.epochs is not None:
        return max(1, len(run.loader.sampler) // (run.loader.stride * config.accumulate))
    return max(50, -(-run.total // 4))


def _out_of_patience(run: Run) -> bool:
    patience = run.session.config.patience
    return patience is not None and run.progress.stale >= patience


def _pause(run: Run, number: int | None) -> Result:
    command = run.command("--resume", "--out", run.session.out)
    message = f"Saved at step {run.progress.step} of {run.total}. To go on:\n{command}"
    if number is not None:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}. {message}", number)
    log.warning("--max_time is up. %s", message)
    return run.finish(complete=False)


class _Poll:
    """Signals and clocks differ between ranks. Polled together, they act on all ranks at the same step."""

    def __init__(self, run: Run, stops: list[int], began: float) -> None:
        config = run.session.config
        self.ranks, self.stops = run.session.device.ranks, stops
        self.deadline = began + (config.max_time or np.inf)
        self.interval = np.inf if config.save_every else SAVE_SECONDS
        # An accelerator's answer is read a step later, when it is there without a wait.
        self.lags = self.ranks.size > 1 and config.device_target != "CPU"
        self.ballot = self.ranks.sum([0] * 4)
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
