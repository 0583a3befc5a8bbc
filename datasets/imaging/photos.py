"""The demo data of the image tasks: photographs that scikit-image installs, so nothing is downloaded.

`astronaut` (NASA) and `rocket` (SpaceX) are in the public domain; the others are CC0.
"""

from importlib.resources import files
from pathlib import Path

_TRAIN = ("astronaut.png", "coffee.png", "rocket.jpg", "brick.png", "grass.png", "gravel.png")
_HELD_OUT = ("camera.png", "chelsea.png")


def train_photos() -> list[Path]:
    """Three colour photographs and three grey textures, 400 to 640 pixels a side."""
    return _paths(_TRAIN)


def held_out_photos() -> list[Path]:
    """A grey and a colour photograph that no demo trains on."""
    return _paths(_HELD_OUT)


def _paths(names: tuple[str, ...]) -> list[Path]:
    return [Path(str(files("skimage")), "data", name) for name in names]
