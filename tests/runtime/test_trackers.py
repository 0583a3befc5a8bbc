"""Trackers, on a local store and offline."""

import logging
import threading
from pathlib import Path

import pytest
from toy import fit, notices, without_curves

import stepcell
from stepcell.runtime.reporting import trackers

SHORT = {"steps": 3, "norm": False, "dropout": 0}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    without_curves(monkeypatch)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 600)
    folders = {f"WANDB{name}_DIR": str(tmp_path) for name in ("", "_CACHE", "_CONFIG", "_DATA")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    quiet |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    for name, value in {**folders, **quiet, "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}.items():
        monkeypatch.setenv(name, value)


def in_two_parts(out, logger):
    _, first = fit(out, logger=logger, max_time=1e-3, **SHORT)
    result, second = fit(out, resume=True, max_time=None, lr=0.01)
    assert "failed" not in notices(first + second)
    return result


def test_a_resumed_run_goes_on_in_its_mlflow_record(tmp_path):
    client = pytest.importorskip("mlflow").MlflowClient()
    result = in_two_parts(tmp_path / "run", "mlflow")
    [record] = client.search_runs([client.get_experiment_by_name("stepcell").experiment_id])
    losses = sorted(
        (entry.step, entry.value) for entry in client.get_metric_history(record.info.run_id, "train/loss")
    )
    assert losses == [(line["step"], line["loss"]) for line in result.history["train"]]
    assert record.data.metrics["val/loss"] == result.metrics["loss"]
    assert (record.data.params["lr"], record.data.params["lr from step 1"]) == ("0.05", "0.01")
    assert record.info.status == "FINISHED"


@pytest.mark.parametrize("variable", ["MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"])
def test_a_hosted_job_names_its_mlflow_record_and_odd_names_lose_nothing(tmp_path, monkeypatch, variable):
    client = pytest.importorskip("mlflow").MlflowClient()
    experiment = client.create_experiment("hosted")
    monkeypatch.setenv(
        variable, client.create_run(experiment).info.run_id if "RUN" in variable else experiment
    )
    odd = ["rates.a[0]", "options./x/../y/", "größe?", ".", "n" * 300, "n" * 301]
    record = trackers.Record("key", "toy", tmp_path, {"lr": 0.5, **dict.fromkeys(odd, "x" * 7000)}, 0)
    (tracker := trackers._MLflow(record)).add(1, {"val/ap (cat/dog)": 0.25, "loss": 2.0})
    tracker.close("done")
    [found] = client.search_runs([experiment])
    assert (found.data.params["lr"], len(found.data.params)) == ("0.5", 1 + len(odd))
    assert (sorted(found.data.metrics.values()), found.data.tags["task"]) == ([0.25, 2.0], "toy")


def test_a_resumed_run_keeps_its_wandb_id(tmp_path):
    pytest.importorskip("wandb")
    result = in_two_parts(tmp_path / "run", "wandb")
    parts = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({part.name for part in parts}) == 1
    stored = b"".join(part.read_bytes() for part in parts)
    assert all(repr(line["loss"]).encode() in stored for line in result.history["train"])


class Failing:
    def __init__(self, record):
        pass

    def add(self, step, values):
        raise ConnectionError("the server is down")

    def close(self, outcome):
        pass


def test_a_failing_tracker_is_named_once_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setitem(trackers._TRACKERS, "mlflow", Failing)
    monkeypatch.setattr(trackers, "require", str)
    result, events = fit(tmp_path / "run", logger="mlflow", **SHORT)
    assert result.steps == 3
    assert notices(events).count("the server is down") == 1


def test_a_hanging_tracker_is_left_behind(monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setitem(trackers._TRACKERS, "mlflow", lambda record: released.wait())
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.01)
    record = trackers.Record("key", "toy", Path(), {}, 0)
    with caplog.at_level(logging.WARNING, "stepcell"), trackers.tracking("mlflow", record) as listener:
        listener(stepcell.Validated(1, stepcell.Scores({"loss": 1.0}), best=True))
    released.set()
    assert "no answer" in caplog.text


def test_a_missing_tracker_gives_its_pip_line(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(stepcell.InputError, match=r"--logger wandb: .*pip install 'stepcell\[wandb\]'"):
        fit(tmp_path / "run", logger="wandb")
