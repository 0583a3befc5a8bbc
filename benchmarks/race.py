"""Contestants that take turns: each is a process that is stopped while another runs. See docs/speed.md."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = sysconfig.get_path("platlib")
# By default glibc returns large blocks at once, and PyTorch spends much of a step in page faults.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
PEERS = ("pytorch", "openvino", "onnxruntime")


def environment(peer: bool = False) -> dict[str, str]:
    """A peer runs without the instruction-set cap that MindSpore needs, and that importing stepcell would set."""
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "DEFAULT" if peer else "AVX2"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    # The peers load their samples with stepcell's data sets, and so with this environment's libraries.
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), *([LIBRARIES] if peer else [])])
    variables["OPENBLAS_NUM_THREADS"] = "1"  # as stepcell's loader sets it; PyTorch's own BLAS is another
    return variables | ALLOCATOR | ({} if peer else {"GLOG_v": "3"})


class Contestant:
    """A process that has taken its first step and waits for its turn. Its options follow its name, after `+`."""

    def __init__(self, name: str, python: str, module: str, case: str, folder: Path) -> None:
        self.name, self.report = name, folder / f"{name}.json"
        self.turns: list[dict[str, float]] = []
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            [python, "-m", f"benchmarks.{module}", name, case, folder],
            cwd=ROOT,
            env=environment(name.startswith(PEERS)),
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
        workers = psutil.Process(self.process.pid).children(recursive=True)
        own = _peak(Path(f"/proc/{self.process.pid}/status").read_text())
        return own + (sum(worker.memory_full_info().uss for worker in workers) >> 20)

    def _await_stop(self) -> None:
        if not os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]):
            sys.exit(f"{self.name} failed, with the message above.")


Field = Mapping[str, Contestant]


@contextmanager
def race(modules: Mapping[str, str], case: str, folder: Path, rounds: int, torch: str) -> Iterator[Field]:
    """The contestants after their turns, from each one's name and its module. `torch` is the peers' Python."""
    with ExitStack() as stack:
        field = {}
        for name, module in modules.items():
            python = torch if name.startswith(PEERS) else sys.executable
            field[name] = stack.enter_context(closing(Contestant(name, python, module, case, folder)))
            field[name].await_first_step()
        for _ in range(rounds):
            for contestant in field.values():
                contestant.take_turn()
        yield field


def first_steps(
    modules: Mapping[str, str], case: str, folder: Path, rounds: int, torch: str
) -> dict[str, float]:
    """The median seconds to each contestant's first step. Each starts alone: memory that others hold slows a start."""
    seconds: dict[str, list[float]] = {name: [] for name in modules}
    for name in list(modules) * rounds:
        shutil.rmtree(folder / name, ignore_errors=True)  # an earlier start's run folder
        with race({name: modules[name]}, case, folder, 0, torch) as field:
            seconds[name].append(field[name].first_step)
    return {name: round(median(times), 2) for name, times in seconds.items()}


def fastest(contestants: Sequence[Contestant]) -> Contestant:
    return min(contestants, key=lambda contestant: median(contestant.step_seconds))


def speed_up(fast: Contestant, slow: Contestant) -> float:
    return round(median(b / a for a, b in zip(fast.step_seconds, slow.step_seconds, strict=True)), 3)


def figures(field: Field) -> dict[str, dict[str, float]]:
    return {
        "step_seconds": {name: round(median(c.step_seconds), 4) for name, c in field.items()},
        "peak_memory_mb": {name: c.peak_megabytes() for name, c in field.items()},
    }


def import_megabytes(python: str, package: str) -> int:
    """The peak memory of a process that only imports a framework."""
    code = f"import {package}; print(open('/proc/self/status').read())"
    return _peak(
        subprocess.check_output([python, "-c", code], env=environment(package == "torch"), text=True)
    )


def _peak(status: str) -> int:
    return int(status.split("VmHWM:")[1].split()[0]) >> 10
