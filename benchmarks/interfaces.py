"""Times what people call, beside the bare network or the bare start of a command. See docs/speed.md for the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import av
import numpy as np
from PIL import Image
from skimage import data

import stepcell
from benchmarks.cases import MODELS, data_of
from benchmarks.race import ROOT
from stepcell.datasets.face.yunet import YuNet
from stepcell.datasets.imaging.picture import Picture
from stepcell.runtime.predictor import Predictor

NAMES = [name for name, model in MODELS.items() if model.task]
NETWORKS = (Predictor, Predictor.forward), (YuNet, YuNet._search)
CALLED, IN_FOLDER, IN_VIDEO = ((187, 251), (720, 1280)), (375, 500), (180, 320)  # heights and widths
RATE = 12  # frames a second
Rows = Iterator[tuple[str, dict[str, float]]]


def photograph(size: tuple[int, int], number: int, model: str) -> Any:
    """A window that moves over a mosaic of photographs at their own resolution. A denoiser's has noise."""
    mosaic = np.hstack([photo()[:300, :450] for photo in (data.astronaut, data.coffee, data.astronaut)])
    picture = np.roll(np.tile(mosaic, (3, 1, 1)), -3 * number, 1)[: size[0], : size[1]]
    noise = np.random.default_rng(number).normal(0, 15 * (MODELS[model].task == "denoising"), picture.shape)
    return (picture + noise).clip(0, 255).astype(np.uint8)


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def bare_network(predictor: Any, picture: Any) -> Callable[[], object]:
    """What runs the networks alone: a restorer's on the whole picture, and any other's on what a call gives it."""
    if predictor.returns is Picture:
        return partial(
            predictor.forward, picture.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
        )
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(owner, run.__name__, autospec=True, side_effect=run))
            for owner, run in NETWORKS
        ]
        predictor(picture)
    return lambda: [spy.side_effect(*call.args) for spy in spies for call in spy.call_args_list]


def python_calls(model: str, predictor: Any, title: str = "call") -> Rows:
    for size in CALLED:
        picture = photograph(size, 0, model)
        calls = bare_network(predictor, picture), lambda picture=picture: predictor(picture)
        bare, whole = zip(*[[seconds(call) for call in calls] for _ in range(6)][1:], strict=True)
        yield (
            f"{title}, {size[1]}x{size[0]}",
            {"seconds": median(whole), "over_bare": median(np.divide(whole, bare))},
        )


def files(model: str, predictor: Any, folder: Path, options: argparse.Namespace) -> Rows:
    """The whole command, with its start. The bare network runs on a sample of the pictures, before and after it."""
    (folder / "pictures").mkdir()
    for number in range(options.pictures):
        Image.fromarray(photograph(IN_FOLDER, number, model)).save(
            folder / f"pictures/{number}.jpg", quality=95
        )
    frames = options.seconds * RATE
    with av.open(str(folder / "video.mp4"), "w") as container:
        stream = container.add_stream("libx264", RATE, height=IN_VIDEO[0], width=IN_VIDEO[1])
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(photograph(IN_VIDEO, number, model))))
        container.mux(stream.encode())
    for name, size, count in (("pictures", IN_FOLDER, options.pictures), ("video.mp4", IN_VIDEO, frames)):
        if not count:
            continue
        networks = [
            bare_network(predictor, photograph(size, number, model))
            for number in range(0, count, -(-count // 5))
        ]
        before = [*map(seconds, networks * 2)][len(networks) :]
        flags = ["--weights", model, "--input", folder / name, "--out", folder / f"from-{name}"]
        whole = command(MODELS[model].task, "predict", *flags)
        bare = float(np.mean([*before, *map(seconds, networks)])) * count
        yield (
            f"predict, {count} of {size[1]}x{size[0]} in {name}",
            {"seconds": whole, "over_bare": whole / bare},
        )


def other_verbs(folder: Path) -> Rows:
    """Beside a process that only imports MindSpore."""
    start = seconds(lambda: subprocess.run([sys.executable, "-c", "import mindspore"], check=True))
    lines = {"export": ["editing", "export", "--weights", "imdn-x4", "--format", "onnx"]}
    if (cells := data_of("detection")) is not None:
        lines["eval"] = [
            "editing",
            "eval",
            "--weights",
            "imdn-x4",
            "--val_data",
            str(Path(cells).with_name("Set5")),
        ]
        lines["check"] = ["detection", "check", "--preset", "quick", "--data", cells]
        lines["convert"] = ["detection", "convert", "--data", cells, "--format", "coco"]
    for verb, line in lines.items():
        whole = command(*line, "--out", folder / verb)
        yield verb, {"seconds": whole, "over_import": whole / start}


def command(*arguments: Any) -> float:
    """With Python's own environment: behind its back, MindSpore sets OMP_NUM_THREADS to 1."""
    line = [sys.executable, str(ROOT / "cli.py"), *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True, env=os.environ))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--models", nargs="*", choices=[*NAMES, "verbs"], default=[*NAMES, "verbs"])
    parser.add_argument("--pictures", type=int, default=200, help="in the folder")
    parser.add_argument("--seconds", type=int, default=60, help="of video")
    options, results = parser.parse_args(), {}
    for model in options.models:
        with tempfile.TemporaryDirectory() as name:
            parts = [other_verbs(Path(name))]
            if model != "verbs":
                predictor = stepcell.load(model)
                parts = [python_calls(model, predictor), files(model, predictor, Path(name), options)]
                if MODELS[model].task == "denoising":
                    parts.append(
                        python_calls(model, stepcell.load(model, choose_model=True), "choosing call")
                    )
            for title, row in (row for part in parts for row in part):
                results[f"{model}: {title}"] = row
                print(
                    f"{model}: {title}:",
                    ", ".join(f"{value:.3g} {key}" for key, value in row.items()),
                    flush=True,
                )
                options.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
