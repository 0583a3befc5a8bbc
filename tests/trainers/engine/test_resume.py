"""Exact resume, and checkpoints that survive damage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import Toy, fit, notices, weights, without_curves

import stepcell
from stepcell.weights import migrations, model_file

EVERYTHING = {
    "accumulate": 2,
    "ema": 0.9,
    "loss_scale": {"name": "dynamic", "window": 3},
    "clip_norm": 1.0,
    "save_every": 3,
    "val_every": 4,
}
STORED = Path(__file__).parents[2] / "formats"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


class Crash(BaseException):
    """Like a kill, it saves nothing."""


def crash_at(step):
    def listener(event):
        if isinstance(event, stepcell.Logged) and event.step == step:
            raise Crash

    return listener


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    fit(out, **EVERYTHING)
    return out


@pytest.fixture(scope="module")
def crashed_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("crashed")
    with pytest.raises(Crash):
        fit(out, crash_at(8), **EVERYTHING)
    return out


@pytest.fixture
def crashed(crashed_once, tmp_path):
    """A run with checkpoints at steps 3 and 6, and logs up to step 7."""
    return shutil.copytree(crashed_once, tmp_path / "run")


def assert_same_run(run, whole):
    np.testing.assert_equal(weights(run), weights(whole))
    for name in ("metrics.jsonl", "validation.jsonl", "result.json"):
        assert (run / name).read_text() == (whole / name).read_text()


def test_a_resumed_run_is_the_uninterrupted_one(crashed, whole):
    with (crashed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    _, events = fit(crashed, resume=True)
    assert_same_run(crashed, whole)
    assert [event.step for event in events if isinstance(event, stepcell.Stepped)] == [7, 8]
    assert "Changed" not in notices(events)
    board = EventAccumulator(str(crashed / "tensorboard")).Reload()
    logged = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    assert [(s.step, s.value) for s in board.Scalars("train/loss")] == [
        (x["step"], x["loss"]) for x in logged
    ]


@pytest.mark.parametrize("name", ["state.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(crashed, whole, name, damage):
    path = crashed / "checkpoints" / "step-00000006" / name
    content = bytearray(path.read_bytes())
    content[content.index(b'"consumed": 4') + 12 if name == "manifest.json" else -3] ^= 1
    path.write_bytes(content[:-40] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    _, events = fit(crashed, resume=True)
    assert "step-00000006 is damaged" in notices(events)
    assert_same_run(crashed, whole)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_ends_the_run_and_spares_the_checkpoints(crashed, whole):
    def fill_disk(event):
        if isinstance(event, stepcell.Validated):
            (crashed / "checkpoints/.partial-step-00000008").mkdir()
            (crashed / "checkpoints/.partial-step-00000008/.partial-state.safetensors").symlink_to(
                "/dev/full"
            )

    with pytest.raises(stepcell.RunError, match="No space left on device"):
        fit(crashed, fill_disk, resume=True)
    assert sorted(path.name for path in (crashed / "checkpoints").iterdir()) == [
        "step-00000003",
        "step-00000006",
    ]
    fit(crashed, resume=True)
    assert_same_run(crashed, whole)


def test_more_steps_are_shown_as_a_change_and_old_checkpoints_go(crashed):
    result, events = fit(crashed, resume=True, steps=12, keep=2)
    assert result.steps == 12
    assert "steps: 8 -> 12" in notices(events)
    assert sorted(path.name for path in (crashed / "checkpoints").iterdir()) == [
        "step-00000009",
        "step-00000012",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 9}, r"was \(8, 3\) and is now \(9, 3\).*width: 8 -> 9"),
        ({"optimizer.name": "sgd"}, "optimizer.name: adam -> sgd"),
        ({"steps": 2}, "at step 6 already"),
        ({"resume": False}, "holds another run"),
    ],
)
def test_what_cannot_fit_is_refused_and_nothing_is_touched(crashed, change, message):
    before = {path: path.read_bytes() for path in crashed.rglob("*") if path.is_file()}
    with pytest.raises(stepcell.InputError, match=message):
        fit(crashed, **{"resume": True, **change})
    assert {path: path.read_bytes() for path in crashed.rglob("*") if path.is_file()} == before


def test_resuming_a_finished_run_changes_nothing(whole, tmp_path):
    copy = shutil.copytree(whole, tmp_path / "run")
    fit(copy, resume=True)
    assert_same_run(copy, whole)


def test_the_stored_config_reruns_the_run(whole, tmp_path):
    fit(tmp_path, config=str(whole / "config.yaml"), resume=True)
    assert_same_run(tmp_path, whole)


def test_max_time_pauses_and_the_run_goes_on_exactly(whole, tmp_path):
    result, events = fit(tmp_path, max_time=1e-3, **EVERYTHING)
    assert (result.complete, result.steps) == (False, 1)
    assert f"--resume --out {tmp_path}" in notices(events)
    assert not (tmp_path / "result.json").exists()
    fit(tmp_path, resume=True, max_time=None)
    assert_same_run(tmp_path, whole)


def test_patience_stops_after_validations_without_a_gain(tmp_path):
    class Scripted(stepcell.Metric):
        main = "score"

        def __init__(self):
            self.values = iter([1, 3, 2, 4, 4, 1, 9])

        def record(self, index, sample, prediction):
            return None

        def summarise(self, records):
            return stepcell.Scores({"score": next(self.values)})

    class Task(Toy):
        def build_metric(self):
            return Scripted()

    result, _ = fit(tmp_path, trainer=Task, val_every=1, patience=2)
    assert (result.steps, result.best) == (6, {"step": 4, "score": 4})
    assert model_file.read_model(tmp_path / "best.safetensors")[0].step == 4


@pytest.mark.parametrize(("score", "protocol"), [(9, "easy"), (5, "hard")])
def test_under_another_protocol_the_best_model_is_scored_again(tmp_path, score, protocol):
    def scoring(score, protocol):
        class Fixed(stepcell.Metric):
            main = "score"

            def record(self, index, sample, prediction):
                return None

            def summarise(self, records):
                return stepcell.Scores({"score": score}, protocol=protocol)

        return type("Task", (Toy,), {"__module__": __name__, "build_metric": lambda self: Fixed()})

    fit(tmp_path, trainer=scoring(9, "easy"), steps=1)
    result, events = fit(tmp_path, trainer=scoring(5, protocol), steps=2, resume=True)
    assert result.best == {"step": 1, "score": score}
    assert ("The validation has changed" in notices(events)) == (protocol == "hard")


def test_every_format_version_has_a_stored_run():
    assert sorted(path.name for path in STORED.glob("v*")) == [f"v{n + 1}" for n in range(migrations.FORMAT)]


@pytest.mark.parametrize("stored", sorted(STORED.glob("v*")), ids=lambda path: path.name)
def test_a_run_of_each_format_version_opens_and_goes_on(stored, tmp_path):
    """Each folder holds a toy run's config, its checkpoint at step 6 of 8, and the model that it ended with."""
    run = shutil.copytree(stored, tmp_path / "run")
    (run / "model.safetensors").unlink()
    _, events = fit(run, resume=True)
    assert "step-00000006" in notices(events)
    assert "Changed" not in notices(events)
    x = np.float32([0.5, -1, 2])
    expected = stepcell.load(stored / "model.safetensors", Toy)(x)
    np.testing.assert_allclose(stepcell.load(run / "model.safetensors")(x), expected, rtol=1e-4)
