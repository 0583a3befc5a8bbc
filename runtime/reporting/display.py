"""Events on a terminal: a header, live progress, a table for each validation, and a closing panel."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from stepcell.runtime.errors import printable
from stepcell.runtime.events import (
    Busy,
    Event,
    Finished,
    Listener,
    Listing,
    Logged,
    Notice,
    Progressed,
    Stepped,
    Validated,
    one_line,
)
from stepcell.runtime.process.streams import lasting
from stepcell.runtime.reporting import lines


@contextmanager
def display() -> Iterator[Listener]:
    """The listener that suits standard output."""
    stdout = lasting(sys.stdout)
    console = Console(file=stdout, highlight=False)
    if not console.is_interactive:
        yield lines.PlainLog(stdout)
        return
    with Live(console=console, transient=True, refresh_per_second=4) as live:
        yield _Terminal(live)


def text(value: str, style: str = "") -> Text:
    """The text as it is, never read as markup."""
    return Text(printable(one_line(value)), style, overflow="fold")


class _Terminal:
    def __init__(self, live: Live) -> None:
        self.live, self.show = live, live.console.print
        self.logged: Logged | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Notice():
                # Not wrapped by us, so that a command or a path in it can be copied.
                self.show(Text(printable(event.text), "yellow" if event.warning else "dim"), soft_wrap=True)
            case Listing():
                self.show(Panel(_grid(event.rows), title=text(event.title, "bold"), expand=False))
            case Busy():
                self.live.update(Spinner("dots", text(event.text)), refresh=True)
            case Stepped():
                self.live.update(self._progress(event))
            case Progressed():
                row, count = Table.grid(padding=(0, 2)), f"{event.done:,}/{event.total:,} {event.unit}"
                row.add_row(ProgressBar(event.total, event.done, width=30), count, lines.time_left(event))
                self.live.update(row)
            case Logged():
                self.logged = event
            case Validated():
                self.show(_scores(event))
            case Finished():
                self.live.update("", refresh=True)
                title = "done" if event.result is None or event.result.complete else "paused"
                self.show(Panel(_grid(lines.closing(event)), title=title, border_style="green", expand=False))

    def _progress(self, event: Stepped) -> RenderableType:
        row = Table.grid(padding=(0, 2))
        left = lines.time_left(self.logged)
        bar = ProgressBar(event.total, event.step, width=30)
        row.add_row(f"epoch {event.epoch}", bar, f"step {event.step}/{event.total}", left)
        if self.logged is None:
            return row
        return Group(row, text(lines.losses(self.logged), "cyan"), text(lines.rates(self.logged), "dim"))


def _grid(rows: Mapping[str, str]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        grid.add_row(text(name, "bold"), text(value))
    return grid


def _scores(event: Validated) -> Table:
    scores = event.scores
    rows = [("model (best)" if event.best else "model", scores.metrics, "bold")]
    rows += [(scores.baseline.name, scores.baseline.metrics, "dim")] if scores.baseline else []
    rows += [(f"  {name}", values, "") for name, values in lines.details(event).items()]
    columns = list(dict.fromkeys(name for _, values, _ in rows for name in values))
    table = Table(f"step {event.step}" if event.step else "", box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        table.add_column(text(column), justify="right")
    for name, values, style in rows:
        table.add_row(text(name), *(f"{values[c]:.5g}" if c in values else "" for c in columns), style=style)
    return table
