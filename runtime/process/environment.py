"""The environment variables that MindSpore reads, and those by which a launcher places this process."""

import os
import platform
import re
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SUPERVISED = "STEPCELL_SUPERVISED"
"""Set in the environment of the ranks that we start."""
RANK_TABLES = {"RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH"}


def prepare() -> None:
    """Set what MindSpore needs before it is imported, unless the user has set it."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        # With AVX-512, oneDNN picks a reference convolution for NCHW that is a hundred times slower.
        os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
    os.environ.setdefault("GLOG_v", "3")
    # A failed compilation dumps its graph, by default into the current folder.
    os.environ.setdefault("MS_OM_PATH", str(Path(tempfile.gettempdir(), f"stepcell-{os.getuid()}")))
    # The default of 30 s fails every rank that waits for a slow validation or save on another.
    os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(7 * 24 * 3600))
    # The same on Ascend, where these are the longest that HCCL takes on every card.
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "7200")
    os.environ.setdefault("HCCL_EXEC_TIMEOUT", "17340")


def program() -> str:
    """How the user starts the command line, for commands that we suggest."""
    from_checkout = sys.argv and Path(sys.argv[0]).name == "cli.py"
    return f"python {shlex.quote(os.path.relpath(sys.argv[0]))}" if from_checkout else "stepcell"


def world_size() -> int:
    """The number of ranks that a launcher started: ours, msrun, mpirun, or a rank table's script.

    A `RANK_SIZE` alone starts nothing: shells and cloud jobs hand it down to processes that are no ranks.
    """
    given = {name for name, value in os.environ.items() if value}
    if {"MS_ROLE", "MS_WORKER_NUM"} <= given:
        return int(os.environ["MS_WORKER_NUM"])
    placed = ("RANK_ID" in given and given & RANK_TABLES) or "OMPI_COMM_WORLD_SIZE" in given
    return int(os.environ.get("RANK_SIZE") or 1) if placed else 1


def local_size() -> int:
    """How many of the ranks share this host. msrun tells them nothing of that, so its own flag is read."""
    if SUPERVISED in os.environ or world_size() == 1:
        return world_size()
    import psutil

    with suppress(psutil.Error):
        if flag := re.search(
            r"--local_worker_num[= ](\d+)", " ".join(psutil.Process(os.getppid()).cmdline())
        ):
            return max(1, int(flag[1]))
    return min(world_size(), 8)  # msrun's default, and the cards of an Ascend server


def card(first: int | None) -> int:
    """This rank's card. Under our supervisor or msrun, all ranks get the same `first`, and count on from it."""
    own = int(os.environ.get("DEVICE_ID") or 0)
    if first is None:
        return own
    return first + own if "MS_ROLE" in os.environ else first


def is_scheduler() -> bool:
    """msrun runs the command once more, as the process that introduces the ranks to each other."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"
