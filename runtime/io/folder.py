"""The folder that a command writes to: choosing it, and keeping one run from overwriting another."""

import errno
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

_WRITING = f"{MARKER}-writing"
# The thread that holds each lock, by process and file. A process is never refused its own lock by the system.
_held: dict[tuple[int, Path], list[int]] = {}


def default_folder(task: str) -> Path:
    """The folder runs/<task>/<time>, made here so that two commands in one second get different ones."""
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


@contextmanager
def claim(path: Path, name: str = LOCK) -> Iterator[None]:
    """Hold the folder against other processes and threads. The system lets go when this one ends, however it ends."""
    make(path)
    busy = InputError(f"{path}: another process is running there. Wait for it, or pick another folder.")
    key, holder = (os.getpid(), path.resolve() / name), [threading.get_ident()]
    if _held.setdefault(key, holder) is not holder:
        raise busy
    try:
        with _as_input_error(path):
            lock = (path / name).open("a")
        with lock:
            try:
                # Unlike `flock`, this kind is not inherited by data workers, which can outlive a killed run.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_current = os.path.samestat(os.fstat(lock.fileno()), (path / name).stat())
            except OSError as error:  # Any other: this file system has no locks.
                is_current = error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
            if not is_current:  # It is held, or its holder removed it just now.
                raise busy
            yield
    finally:
        del _held[key]


@contextmanager
def writing_alone(path: Path) -> Iterator[None]:
    """Refuse a second job that writes its results into the folder. A run may go on training there.

    One thread may nest it. It leaves nothing behind, not even the folder if that is new and stays empty.
    """
    if _held.get((os.getpid(), path.resolve() / _WRITING)) == [threading.get_ident()]:
        yield
        return
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    with claim(path, _WRITING):
        try:
            yield
        finally:
            with suppress(OSError):
                (path / _WRITING).unlink()
                for folder in made:
                    folder.rmdir()


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Pick a folder that you can write to.") from error
