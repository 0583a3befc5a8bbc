"""Kill runs of every task with SIGKILL at random moments, resume them, and compare with unbroken runs."""

import argparse
import json
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from multiprocessing.process import BaseProcess
from pathlib import Path

import attrs
import psutil
import safetensors.numpy

from stepcell import cli
from stepcell.trainers.doctor.miniatures import MINIATURES

ROOT = Path(__file__).resolve().parents[1]
STEPS_PER_KILL, SAVE_EVERY = 4, 2
# The kills by ranks and mode. Compiling takes nearly all of a compiled run's time, after every kill again.
PERCENT = {(1, "graph"): 18, (2, "pynative"): 12, (2, "graph"): 2, (1, "pynative"): 68}
COMMON = {
    **{"ema": 0.9, "loss_scale.name": "dynamic", "loss_scale.window": 5},
    **{"deterministic": True, "save_every": SAVE_EVERY, "log_every": 1, "resume": True},
}
OWN = {"denoising": {"net.name": f"{ROOT}/benchmarks/dropout_denoiser.py:DropoutDenoiser", "accumulate": 2}}
# Runs are forked from a process that has imported MindSpore and done nothing else, which spares each its import.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["stepcell.trainers.base"])


def command_line(arguments: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.argv = ["stepcell", *arguments]
    cli.run()


@attrs.frozen
class Case:
    title: str
    ranks: int
    mode: str
    steps: int

    def start(self, out: Path) -> BaseProcess:
        task, settings = MINIATURES[self.title]
        length = {"steps": self.steps, "val_every": self.steps // 2, "ranks": self.ranks, "out": str(out)}
        given = {**settings, **COMMON, **OWN.get(self.title, {}), **length, "mode": self.mode}
        flags = [f"--{name}={v if isinstance(v, str) else json.dumps(v)}" for name, v in given.items()]
        process = PROCESSES.Process(target=command_line, args=([task, *flags],))
        process.start()
        return process

    def outcome(self, out: Path) -> tuple[object, ...]:
        """Run to the end; return the logs, and the bytes of both models and of the last state."""
        (process := self.start(out)).join()
        if process.exitcode:
            raise SystemExit(f"{self} ended with code {process.exitcode}.")
        state = f"checkpoints/step-{self.steps:08d}/state.safetensors"
        files = [
            safetensors.numpy.load_file(out / n) for n in ("model.safetensors", "best.safetensors", state)
        ]
        tensors = [{name: array.tobytes() for name, array in file.items()} for file in files]
        return tensors, [(out / name).read_text() for name in ("metrics.jsonl", "validation.jsonl")]

    def kill(self, out: Path, rng: random.Random, in_save: bool) -> str | None:
        """Start or resume, and kill one process a few steps past the last run. None if it ends first."""
        passed, unfinished = logged(out) + rng.randrange(STEPS_PER_KILL), saving(out)
        process = self.start(out)
        while process.is_alive() and logged(out) <= passed:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.03))
        while process.is_alive() and in_save and not saving(out) - unfinished:
            time.sleep(0.0005)
        if process.exitcode:
            raise SystemExit(f"{self} ended by itself, with code {process.exitcode}.")
        family = []
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(process.pid)
            family = [first, *first.children()] if self.ranks > 1 else [first]
            rng.choice(family).kill()
        process.join()
        psutil.wait_procs(family[1:], timeout=5)
        return f"{logged(out)}{'s' * bool(saving(out) - unfinished)}" if process.exitcode else None


def logged(out: Path) -> int:
    with suppress(FileNotFoundError):
        return (out / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def saving(out: Path) -> set[Path]:
    return set(out.glob("checkpoints/.partial-*"))


def survived(title: str, ranks: int, mode: str, kills: int, rng: random.Random) -> int:
    """How many of the kills hit runs that ended identical. A run is killed again and again until it ends."""
    case, count = Case(title, ranks, mode, STEPS_PER_KILL * (kills + 1)), 0
    with tempfile.TemporaryDirectory() as folder:
        unbroken = case.outcome(Path(folder, "unbroken"))
        while kills:
            out, moments = Path(tempfile.mkdtemp(dir=folder)), []
            while kills and logged(out) < case.steps and (moment := case.kill(out, rng, kills % 2 == 1)):
                moments.append(moment)
                kills -= 1
            same = case.outcome(out) == unbroken
            count += len(moments) * same
            verdict = "identical" if same else "DIFFERENT"
            print(
                f"{title:10} ranks {ranks}  {mode:8}  {verdict}  killed after steps {' '.join(moments)}",
                flush=True,
            )
    return count


def plan(kills: int, titles: Sequence[str]) -> list[tuple[str, int, str, int]]:
    """Title, ranks, mode and kills of each case that gets any."""
    ends = [math.ceil(kills * percent / 100) for percent in accumulate(PERCENT.values())]
    return [
        (title, ranks, mode, share)
        for (ranks, mode), start, end in zip(PERCENT, [0, *ends], ends, strict=False)
        for position, title in enumerate(titles)
        if (share := len(range(position, end - start, len(titles))))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=f"{__doc__} A step with an s was killed during its save.")
    parser.add_argument("--kills", "--runs", type=int, default=100, help="every second aims at a save")
    parser.add_argument("--tasks", nargs="+", choices=list(MINIATURES), default=list(MINIATURES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    count = sum(survived(*share, rng) for share in plan(options.kills, options.tasks)[::-1])
    print(f"{count} of {options.kills} kills ended identical")
    return int(count < options.kills)


if __name__ == "__main__":
    sys.exit(main())
