"""The contestants that predict. Usage: python -m benchmarks.prediction prepare|CONTESTANT MODEL[@SHAPE] FOLDER

Each runs the bare network on the same arrays, from NumPy to NumPy, and must give stepcell's answer.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import MODELS, export, load
from benchmarks.pacing import Pacer

TOLERANCE, BFLOAT16_TOLERANCE = 2e-3, 0.2  # of the root mean square
Run = Callable[[list[Any]], Any]


def prepare(model: str, folder: Path) -> None:
    """The peers' files, as `export` writes them, and for each shape an input with stepcell's output."""
    export(model, folder)
    run = with_stepcell(model, [])
    for shape in MODELS[model].shapes:
        images = np.random.default_rng(0).random([int(side) for side in shape.split("x")], np.float32)
        sizes = [np.array([images.shape[:1:-1]] * len(images), np.int32)] if model == "detr-r50" else []
        np.savez(folder / f"{shape}.npz", images, *sizes, run([images, *sizes]))


def with_stepcell(model: str, options: list[str]) -> Run:
    predictor = load(model, **({"amp_dtype": "bfloat16"} if "bfloat16" in options else {}))
    return lambda inputs: predictor.forward(*inputs)[0]


def with_onnxruntime(file: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(file, options)
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def with_openvino(file: Path, example: list[Any], options: list[str]) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape({number: list(array.shape) for number, array in enumerate(example)})
    hints = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if "bfloat16" in options else "f32",
    }
    request = core.compile_model(model, "CPU", hints).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def with_pytorch(model: str, file: Path, options: list[str]) -> Run:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # folds BatchNorm, and packs the weights once
    import torch

    from benchmarks.pytorch.published import NETWORKS

    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    network = NETWORKS[model](torch.load(file, weights_only=True)).eval().to(memory_format=layout)
    network = torch.compile(network) if "compiled" in options else network

    @torch.no_grad()
    def run(inputs: list[Any]) -> Any:
        return network(torch.from_numpy(inputs[0]).contiguous(memory_format=layout)).numpy()

    return run


def main(contestant: str, case: str, folder: Path) -> None:
    (name, *options), (model, shape) = contestant.split("+"), case.split("@")
    *given, expected = np.load(folder / f"{shape}.npz").values()
    engines: dict[str, Callable[[], Run]] = {
        "stepcell": lambda: with_stepcell(model, options),
        "onnxruntime": lambda: with_onnxruntime(folder / "onnx/model.onnx"),
        "openvino": lambda: with_openvino(folder / "onnx/model.onnx", given, options),
        "pytorch": lambda: with_pytorch(model, folder / "pth/model.pth", options),
    }
    run, pacer = engines[name](), Pacer(folder / f"{contestant}.json", turn_steps=1)
    difference = np.sqrt(np.mean((run(given) - expected) ** 2) / np.mean(expected**2))
    if not difference <= (BFLOAT16_TOLERANCE if "bfloat16" in options else TOLERANCE):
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
