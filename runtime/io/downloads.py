"""Downloading a file, be it data, weights or a part of a run: it arrives whole or not at all."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from fsspec.callbacks import Callback

from stepcell.runtime.errors import RunError
from stepcell.runtime.io.remote import is_disk_full, retried
from stepcell.runtime.redaction import redact

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0


class Progress(Callback):
    """A log line at the start of a transfer, and one every few seconds."""

    def __init__(self, verb: str, url: str, level: int = logging.INFO) -> None:
        super().__init__()
        self.what, self.level, self.shown = f"{verb} {redact(url)}", level, time.monotonic()
        log.log(level, "%s", self.what)

    def set_size(self, size: int | None) -> None:
        self.size, self.value = size, 0  # Each retry starts again.

    def call(self, *args: Any, **kwargs: Any) -> None:
        if self.size:
            self.show(self.value / self.size)

    def show(self, share: float) -> None:
        if time.monotonic() - self.shown >= PROGRESS_SECONDS:
            self.shown = time.monotonic()
            log.log(self.level, "%s: %.0f%%", self.what, 100 * share)


def download(
    filesystem: Any,
    path: str,
    target: Path,
    progress: Progress | None = None,
    check: Callable[[Path], None] = lambda _: None,
) -> Path:
    """Copy a file of an fsspec file system to `target`, with retries. If `check` raises, nothing is kept."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        retried(filesystem.get_file, path, str(partial), callback=progress or Callback())
        check(partial)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(target: Path, url: str) -> Iterator[None]:
    """Of the processes that want `url` at `target`, let one in at a time."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{target}.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is fetching %s", redact(url))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def reporting_full_disk(url: str, cache: Path, variable: str = "STEPCELL_CACHE") -> Iterator[None]:
    """Tell a cache whose disk is full from a source that fails, whatever library reports it."""
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"{url}: the disk of the cache, {cache}, is full. Free some space, or move the cache with {variable}."
        ) from None
