"""Standard streams that outlive their reader: a closed pipe or terminal must not end a run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO, cast


def lasting(stream: TextIO | None) -> TextIO:
    """`stream`, but from its first failure on all output goes nowhere. None is a stream that was never open."""
    return cast(TextIO, _Lasting(stream or Path(os.devnull).open("w")))


class _Lasting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._detach()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._detach()

    def _detach(self) -> None:
        """Point the descriptor at /dev/null, so that its other writers and Python's last flush do not fail."""
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
