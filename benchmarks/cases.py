"""What is timed: training runs, and published models."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "denoising": ("denoising", {"batch_size": 16, "net.depth": 17, "net.width": 64}),
    **{task: (task, {}) for task in ("editing", "pose", "face", "detection")},
    "nafnet": (
        "editing",
        {"preset": "nafnet", "net.width": 32, "net.levels": 4, "net.depth": 4, "patch": 64},
    ),
    "swinir": (
        "editing",
        {
            "preset": "swinir",
            "net.width": 60,
            "patch": 32,
            "net.options": {"blocks": 6, "heads": 6, "upsampler": "lightweight"},
        },
    ),
    "detr": (
        "detection",
        {
            "preset": "detr",
            "short_side": 320,
            "image_size": 448,
            "batch_size": 2,
            "net.options": {"dropout": 0.0},
        },
    ),
}
"""A task, and its settings over the `quick` preset."""
FOLDERS = {
    "denoising": "Train400",
    "editing": "T91",
    "pose": "LSP",
    "face": "lfwcrop_subset",
    "detection": "BCCD",
}


class Model(NamedTuple):
    """A published model whose bare network is timed on inputs of these `shapes`. The first is the headline."""

    task: str | None
    shapes: tuple[str, ...]
    in_pytorch: bool = True


MODELS = {
    "dncnn-color": Model("denoising", ("1x3x720x1280", "8x3x97x131")),
    "imdn-x4": Model("editing", ("1x3x180x320", "1x3x375x500", "8x3x47x63")),
    "mobilefacenet": Model("face", ("32x3x112x96", "1x3x112x96")),
    "detr-r50": Model("detection", ("1x3x480x640", "2x3x800x1066")),
    "dinov2": Model(None, ("1x3x224x224", "16x3x224x224"), in_pytorch=False),
    "simplepose-lite": Model(
        "pose", ("16x3x256x192", "1x3x256x192"), in_pytorch=False
    ),  # an imported ONNX file
}


def load(model: str, **settings: Any) -> Any:
    """The model's predictor. DINOv2 is only a backbone, and gives the tokens of its last block."""
    import stepcell
    from stepcell.runtime.process.device import start
    from stepcell.runtime.state import load_state
    from stepcell.trainers.configs.backbone import BackboneConfig
    from stepcell.trainers.engine.assembly import speed_up_prediction

    if MODELS[model].task:
        return stepcell.load(model, **settings)
    device = start("CPU", None, None, 1)
    backbone = stepcell.build_backbone(BackboneConfig(name=model), stages=1, pyramid=False)
    load_state(backbone, backbone.pretrained_weights(backbone))
    return stepcell.Predictor(
        speed_up_prediction(backbone, stepcell.TrainConfig(**settings), device, half=True)
    )


def export(model: str, folder: Path) -> None:
    """Writes onnx/model.onnx and, if the model has a peer in PyTorch, pth/model.pth."""
    from stepcell.cli import main

    if (task := MODELS[model].task) is None:
        return _export_backbone(model, folder)
    for options in [["onnx", "--dynamic", "true"], *[["pth"]] * MODELS[model].in_pytorch]:
        if main(
            [task, "export", "--weights", model, "--out", str(folder / options[0]), "--format", *options]
        ):
            sys.exit(f"{model} was not exported.")


def _export_backbone(model: str, folder: Path) -> None:
    """Only the batch is free: a transformer's position codes fix its size."""
    from stepcell.kernels.fastpath import stock_operators
    from stepcell.runtime.export.onnx_model import free_model
    from stepcell.runtime.export.outputs import largest_difference, run_network

    network, sides = load(model).network, [int(side) for side in MODELS[model].shapes[0].split("x")]
    example = [np.random.default_rng(0).random(sides, np.float32)]
    with stock_operators(network):
        proved = free_model(
            network, example, run_network(network, example), largest_difference, resizable=False
        )
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(proved.data)


def data_of(task: str) -> str | None:
    """The task's data set under $STEPCELL_DATA, or None for the demo data."""
    root = os.environ.get("STEPCELL_DATA")
    return str(Path(root, FOLDERS[task]).resolve()) if root else None


def make_trainer(run: str, listeners: Any = (), **settings: Any) -> Any:
    """A trainer that neither validates nor downloads a backbone, and whose run outlasts the benchmark."""
    from stepcell.runtime.locate import locate
    from stepcell.trainers.configs.layers import resolve
    from stepcell.trainers.tasks import trainer_spec

    task, own = RUNS[run]

    class Timed(locate(trainer_spec(task))):  # type: ignore[misc]
        def build_dataset(self, split: str) -> Any:
            return super().build_dataset(split) if split == "train" else None

        def initial_weights(self, network: Any) -> dict[str, Any]:
            return {}

    config = resolve(
        Timed.config_class(),
        {"preset": "quick", "data": data_of(task), "steps": 100_000, **own, **settings},
        "train",
    )
    # The other contestants have no warm-up, so all get a constant rate that needs none.
    schedule = attrs.evolve(config.schedule, name="constant", warmup=0.0)
    config = attrs.evolve(config, lr=config.lr / 10, schedule=schedule)
    return Timed(config, listeners, quiet=True)
