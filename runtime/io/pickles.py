"""Pickles read as data. Whatever a pickle asks to import and call becomes a record of that request."""

import io
import pickle
import pickletools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stepcell.runtime.errors import InputError

# Nothing runs in any case. But no honest file names these, and its owner should know before another program opens it.
_COMMANDS = ("os.", "posix.", "nt.", "subprocess.", "shutil.", "socket.", "runpy.", "pty.", "importlib.")
_BUILTIN_COMMANDS = ("eval", "exec", "compile", "open", "__import__")


class Record(dict[Any, Any]):
    """A call that was not made, with the items and the state that its result would have been given."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args = args
        return record

    def __init__(self, *args: Any, **_: Any) -> None:
        if self.name == "collections.OrderedDict":  # Python 2 passes the items as an argument.
            super().__init__(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "Record":
        return self

    def extend(self, _: Any) -> None:
        """The items of a subclass of list are dropped."""


class Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing. `load` gives plain values and `Record`s. The stream moves past the pickle."""

    def __init__(self, stream: io.BytesIO, encoding: str = "latin1") -> None:
        start = stream.tell()
        # The scan finds a length beyond the data's end. Python would first allocate it, as it would a memo's index.
        for count, (operation, argument, _) in enumerate(_operations(stream)):
            if operation.name.endswith("PUT") and int(argument or 0) > count + 1:
                raise ValueError("an index is out of range")
        pickled = stream.getvalue()[start : stream.tell()]
        super().__init__(io.BytesIO(pickled), encoding=encoding)

    def find_class(self, module: str, name: str) -> type[Record]:
        wanted = f"{module}.{name}"[:100]
        if wanted.startswith(_COMMANDS) or ("builtin" in module and name in _BUILTIN_COMMANDS):
            raise InputError(
                f"asks to run {wanted}, which data never needs. Nothing ran. Do not trust this file."
            )
        return type("Record", (Record,), {"name": wanted})


def _operations(stream: io.BytesIO) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    """The operations of a pickle. pickletools stops after a Python 2 string that is not ASCII, so it is restarted."""
    while True:
        with suppress(UnicodeDecodeError):
            yield from pickletools.genops(stream)
            return
