"""Runs the checks that it is given on one device, and prints a line for each: a crash then names its check."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stepcell.kernels.operators import library
from stepcell.runtime.errors import StepcellError
from stepcell.runtime.process import device
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.doctor import step_checks, task_checks
from stepcell.trainers.doctor.command import MARK, ON_THE_CPU
from stepcell.trainers.doctor.miniatures import MINIATURES


def checks(settings: Settings, folder: Path) -> dict[str, Callable[[], str]]:
    return {
        "device": lambda: str(device.start(settings["device_target"], settings["device_id"], None, 1)),
        "compiler": _compiler,
        "overflow": step_checks.overflow,
        "all-reduce": step_checks.all_reduce,
        "save and resume": partial(step_checks.resume, settings, folder),
        **{title + ON_THE_CPU: partial(task_checks.reference, title, folder) for title in MINIATURES},
        **{title: partial(task_checks.compare, title, settings, folder) for title in MINIATURES},
    }


def main() -> None:
    _, folder, given, *names = sys.argv
    settings = json.loads(given)
    table = checks(settings, Path(folder))
    for name in names:
        try:
            table["device"]()
            row = [name, "ok", table[name]()]
        except Exception as error:  # Whatever a back end raises belongs in the table.
            kind = "" if isinstance(error, StepcellError) else f"{type(error).__name__}: "
            # Without a compiler, training is only slower.
            row = [
                name,
                "note" if name == "compiler" else "FAILED",
                kind + str(error).strip().partition("\n")[0],
            ]
        print(MARK + json.dumps(row), flush=True)
        if row[:2] == ["device", "FAILED"]:
            break
    Ranks.current().part()
    os._exit(0)  # MindSpore's own shut-down takes seconds, and sometimes crashes.


def _compiler() -> str:
    library()
    return f"{os.environ.get('CXX') or 'c++'} has built the CPU fast path"


if __name__ == "__main__":
    main()
