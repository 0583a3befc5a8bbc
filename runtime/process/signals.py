"""Ctrl-C, SIGTERM and SIGHUP: in training, the first asks for a stop after the step; else it ends the process."""

import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 1.0
"""Signals this close together count once: a wrapper such as `timeout` repeats what the process has got."""

unfinished: set[Path] = set()
"""The files to delete if a signal ends the process, when no `finally` runs."""
_pending: list[int] | None = None  # A list while a loop is there to read it.
_first_at = -math.inf
_watching = False


def watch() -> None:
    """Receive the signals on a thread of their own. Call it before anything has started a thread.

    Every graph run installs a handler that turns SIGINT into SIGTERM. A blocked signal reaches no handler.
    """
    global _watching
    _watching = True
    heeded = _heeded()
    signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
    multiprocessing.util.register_after_fork(threading.main_thread(), _in_data_worker)

    def receive() -> None:
        while True:
            _request(signal.sigwait(heeded))

    threading.Thread(target=receive, daemon=True).start()


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect the signals in a list. A later second Ctrl-C still stops at once."""
    global _pending
    _pending = []
    handled = _heeded() if not _watching and threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: _request(number)) for number in handled}
    try:
        yield _pending
    finally:
        _pending = None
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _heeded() -> tuple[int, ...]:
    """The signals to act on. Under nohup, a hang-up stays ignored."""
    return STOPS[:-1] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else STOPS


def _request(number: int) -> None:
    global _first_at
    if _pending == []:
        _first_at = time.monotonic()
        _pending.append(number)
    elif time.monotonic() < _first_at + ECHO_SECONDS or (_pending and number != signal.SIGINT):
        return  # Schedulers repeat SIGTERM for much longer. That must not cut a save short.
    elif _watching:
        if sys.stdout.isatty():
            os.write(sys.stdout.fileno(), b"\x1b[?25h\n")  # The live display hides the cursor.
        for file in list(unfinished):
            with suppress(OSError):
                file.unlink()
        os._exit(128 + number)
    else:
        raise KeyboardInterrupt


def _in_data_worker(_: object) -> None:
    """Leave the terminal's process group, whose Ctrl-C is for the run; and let MindSpore end this worker."""
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
