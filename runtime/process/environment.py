"""The environment variables that MindSpore reads, and those by which a launcher places this process."""

import os
import platform
import shlex
import sys
import tempfile
from pathlib import Path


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


def program() -> str:
    """How the user starts the command line, for commands that we suggest."""
    from_checkout = sys.argv and Path(sys.argv[0]).name == "cli.py"
    return f"python {shlex.quote(os.path.relpath(sys.argv[0]))}" if from_checkout else "stepcell"


def world_size() -> int:
    """The number of ranks that a launcher started: ours, msrun, or a rank table's script."""
    return int(os.environ.get("MS_WORKER_NUM") or os.environ.get("RANK_SIZE") or 1)


def is_scheduler() -> bool:
    """msrun runs the command once more, as the process that introduces the ranks to each other."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"
