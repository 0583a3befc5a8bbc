"""The contestants that predict. Usage: python -m benchmarks.prediction prepare|CONTESTANT MODEL FOLDER

Each runs the bare network on the same arrays, from NumPy to NumPy, and must give stepcell's answer.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import MODELS
from benchmarks.pacing import Pacer

TOLERANCE = 2e-3
Run = Callable[[Any], Any]


def prepare(model: str, folder: Path) -> None:
    """The peers' files, as `export` writes them, and an input with stepcell's output."""
    from stepcell.cli import main

    task, shape = MODELS[model]
    for options in (["pth"], ["onnx", "--dynamic", "true"]):
        command = [
            task,
            "export",
            "--weights",
            model,
            "--out",
            str(folder / options[0]),
            "--format",
            *options,
        ]
        if main(command):
            sys.exit(f"{model} was not exported.")
    given = np.random.default_rng(0).random(shape, np.float32)
    np.savez(folder / "case.npz", given=given, expected=with_stepcell(model)(given))


def _inputs(model: str, x: Any) -> list[Any]:
    """DETR also takes each image's width and height."""
    return [x, np.array([x.shape[:1:-1]] * len(x), np.int32)] if model == "detr-r50" else [x]


def with_stepcell(model: str) -> Run:
    import stepcell

    predictor = (
        stepcell.load(model, tile=2048) if model in ("dncnn-color", "imdn-x4") else stepcell.load(model)
    )
    return lambda x: predictor.forward(*_inputs(model, x))[0]


def with_onnxruntime(model: str, folder: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
    names = [given.name for given in session.get_inputs()]
    return lambda x: session.run(None, dict(zip(names, _inputs(model, x), strict=True)))[0]


def with_pytorch(model: str, folder: Path, options: list[str]) -> Run:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # folds BatchNorm, and packs the weights once
    import torch

    from benchmarks.pytorch.published import NETWORKS

    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    state = torch.load(folder / "pth/model.pth", weights_only=True)
    network = NETWORKS[model](state).eval().to(memory_format=layout)
    network = torch.compile(network) if "compiled" in options else network

    @torch.no_grad()
    def run(x: Any) -> Any:
        return network(torch.from_numpy(x).contiguous(memory_format=layout)).numpy()

    return run


def main(contestant: str, model: str, folder: Path) -> None:
    name, *options = contestant.split("+")
    if name == "pytorch":
        run = with_pytorch(model, folder, options)
    else:
        run = with_stepcell(model) if name == "stepcell" else with_onnxruntime(model, folder)
    case, pacer = np.load(folder / "case.npz"), Pacer(folder / f"{contestant}.json", turn_steps=1)
    given = case["given"]
    if not (difference := np.abs(run(given) - case["expected"]).max()) <= TOLERANCE:
        sys.exit(f"{contestant} differs from stepcell by {difference}.")
    while True:
        pacer.stepped()
        run(given)


if __name__ == "__main__":
    role, case_name, place = sys.argv[1:]
    if role == "prepare":
        prepare(case_name, Path(place))
    else:
        main(role, case_name, Path(place))
