"""Starting MindSpore: the backend, the ranks, the threads, and whether the step is compiled."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import attrs
import mindspore as ms
import psutil
from mindspore import communication

from stepcell.runtime import internals
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.process import environment
from stepcell.runtime.process.ranks import Ranks

log = logging.getLogger(__name__)

_NEEDS = {
    "GPU": "It needs CUDA 11.1 or 11.6 in CUDA_HOME, and cuDNN 8 on LD_LIBRARY_PATH",
    "Ascend": "It needs the driver, and CANN 8.2, 8.3, 8.5, 9.0 or 9.1 with its set_env.sh sourced",
}
_BACKENDS = {"CPU": ms.device_context.cpu, "GPU": ms.device_context.gpu, "Ascend": ms.device_context.ascend}
_threads: int | None = None  # MindSpore sizes its thread pools once in a process.
_setup: "Setup | None" = None


@attrs.frozen
class Setup:
    """The device and the threads that `start` set this process up with."""

    target: str
    device_id: int | None
    threads: int


@attrs.frozen
class Device:
    target: str
    threads: int
    ranks: Ranks

    def __str__(self) -> str:
        threads = counted(self.threads, "thread")
        if self.ranks.size > 1:
            return f"{self.target}, {self.ranks.size} ranks of {threads}"
        return f"{self.target}, {threads}"


def start(
    target: str, device_id: int | None, threads: int | None, local_ranks: int, deterministic: bool = False
) -> Device:
    """Set up this process, and join the other ranks if a launcher started any.

    A later call keeps the first one's threads; `Device.threads` tells how many there are.
    """
    global _threads, _setup
    _select(target, device_id)
    if deterministic:
        with suppress(RuntimeError):  # It can be set once in a process.
            ms.set_deterministic(True)
    if _threads is None:
        local_ranks = max(local_ranks, environment.local_size())
        if environment.world_size() == 1 and os.environ.get("RANK_SIZE", "1") not in ("", "1"):
            log.warning("RANK_SIZE is set, but no launcher made this process a rank: it runs alone.")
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
        if target != "Ascend" and not os.environ.keys() & {"MS_ROLE", "OMPI_COMM_WORLD_SIZE"}:
            raise InputError(
                f"A rank table starts ranks only on Ascend. To run on the {target}, unset RANK_SIZE."
            )
        communication.init()
    _setup = Setup(target, device_id, _threads)
    return Device(target, _threads, Ranks.current())


def setup() -> Setup | None:
    """The setup of this process. None before `start`."""
    return _setup


@contextmanager
def uncompiled(active: bool = True) -> Iterator[None]:
    """Run `ms.jit` functions operator by operator."""
    if not active:
        yield
        return
    # Not `mock.patch.dict`: it ends by emptying the environment and filling it again, under other threads' eyes.
    before = os.environ.get("MS_JIT")
    os.environ["MS_JIT"] = "0"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("MS_JIT", None)
        else:
            os.environ["MS_JIT"] = before


@cache
def _select(target: str, device_id: int | None) -> None:
    try:
        if not _BACKENDS[target].is_available():
            raise RuntimeError(_why_missing(target))
        if target != "CPU" or ms.get_context("device_target") != "CPU":
            ms.set_device(target, environment.card(device_id))
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fix = f" {_NEEDS[target]}. GLOG_v=2 shows MindSpore's log." if target in _NEEDS else ""
        raise InputError(f"--device_target {target}: {cause}.{fix}") from error


def _why_missing(target: str) -> str:
    """Why the back end's plug-in did not load. MindSpore logs that below our GLOG_v."""
    if failures := [line for line in internals.plugin_errors() if target.lower() in line.lower()]:
        return failures[0]
    if target == "GPU" and not os.environ.get("CUDA_HOME"):
        return "CUDA_HOME is not set, so MindSpore did not load its GPU plug-in"
    return f"MindSpore has loaded no {target} plug-in, or it finds no card"


def _wait_for_scheduler(seconds: float = 60) -> None:
    """Wait until the scheduler listens. A rank that finds none backs off for many seconds."""
    if environment.is_scheduler() or "MS_SCHED_HOST" not in os.environ:
        return
    address = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return
        time.sleep(0.1)
