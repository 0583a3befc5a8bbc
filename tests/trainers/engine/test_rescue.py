"""An exception in the user's code saves first, and the run goes on after the fix as if it had never failed."""

import json
import re

import numpy as np
import pytest
import slips
from commands import ROOT
from commands import stepcell as command_line
from slips import SETTINGS, Slip, Slippery, Streaming
from toy import Points, Toy, fit, notices, variant, weights, without_curves

import stepcell
from stepcell.cli import main

FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]
FILE = f"{ROOT}/tests/support/slips.py"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        without_curves(patch)
        return {
            task: fit(tmp_path_factory.mktemp("unbroken"), trainer=task, **SETTINGS)[0].out
            for task in (Slippery, Streaming)
        }


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def assert_same_run(run, other):
    for name in ("model.safetensors", "best.safetensors", "metrics.jsonl", "validation.jsonl", "result.json"):
        assert (run / name).read_bytes() == (other / name).read_bytes(), name
    ours, theirs = (
        json.loads((at / "checkpoints/step-00000006/manifest.json").read_text()) for at in (run, other)
    )
    assert (ours["files"], ours["notes"]["progress"]) == (theirs["files"], theirs["notes"]["progress"])


HOOKS = ("stream", "val sample", "loss", "decode", "draw", "record", "summarise", "listener")


@pytest.mark.parametrize("place", [*HOOKS, "before_step", "after_step", "after_validation", "after_epoch"])
def test_a_slip_loses_no_step_and_changes_no_byte(unbroken, tmp_path, monkeypatch, place):
    task, events = Streaming if place == "stream" else Slippery, []
    monkeypatch.setenv("SLIP", place)
    with pytest.raises(Slip, match=place):
        fit(tmp_path, events.append, trainer=task, **SETTINGS)
    assert saved_steps(tmp_path) == [4]
    assert f"--resume --out {tmp_path}" in notices(events)
    monkeypatch.delenv("SLIP")
    _, events = fit(tmp_path, trainer=task, resume=True)
    assert [event.step for event in events if isinstance(event, stepcell.Stepped)] == [5, 6]
    assert_same_run(tmp_path, unbroken[task])


@pytest.mark.parametrize("hook", ["sample", "collate"])
def test_a_batch_that_fails_in_the_background_saves_the_compiled_run(tmp_path, hook):
    bad = {37}

    class Numbered(Points):
        def sample(self, index, rng):
            if hook == "sample" and index in bad:
                raise Slip
            return (*super().sample(index, rng), index)

    def collate(self, samples):
        if bad & {sample[2] for sample in samples}:
            raise Slip
        return tuple(np.stack(column) for column in zip(*samples, strict=True))[:2]

    class InOrder(stepcell.Sampler):
        def __len__(self):
            return 48

        def order(self, rng):
            return np.arange(48)

    task = variant(
        build_dataset=lambda self, split: Numbered(self.config, 48) if split == "train" else None,
        build_sampler=lambda self, samples: InOrder(),
        collate=collate,
    )
    settings = {"trainer": task, "steps": 6, "accumulate": 2, "mode": "graph"}
    with pytest.raises(Slip):
        fit(tmp_path / "halves", **settings)
    assert set(saved_steps(tmp_path / "halves")) <= {1, 2, 3, 4}  # Batches are made ahead of their step.
    bad.clear()
    fit(tmp_path / "halves", resume=True, **settings)
    fit(tmp_path / "whole", **settings)
    np.testing.assert_equal(weights(tmp_path / "halves"), weights(tmp_path / "whole"))


def test_state_that_no_checkpoint_can_hold_is_refused_at_once(tmp_path):
    class Hoarding(stepcell.Callback):
        def after_step(self, run):
            run.state["seen"] = {run.step} if run.step == 2 else []

    with pytest.raises(stepcell.InputError, match=r"Hoarding put a set into run\.state"):
        fit(tmp_path, trainer=variant(build_callbacks=lambda self: [Hoarding()]))
    assert saved_steps(tmp_path) == [2]


