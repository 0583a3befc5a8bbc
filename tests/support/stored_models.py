"""The tiny model of each task that the first release stored, loaded once."""

import functools
from pathlib import Path

import stepcell
from stepcell.weights.model_file import read_model

STORED = Path(__file__).parents[1] / "released/stored/4671972"


@functools.cache
def stored_model(task):
    unsure = (
        {"draw_score": 0} if task == "detection" else {}
    )  # It has trained too briefly to pass its threshold.
    return stepcell.load(STORED / task / "model.safetensors", **unsure)


def altered_model(task, path, change):
    """A copy of its file, whose tensors are `change` of the stored ones."""
    source = STORED / task / "model.safetensors"
    return read_model(source)[0].write(path, change(read_model(source)[1]))
