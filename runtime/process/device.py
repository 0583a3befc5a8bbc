"""Starting MindSpore: the backend, the ranks, the threads, and whether the step is compiled."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from unittest import mock

import attrs
import mindspore as ms
import psutil
from mindspore import communication

from stepcell.runtime.errors import InputError
from stepcell.runtime.process import environment
from stepcell.runtime.process.ranks import Ranks

_BACKENDS = {"CPU": ms.device_context.cpu, "GPU": ms.device_context.gpu, "Ascend": ms.device_context.ascend}
_threads: int | None = None  # MindSpore sizes its thread pools once in a process.


@attrs.frozen
class Device:
    target: str
    threads: int
    ranks: Ranks

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.target}, " + (
            f"{self.ranks.size} ranks of {threads}" if self.ranks.size > 1 else threads
        )


def start(target: str, device_id: int | None, threads: int | None, local_ranks: int) -> Device:
    """Set up this process, and join the other ranks if a launcher started any.

    A later call keeps the first one's threads; `Device.threads` tells how many there are.
    """
    global _threads
    _select(target, device_id)
    if _threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
        default = os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or max(1, cores // local_ranks)
        _threads = threads or int(default)
        with suppress(RuntimeError):  # The caller has set the count already.
            ms.device_context.cpu.op_tuning.threads_num(_threads)
        if target == "CPU":
            # Queued operators only make threads spin on the cores that should compute: up to ten times slower.
            ms.runtime.launch_blocking()
    if environment.world_size() > 1 and not communication.GlobalComm.INITED:
        _wait_for_scheduler()
        communication.init()
    return Device(target, _threads, Ranks.current())


@contextmanager
def uncompiled(active: bool = True) -> Iterator[None]:
    """Run `ms.jit` functions operator by operator."""
    with mock.patch.dict(os.environ, {"MS_JIT": "0"} if active else {}):
        yield


@cache
def _select(target: str, device_id: int | None) -> None:
    try:
        if not _BACKENDS[target].is_available():
            raise RuntimeError("no such device was found")
        if target != "CPU" or ms.get_context("device_target") != "CPU":
            ms.set_device(target, int(os.environ.get("DEVICE_ID", 0)) if device_id is None else device_id)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"--device_target {target}: this MindSpore cannot use one here. "
            f"Install the {target} driver and a MindSpore build for it, or pass --device_target CPU."
        ) from error


def _wait_for_scheduler(seconds: float = 60) -> None:
    """A rank that finds no scheduler backs off for many seconds, so knock until it listens."""
    if environment.is_scheduler() or "MS_SCHED_HOST" not in os.environ:
        return
    address = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return
        time.sleep(0.1)
