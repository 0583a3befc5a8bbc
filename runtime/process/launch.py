"""`--ranks N`: a supervisor over MindSpore's scheduler and workers on this host.

msrun is not used: it exits 0 on Ctrl-C, and leaves its workers running on SIGTERM.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from stepcell.runtime.errors import OtherRankFailed
from stepcell.runtime.process import signals
from stepcell.runtime.process.environment import RANK_TABLES, SUPERVISED

_SCHEDULER = "import mindspore; mindspore.set_device({target!r}); mindspore.communication.init()"
_PR_SET_PDEATHSIG = 1


def supervise(command: Sequence[str], count: int, target: str) -> int:
    """Run `command` as `count` ranks, rank 0 on the terminal. All end when one fails; its error is shown."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MS_WORKER_NUM": count, "RANK_SIZE": count, "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": port}
    with ExitStack() as stack:
        errors = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count + 1)]
        scheduler = [sys.executable, "-c", _SCHEDULER.format(target=target)]
        processes = [_start(stack, scheduler, {**shared, "MS_ROLE": "MS_SCHED"}, errors[count], False)]
        for rank in range(count):
            place = {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": rank, "RANK_ID": rank, "DEVICE_ID": rank}
            place[SUPERVISED] = 1
            processes.insert(rank, _start(stack, command, shared | place, errors[rank], rank == 0))
        stops = stack.enter_context(signals.deferred())
        culprit, code = _wait(processes[:count], processes[count], stops)
        for process in processes:
            process.kill()
        if code and sys.stdout.isatty():
            print("\x1b[?25h", flush=True)  # A killed rank 0 leaves the cursor hidden.
        errors[culprit].seek(0)
        sys.stderr.write(errors[culprit].read().decode(errors="replace"))
    if code == 1 or code < 0:
        who = f"Rank {culprit}" if culprit < count else "MindSpore's scheduler"
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        print(f"{who} {how}, so all ranks were ended.", file=sys.stderr)
    return 1 if code < 0 else code


def _wait(
    ranks: Sequence[subprocess.Popen[bytes]], scheduler: subprocess.Popen[bytes], stops: list[int]
) -> tuple[int, int]:
    """The process whose output tells how the run ended, and its exit code."""
    forwarded = 0
    while True:
        for number in stops[forwarded:]:
            forwarded += 1
            for rank in ranks:
                rank.send_signal(number)
        codes = [process.poll() for process in (*ranks, scheduler)]
        if None not in codes[:-1] and len(set(codes[:-1])) == 1:
            return 0, codes[0] or 0
        if failed := [
            (n, code) for n, code in enumerate(codes) if code and code != OtherRankFailed.exit_code
        ]:
            return min(failed, key=lambda entry: entry[1] >= 0)  # A killed rank fails its peers in turn.
        if None not in codes[:-1]:  # The rank that failed has caught its error.
            return codes.index(OtherRankFailed.exit_code), 1
        time.sleep(0.05)


def _start(
    stack: ExitStack, command: Sequence[str], variables: dict[str, object], errors: IO[bytes], shown: bool
) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in RANK_TABLES}
    process = subprocess.Popen(
        command,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=None if shown else subprocess.DEVNULL,
        stderr=errors,
        start_new_session=True,  # Ctrl-C reaches the supervisor alone, which passes it on once.
        preexec_fn=_die_with_parent,
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
