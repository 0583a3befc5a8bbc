"""The failures that a user is told about in a sentence, each with its exit code."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stepcell.runtime.redaction import redact

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class StepcellError(Exception):
    """A failure whose message is all that the user needs: it is shown without a traceback."""

    exit_code = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(StepcellError):
    """Bad data, flags or hooks. The message names the file or flag, the cause and the fix."""

    exit_code = 2


class RunError(StepcellError):
    """A failure while running, such as a full disk or a loss that stays NaN."""


class OtherRankFailed(RunError):
    """Another rank failed, and this one ends too. The exit code tells a launcher that the cause is not here."""

    exit_code = 3


class Interrupted(StepcellError):
    """A signal ended the run, after it was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


@contextmanager
def about(flag: str, advice: str = "") -> Iterator[None]:
    """Put `flag` before the message of an `InputError`, which names only a file and a cause, and `advice` after it.

    A message that starts with a flag has both already, and stays as it is.
    """
    try:
        yield
    except InputError as error:
        if not re.match(r"--[a-z]", str(error)):
            error.args = (f"{flag} {error} {advice}".strip(),)
        raise


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, as in "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 image" and "2,000 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """The text as a terminal or a log may show it: without escape codes, and without the credentials of URLs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], redact(text))
