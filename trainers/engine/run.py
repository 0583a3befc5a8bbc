"""One training run in its folder: resuming, validating, saving and finishing. The loop decides when."""

import logging
import shlex
import signal
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError, Interrupted
from stepcell.runtime.events import Busy, Emitter, Result, Saved, Validated
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import BEST, CHECKPOINTS, CONFIG, MODEL, RUN_FILES
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.loader import Loader
from stepcell.runtime.metric import Scores
from stepcell.runtime.process import environment
from stepcell.runtime.process.device import Device
from stepcell.runtime.reporting import records
from stepcell.runtime.reporting.profile import profiling
from stepcell.runtime.samples import Samples
from stepcell.runtime.state import Weights, is_sharded
from stepcell.runtime.weights.checkpoints import Checkpoint, Checkpoints
from stepcell.runtime.weights.model_file import ModelFile
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.layers import dump, storable
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.output import Output
from stepcell.trainers.engine.resuming import Progress, check_agreement, check_fit
from stepcell.trainers.engine.validation import Validator, beats, warn_if_beaten

log = logging.getLogger(__name__)


def find_checkpoint(output: Output) -> Checkpoint | None:
    """The checkpoint that `--resume` goes on from."""
    out = output.path
    checkpoint = Checkpoints(out / CHECKPOINTS, output.ranks).newest()
    if checkpoint is None:
        if output.ranks.is_main and (out / MODEL).exists():
            raise InputError(
                f"--resume: {out} holds a finished run but no sound checkpoint. "
                f"Start a new run from it with --weights {out / MODEL} and another --out."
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
        "device": f"{device}, {config.mode} mode, {config.amp}",
        "train": loader.samples.describe(),
        "val": "none" if val is None else val.describe(),
        "network": f"{type(assembly.network).__name__}, {own:,} trainable parameters"
        + (f", and {extra:,} for training only" if extra else ""),
        "run": f"{total:,} steps of {loader.stride * config.accumulate} samples",
    }


@attrs.define
class Run:
    _config: TrainConfig
    _output: Output
    _emit: Emitter
    _assembly: Assembly
    _validator: Validator | None
    _model: ModelFile
    """What the model files say, but for their step."""
    _progress: Progress
    _epoch: int
    """The samples in an epoch."""
    _scores: Scores | None = None

    def begin(self, checkpoint: Checkpoint | None) -> None:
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
            output.written += [files.write_text(out / CONFIG, dump(config))]
            output.written += [out / name for name in ("train.log", records.STEPS, CHECKPOINTS)]
            self._emit.add(output.stack.enter_context(records.recording(out, self._progress.step)))
            if config.profile:
                self._emit.add(output.stack.enter_context(profiling(out / "profile", self._emit)))

    def validate(self) -> None:
        if self._validator is None:
            return
        progress, metric = self._progress, self._validator.metric
        self._emit(Busy("Validating"))
        weights = self._assembly.weights()
        scores = self._validator.score(weights)
        if self._scores is None and progress.protocol not in (None, scores.protocol):
            log.warning("The best score so far no longer counts. Its protocol was: %s.", progress.protocol)
            progress.best = None
        self._scores, progress.protocol = scores, scores.protocol
        best = beats(metric, scores.metrics[metric.main], (progress.best or {}).get(metric.main))
        progress.stale = 0 if best else progress.stale + 1
        if best:
            progress.best = {"step": progress.step, **scores.metrics}
            self._write_model(BEST, weights)
        self._output.draw(scores)
        self._emit(Validated(progress.step, scores, best))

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
        scores, weights = Scores({}), self._assembly.weights()
        if self._validator is not None:
            # A run that was resumed at its very end has not validated in this process.
            self._scores = scores = self._scores or self._validator.score(weights)
            warn_if_beaten(self._validator.metric, scores)
        self._write_model(MODEL, weights)
        return self._result(scores, complete=True)

    def pause(self, number: int | None, total: int) -> Result:
        """Leave a saved run, for the signal `number` or else for `--max_time`."""
        command = self.command("--resume", "--out", self._output.path)
        message = f"Saved at step {self._progress.step} of {total}. To go on:\n{command}"
        if number is not None:
            raise Interrupted(f"Stopped by {signal.Signals(number).name}. {message}", number)
        log.warning("--max_time is up. %s", message)
        return self._result(Scores({}), complete=False)

    def model(self) -> ModelFile:
        """What a model file of this step says, with what the last validation learnt."""
        facts = self._model.facts | (self._scores.facts if self._scores else {})
        return attrs.evolve(self._model, facts=facts, step=self._progress.step)

    def command(self, *arguments: str | Path) -> str:
        """A command line for this task."""
        built_in = self._model.trainer.startswith("stepcell.")
        words = [self._model.task if built_in else self._model.trainer, *map(str, arguments)]
        return f"{environment.program()} {shlex.join(words)}"

    def _notes(self) -> dict[str, Any]:
        """What a checkpoint stores beside its tensors."""
        head = {"task": self._model.task, "settings": storable(self._config), "facts": self._model.facts}
        return head | {"epoch": self._epoch, "progress": attrs.asdict(self._progress)}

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

    def _write_model(self, name: str, weights: Weights) -> None:
        if self._output.ranks.is_main:
            self.model().write(self._output.path / name, weights)
