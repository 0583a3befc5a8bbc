"""What is timed: each task's `quick` preset, but the paper's network for denoising."""

import os
from pathlib import Path
from typing import Any

import attrs

TASKS = ("denoising", "editing", "pose", "face", "detection")
FOLDERS = {
    "denoising": "Train400",
    "editing": "T91",
    "pose": "LSP",
    "face": "lfwcrop_subset",
    "detection": "BCCD",
}
MODELS = {
    "dncnn-color": ("denoising", (1, 3, 720, 1280)),
    "imdn-x4": ("editing", (1, 3, 180, 320)),
    "mobilefacenet": ("face", (32, 3, 112, 96)),
    "detr-r50": ("detection", (1, 3, 480, 640)),
}
"""The published models whose prediction is timed, with their tasks and inputs. Both image models give 720p."""


def data_of(task: str) -> str | None:
    """The task's data set under $STEPCELL_DATA, or None for the demo data."""
    root = os.environ.get("STEPCELL_DATA")
    return str(Path(root, FOLDERS[task]).resolve()) if root else None


def make_trainer(task: str, listeners: Any = (), **settings: Any) -> Any:
    """A trainer that neither validates nor downloads a backbone, and whose run outlasts the benchmark."""
    from stepcell.runtime.locate import locate
    from stepcell.trainers.tasks import trainer_spec

    class Timed(locate(trainer_spec(task))):  # type: ignore[misc]
        def build_dataset(self, split: str) -> Any:
            return super().build_dataset(split) if split == "train" else None

        def initial_weights(self, network: Any) -> dict[str, Any]:
            return {}

    config = Timed.config_class()(data=data_of(task), steps=100_000, **settings)
    # The other contestants have no warm-up, so all get a constant rate that needs none.
    schedule = attrs.evolve(config.schedule, name="constant", warmup=0.0)
    config = attrs.evolve(config, lr=config.lr / 10, schedule=schedule)
    if task == "denoising":
        config = attrs.evolve(config, batch_size=16, net=attrs.evolve(config.net, depth=17, width=64))
    return Timed(config, listeners, quiet=True)
