"""Experiment trackers. They work on a thread of their own, so that one that fails or hangs never stops a run."""

import importlib.util
import logging
import os
import queue
import re
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError, Interrupted
from stepcell.runtime.events import Event, Finished, Listener, Logged, Validated
from stepcell.runtime.reporting.records import step_values

log = logging.getLogger(__name__)

CLOSING_SECONDS = 60.0
_PROJECT = "stepcell"


@attrs.frozen
class Record:
    """What a tracker is told of a run. Where it keeps that is set by the tracker's own environment variables."""

    key: str
    """The run's id, which is the same in every process of a resumed run."""
    task: str
    folder: Path
    settings: Mapping[str, Any]
    step: int
    """The step at which this process starts."""


class _MLflow:
    def __init__(self, record: Record) -> None:
        from mlflow import MlflowClient, entities

        self._client, self._entities = MlflowClient(), entities
        client, tags = (
            self._client,
            {"stepcell_key": record.key, "task": record.task, "folder": str(record.folder)},
        )
        run = (
            client.get_run(hosted)
            if (hosted := os.environ.get("MLFLOW_RUN_ID"))
            else self._own_run(record, tags)
        )
        self._id, stored = run.info.run_id, run.data.params
        client.update_run(self._id, "RUNNING")
        client.log_batch(self._id, tags=[entities.RunTag(name, value) for name, value in tags.items()])
        # MLflow lets no parameter change, so what a resumed run changes gets a name of its own.
        settings = {_mlflow_name(name): str(value) for name, value in record.settings.items()}
        params = {
            f"{name} from step {record.step}" if name in stored else name: value
            for name, value in settings.items()
            if stored.get(name) != value
        }
        client.log_batch(
            self._id, params=[entities.Param(k, v) for k, v in params.items() if k not in stored]
        )

    def _own_run(self, record: Record, tags: Mapping[str, str]) -> Any:
        """The one of an earlier part of the run, or a new one."""
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.stepcell_key = '{record.key}'")
        return (
            found[0] if found else client.create_run(experiment, tags=dict(tags), run_name=record.folder.name)
        )

    def add(self, step: int, values: Mapping[str, float]) -> None:
        now, names = int(time.time() * 1000), map(_mlflow_name, values)
        metrics = [
            self._entities.Metric(n, float(v), now, step) for n, v in zip(names, values.values(), strict=True)
        ]
        self._client.log_batch(self._id, metrics)

    def close(self, outcome: str) -> None:
        self._client.set_terminated(self._id, {"done": "FINISHED", "paused": "KILLED"}.get(outcome, "FAILED"))


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that has other characters, is long, or is no plain relative path."""
    plain = re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", name)
    return f"{plain[:200]} {zlib.crc32(name.encode()):08x}" if len(name) > 200 else plain


class _WandB:
    def __init__(self, record: Record) -> None:
        import wandb

        self._teardown = wandb.teardown
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=record.key,
            name=os.environ.get("WANDB_NAME", record.folder.name),
            job_type=record.task,
            resume="allow",
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.config.update(dict(record.settings), allow_val_change=True)
        # Its own counter only rises, and a killed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, outcome: str) -> None:
        self._run.finish(int(outcome == "failed"))
        self._teardown()


_TRACKERS: dict[str, type[_MLflow | _WandB]] = {"mlflow": _MLflow, "wandb": _WandB}


def require(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise InputError(f"{name}: is not installed. Run: pip install 'stepcell[{name}]'")


@contextmanager
def tracking(name: str, record: Record) -> Iterator[Listener]:
    listener = _TrackerThread(name, record)
    try:
        yield listener
    except Interrupted:
        listener.outcome = "paused"
        raise
    finally:
        listener.close()


class _TrackerThread:
    """A listener that hands the numbers to a tracker on another thread."""

    def __init__(self, name: str, record: Record) -> None:
        self._name, self.outcome = name, "failed"
        self._waiting: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._has_warned = False
        self._thread = threading.Thread(target=self._deliver, args=[record], daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        match event:
            case Logged():
                self._waiting.put((event.step, {f"train/{k}": v for k, v in step_values(event).items()}))
            case Validated():
                self._waiting.put((event.step, {f"val/{k}": v for k, v in event.scores.metrics.items()}))
            case Finished():
                self.outcome = "done" if event.result and event.result.complete else "paused"
        self._warn()

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._error = self._error or TimeoutError(f"no answer in {CLOSING_SECONDS:g} seconds")
        self._warn()

    def _warn(self) -> None:
        """Warn once of the tracker's failure. Call it on the run's own thread, where the listeners are called."""
        if self._error is not None and not self._has_warned:
            self._has_warned = True
            cause = str(self._error).strip().partition("\n")[0] or type(self._error).__name__
            log.warning(
                "%s failed, so its record is incomplete. The run folder has all: %s", self._name, cause
            )

    def _deliver(self, record: Record) -> None:
        try:
            tracker = _TRACKERS[self._name](record)
            for entry in iter(self._waiting.get, None):
                try:
                    tracker.add(*entry)
                except Exception as error:  # The next entry may get through again.
                    self._error = error
            tracker.close(self.outcome)
        except Exception as error:
            self._error = error
