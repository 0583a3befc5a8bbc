"""Kill denoising runs with SIGKILL at seeded random moments, resume them, and compare with an unbroken run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.numpy

ROOT = Path(__file__).resolve().parents[1]
STEPS, SAVE_EVERY = 24, 4
FLAGS = [
    *("--net.name", f"{ROOT}/benchmarks/dropout_denoiser.py:DropoutDenoiser", "--patch", "16"),
    *("--steps", str(STEPS), "--batch_size", "2", "--accumulate", "2", "--ema", "0.9", "--deterministic"),
    *("--loss_scale.name", "dynamic", "--loss_scale.window", "5"),
    *("--save_every", str(SAVE_EVERY), "--val_every", "16", "--log_every", "1"),
]


def start(out: Path, ranks: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, ROOT / "cli.py", "denoising", *FLAGS, "--ranks", str(ranks), "--resume"]
    return subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL)


def outcome(out: Path, ranks: int) -> tuple[object, ...]:
    """Run to the end; return the exit code, the logs, and the bytes of both models and of the last state."""
    code = start(out, ranks).wait()
    files = ["model.safetensors", "best.safetensors", f"checkpoints/step-{STEPS:08d}/state.safetensors"]
    tensors = [{k: v.tobytes() for k, v in safetensors.numpy.load_file(out / name).items()} for name in files]
    return code, tensors, [(out / name).read_text() for name in ("metrics.jsonl", "validation.jsonl")]


def logged(out: Path) -> int:
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else -1


def kill(out: Path, ranks: int, rng: random.Random, in_save: bool) -> str:
    """Start a run and kill it; return when that was."""
    if in_save:
        step = SAVE_EVERY * rng.randint(1, STEPS // SAVE_EVERY)
        saves = [out / f"checkpoints/{prefix}step-{step:08d}" for prefix in (".partial-", "")]
        due: Callable[[], bool] = lambda: any(path.exists() for path in saves)  # noqa: E731
    else:
        step = rng.randint(0, STEPS)
        due = lambda: logged(out) >= step  # noqa: E731
    process = start(out, ranks)
    while process.poll() is None and not due():
        time.sleep(0.0005)
    time.sleep(0 if in_save else rng.uniform(0, 0.02))
    process.kill()
    if process.wait() >= 0:
        raise SystemExit(f"The run in {out} ended by itself, with code {process.returncode}.")
    time.sleep(0.5)  # The ranks follow their supervisor.
    return f"after step {logged(out)}" + ", during a save" * any(out.glob("checkpoints/.partial-*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=20, help="every fifth has two ranks; every second aims at a save"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, identical = random.Random(options.seed), 0
    unbroken: dict[int, tuple[object, ...]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1, options.runs + 1):
            ranks, out = 1 + (number % 5 == 0), Path(folder, str(number))
            if ranks not in unbroken:
                unbroken[ranks] = outcome(Path(folder, f"unbroken-{ranks}"), ranks)
            moment = kill(out, ranks, rng, in_save=number % 2 == 1)
            same = outcome(out, ranks) == unbroken[ranks]
            identical += same
            print(
                f"{number:3}  ranks {ranks}  killed {moment}: {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{identical} of {options.runs} runs ended identical")
    return int(identical < options.runs)


if __name__ == "__main__":
    sys.exit(main())
