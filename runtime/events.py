"""What a run tells its listeners. A listener is any callable that takes an event; rank 0 calls it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.metric import Baseline, Scores
from stepcell.runtime.redaction import redact, redacted


@attrs.frozen
class Result:
    """What `fit`, `evaluate` and `check` return, and write to `result.json`."""

    task: str
    steps: int
    metrics: Mapping[str, float]
    baseline: Baseline | None
    protocol: str
    out: Path
    best: Mapping[str, float] | None = None
    """The step and scores of `best.safetensors`."""
    details: Mapping[str, Mapping[str, float]] = attrs.field(factory=dict)
    """Scores for each class, joint or image."""
    complete: bool = True
    """False when `--max_time` paused the run."""
    history: Mapping[str, Sequence[Mapping[str, float]]] = attrs.field(factory=dict, repr=False)
    """From `fit`: under "train" each logged step, and under "val" each validation, resumed parts included."""

    def as_json(self) -> dict[str, Any]:
        baseline = {"name": self.baseline.name, **self.baseline.metrics} if self.baseline else None
        head = {"task": self.task, "steps": self.steps, "metrics": self.metrics, "baseline": baseline}
        extras = {name: value for name in ("best", "details") if (value := getattr(self, name))}
        return redacted({**head, "protocol": self.protocol, **extras})

    @classmethod
    def of(cls, task: str, steps: int, scores: Scores, out: Path, **more: Any) -> "Result":
        return cls(
            task, steps, scores.metrics, scores.baseline, scores.protocol, out, details=scores.details, **more
        )


class Event:
    """The base of all events."""


@attrs.frozen
class Notice(Event):
    text: str
    warning: bool = False


@attrs.frozen
class Listing(Event):
    """Labelled facts, such as the header of a run."""

    title: str
    rows: Mapping[str, str] = attrs.field(converter=redacted)


@attrs.frozen
class Busy(Event):
    """A stretch without steps begins, such as compiling. The next step or score ends it."""

    text: str


@attrs.frozen
class Stepped(Event):
    """A step was sent to the device."""

    step: int
    total: int
    epoch: int
    seconds: float
    waited: float
    """The part of `seconds` that went on waiting for data."""


@attrs.frozen
class Progressed(Event):
    """`predict` has done one more of its images or frames, or training has cached the features of more views."""

    done: int
    total: int
    unit: str
    seconds_left: float | None


@attrs.frozen
class Logged(Event):
    """The numbers of one step, averaged over its batches and the ranks."""

    step: int
    total: int
    epoch: int
    loss: float
    """The sum of the first objective's terms."""
    terms: Mapping[str, float]
    lr: float
    loss_scale: float
    skipped: int
    samples_per_second: float | None
    """None, like `seconds_left`, at a process's first step, whose time is mostly the compiler's."""
    seconds_left: float | None


@attrs.frozen
class Validated(Event):
    step: int
    scores: Scores
    best: bool


@attrs.frozen
class Saved(Event):
    step: int
    path: Path


@attrs.frozen
class Finished(Event):
    """A command ended well. `predict` and `export` have no result."""

    result: Result | None
    files: Sequence[Path]


Listener = Callable[[Event], None]


def one_line(text: str) -> str:
    """The text with its line breaks escaped. A file's or a class's name may hold one."""
    return text.replace("\n", "\\n")


class Emitter(logging.Handler):
    """Hands each event to the listeners, and turns the library's log records into notices."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        super().__init__(logging.INFO)
        self.listeners = list(listeners)
        self._notices: list[Notice] = []
        self._process = os.getpid()
        self._held: list[Exception] | None = None

    def __call__(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                if self._held is None:
                    raise
                self._held.append(error)
                self.listeners = [other for other in self.listeners if other is not listener]

    @contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Drop a listener that raises, and keep its error for `raise_held`, where a run can be saved."""
        self._held = []
        try:
            yield
        finally:
            self._held = None

    def raise_held(self) -> None:
        if self._held:
            raise self._held[0]

    def add(self, listener: Listener) -> None:
        """Add a listener, and replay the notices so far: the log file is opened after the data is read."""
        self.listeners.append(listener)
        for notice in self._notices:
            listener(notice)

    def emit(self, record: logging.LogRecord) -> None:
        text = str(record.msg)
        if isinstance(record.args, tuple) and record.args:  # Only our own words may break a line.
            text %= tuple(one_line(str(part)) if "\n" in str(part) else part for part in record.args)
        else:
            text = one_line(record.getMessage())
        record.msg, record.args = redact(text), ()  # The program's own handlers get it after this one.
        notice = Notice(record.msg, record.levelno >= logging.WARNING)
        if os.getpid() == self._process and notice not in self._notices:  # Hooks may run more than once.
            self._notices.append(notice)
            self(notice)

    @contextmanager
    def capturing_logs(self, name: str = "stepcell") -> Iterator["Emitter"]:
        """Turn the records of the logger `name` into notices, within the block."""
        logger = logging.getLogger(name)
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        try:
            yield self
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
