"""One training run in its folder: resuming, validating, saving and finishing. The loop decides when."""

import logging
import secrets
import shlex
import signal
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError, Interrupted, counted
from stepcell.runtime.events import Busy, Emitter, Result, Saved, Validated
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import BEST, CHECKPOINTS, CONFIG, MODEL, RESULT, RUN_FILES
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.loader import Loader
from stepcell.runtime.locate import spec_of
from stepcell.runtime.metric import Scores
from stepcell.runtime.process import environment
from stepcell.runtime.process.device import Device
from stepcell.runtime.redaction import redacted
from stepcell.runtime.reporting import records, trackers
from stepcell.runtime.reporting.lines import DETAILS
from stepcell.runtime.reporting.profile import profiling
from stepcell.runtime.samples import Samples
from stepcell.runtime.state import is_sharded
from stepcell.trainers.configs import sharing
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.storing import dotted, dump, record_run, storable
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.best import Best
from stepcell.trainers.engine.output import Output
from stepcell.trainers.engine.resuming import VALIDATION, Progress, check_agreement, check_fit
from stepcell.trainers.engine.validation import Validator, warn_if_beaten
from stepcell.weights import trust
from stepcell.weights.checkpoints import Checkpoint, Checkpoints
from stepcell.weights.model_file import ModelFile

log = logging.getLogger(__name__)

_UNSCORED = Scores({})


def find_checkpoint(output: Output) -> Checkpoint | None:
    """The checkpoint that `--resume` goes on from."""
    out = output.path
    checkpoint = Checkpoints(out / CHECKPOINTS, output.ranks).newest()
    if checkpoint is None:
        lost = any(out.glob(f"{CHECKPOINTS}/damaged-*")) and (out / BEST).exists()
        if output.ranks.is_main and (lost or (out / MODEL).exists()):
            raise InputError(
                f"--resume: {out} holds a trained model but no sound checkpoint. "
                f"Start a new run from it with --weights {out / (BEST if lost else MODEL)} and another --out."
            )
        log.info("%s holds no checkpoint, so the run starts afresh.", out)
    elif checkpoint.notes["task"] != output.task:
        raise InputError(f"--out {out}: holds a {checkpoint.notes['task']} run. Pick another folder.")
    return checkpoint


def header(
    config: TrainConfig, device: Device, assembly: Assembly, loader: Loader, val: Samples | None, total: int
) -> dict[str, str]:
    trained = {id(weight): weight.size for step in assembly.steps.values() for weight in step.weights}
    own = sum(trained.get(id(weight), 0) for weight in assembly.network.get_parameters())
    extra = sum(trained.values()) - own
    return {
        "device": f"{device}, {config.mode} mode, {config.amp}"
        + f" in {config.amp_dtype}" * (config.amp != "O0"),
        "train": loader.samples.describe(),
        "val": "none" if val is None else val.describe(),
        "network": f"{type(assembly.network).__name__}, {own:,} trainable parameters"
        + (f", and {extra:,} for training only" if extra else ""),
        **({"cache": assembly.cache.describe()} if assembly.cache else {}),
        "run": f"{counted(total, 'step')} of {loader.stride * config.accumulate} samples",
    }


