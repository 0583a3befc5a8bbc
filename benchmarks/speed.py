"""Times each task's training step and published models' prediction, beside their peers.

See docs/speed.md for the method.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import MODELS, RUNS, data_of
from benchmarks.race import ROOT, environment, fastest, figures, first_steps, import_megabytes, race, speed_up

CPU = Path("/proc/cpuinfo").read_text()
PYTORCH = ("pytorch", "pytorch+channels_last", "pytorch+channels_last+compiled")
# Without these instructions, autocast only slows PyTorch down.
HAS_BFLOAT16 = bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", CPU))
# Where making a batch is a large part of a step, PyTorch also enters with a DataLoader worker.
DATA_HEAVY = ("editing", "face")
STARTS = 3
STOCK = ["stepcell_stock_operators", "model_train"]


def training(task: str, folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    _run("reference", folder, task)
    narrow = ["+bfloat16"] * (HAS_BFLOAT16 and not options.brief)
    peers = [*PYTORCH, *(name + suffix for name in PYTORCH[1:] for suffix in narrow)]
    peers += [f"{name}+worker" for name in peers if task in DATA_HEAVY]
    own, stock = ["stepcell", *(f"stepcell{suffix}" for suffix in narrow)], [] if options.brief else STOCK
    modules = dict.fromkeys(peers, "with_pytorch") | dict.fromkeys((*own, *stock), "with_mindspore")
    with race(modules, task, folder, options.rounds, options.torch_python) as field:
        ours, exact = field["stepcell"], fastest([field[name] for name in peers if "bfloat16" not in name])
        result: dict[str, Any] = {"vs_pytorch": speed_up(ours, exact)} | {
            f"vs_{name}": speed_up(ours, field[name]) for name in stock
        }
        if narrow:
            result["vs_any_precision"] = speed_up(
                *(fastest([field[name] for name in side]) for side in (own, peers))
            )
        result |= {
            "data_wait": round(median(turn["waited"] / turn["seconds"] for turn in ours.turns), 4),
            "faster_pytorch": exact.name,
            **figures(field),
            "peer_loss_difference": json.loads((folder / f"{exact.name}.check").read_text()),
            "data": Path(data_of(RUNS[task][0]) or "demo").name,
        }
    starters = {name: modules[name] for name in ("stepcell", PYTORCH[0])}
    starts = first_steps(starters, task, folder, STARTS, options.torch_python)
    yield task, result | {"first_step_seconds": starts}


def prediction(model: str, folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """PyTorch, which is slow to compile and not the fastest, enters for the first shape alone."""
    _run("prediction", "prepare", model, folder)
    for number, shape in enumerate(MODELS[model].shapes):
        in_pytorch = PYTORCH if MODELS[model].in_pytorch and not (number or options.brief) else ()
        exact = ["openvino", "onnxruntime", *in_pytorch]
        own, peers = ([*names, *[f"{names[0]}+bfloat16"] * HAS_BFLOAT16] for names in (["stepcell"], exact))
        modules = dict.fromkeys((*peers, *own), "prediction")
        with race(modules, f"{model}@{shape}", folder, options.rounds, options.torch_python) as field:
            best = fastest([field[name] for name in exact])
            sides = (fastest([field[name] for name in side]) for side in (own, peers))
            result = {
                "vs_fastest_float32": speed_up(field["stepcell"], best),
                "vs_any_precision": speed_up(*sides),
            }
            yield f"{model}@{shape}", result | {"fastest_float32": best.name, **figures(field)}


def _run(module: str, *arguments: Any) -> None:
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    subprocess.run(command, cwd=ROOT, env=environment(), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    cases = [*RUNS, *MODELS]
    parser.add_argument(
        "--tasks", nargs="+", choices=cases, default=cases, help="training runs, or published models"
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant")
    parser.add_argument(
        "--brief", action="store_true", help="train only against PyTorch in float32, and predict without it"
    )
    parser.add_argument(
        "--torch_python", default=str(ROOT / ".venv-bench/bin/python"), help="a Python with torch"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not Path(options.torch_python).is_file():
        parser.error(f"--torch_python {options.torch_python}: no such file. `make bench` installs one.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.torch_python = torch = str(Path(options.torch_python).absolute())
    imports = {"mindspore": sys.executable, "torch": torch}
    machine = {
        "cpu": next(iter(re.findall(r"model name\s*: (.*)", CPU)), "unknown"),
        "bfloat16": HAS_BFLOAT16,
        "import_memory_mb": {name: import_megabytes(python, name) for name, python in imports.items()},
    }
    results: dict[str, Any] = {"machine": machine}
    for case in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            for name, result in (training if case in RUNS else prediction)(case, Path(folder), options):
                results[name] = result
                options.out.write_text(json.dumps(results, indent=2) + "\n")
                ratios = (f"{value:.2f} {key}" for key, value in result.items() if key.startswith("vs_"))
                print(f"{name:<30}", ", ".join(ratios), flush=True)


if __name__ == "__main__":
    main()
