"""`doctor`: runs the checks in processes of their own, and prints their table."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from stepcell.runtime.errors import RunError
from stepcell.runtime.process import environment
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.doctor.miniatures import MINIATURES

MARK, ON_THE_CPU = "doctor: ", " reference"
WORKER = (sys.executable, "-m", "stepcell.trainers.doctor.worker")
_SUPERVISOR = (
    "import sys; from stepcell.runtime.process.launch import supervise; "
    "sys.exit(supervise(sys.argv[3:], int(sys.argv[1]), sys.argv[2]))"
)
_PACKAGES = ("stepcell", "mindspore", "numpy")
_VARIABLES = (
    "CUDA_HOME",
    "ASCEND_HOME_PATH",
    "MS_ASCEND_CHECK_OVERFLOW_MODE",
    "RANK_SIZE",
    "OMP_NUM_THREADS",
)

Finding = tuple[str, str, str]
"""The check, its verdict and what it found."""


def doctor(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"{environment.program()} doctor", description="Test this installation.")
    parser.add_argument(
        "--device_target", choices=["CPU", "GPU", "Ascend"], default="CPU", help="the backend"
    )
    parser.add_argument("--device_id", type=int, help="the first card")
    parser.add_argument(
        "--ranks", type=int, help="for the all-reduce: by default 2 on a CPU, and none on cards"
    )
    parser.add_argument(
        "--tasks", nargs="*", choices=list(MINIATURES), default=list(MINIATURES), help="by default all"
    )
    failed = []
    with tempfile.TemporaryDirectory(prefix="stepcell-doctor-") as folder:
        for name, verdict, found in _findings(parser.parse_args(arguments), Path(folder)):
            print(f"{name:<21}{verdict:<8}{found}", flush=True)
            if verdict == "FAILED":
                failed.append(name)
    if failed:
        raise RunError(f"Failed: {', '.join(failed)}. Give this table in a bug report.")
    print("All checks passed.")


def _findings(options: argparse.Namespace, folder: Path) -> Iterator[Finding]:
    target, ranks = options.device_target, options.ranks or (2 if options.device_target == "CPU" else 1)
    settings = {"device_target": target, "device_id": options.device_id}
    yield "system", "", f"{platform.platform()}, Python {platform.python_version()}"
    yield "versions", "", ", ".join(map(_version, _PACKAGES))
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        yield "variables", "", " ".join(variables)
    compiler = ["compiler"] if target == "CPU" else []
    for finding in _run(["device", *compiler, "overflow", "save and resume"], settings, folder):
        yield finding
        if finding[:2] == ("device", "FAILED"):
            return
    if ranks > 1:
        yield from _run(
            ["all-reduce"], settings, folder, [sys.executable, "-c", _SUPERVISOR, str(ranks), target]
        )
    else:
        yield "all-reduce", "note", "not run: it needs --ranks 2 or more"
    references = [title + ON_THE_CPU for title in options.tasks]
    yield from _run(references, {"device_target": "CPU", "device_id": None}, folder)
    yield from _run(options.tasks, settings, folder)


def _run(
    names: Sequence[str], settings: Settings, folder: Path, launcher: Sequence[str] = ()
) -> Iterator[Finding]:
    """A worker that dies fails the check that it was at, and a new one takes the rest."""
    waiting, source = list(names), str(Path(environment.__file__).parents[3])
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [source, os.environ.get("PYTHONPATH")]))
    }
    while waiting:
        command, last = [*launcher, *WORKER, str(folder), json.dumps(settings), *waiting], ""
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=variables,
            cwd=folder,
        ) as worker:
            for line in worker.stdout or ():
                if MARK in line:
                    name, verdict, found = json.loads(line.partition(MARK)[2])
                    waiting.remove(name)
                    last = ""
                    yield name, verdict, found
                else:
                    last = line.strip() or last
        if waiting:
            code = worker.returncode
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
            yield waiting.pop(0), "FAILED", f"the process {how}. {last}".strip()


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"
