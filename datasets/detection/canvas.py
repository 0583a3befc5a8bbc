"""The fixed-size input of a detector, and how images and their boxes are laid on it."""

import math

import attrs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]
SIDE_STEP = 16


@attrs.frozen
class Canvas:
    """A black image. An image is scaled to fit it, keeping its shape, and goes in the top left corner."""

    height: int
    width: int
    mean: tuple[float, ...]  # of RGB from 0 to 1
    std: tuple[float, ...]

    @classmethod
    def of(cls, size: int, aspect: float, mean: tuple[float, ...], std: tuple[float, ...]) -> "Canvas":
        """The canvas whose longer side is `size`, and whose width is about `aspect` times its height."""
        sides = (size / max(aspect, 1), size * min(aspect, 1))
        height, width = (SIDE_STEP * max(math.ceil(side / SIDE_STEP - 0.01), 2) for side in sides)
        return cls(height, width, mean, std)

    def fit(self, width: int, height: int, shrink: float = 1.0) -> tuple[int, int]:
        """The (width, height) that an image takes on the canvas."""
        scale = min(self.width / width, self.height / height) / shrink
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def paint(
        self, image: NDArray[np.uint8], size: tuple[int, int], corner: tuple[int, int] = (0, 0)
    ) -> Floats:
        """(H, W, 3) RGB -> the network's input (3, height, width), with the image at `size` and `corner`."""
        canvas = Image.new("RGB", (self.width, self.height))
        canvas.paste(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR), corner)
        planes = np.asarray(canvas).transpose(2, 0, 1).astype(np.float32, order="C")
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        return np.asarray((planes / 255 - mean) / std)

    def picture(self, planes: Floats) -> NDArray[np.uint8]:
        """The network's input as (height, width, 3) RGB again."""
        values = planes.transpose(1, 2, 0) * self.std + self.mean
        return np.asarray((values * 255).round().clip(0, 255), np.uint8)
