"""The folder that a command writes to: choosing it, and keeping one run from overwriting another."""

import errno
import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepcell.runtime.errors import InputError

MARKER = ".stepcell"
"""The list of what was written into a folder: see `written.py`."""
CONFIG, MODEL, BEST, RESULT = "config.yaml", "model.safetensors", "best.safetensors", "result.json"
CHECKPOINTS, MANIFEST = "checkpoints", "manifest.json"
VALIDATIONS = "validation.jsonl"
LOCK, LEASE = ".lock", ".lease"
RUN_FILES = (
    *(CONFIG, MODEL, BEST, RESULT, CHECKPOINTS, "train.log", "metrics.jsonl", VALIDATIONS),
    *("samples.png", "curves.png", "details.csv", "tensorboard", "profile", "blackbox"),
)
TRAINED = (MODEL, f"{CHECKPOINTS}/step-*", f"{CHECKPOINTS}/damaged-*", f"blackbox/{MODEL}")
"""The patterns of the files that show a run's progress."""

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
    """Whether training here would overwrite trained weights. Settings and logs alone do not count."""
    if any(any(path.glob(pattern)) for pattern in TRAINED):
        return True
    # Until a step has been validated, the best weights are those that the run started from.
    scored = (path / VALIDATIONS).read_bytes().splitlines() if (path / VALIDATIONS).is_file() else []
    return (path / BEST).exists() and any(not line.startswith(b'{"step": 0,') for line in scored)


def make(path: Path) -> None:
    with _as_input_error(path):
        path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise InputError(f"{path}: is read-only. Pick a folder that you can write to.")


def mark(path: Path) -> None:
    """Have readers of data pass over a whole folder, with a warning."""
    make(path)
    (path / MARKER).touch()


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system lets go when this one ends, however it ends."""
    make(path)
    busy = InputError(f"{path}: another process is running there. Wait for it, or pick another folder.")
    if (key := path.resolve()) in _held:
        raise busy
    with _as_input_error(path):
        lock = (path / LOCK).open("a")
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
        raise InputError(f"{path}: {error.strerror}. Pick a folder that you can write to.") from error
