"""Real ranks: their arithmetic, their signals, and how they fail."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import ROOT, command, stepcell
from toy import fit, weights

from stepcell.runtime.reporting.records import read_lines

TOY = f"{ROOT}/tests/support/toy.py"
PLAIN = {"norm": False, "dropout": 0, "clip_norm": 0.5}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def training(out, *arguments, task="Toy", steps=2):
    """A command that has logged some steps and goes on slowly."""
    arguments = (f"{TOY}:{task}", "--out", out, "--steps", 10_000, "--pause", 0.02, *arguments)
    process = subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    for line in process.stdout:
        if f"step {steps}/" in line:
            return process, psutil.Process(process.pid).children(recursive=True)
    raise AssertionError(process.stderr.read())


def assert_gone(processes):
    alive = psutil.wait_procs(processes, timeout=30)[1]
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("one"), batch_size=8, **PLAIN)[0]


def assert_same_run(run, other):
    for name, value in weights(other).items():
        np.testing.assert_allclose(weights(run)[name], value, atol=1e-5)
    for name in ("metrics.jsonl", "validation.jsonl"):
        assert read_lines(run / name) == [pytest.approx(line, rel=1e-4) for line in read_lines(other / name)]


def test_two_ranks_equal_one_batch_and_resume_as_one_rank(one_rank, tmp_path):
    stepcell(f"{TOY}:Toy", "--ranks", 2, "--out", tmp_path, "--save_every", 5, *flags(PLAIN))
    assert_same_run(tmp_path, one_rank.out)
    (tmp_path / "checkpoints/step-00000008").rename(tmp_path / "dropped")
    fit(tmp_path, resume=True, ranks=1, batch_size=8)
    assert_same_run(tmp_path, one_rank.out)


def test_msrun_on_two_hosts_that_share_no_folder_resumes_a_run(one_rank, tmp_path):
    """Each "host" is an msrun in a folder of its own. Only the first has the checkpoint."""
    fit(tmp_path / "host0/run", batch_size=8, max_time=1e-3, mode="graph", **PLAIN)
    (tmp_path / "host1").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    msrun = [Path(sys.executable).with_name("msrun"), "--worker_num=2", "--local_worker_num=1", "--join=True"]
    msrun += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    job = command(
        f"{TOY}:Toy", "--out", "run", "--resume", "--batch_size", 4, "--max_time", "null", *flags(PLAIN)
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    first = subprocess.Popen([*msrun, "--node_rank=0", *job[1:]], cwd=tmp_path / "host0", env=env)
    # On one address a second msrun would start a scheduler too, so its one rank is started as it would.
    place = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "2", "MS_NODE_ID": "1", "MS_SCHED_PORT": str(port)}
    second = subprocess.Popen(job, cwd=tmp_path / "host1", env=env | place | {"MS_SCHED_HOST": "127.0.0.1"})
    try:
        assert (second.wait(300), first.wait(300)) == (0, 0)
    finally:
        for process in (first, second):
            if process.poll() is None:
                for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                    child.kill()
    assert_same_run(tmp_path / "host0/run", one_rank.out)
    assert not (tmp_path / "host1/run").exists()


def test_an_overflow_on_one_rank_skips_the_step_on_both(tmp_path):
    stepcell(f"{TOY}:OverflowsOnRankOne", "--ranks", 2, "--out", tmp_path, "--steps", 3, "--val_every", 1)
    assert [line["skipped"] for line in read_lines(tmp_path / "metrics.jsonl")] == [0, 1, 1]
    first, second, third = lines = read_lines(tmp_path / "validation.jsonl")
    assert all(
        line["first"] == line["last"] and line["count"] == 5 for line in lines
    )  # rank 0's, and rank 1's
    assert first["first"] == second["first"] != third["first"]


def test_ctrl_c_saves_and_a_second_process_is_refused(tmp_path):
    process, children = training(tmp_path, "--workers", 2)
    assert "another process" in stepcell(f"{TOY}:Toy", "--resume", "--out", tmp_path, code=2).stderr
    process.send_signal(signal.SIGINT)
    said = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert f"--resume --out {tmp_path}" in said
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert int(checkpoint.name[5:]) == read_lines(tmp_path / "metrics.jsonl")[-1]["step"]
    assert_gone(children)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    """The second step never ends, so the first Ctrl-C alone would wait for ever."""
    process, _ = training(tmp_path, task="HangsInSecondStep")
    try:
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert not (tmp_path / "checkpoints").exists()


def test_two_runs_share_a_host_and_each_ends_as_a_whole(tmp_path):
    (stopped, ranks), (broken, others) = (training(tmp_path / name, "--ranks", 2) for name in "ab")
    [victim] = [process for process in others if process.environ().get("RANK_ID") == "1"]
    victim.kill()
    assert "Rank 1 was killed by SIGKILL" in broken.communicate(timeout=30)[1]
    stopped.terminate()
    assert "Stopped by SIGTERM. Saved at step" in stopped.communicate(timeout=120)[1]
    assert (stopped.returncode, broken.returncode) == (143, 1)
    assert_gone(ranks + others)


def test_a_ranks_own_error_is_shown(tmp_path):
    said = stepcell(f"{TOY}:FailsOnRankOne", "--ranks", 2, "--out", tmp_path, code=1).stderr
    assert "ZeroDivisionError: only rank one" in said
    assert "Rank 1 failed" in said


def test_a_run_killed_during_a_save_ends_identical():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.faults", "--kills", "1"], cwd=ROOT, capture_output=True
    )
    assert b"1 of 1 kills ended identical" in done.stdout, done.stderr
