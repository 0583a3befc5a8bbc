"""Compiles the C++ kernels on first use, into the user's cache, and has them tested."""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from stepcell.kernels import layouts
from stepcell.runtime.io.cache import user_cache

SOURCES = Path(__file__).with_name("native")
FLAGS = (
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fPIC",
    "-Wl,-Bsymbolic",
    "-pthread",
)
SELF_TEST_SECONDS = 300  # A wrong kernel may loop for ever; a right library needs about one.


class BuildError(Exception):
    """The kernels cannot be built on this machine, or compute wrongly there. The message is one line."""


def build_library(extra_flags: Sequence[str] = ()) -> Path:
    """The shared library for these sources, this compiler and this CPU."""
    if sys.platform != "linux":
        raise BuildError("MindSpore loads custom operators on Linux only")
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *extra_flags]
    try:
        library = user_cache().resolve() / f"kernels-{_fingerprint(command)}.so"
        if not library.exists():
            _compile(command, library)
    except OSError as error:
        raise BuildError(f"{error.filename}: {error.strerror}") from error
    return library


def prove(library: Path) -> None:
    """Raises `BuildError` unless the library passes its self-test, or has passed.

    That runs in a new process, since it might crash.
    """
    passed = library.with_suffix(".passed")
    if passed.exists():
        return
    command = [sys.executable, "-m", f"{__package__}.selftest", str(library)]
    paths = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    try:
        done = subprocess.run(
            command,
            cwd=library.parent,
            env=os.environ | paths,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SELF_TEST_SECONDS,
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


def _fingerprint(command: list[str]) -> str:
    # The predefined macros name the compiler's version and the CPU's extensions, so hosts can share a home.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    digest = hashlib.sha256("\n".join([*command, *sorted(macros.splitlines())]).encode())
    digest.update(layouts.static_assertions().encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(command: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):  # ranks start together: one builds, the others wait
        if library.exists():
            return
        # As one translation unit, which parses the standard headers once.
        unit = f'#include "layouts.h"\n{layouts.static_assertions()}'
        unit += "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cc")))
        partial = library.with_suffix(".partial")
        _run([*command, "-shared", "-I", str(SOURCES), "-x", "c++", "-", "-o", str(partial)], unit)
        partial.replace(library)


def _run(command: list[str], text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(errors[0] if errors else f"{command[0]} exited with code {done.returncode}")
    return done.stdout
