"""`doctor` passes on this installation, and names each fault that is planted in it."""

import sys

import pytest
from mindspore import nn, ops

from stepcell.runtime.errors import RunError
from stepcell.trainers.doctor import command, step_checks, task_checks
from stepcell.trainers.step_parts import LossScale

UNCOMPILED = {"mode": "pynative"}


def plant_wrong_gradient(monkeypatch):
    """The values stay right."""
    monkeypatch.setattr(
        nn.ReLU, "construct", lambda self, x: 0.5 * (ops.relu(x) + ops.stop_gradient(ops.relu(x)))
    )


def test_a_gradient_that_is_wrong_on_the_device_is_named(tmp_path, monkeypatch):
    assert task_checks.reference("denoising", tmp_path).startswith("5 of 5 gradients")
    assert task_checks.compare("denoising", UNCOMPILED, tmp_path).startswith("losses within")
    plant_wrong_gradient(monkeypatch)
    with pytest.raises(RunError, match=r"the gradient of network\.\S+ differs from the CPU's by 50%"):
        task_checks.compare("denoising", {**UNCOMPILED, "fast_kernels": False}, tmp_path)


def test_a_gradient_that_is_wrong_on_the_cpu_too_is_named(tmp_path, monkeypatch):
    plant_wrong_gradient(monkeypatch)
    with pytest.raises(RunError, match=r"the gradient of network\..* is not the loss's slope"):
        task_checks.reference("denoising", tmp_path)


def test_an_overflow_that_goes_unseen_is_named(monkeypatch):
    monkeypatch.setenv("MS_JIT", "0")
    assert "skipped" in step_checks.overflow()
    monkeypatch.setattr(LossScale, "adjust", lambda self, ok: ok)
    with pytest.raises(RunError, match="1024"):
        step_checks.overflow()


def test_the_command_prints_its_table(capsys, monkeypatch):
    monkeypatch.setenv("MS_JIT", "0")
    command.doctor(["--ranks", "1", "--tasks"])
    verdicts = {line[:21].strip(): line[21:29].strip() for line in capsys.readouterr().out.splitlines()}
    assert [verdicts[name] for name in ("device", "overflow", "save and resume")] == ["ok"] * 3
    assert verdicts["all-reduce"] == "note"


def test_a_crash_fails_its_check_alone(capsys, monkeypatch):
    worker = f"""
import json, os, sys
for name in sys.argv[3:]:
    if name == "pose":
        print("no kernel", flush=True)
        os.kill(os.getpid(), 9)
    print({command.MARK!r} + json.dumps([name, "ok", ""]), flush=True)
"""
    monkeypatch.setattr(command, "WORKER", (sys.executable, "-c", worker))
    with pytest.raises(RunError, match=r"^Failed: pose\. "):
        command.doctor(["--ranks", "1", "--tasks", "pose", "face"])
    assert [line.split(None, 1) for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["pose", "FAILED  the process was killed by SIGKILL. no kernel"],
        ["face", "ok      "],
    ]
