"""One training run in its folder: resuming, validating, saving and finishing. The loop decides when."""

import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Busy, Listing, Result, Saved, Validated
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import BEST, CHECKPOINTS, CONFIG, MODEL
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Metric, Scores
from stepcell.runtime.process import environment
from stepcell.runtime.reporting import records
from stepcell.runtime.reporting.profile import profiling
from stepcell.runtime.samples import Samples
from stepcell.runtime.state import Weights, is_sharded
from stepcell.runtime.weights.checkpoints import Checkpoint, Checkpoints
from stepcell.runtime.weights.model_file import ModelFile
from stepcell.trainers.configs.layers import dump, storable
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.resuming import Progress, check_agreement, check_fit
from stepcell.trainers.engine.session import Session
from stepcell.trainers.engine.validation import beats, warn_if_beaten

log = logging.getLogger(__name__)


@attrs.frozen
class Validator:
    metric: Metric
    score: Callable[[Weights], Scores]


def find_checkpoint(session: Session) -> Checkpoint | None:
    """The checkpoint that `--resume` goes on from."""
    if not session.config.resume:
        return None
    out = session.out
    checkpoint = Checkpoints(out / CHECKPOINTS, session.device.ranks).newest()
    if checkpoint is None:
        if session.is_main and (out / MODEL).exists():
            raise InputError(
                f"--resume: {out} holds a finished run but no sound checkpoint. "
                f"Start a new run from it with --weights {out / MODEL} and another --out."
            )
        log.info("%s holds no checkpoint, so the run starts afresh.", out)
    elif checkpoint.notes["task"] != session.task:
        raise InputError(f"--out {out}: holds a {checkpoint.notes['task']} run. Pick another folder.")
    return checkpoint


@attrs.define
class Run:
    session: Session
    assembly: Assembly
    loader: Loader
    validator: Validator | None
    model: ModelFile
    """What the model files say, but for their step."""
    progress: Progress
    total: int
    _scores: Scores | None = None

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.session.out / CHECKPOINTS, self.session.device.ranks)

    def begin(self, checkpoint: Checkpoint | None, val: Samples | None) -> None:
        """Bring every rank to the same state, and open the logs there."""
        session, state, ranks = self.session, self.assembly.state, self.session.device.ranks
        out = session.out
        check_agreement(ranks, session.config, len(self.loader.sampler))
        if ranks.size > 1 and any(map(is_sharded, state.values())):
            self.checkpoints.require_shared()
        if checkpoint is None:
            ranks.broadcast(state)
        else:
            check_fit(checkpoint, state, session.config, self.model.facts, len(self.loader.sampler))
            checkpoint.load(state, ranks)
            log.info("Resuming from %s.", checkpoint.path)
        if session.is_main:
            session.written += [files.write_text(out / CONFIG, dump(session.config))]
            session.written += [out / name for name in ("train.log", records.STEPS, CHECKPOINTS)]
            session.emit.add(session.stack.enter_context(records.recording(out, self.progress.step)))
            if session.config.profile:
                session.emit.add(session.stack.enter_context(profiling(out / "profile", session.emit)))
        session.emit(Listing(self.model.task, self._header(val)))
        session.upload()

    def validate(self) -> None:
        if self.validator is None:
            return
        progress, metric = self.progress, self.validator.metric
        self.session.emit(Busy("Validating"))
        weights = self.assembly.weights()
        scores = self.validator.score(weights)
        if self._scores is None and progress.protocol not in (None, scores.protocol):
            log.warning("The best score so far no longer counts. Its protocol was: %s.", progress.protocol)
            progress.best = None
        self._scores, progress.protocol = scores, scores.protocol
        best = beats(metric, scores.metrics[metric.main], (progress.best or {}).get(metric.main))
        progress.stale = 0 if best else progress.stale + 1
        if best:
            progress.best = {"step": progress.step, **scores.metrics}
            self._write_model(BEST, weights)
        self.session.draw(scores)
        self.session.emit(Validated(progress.step, scores, best))

    def save(self) -> Path:
        step = self.progress.step
        path = self.checkpoints.save(step, self.assembly.state, self.notes(), self.session.config.keep)
        self.session.emit(Saved(step, path))
        self.session.upload()
        return path

    def notes(self) -> dict[str, Any]:
        """What a checkpoint stores beside its tensors."""
        head = {"task": self.model.task, "settings": storable(self.session.config), "facts": self.model.facts}
        return head | {"epoch": len(self.loader.sampler), "progress": attrs.asdict(self.progress)}

    def finish(self, complete: bool) -> Result:
        session, progress = self.session, self.progress
        scores = Scores({})
        if complete:
            weights = self.assembly.weights()
            if self.validator is not None:
                # A run that was resumed at its very end has not validated in this process.
                self._scores = scores = self._scores or self.validator.score(weights)
                warn_if_beaten(self.validator.metric, scores)
            self._write_model(MODEL, weights)
        if session.is_main:
            session.written += [session.out / name for name in (MODEL, BEST) if (session.out / name).exists()]
            session.written.append(records.draw_curves(session.out))
        result = Result.of(
            session.task, progress.step, scores, session.out, best=progress.best, complete=complete
        )
        session.finish(result)
        return result

    def command(self, *arguments: str | Path) -> str:
        """A command line for this task."""
        built_in = self.model.trainer.startswith("stepcell.")
        words = [self.model.task if built_in else self.model.trainer, *map(str, arguments)]
        return f"{environment.program()} {shlex.join(words)}"

    def _header(self, val: Samples | None) -> dict[str, str]:
        config, network = self.session.config, self.assembly.network
        trained = {
            id(weight): weight.size for step in self.assembly.steps.values() for weight in step.weights
        }
        own = sum(trained.get(id(weight), 0) for weight in network.get_parameters())
        extra = sum(trained.values()) - own
        return {
            "device": f"{self.session.device}, {config.mode} mode, {config.amp}",
            "train": self.loader.samples.describe(),
            "val": "none" if val is None else val.describe(),
            "network": f"{type(network).__name__}, {own:,} trainable parameters"
            + (f", and {extra:,} for training only" if extra else ""),
            "run": f"{self.total:,} steps of {self.loader.stride * config.accumulate} samples",
            "out": str(self.session.out),
        }

    def _write_model(self, name: str, weights: Weights) -> None:
        if self.session.is_main:
            facts = self.model.facts | (self._scores.facts if self._scores else {})
            attrs.evolve(self.model, facts=facts, step=self.progress.step).write(
                self.session.out / name, weights
            )
