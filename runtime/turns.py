"""Threads take turns at MindSpore, whose uncompiled operators share their kernels and buffers in a process.

A forked child gets threads of its own when it first runs a network.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar

from stepcell.runtime.errors import RunError
from stepcell.runtime.internals import await_idle_threads, has_run_graph, restart_threads

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.RLock()
_depth = threading.local()  # `count` is how often this thread holds the lock.
_used = False  # Whether a verb or a predictor has run.
_forked = False  # Whether MindSpore was started in a parent, and its threads are still missing here.
_graph_before_fork = False


@contextmanager
def turn() -> Iterator[None]:
    """Hold the process's lock on MindSpore. It may be nested."""
    with _lock:
        _depth.count = getattr(_depth, "count", 0) + 1
        try:
            yield
        finally:
            _depth.count -= 1


@contextmanager
def others_first() -> Iterator[None]:
    """Give up this thread's turn for a long job, which takes one for each of its parts."""
    held, _depth.count = getattr(_depth, "count", 0), 0
    for _ in range(held):
        _lock.release()
    try:
        yield
    finally:
        for _ in range(held):
            _lock.acquire()
        _depth.count = held


def in_turn(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that runs a network, so that it holds the lock."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        with turn():
            recover_from_fork()
            return function(*args, **kwargs)

    return guarded


def recover_from_fork() -> None:
    """Restart MindSpore's threads after a fork. Call it in a turn before operators run; data workers run none."""
    global _forked, _used
    _used = True
    if not _forked:
        return
    if not restart_threads():
        raise RunError(
            "This process was forked after MindSpore had started, and cannot run a network on this device. "
            "Load the model after the fork (gunicorn: without --preload), or start the workers with "
            'multiprocessing.get_context("spawn").'
        )
    if _graph_before_fork:  # Another graph would wait for ever. Uncompiled, the same code gives the same.
        os.environ["MS_JIT"] = "0"
    _forked = False


def _before_fork() -> None:
    """Take the lock, since a child must not start from the middle of another thread's call."""
    global _graph_before_fork
    _lock.acquire()
    await_idle_threads()
    _graph_before_fork = _graph_before_fork or has_run_graph()


def _in_child() -> None:
    global _forked
    _forked = _used
    _release()


def _release() -> None:
    with suppress(RuntimeError):  # Ctrl-C can end the wait for it, and the fork goes ahead.
        _lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)
