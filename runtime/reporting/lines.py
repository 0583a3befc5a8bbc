"""Events as plain lines, for `train.log` and for output that is no terminal."""

import datetime
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from stepcell.runtime.errors import listed, printable
from stepcell.runtime.events import (
    Busy,
    Event,
    Finished,
    Listing,
    Logged,
    Notice,
    Progressed,
    Saved,
    Validated,
    one_line,
)

DETAILS, MOST_DETAILS = "details.csv", 12
"""A table of scores with more than `MOST_DETAILS` rows goes into the file `DETAILS`, and not into the log."""
_MOST_FILES = 12
_PROGRESS_SECONDS = 10


class PlainLog:
    """A listener that writes flushed lines."""

    def __init__(self, file: TextIO) -> None:
        self.file, self._progressed = file, time.monotonic()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progressed):
            if time.monotonic() < self._progressed + _PROGRESS_SECONDS:
                return
            self._progressed = time.monotonic()
        for line in _lines(event):
            print(
                printable(line if isinstance(event, Notice) else one_line(line)), file=self.file, flush=True
            )


def numbers(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.5g}" for name, value in values.items())


def time_left(event: Logged | Progressed | None) -> str:
    if event is None or event.seconds_left is None:
        return ""
    return f"{datetime.timedelta(seconds=round(min(event.seconds_left, 1e13)))} left"


def details(event: Validated) -> Mapping[str, Mapping[str, float]]:
    return event.scores.details if len(event.scores.details) <= MOST_DETAILS else {}


def losses(event: Logged) -> str:
    return numbers({"loss": event.loss, **(event.terms if len(event.terms) > 1 else {})})


def rates(event: Logged) -> str:
    state = f"lr {event.lr:.3g}  scale {event.loss_scale:g}  skipped {event.skipped}"
    rate = event.samples_per_second
    return state if rate is None else f"{state}  {rate:,.1f} samples/s"


def closing(event: Finished) -> dict[str, str]:
    """The rows of the closing summary."""
    rows, result = {}, event.result
    if result and result.metrics:
        rows["score"] = numbers(result.metrics)
        if result.baseline:
            rows["baseline"] = f"{numbers(result.baseline.metrics)}  ({result.baseline.name})"
        if result.best and result.best["step"] != result.steps:
            rows["best"] = numbers(result.best)
        rows["protocol"] = result.protocol
    return rows | _written(event.files)


def _written(files: Sequence[Path]) -> dict[str, str]:
    if not files:
        return {}
    folder = min((file.parent for file in files), key=lambda path: len(path.parts))
    names = [str(file.relative_to(folder) if file.is_relative_to(folder) else file) for file in files]
    return {"folder": str(folder), "files": listed(names, _MOST_FILES)}


def _lines(event: Event) -> Iterator[str]:
    match event:
        case Notice():
            yield f"warning: {event.text}" if event.warning else event.text
        case Listing():
            yield event.title
            yield from (f"  {name}: {value}" for name, value in event.rows.items())
        case Busy():
            yield f"{event.text}..."
        case Progressed():
            yield f"{event.done:,}/{event.total:,} {event.unit}  {time_left(event)}".rstrip()
        case Logged():
            where = f"epoch {event.epoch}  step {event.step}/{event.total}"
            yield f"{where}  {losses(event)}  {rates(event)}  {time_left(event)}".rstrip()
        case Validated():
            line = f"validation at step {event.step}: {numbers(event.scores.metrics)}"
            yield f"{line}  (best)" if event.best else line
            yield from (f"  {name}: {numbers(row)}" for name, row in details(event).items())
        case Saved():
            yield f"saved {event.path}"
        case Finished():
            yield from (f"{name}: {value}" for name, value in closing(event).items())