def line_of(text):
    return next(n for n, line in enumerate((ROOT / FILE).read_text().splitlines(), 1) if text in line)


@pytest.mark.parametrize(
    ("place", "hook"), [("decode", "Decoder.decode"), ("listener", "listener"), ("val sample", "Data.sample")]
)
def test_the_command_line_names_the_hook_and_the_line(tmp_path, monkeypatch, capsys, place, hook):
    monkeypatch.setenv("SLIP", place)
    arguments = [f"{slips.__name__}:Slippery", "--mode=pynative", *FLAGS]
    assert main([*arguments, f"--out={tmp_path}"]) == 1
    said, call = capsys.readouterr().err, f'slip("{place}")'
    assert said.startswith(f"error: {hook} raised Slip: {place}\n")
    assert f"slips.py:{line_of(call)}, in {hook}:\n    {call}\n" in said
    assert len(said.splitlines()) == 5


def test_the_whole_traceback_is_shown_on_request_and_for_our_own_faults(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLIP", "decode!")
    with monkeypatch.context() as patch:
        patch.setenv("STEPCELL_TRACEBACK", "1")
        main(["slips:Slippery", f"--out={tmp_path}"])
    assert re.search(r"Traceback.*rehearsal\.py.*Slip: decode", capsys.readouterr().err, re.S)
    monkeypatch.setattr("stepcell.trainers.verbs.header", None)
    assert main(["toy:Toy", f"--out={tmp_path}"]) == 1
    assert re.search(r"Traceback.*verbs\.py.*not callable", capsys.readouterr().err, re.S)


@pytest.mark.parametrize("remote", [False, True])
def test_a_folder_without_progress_is_used_again_and_one_with_progress_is_not(unbroken, tmp_path, remote):
    def kill(event):
        if isinstance(event, stepcell.Logged) and event.step == 2:
            raise KeyboardInterrupt

    start = {"weights": str(unbroken[Slippery] / "model.safetensors")}  # Its score is the first to be logged.
    settings = {"train_url": f"memory://{tmp_path.name}"} if remote else start
    first, second, third = (tmp_path / (name * remote) for name in "abc")
    with pytest.raises(KeyboardInterrupt):
        fit(first, kill, trainer=Slippery, **settings)
    result, _ = fit(second, trainer=Slippery, steps=3, **settings)
    assert [line["step"] for line in result.history["train"]] == [1, 2, 3]
    with pytest.raises(stepcell.InputError, match="holds another run"):
        fit(third, trainer=Slippery, **settings)


def test_best_weights_without_a_checkpoint_are_progress(tmp_path):
    def kill(event):
        if isinstance(event, stepcell.Logged) and event.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, kill, val_every=2, save_every=100)
    with pytest.raises(stepcell.InputError, match="holds another run"):
        fit(tmp_path, trainer=Toy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "failures"),
    [
        ("Slippery", ["after_step@1", "decode@1", "summarise@0"]),
        ("Streaming", ["listener@0", "stream@0"]),
        ("WithoutMetric", ["val sample@1"]),
    ],
)
def test_two_ranks_save_together_whichever_fails(tmp_path, task, failures):
    """Each resumed run gets a little further in step 4."""
    arguments = (f"{FILE}:{task}", "--ranks", 2, "--resume", "--deterministic", *FLAGS, "--out")
    command_line(*arguments, tmp_path / "whole")
    for failure in failures:
        place, _, rank = failure.partition("@")
        said = command_line(*arguments, tmp_path / "run", env={"SLIP": failure}, code=1, timeout=200).stderr
        assert f"raised Slip: {place}" in said
        assert f"Rank {rank} failed" in said
        assert saved_steps(tmp_path / "run") == [4]
    command_line(*arguments, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