@attrs.define
class Run:
    _config: TrainConfig
    _output: Output
    _emit: Emitter
    _assembly: Assembly
    _validator: Validator | None
    _trainer: type
    _model: ModelFile
    """What the model files say, but for their step."""
    _progress: Progress
    _epoch: int
    """The samples in an epoch."""
    _scores: Scores = _UNSCORED

    def begin(self, checkpoint: Checkpoint | None, total: int) -> None:
        """Bring every rank to the same state, and open the logs there."""
        config, output, state = self._config, self._output, self._assembly.state
        out, ranks = output.path, output.ranks
        check_agreement(ranks, config, self._epoch)
        if ranks.size > 1 and any(map(is_sharded, state.values())):
            Checkpoints(out / CHECKPOINTS, ranks).require_shared()
        if checkpoint is None:
            output.reserve(RUN_FILES)
            ranks.broadcast(state)
        else:
            check_fit(checkpoint, state, config, self._model.facts, self._epoch)
            checkpoint.load(state, ranks)
            log.info("Resuming from %s.", checkpoint.path)
        if ranks.is_main:
            OutputFolder(out).claim(RUN_FILES)
            for name in (RESULT, DETAILS) if self._progress.step < total else ():
                (out / name).unlink(missing_ok=True)  # They tell of a shorter run.
            output.written += [files.write_text(out / CONFIG, dump(config))]
            record_run(out / CONFIG, config)
            for file in sharing.code_of(self._trainer, config).values():
                trust.record(file)
            output.written += [out / name for name in ("train.log", records.STEPS, CHECKPOINTS)]
            logs = records.recording(out, self._progress.step, VALIDATION in self._progress.due)
            self._emit.add(output.stack.enter_context(logs))
            if config.logger:
                self._emit.add(output.stack.enter_context(trackers.tracking(config.logger, self._tracked())))
            if config.profile:
                self._emit.add(output.stack.enter_context(profiling(out / "profile", self._emit)))

    def validate(self) -> Scores | None:
        if self._validator is None:
            return None
        self._score(self._validator)
        with self._output.ranks.together():
            self._record(self._validator)
        return self._scores

    def save(self) -> None:
        step, checkpoints = (
            self._progress.step,
            Checkpoints(self._output.path / CHECKPOINTS, self._output.ranks),
        )
        self._emit(
            Saved(step, checkpoints.save(step, self._assembly.state, self._notes(), self._config.keep))
        )
        self._output.upload()

    def keep_apart(self, folder: Path, step: int) -> None:
        """Write all that it takes to do `step` again into a folder of its own."""
        Checkpoints(folder, self._output.ranks).save(step, self._assembly.state, self._notes(), keep=1)
        if self._output.ranks.is_main:
            files.write_text(folder / CONFIG, dump(self._config))
            attrs.evolve(self._model, step=step - 1).write(folder / MODEL, self._assembly.weights())

    def finish(self) -> Result:
        if (validator := self._validator) is not None:
            # A run that was resumed at its very end has not validated in this process.
            if self._scores is _UNSCORED and self._score(validator):
                self._record(validator)
                self.save()
            warn_if_beaten(validator.metric, self._scores)
            self._best(validator).compare_with_start(self._scores)
        if self._output.ranks.is_main:
            self.model().write(self._output.path / MODEL, self._assembly.weights())
        return self._result(self._scores, complete=True)

    def pause(self, number: int | None, total: int) -> Result:
        """Leave a saved run, for the signal `number` or else for `--max_time`."""
        command = self._resuming()
        saved = f"Saved at step {self._progress.step} of {total}."
        if number is not None:
            raise Interrupted(
                f"Stopped by {signal.Signals(number).name}. {saved} To go on:\n{command}", number
            )
        log.warning("--max_time is up. %s To go on:\n%s", saved, command)
        return self._result(_UNSCORED, complete=False)

    def tell_of_rescue(self, total: int) -> None:
        message = "Saved at step %d of %d, before the error. After fixing it, go on with:\n%s"
        log.warning(message, self._progress.step, total, self._resuming())

    def model(self) -> ModelFile:
        """What a model file of this step says, with what the last validation learnt."""
        facts = self._model.facts | self._scores.facts
        return attrs.evolve(self._model, facts=facts, step=self._progress.step)

    def command(self, *arguments: str | Path) -> str:
        """A command line for this task."""
        spec = spec_of(self._trainer)
        words = [self._model.task if spec.startswith("stepcell.") else spec, *map(str, arguments)]
        return f"{environment.program()} {shlex.join(words)}"

    def _resuming(self) -> str:
        return self.command("--resume", "--out", self._output.path)

    def _score(self, validator: Validator) -> bool:
        """Validate, and tell whether that is another validation than the checkpoint's best score came from."""
        progress, first = self._progress, self._scores is _UNSCORED
        self._emit(Busy("Validating"))
        self._scores = validator.score(self._assembly.weights())
        settings = storable(self._config)
        data = f"{validator.digest} {settings['data'] or settings['data_url']} {settings['val_data']}"
        changed = first and (progress.protocol, progress.val_data) != (self._scores.protocol, data)
        progress.protocol, progress.val_data = self._scores.protocol, data
        return changed and self._best(validator).rescore()

    def _record(self, validator: Validator) -> None:
        best = self._best(validator).offer(self._scores, self.model(), self._assembly.weights())
        self._output.draw(self._scores)
        self._emit(Validated(self._progress.step, self._scores, best))

    def _tracked(self) -> trackers.Record:
        progress, settings = self._progress, dotted(storable(self._config))
        progress.record = progress.record or secrets.token_hex(8)
        folder = self._output.path.resolve()
        return trackers.Record(progress.record, self._model.task, folder, settings, progress.step)

    def _best(self, validator: Validator) -> Best:
        return Best(self._output.path, validator, self._progress)

    def _notes(self) -> dict[str, Any]:
        """What a checkpoint stores beside its tensors."""
        head = {"task": self._model.task, "settings": storable(self._config), "facts": self._model.facts}
        return redacted(head | {"epoch": self._epoch, "progress": attrs.asdict(self._progress)})

    def _result(self, scores: Scores, complete: bool) -> Result:
        output, progress, out = self._output, self._progress, self._output.path
        history = output.ranks.share(records.history(out) if output.ranks.is_main else {})
        if output.ranks.is_main:
            output.written += [out / name for name in (MODEL, BEST) if (out / name).exists()]
            output.written.append(records.draw_curves(out))
        more = {"best": progress.best, "complete": complete, "history": history}
        result = Result.of(output.task, progress.step, scores, out, **more)
        output.finish(result)
        return result
