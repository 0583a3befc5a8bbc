"""Times each task's training step and four published models' prediction, beside their peers.

See docs/speed.md for the method.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import MODELS, TASKS, data_of
from benchmarks.race import ROOT, environment, fastest, figures, import_megabytes, race, speed_up

CPU = Path("/proc/cpuinfo").read_text()
PYTORCH = ("pytorch", "pytorch+channels_last", "pytorch+channels_last+compiled")
# Without these instructions, autocast only slows PyTorch down.
HAS_BFLOAT16 = bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", CPU))
# Where making a batch is a large part of a step, PyTorch also enters with a DataLoader worker.
DATA_HEAVY = ("editing", "face")
MINDSPORE = ("stepcell", "stepcell_stock_operators", "model_train")


def training(task: str, folder: Path, rounds: int, torch: str) -> dict[str, Any]:
    _run("reference", folder, task)
    peers = [*PYTORCH, *(f"{name}+bfloat16" for name in PYTORCH[1:] if HAS_BFLOAT16)]
    peers += [f"{name}+worker" for name in peers if task in DATA_HEAVY]
    own = ["stepcell", *["stepcell+bfloat16"] * HAS_BFLOAT16]
    modules = dict.fromkeys(peers, "with_pytorch") | dict.fromkeys((*MINDSPORE, *own[1:]), "with_mindspore")
    with race(modules, task, folder, rounds, torch) as field:
        ours, plain, stock = (field[name] for name in MINDSPORE)
        exact = fastest([field[name] for name in peers if "bfloat16" not in name])
        best = (fastest([field[name] for name in side]) for side in (own, peers))
        return {
            "vs_pytorch": speed_up(ours, exact),
            "vs_pytorch_at_any_precision": speed_up(*best),
            "vs_mindspore": speed_up(ours, stock),
            "stock_operators_vs_mindspore": speed_up(plain, stock),
            "data_wait": round(median(turn["waited"] / turn["seconds"] for turn in ours.turns), 4),
            "faster_pytorch": exact.name,
            **figures(field),
            "peer_loss_difference": json.loads((folder / f"{exact.name}.check").read_text()),
            "data": Path(data_of(task) or "demo").name,
        }


def prediction(model: str, folder: Path, rounds: int, torch: str) -> dict[str, Any]:
    _run("prediction", "prepare", model, folder)
    modules = dict.fromkeys((*PYTORCH, "onnxruntime", "stepcell"), "prediction")
    with race(modules, model, folder, rounds, torch) as field:
        best = fastest([field[name] for name in PYTORCH])
        return {
            "vs_pytorch": speed_up(field["stepcell"], best),
            "vs_onnxruntime": speed_up(field["stepcell"], field["onnxruntime"]),
            "faster_pytorch": best.name,
            **figures(field),
        }


def _run(module: str, *arguments: Any) -> None:
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    subprocess.run(command, cwd=ROOT, env=environment(), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    cases = [*TASKS, *MODELS]
    parser.add_argument("--tasks", nargs="+", choices=cases, default=cases, help="tasks, or published models")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant")
    parser.add_argument(
        "--torch_python", default=str(ROOT / ".venv-bench/bin/python"), help="a Python with torch"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not Path(options.torch_python).is_file():
        parser.error(f"--torch_python {options.torch_python}: no such file. `make bench` installs one.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    torch = str(Path(options.torch_python).absolute())
    imports = {"mindspore": sys.executable, "torch": torch}
    machine = {
        "cpu": next(iter(re.findall(r"model name\s*: (.*)", CPU)), "unknown"),
        "bfloat16": HAS_BFLOAT16,
        "import_memory_mb": {name: import_megabytes(python, name) for name, python in imports.items()},
    }
    results: dict[str, Any] = {"machine": machine}
    for case in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            timed = training if case in TASKS else prediction
            results[case] = timed(case, Path(folder), options.rounds, torch)
        options.out.write_text(json.dumps(results, indent=2) + "\n")
        ratios = (f"{value:.2f} {name}" for name, value in results[case].items() if name.startswith("vs_"))
        print(f"{case:<14}", ", ".join(ratios), flush=True)


if __name__ == "__main__":
    main()
