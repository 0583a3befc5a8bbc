"""The tiny model of each task that the first release stored, loaded once."""

import functools
from pathlib import Path

import stepcell


@functools.cache
def stored_model(task):
    return stepcell.load(Path(__file__).parents[1] / "released/stored" / task / "model.safetensors")
