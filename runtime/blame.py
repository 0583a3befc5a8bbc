"""Finding the user's own code in a traceback, so that a slip in a hook is told in a few lines."""

import inspect
import itertools
import linecache
import re
import site
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from stepcell.runtime.errors import StepcellError

_MOST_FRAMES = 4
_CPP_STACK = re.compile(r"-+\n- C\+\+ Call Stack")  # MindSpore appends it to its messages.
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

TracebackLine = tuple[FrameType, int]


def blame(error: BaseException) -> str | None:
    """The hook that `error` came from, and the user's lines that led to it. None if it passed through none."""
    places = list(traceback.walk_tb(error.__traceback__))
    own = _users_places(places)
    if not own:
        return None
    lines = [f"{_name(own[0][0])} raised {_headline(error)}"]
    for frame, number in own[-_MOST_FRAMES:]:
        file = frame.f_code.co_filename
        lines += [
            f"{_where(file, number)}, in {_name(frame)}:",
            f"  {linecache.getline(file, number).strip()}",
        ]
    if places[-1] != own[-1]:
        frame, number = places[-1]
        lines.append(f"The error itself came from {frame.f_globals.get('__name__')}, line {number}.")
    return "\n".join(lines)


def describe(error: BaseException) -> str:
    """The message for any exception: our own text, the user's lines, or its type and text."""
    return str(error) if isinstance(error, StepcellError) else blame(error) or _headline(error)


def definition(method: Any) -> str:
    """A hook's name and place, for a fault in what it returned."""
    if (code := getattr(inspect.unwrap(method), "__code__", None)) is None:
        return repr(method)
    return f"{method.__qualname__} ({_where(code.co_filename, code.co_firstlineno)})"


def is_ours(thing: Any) -> bool:
    """Whether a class or a function is this library's."""
    return str(getattr(thing, "__module__", "")).startswith("stepcell.")


def _users_places(places: list[TracebackLine]) -> list[TracebackLine]:
    """The frames that we called into, outside all installed packages but those that subclass our classes."""
    called = itertools.dropwhile(lambda place: _package(place[0]) != "stepcell", places)
    foreign = [place for place in called if _package(place[0]) != "stepcell"]
    extending = {
        _package(frame) for frame, _ in foreign if any(map(is_ours, type(frame.f_locals.get("self")).__mro__))
    } - {"mindspore"}
    return [
        (frame, number)
        for frame, number in foreign
        if not frame.f_code.co_filename.startswith("<")  # generated code
        if _package(frame) in extending or _is_users_file(Path(frame.f_code.co_filename))
    ]


def _is_users_file(file: Path) -> bool:
    """Whether the file is source that no installer put there. Cython's frames name files that do not exist."""
    return file.is_file() and not any(file.resolve().is_relative_to(Path(at).resolve()) for at in _LIBRARIES)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _name(frame: FrameType) -> str:
    code = frame.f_code
    is_method = code.co_varnames[:1] == ("self",) and "self" in frame.f_locals
    return f"{type(frame.f_locals['self']).__name__}.{code.co_name}" if is_method else code.co_name


def _where(file: str, number: int) -> str:
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{number}"


def _headline(error: BaseException) -> str:
    message = _CPP_STACK.split(str(error))[0]
    return f"{type(error).__name__}: {message}".strip().removesuffix(":")
