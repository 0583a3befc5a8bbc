"""Callbacks: code of the user's that runs between the steps, on every rank, and may steer the run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
from mindspore import nn

from stepcell.runtime.errors import RunError
from stepcell.runtime.metric import Scores
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.state import Weights
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.step import TrainStep

_WISHES = ("stop", "save", "validate", "fail")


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
        return float(self._outputs[0].asnumpy()) if self._outputs else None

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
    """Calls them, and lets the ranks agree on what they asked for. One that raises ends the run after a save."""

    def __init__(self, callbacks: Sequence[Callback], control: Control) -> None:
        self._callbacks, self._control = callbacks, control
        self._error: Exception | None = None
        self.agreed: set[str] = set()
        """What is asked of the current step."""

    def start(self) -> None:
        self._call(lambda callback: callback.on_start(self._control))
        self._vote()
        self._raise_failure()

    def before_step(self) -> None:
        self._call(lambda callback: callback.before_step(self._control))

    def after_step(self, outputs: Sequence[Any]) -> None:
        self._control._outputs = outputs
        self._call(lambda callback: callback.after_step(self._control))
        self._vote()

    def after_validation(self, scores: Scores) -> None:
        self._call(lambda callback: callback.after_validation(self._control, scores))
        self._vote()

    def after_epoch(self) -> None:
        if self._control.ends_epoch:
            self._call(lambda callback: callback.after_epoch(self._control))
            self._vote()

    def close_step(self) -> None:
        self._raise_failure()
        self._control._wishes.clear()
        self.agreed.clear()

    def end(self) -> None:
        self._call(lambda callback: callback.on_end(self._control))
        self._vote()
        self._raise_failure()

    def _raise_failure(self) -> None:
        if "fail" in self.agreed:
            errors = self._control.ranks.gather(self._error and repr(self._error))
            self._control.ranks.part()
            rank = next(rank for rank, error in enumerate(errors) if error)
            raise self._error or RunError(f"A callback failed on rank {rank}: {errors[rank]}")

    def _call(self, method: Callable[[Callback], None]) -> None:
        try:
            for callback in self._callbacks if self._error is None else ():
                method(callback)
        except Exception as error:
            self._error = error
            self._control._wishes |= {"save", "fail"}

    def _vote(self) -> None:
        ranks, votes = self._control.ranks, [wish in self._control._wishes for wish in _WISHES]
        if self._callbacks and ranks.size > 1:
            votes = ranks.sum(votes).asnumpy().tolist()
        self.agreed |= {wish for wish, count in zip(_WISHES, votes, strict=True) if count}
