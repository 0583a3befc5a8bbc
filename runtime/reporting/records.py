"""The listeners that keep a run's numbers: JSON lines, TensorBoard, and the curves drawn from them."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

from stepcell.runtime.events import Event, Listener, Logged, Validated
from stepcell.runtime.io import files
from stepcell.runtime.io.folder import VALIDATIONS
from stepcell.runtime.pictures import Plot, save_grid
from stepcell.runtime.reporting.lines import PlainLog

STEPS, SAMPLES = "metrics.jsonl", "samples.png"
_NOT_TERMS = ("step", "epoch", "lr", "loss_scale", "skipped")


@contextmanager
def recording(folder: Path, step: int, validates_again: bool = False) -> Iterator[Listener]:
    """Record a run from `step` on. What an earlier process logged beyond it is dropped: it will happen again."""
    for name, last in (STEPS, step), (VALIDATIONS, step - validates_again):
        kept = [line for line in read_lines(folder / name) if step and line["step"] <= last]
        files.write_text(folder / name, "".join(f"{json.dumps(line)}\n" for line in kept))
    with ExitStack() as stack:
        with files.writing(folder):
            text = (folder / "train.log").open("a", encoding="utf-8")
            stack.callback(_close, text)
            board = _Board(folder / "tensorboard", step)
            stack.callback(_close, board)
        yield _Records(folder, PlainLog(text), board)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a JSON lines file: a kill can cut the last one short."""
    lines = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def step_values(event: Logged) -> dict[str, float]:
    state = {name: getattr(event, name) for name in _NOT_TERMS[1:]}
    return {"loss": 0.0, **event.terms, **state} | {"loss": event.loss}


def history(folder: Path) -> dict[str, list[dict[str, Any]]]:
    return {"train": read_lines(folder / STEPS), "val": read_lines(folder / VALIDATIONS)}


def draw_curves(folder: Path) -> Path:
    steps, validations = history(folder).values()
    terms = [name for name in steps[-1] if name not in _NOT_TERMS] if steps else []
    losses = {name: _series(steps, name) for name in (terms if len(terms) > 2 else terms[:1])}
    positive = all(len(y) and (y > 0).all() for _, y in losses.values())
    plots = [Plot("loss", losses, "step", log_y=positive), Plot("rate", {"lr": _series(steps, "lr")}, "step")]
    for name in list(validations[-1])[1:3] if validations else []:
        plots.append(Plot(f"validation {name}", {name: _series(validations, name)}, "step"))
    with files.replacing(folder / "curves.png") as partial:
        save_grid([plots], partial)
    return folder / "curves.png"


class _Board:
    """A TensorBoard writer without a thread. `SummaryWriter`'s dies on a full disk, and then blocks the run."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(exist_ok=True)
        self.writer = EventsWriter(str(folder.resolve() / "events"), f".{step}")
        self.close = self.writer.close
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)  # hides what was logged beyond it
        self.writer.write_event(
            event_pb2.Event(wall_time=time.time(), step=step and step + 1, session_log=start)
        )

    def add(self, step: int, *summaries: Any) -> None:
        """They share one flush, which waits for the disk."""
        for values in summaries:
            self.writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, summary=values))
        self.writer.flush()


class _Records:
    def __init__(self, folder: Path, text: PlainLog, board: _Board) -> None:
        self.folder, self.text, self.board = folder, text, board

    def __call__(self, event: Event) -> None:
        with files.writing(self.folder):
            self.text(event)
            if isinstance(event, Logged):
                self._add(STEPS, "train", event.step, step_values(event))
            elif isinstance(event, Validated):
                self._add(VALIDATIONS, "val", event.step, dict(event.scores.metrics))
                if event.scores.pictures:
                    grid = np.asarray(Image.open(self.folder / SAMPLES).convert("RGB"))
                    self.board.add(event.step, summary.image("samples", grid, dataformats="HWC"))

    def _add(self, name: str, group: str, step: int, values: dict[str, Any]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(files.to_json({"step": step, **values}) + "\n")
        finite = {key: value for key, value in values.items() if np.isfinite(value)}
        self.board.add(step, *(summary.scalar(f"{group}/{key}", value) for key, value in finite.items()))


def _series(lines: list[dict[str, Any]], name: str) -> tuple[Any, Any]:
    known = [line for line in lines if line.get(name) is not None]
    return np.array([line["step"] for line in known]), np.array([line[name] for line in known])


def _close(log: Any) -> None:
    """Close a log quietly. On a full disk that fails too, and would hide the failure that ended the run."""
    with suppress(OSError):
        log.close()
