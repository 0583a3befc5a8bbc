"""The folder that a command writes to: choosing it, and keeping one run from overwriting another."""

import errno
import fcntl
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepcell.runtime.errors import InputError

MARKER = ".stepcell"
"""Readers of data pass over a folder that holds this file, so `--out` may lie inside the data."""
CONFIG, MODEL, BEST = "config.yaml", "model.safetensors", "best.safetensors"
CHECKPOINTS, MANIFEST = "checkpoints", "manifest.json"

_held: set[Path] = set()  # A process is never refused its own lock by the system.


def default_folder(task: str) -> Path:
    """runs/<task>/<time>, made here so that two commands in one second get different ones."""
    stem = Path("runs", task, time.strftime("%Y%m%d-%H%M%S"))
    for path in itertools.chain([stem], (Path(f"{stem}-{number}") for number in itertools.count(2))):
        with _as_input_error(path):
            if not path.exists():
                path.mkdir(parents=True)
                break
    return path


def holds_run(path: Path) -> bool:
    """Whether training here would overwrite something. A start that failed before its first step does not count."""
    made = any(path.glob(f"{CHECKPOINTS}/*step-*")) or (path / MODEL).exists()
    logged = (path / "metrics.jsonl").is_file() and (path / "metrics.jsonl").stat().st_size > 0
    foreign = not (path / MARKER).exists() and any((path / name).exists() for name in (CONFIG, "result.json"))
    return made or logged or foreign


def mark(path: Path) -> None:
    with _as_input_error(path):
        path.mkdir(parents=True, exist_ok=True)
        (path / MARKER).touch()


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system lets go when this one ends, however it ends."""
    mark(path)
    busy = InputError(f"--out {path}: another process is running there. Wait for it, or pick another folder.")
    if (key := path.resolve()) in _held:
        raise busy
    with _as_input_error(path):
        lock = (path / ".lock").open("w")
    with lock:
        try:
            # Unlike `flock`, this kind is not inherited by data workers, which can outlive a killed run.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other: this file system has no locks.
                raise busy from error
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}. Pick a folder that you can write to.") from error
