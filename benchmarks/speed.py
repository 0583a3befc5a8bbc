"""Times full training steps of every task: stepcell, PyTorch and stock MindSpore, taking turns.

Each contestant is a process that is stopped while another has its turn. See docs/speed.md for the method.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.cases import TASKS, data_of

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = sysconfig.get_path("platlib")
PYTORCH = ("pytorch_nchw", "pytorch_channels_last")
# Where making a batch is a large part of a step, PyTorch also enters with a DataLoader worker.
DATA_HEAVY = ("editing", "face")
MINDSPORE = ("stepcell", "stepcell_stock_operators", "model_train")


def environment(mindspore: bool) -> dict[str, str]:
    """PyTorch runs without the instruction-set cap that MindSpore needs."""
    variables = {name: value for name, value in os.environ.items() if name != "ONEDNN_MAX_CPU_ISA"}
    # The peers load their samples with stepcell's data sets, and so with this environment's libraries.
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), *([] if mindspore else [LIBRARIES])])
    variables["OPENBLAS_NUM_THREADS"] = "1"  # as stepcell's loader sets it; PyTorch's own BLAS is another
    return variables | ({"ONEDNN_MAX_CPU_ISA": "AVX2", "GLOG_v": "3"} if mindspore else {})


class Contestant:
    """A training process, which has taken its first step and waits for its turn."""

    def __init__(self, name: str, task: str, folder: Path, torch_python: str) -> None:
        self.name, self.report = name, folder / f"{name}.json"
        self.turns: list[dict[str, float]] = []
        python, module = (
            (sys.executable, "with_mindspore") if name in MINDSPORE else (torch_python, "with_pytorch")
        )
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            [python, "-m", f"benchmarks.{module}", name, task, folder],
            cwd=ROOT,
            env=environment(name in MINDSPORE),
            stdin=subprocess.DEVNULL,
            preexec_fn=os.setpgrp,
        )

    def await_first_step(self) -> None:
        self._await_stop()
        self.first_step = time.perf_counter() - self.began

    def take_turn(self) -> None:
        os.killpg(self.process.pid, signal.SIGCONT)
        self._await_stop()
        self.turns.append(json.loads(self.report.read_text()))

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def step_seconds(self) -> list[float]:
        return [turn["seconds"] / turn["steps"] for turn in self.turns]

    def peak_megabytes(self) -> int:
        """The process's peak resident memory, and what its data workers hold on their own."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
        workers = psutil.Process(self.process.pid).children(recursive=True)
        return (peak + sum(worker.memory_full_info().uss for worker in workers)) >> 20

    def _await_stop(self) -> None:
        if not os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]):
            sys.exit(f"{self.name} failed, with the message above.")


def race(task: str, folder: Path, rounds: int, torch_python: str) -> dict[str, Any]:
    with ExitStack() as stack:
        field = {}
        with_worker = [f"{name}_worker" for name in PYTORCH if task in DATA_HEAVY]
        for name in (*PYTORCH, *with_worker, *MINDSPORE):
            field[name] = stack.enter_context(closing(Contestant(name, task, folder, torch_python)))
            field[name].await_first_step()
        for _ in range(rounds):
            for contestant in field.values():
                contestant.take_turn()
        return summary(field, folder) | {"data": Path(data_of(task) or "demo").name}


def summary(field: dict[str, Contestant], folder: Path) -> dict[str, Any]:
    ours, plain, stock = (field[name] for name in MINDSPORE)
    torch = min((c for c in field.values() if c.name not in MINDSPORE), key=lambda c: median(c.step_seconds))

    def speed_up(fast: Contestant, slow: Contestant) -> float:
        return round(median(b / a for a, b in zip(fast.step_seconds, slow.step_seconds, strict=True)), 3)

    return {
        "vs_pytorch": speed_up(ours, torch),
        "vs_mindspore": speed_up(ours, stock),
        "stock_operators_vs_mindspore": speed_up(plain, stock),
        "data_wait": round(median(turn["waited"] / turn["seconds"] for turn in ours.turns), 4),
        "faster_pytorch": torch.name,
        "step_seconds": {name: round(median(c.step_seconds), 4) for name, c in field.items()},
        "peak_memory_mb": {name: c.peak_megabytes() for name, c in field.items()},
        "first_step_seconds": {name: round(c.first_step, 1) for name, c in field.items()},
        "peer_loss_difference": json.loads((folder / f"{torch.name}.check").read_text()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant")
    parser.add_argument(
        "--torch_python", default=str(ROOT / ".venv-bench/bin/python"), help="a Python with torch"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not Path(options.torch_python).is_file():
        parser.error(f"--torch_python {options.torch_python}: no such file. `make bench` installs one.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.reference", folder, task]
            subprocess.run(command, cwd=ROOT, env=environment(mindspore=True), check=True)
            results[task] = race(
                task, Path(folder), options.rounds, str(Path(options.torch_python).absolute())
            )
        options.out.write_text(json.dumps(results, indent=2) + "\n")
        line = "{vs_pytorch:.2f} x PyTorch, {vs_mindspore:.2f} x Model.train, {data_wait:.1%} data wait"
        print(f"{task:<10}", line.format(**results[task]), flush=True)


if __name__ == "__main__":
    main()
