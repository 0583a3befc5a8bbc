"""`models`: the published models that `--weights` takes by name."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from stepcell.runtime.errors import InputError
from stepcell.trainers.tasks import TASKS, config_class
from stepcell.weights.catalog import MODELS
from stepcell.weights.sources import address

USAGE = "usage: models [TASK]\n\nList the published models that --weights takes by name."


def models(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    shown = {name: model for name, model in MODELS.items() if not arguments or model.task in arguments}
    if not shown:
        raise InputError(f"models {' '.join(arguments)}: no published model is for that. `models` lists all.")
    defaults = [next(iter(config_class(task).DEFAULT_MODELS), None) for task in TASKS]
    table = Table(Column("name", no_wrap=True), "task", Column("MB", justify="right"), box=box.SIMPLE_HEAD)
    table.add_column("model, score, terms and source", overflow="fold")
    for name, model in shown.items():
        task = f"{model.task}\n(default)" if name in defaults else model.task
        facts = "; ".join(filter(None, (model.score, f"terms: {model.terms}")))
        source = "/".join(address(model.url).split("/")[:5]).replace("raw.githubusercontent", "github")
        table.add_row(
            f"[bold]{name}", task, f"{model.megabytes:g}", f"{model.summary}\n{facts}\n[dim]{source}"
        )
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 10_000  # Nothing is folded in a pipe.
    console.print(table)
