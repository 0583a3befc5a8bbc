"""Demo data: a disc or a square on a noisy ground, with its mask."""

from pathlib import Path

import cv2
import numpy as np

from stepcell.datasets.imaging.images import Picture, write_picture
from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.files import replacing
from stepcell.runtime.samples import Split

SIDE, NAMES = 96, ("disc", "square")
_COUNTS = {"train": 64, "val": 16}


def drawn_shapes(split: Split) -> list[tuple[Path, Path, str]]:
    """Each picture's file, its mask's, and its class. They are drawn once, into the cache."""
    count = _COUNTS[split]
    folder = cache_folder("demo") / f"shapes-{count}"
    if not (folder / f"{count - 1}_mask.png").exists():
        _draw(folder, count)
    return [(folder / f"{n}.png", folder / f"{n}_mask.png", NAMES[n % 2]) for n in range(count)]


def _draw(folder: Path, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(count)
    for number in range(count):
        mask, radius = np.zeros((SIDE, SIDE, 1), np.uint8), int(rng.integers(14, 30))
        x, y = rng.integers(radius, SIDE - radius, 2).tolist()
        if number % 2:
            mask[y - radius : y + radius, x - radius : x + radius] = 255
        else:
            cv2.circle(mask, (x, y), radius, 255, cv2.FILLED)
        colours = np.where(mask > 0, rng.integers(130, 230, 3), rng.integers(20, 110, 3))
        picture = colours + rng.integers(-20, 20, (SIDE, SIDE, 3))
        for name, pixels in ((f"{number}.png", picture), (f"{number}_mask.png", mask)):
            with replacing(folder / name) as partial:
                write_picture(partial, Picture(pixels.astype(np.uint8)))
