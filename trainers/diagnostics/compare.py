"""`compare RUN...`: the scores of runs, and the settings in which they differ."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CONFIG
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.runtime.process.environment import program
from stepcell.runtime.reporting.display import text
from stepcell.trainers.configs.storing import dotted

HELP = (
    "Show the scores of runs side by side, and the settings in which they differ. A RUN is an --out folder."
)


def compare(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(f"usage: {program()} compare RUN...\n\n{HELP}")
        return
    if not arguments or arguments[0].startswith("-"):
        raise InputError("compare takes the folders of runs: compare RUN...")
    results = [_result(Path(run)) for run in arguments]
    settings = [dotted(read_yaml(path)) if (path := Path(run, CONFIG)).is_file() else {} for run in arguments]
    table = Table("", *(Column(text(run)) for run in arguments), box=box.SIMPLE_HEAD)
    for rows, style, every in (results, "bold", True), (settings, "", False):
        for name in dict.fromkeys(name for row in rows for name in row):
            cells = [_cell(row.get(name, "")) for row in rows]
            if len(set(cells)) > 1 or (every and name != "protocol"):
                table.add_row(text(name, style), *map(text, cells))
        table.add_section()
    console = Console()
    console.width = console.width if console.is_terminal else 10_000  # Nothing is folded in a pipe.
    console.print(table)


def _result(run: Path) -> dict[str, Any]:
    try:
        result = json.loads((run / "result.json").read_bytes())
        return {"task": result["task"], **result["metrics"], "protocol": result["protocol"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        if (run / CONFIG).is_file():
            return {"task": "(not finished)"}
        raise InputError(f"{run}: holds no result.json of a run. Name a folder that --out wrote.") from error


def _cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
