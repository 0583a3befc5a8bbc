"""Where a run stands, and whether the checkpoint and the other ranks fit this command."""

import logging
from typing import Any

import attrs

from stepcell.runtime.errors import InputError
from stepcell.runtime.io import files
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.redaction import redacted
from stepcell.runtime.samples import Facts
from stepcell.runtime.state import State
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.storing import dotted, storable, with_defaults
from stepcell.weights.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_HARMLESS = {
    "logger",
    "save_every",
    "keep",
    "log_every",
    "max_time",
    "max_skips",
    "workers",
    "profile",
    "device_id",
    "sink",
    "cache.memory",
}
_PER_HOST = {"threads", "workers", "device_id", "ranks", "fast_kernels", "cache.memory"}
AFTER_STEP, VALIDATION, AFTER_EPOCH = "after_step", "validation", "after_epoch"


@attrs.define
class Progress:
    """With the tensors, all that resuming needs."""

    step: int = 0
    consumed: int = 0
    """Samples, by all ranks together. Every later batch is a function of it."""
    best: dict[str, float] | None = None
    """The step and the scores of the best validation."""
    stale: int = 0
    """Validations since the best."""
    protocol: str | None = None
    """How the validations were scored."""
    val_data: str | None = None
    """What they were scored on: a checksum of the samples, and where they lay."""
    start: float | None = None
    """The main score of `--weights`, before the first step."""
    lr_factor: float = 1.0
    """What the `plateau` schedule has left of the learning rate."""
    callbacks: dict[str, Any] = attrs.field(factory=dict)
    """The state that the callbacks keep."""
    record: str | None = None
    """The run's key in the `--logger`."""
    due: list[str] = attrs.field(factory=list)
    """What is still to be done after the step, such as "validation". Only a failure saves before that."""
    asked: list[str] = attrs.field(factory=list)
    """What callbacks have asked of the step, while anything is due."""
    loss: float | None = None
    """The step's, for the callbacks that are due."""
    fine_tuned: bool = False
    """Whether the run descends from a published model."""

    def total_steps(self, config: TrainConfig, epoch: int, per_step: int) -> int:
        """The run's length, for `epoch` samples in an epoch and `per_step` in a step."""
        if counting := config.schedule.counting:  # A script's epoch is a whole number of steps.
            epoch = per_step * (-(-epoch // per_step) if counting == "face" else max(epoch // per_step, 1))
        if config.epochs is not None:
            return max(1, self.step + max(0, config.epochs * epoch - self.consumed) // per_step)
        assert config.steps is not None
        if config.steps < self.step:
            raise InputError(f"--steps {config.steps}: the run is at step {self.step} already. Give more.")
        return config.steps


def check_agreement(ranks: Ranks, config: TrainConfig, epoch: int) -> None:
    """Ranks that differ would wait for each other for ever. A host may keep its files elsewhere, though."""
    first, *others = ranks.gather(_described(config, epoch))
    for rank, own in enumerate(others, 1):
        for name, value in first.items():
            is_path = isinstance(value, str) and "/" in value
            if own.get(name) != value and name not in _PER_HOST and not is_path:
                raise InputError(
                    f"Rank {rank} has {name}: {own.get(name)}, but rank 0 has {value}. "
                    "Give every host the same flags and data, on resuming too."
                )


def _described(config: TrainConfig, epoch: int) -> dict[str, Any]:
    return dotted(storable(config)) | {"samples in an epoch": epoch}


def check_fit(checkpoint: Checkpoint, state: State, config: TrainConfig, facts: Facts, epoch: int) -> None:
    """Show each setting that alters the run, and refuse those under which the state does not fit."""
    notes = checkpoint.notes
    before: dict[str, Any] = with_defaults(config, notes["settings"]) | {
        "samples in an epoch": notes["epoch"]
    }
    after = _described(config, epoch)
    changes = [
        f"{name}: {before.get(name)} -> {after.get(name)}"
        for name in after | before
        if name not in _HARMLESS and before.get(name) != after.get(name)
    ]
    misfits = checkpoint.misfits(state)
    # Names give the outputs their meaning. Facts of other kinds, such as a mean, may drift with the data.
    misfits += [
        f"the data's {name} are not those that it was trained on"
        for name, stored in notes["facts"].items()
        if isinstance(stored, list) and any(isinstance(item, str) for item in stored)
        if files.to_json(redacted(stored)) != files.to_json(redacted(facts.get(name)))
    ]
    if misfits:
        raise InputError(
            f"--resume: {checkpoint.path} does not fit: {misfits[0]}. "
            + (f"Changed since: {'; '.join(changes)}. " if changes else "")
            + "Undo the change, or start a new run from this one's model with --weights."
        )
    for change in changes:
        log.warning("Changed since the checkpoint: %s", change)
