"""`best.safetensors`, and the score that a validation has to beat to replace it."""

import itertools
import logging
import math
from pathlib import Path

import attrs

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.files import to_json
from stepcell.runtime.io.folder import BEST
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.metric import Scores
from stepcell.runtime.state import Weights, state_of
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.engine.validation import Validator, beats
from stepcell.weights import migrations
from stepcell.weights.model_file import ModelFile, read_model

log = logging.getLogger(__name__)


@attrs.frozen
class Best:
    folder: Path
    validator: Validator
    progress: Progress

    def offer(self, scores: Scores, model: ModelFile, weights: Weights) -> bool:
        """Keep the weights if they are the best so far or, where the metric cannot tell, the latest with a score."""
        progress, metric = self.progress, self.validator.metric
        if progress.step == 0 and not metric.picks_best:
            return False
        if progress.step == 0:
            progress.start = scores.metrics[metric.main]
        to_beat = (progress.best or {}).get(metric.main) if metric.picks_best else None
        if not beats(metric, scores.metrics[metric.main], to_beat):
            progress.stale += progress.step > 0
            return False
        if self.validator.ranks.is_main:
            self._keep_unbeaten_file(model)
            model.write(self.folder / BEST, weights)
        progress.best, progress.stale = {"step": progress.step, **scores.metrics}, 0
        return True

    def rescore(self) -> bool:
        """Score the best model on a resumed run's other data, or by its other rules. True if that changed it."""
        progress, ranks, main = self.progress, self.validator.ranks, self.validator.metric.main
        if progress.best is None:
            return False
        before, stored = (
            progress.best.get(main, math.nan),
            ranks.share(self._read() if ranks.is_main else None),
        )
        if stored is None:
            progress.best, progress.stale, progress.start = None, 0, None
            return True
        step, weights = stored
        metrics = self.validator.score(weights).metrics
        if math.isclose(metrics[main], before, rel_tol=1e-4):
            return False
        message = "The validation has changed. The best model, of step %d, now scores %s %.5g, not %.5g."
        log.warning(message, step, main, metrics[main], before)
        progress.best, progress.stale = {"step": step, **metrics}, 0
        progress.start = metrics[main] if step == 0 else None
        return True

    def compare_with_start(self, scores: Scores) -> None:
        """Say so if training from `--weights` gained nothing."""
        progress, metric = self.progress, self.validator.metric
        final = scores.metrics[metric.main]
        if progress.start is None or not metric.picks_best or beats(metric, final, progress.start):
            return
        step = int((progress.best or {}).get("step", 0))
        log.warning(
            "The result is no better than the start: %s %.5g against %.5g. %s",
            *(metric.main, final, progress.start),
            f"Use {BEST}, which holds the better weights of step {step}."
            if step
            else f"{BEST} holds the starting weights. Try a lower --lr, or more data.",
        )

    def _read(self) -> tuple[int, Weights] | None:
        try:
            model, weights = read_model(self.folder / BEST)
            return model.step, migrations.tensors(weights, state_of(self.validator.network))
        except InputError:
            return None

    def _keep_unbeaten_file(self, new: ModelFile) -> None:
        """With its checkpoint lost, a run no longer knows the score of the file that it is about to replace."""
        path = self.folder / BEST
        try:
            model, _ = read_model(path)
        except InputError:
            return
        if model.step in (0, (self.progress.best or {}).get("step")):
            return
        if to_json([model.step, model.settings]) == to_json([new.step, new.settings]):
            return  # The run was killed just after it wrote this file, and has come back to it.
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (f"best-step-{model.step}{number}.safetensors" for number in numbers)
        name = next(name for name in names if not (self.folder / name).exists())
        OutputFolder(self.folder).adopt([path.rename(self.folder / name)])
        log.warning("No checkpoint knows the score of the earlier %s, so it is kept as %s.", BEST, name)
