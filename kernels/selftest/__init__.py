"""Every kernel against NumPy. A compiler can get correct source wrong, so each new library takes this test once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from stepcell.kernels.build import BuildError

SECONDS = 300  # A wrong kernel may loop for ever; a right library needs about one.


def prove(library: Path) -> None:
    """Raises `BuildError` unless the library passes, or has passed. In a new process, since it might crash."""
    passed = library.with_suffix(".passed")
    if passed.exists():
        return
    command = [sys.executable, "-m", __name__, str(library)]
    paths = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    try:
        done = subprocess.run(
            command,
            cwd=library.parent,
            env=os.environ | paths,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise BuildError("their self-test did not end") from None
    if done.returncode < 0:
        raise BuildError(f"their self-test crashed: {signal.strsignal(-done.returncode)}")
    if done.returncode > 0:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise BuildError(f"their self-test failed: {cause}")
    passed.touch()
