"""A run for each row of the tables of presets, architectures and published models."""

from typing import NamedTuple

import stepcell
from stepcell.nets.architectures import ARCHITECTURES, IMPORTED
from stepcell.trainers.tasks import TASKS, config_class
from stepcell.weights.catalog import MODELS


class Row(NamedTuple):
    task: str
    settings: dict

    def config(self, **more):
        return stepcell.resolve(config_class(self.task), self.settings | more)


def presets():
    """Each one's demo, as it is."""
    return {
        f"{task}-{preset}": Row(task, {"preset": preset})
        for task in TASKS
        for preset in config_class(task).PRESETS
        if preset != "auto"  # whose demo is quick's
    }


def architectures():
    """Those that no demo has. A backbone runs under the pose task."""
    configs = [row.config() for row in presets().values()]
    run = {config.net.name for config in configs} | {c.backbone.name for c in configs if c.TASK == "pose"}
    rows = {}
    for name in [name for name in ARCHITECTURES if name not in run]:
        task = ARCHITECTURES[name].task
        row = Row("pose", {"backbone.name": name}) if task == "backbone" else Row(task, {"net.name": name})
        if name in IMPORTED.values():  # The test writes the file.
            row = Row(row.task, {"backbone.pretrained" if task == "backbone" else "weights": f"{name}.onnx"})
        rows[name] = Row(
            row.task, row.settings | {"batch_size": 4} | SMALL.get(name, SMALL.get(row.task, {}))
        )
    return rows


def models():
    """Each one's fine-tuning, on demo data."""
    return {name: Row(model.task, {"weights": name}) for name, model in MODELS.items() if model.task in TASKS}


SMALL = {
    "onnx_restorer": {},
    "onnx_embedder": {"detector": "null", "batch_size": 16},
    "editing": {"net.width": 8, "net.depth": 2},
    "face": {"net.width": 4, "batch_size": 16},
    "vit": {"backbone.options": {"dim": 64, "blocks": 4}},
}
