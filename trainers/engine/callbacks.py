"""Callbacks: code of the user's that runs between the steps, on every rank, and may steer the run."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn

from stepcell.runtime.errors import InputError
from stepcell.runtime.metric import Scores
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.state import Weights
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.step import TrainStep

_WISHES = ("stop", "save", "validate")


@attrs.define
class Control:
    """A run, as a callback sees it. What any one rank asks for, all ranks do after the same step."""

    _assembly: Assembly
    _progress: Progress
    ranks: Ranks
    out: Path
    total: int
    """The run's length in steps."""
    steps_per_epoch: int
    has_validation: bool
    _outputs: Sequence[Any] = attrs.field(default=(), init=False)
    _wishes: set[str] = attrs.field(factory=set, init=False)

    @property
    def step(self) -> int:
        """The steps that are done."""
        return self._progress.step

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0 or self.step == self.total

    @property
    def state(self) -> dict[str, Any]:
        """JSON values of the callbacks' own. Rank 0's are saved with each checkpoint, and come back on resuming."""
        return self._progress.callbacks

    @property
    def network(self) -> nn.Cell:
        """The cell in training. Calling it moves its BatchNorm statistics."""
        return self._assembly.network

    @property
    def train_step(self) -> TrainStep:
        """The first objective's, with its `optimizer`."""
        return next(iter(self._assembly.steps.values()))

    @property
    def loss(self) -> float | None:
        """Of this rank's latest batch. None before this process's first step."""
        return float(self._outputs[0].asnumpy()) if self._outputs else self._progress.loss

    def weights(self) -> Weights:
        """A copy of the network's tensors by path, as they would be saved: with `--ema`, the average."""
        return self._assembly.weights()

    def stop(self) -> None:
        """Validate, save and finish, as at the last step."""
        self._wishes.add("stop")

    def save(self) -> None:
        """Write a checkpoint."""
        self._wishes.add("save")

    def validate(self) -> None:
        """Validate, unless this step has been validated."""
        self._wishes.add("validate")


class Callback:
    """Override what you need, and return it from `build_callbacks` or pass it as `callbacks=[...]`."""

    def on_start(self, run: Control) -> None:
        """Before this process's first step. On resuming, `run.step` is above 0."""

    def before_step(self, run: Control) -> None:
        """What it asks for happens after the step."""

    def after_step(self, run: Control) -> None:
        """Before that step's validation and checkpoint."""

    def after_validation(self, run: Control, scores: Scores) -> None:
        """The scores are the same on every rank. Before that step's checkpoint."""

    def after_epoch(self, run: Control) -> None:
        """Every `run.steps_per_epoch` steps and after the last one, once any validation of that step is done."""

    def on_end(self, run: Control) -> None:
        """After this process's last step, if the run ends or pauses in order."""


class Callbacks:
    """Calls them, and lets the ranks agree on what they asked for, and on whether one raised."""

    def __init__(self, callbacks: Sequence[Callback], control: Control) -> None:
        self._callbacks, self._control = callbacks, control

    def __len__(self) -> int:
        return len(self._callbacks)

    def start(self) -> None:
        self._call(lambda callback: callback.on_start(self._control))

    def before_step(self) -> None:
        self._call(lambda callback: callback.before_step(self._control))

    def stepped(self, outputs: Sequence[Any]) -> None:
        self._control._outputs = outputs

    def after_step(self) -> None:
        self._call(lambda callback: callback.after_step(self._control))

    def after_validation(self, scores: Scores) -> None:
        self._call(lambda callback: callback.after_validation(self._control, scores))

    def after_epoch(self) -> None:
        if self._control.ends_epoch:
            self._call(lambda callback: callback.after_epoch(self._control))

    def end(self) -> None:
        self._call(lambda callback: callback.on_end(self._control))

    def keep_loss(self) -> None:
        """For the calls that a resumed run makes up for."""
        self._control._progress.loss = self._control.loss

    def _call(self, method: Callable[[Callback], None]) -> None:
        if not self._callbacks:
            return
        control, ranks, progress = self._control, self._control.ranks, self._control._progress
        with ranks.together():
            for callback in self._callbacks:
                method(callback)
                _require_json(control.state, callback)
        votes = [wish in control._wishes for wish in _WISHES]
        control._wishes.clear()
        if ranks.size > 1:
            votes = ranks.sum(votes).asnumpy().tolist()
        progress.asked = [w for w, count in zip(_WISHES, votes, strict=True) if count or w in progress.asked]


def _require_json(state: dict[str, Any], callback: Callback) -> None:
    """Found out at the next save, it would cost that checkpoint."""

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            name, kind = type(callback).__name__, type(value).__name__
            raise InputError(f"The callback {name} put a {kind} into run.state. Keep only JSON values there.")
        return value.tolist()

    json.dumps(state, default=plain)
