"""The input of a detector, and how images and their boxes are laid on it."""

import math

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]
SIDE_STEP = 16


@attrs.frozen
class Canvas:
    """A detector's black input. An image is scaled to fit, keeping its aspect ratio, and goes in the top left."""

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

    def view(self, width: int, height: int) -> tuple["Canvas", tuple[int, int]]:
        """The canvas on which an image is scored or predicted, and the size that it takes there."""
        return self, self.fit(width, height)

    def scale(self, width: int, height: int) -> NDArray[np.float64]:
        """The image's pixels for each pixel of its `view`, across and down."""
        return np.divide((width, height), self.view(width, height)[1])

    def paint(
        self, image: NDArray[np.uint8], size: tuple[int, int], corner: tuple[int, int] = (0, 0)
    ) -> Floats:
        """(H, W, 3) RGB -> the network's input (3, height, width), with the image at `size` and `corner`."""
        canvas = Image.new("RGB", (self.width, self.height))
        canvas.paste(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR), corner)
        planes = np.asarray(canvas).transpose(2, 0, 1).astype(np.float32, order="C")
        return self.normalised(planes)

    def normalised(self, planes: Floats) -> Floats:
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        values = np.divide(planes, np.float32(255), order="C")
        values -= mean
        values /= std
        return values

    def picture(self, planes: Floats) -> NDArray[np.uint8]:
        """The network's input as (height, width, 3) RGB again."""
        values = planes.transpose(1, 2, 0) * self.std + self.mean
        return np.asarray((values * 255).round().clip(0, 255), np.uint8)


@attrs.frozen
class StretchedCanvas(Canvas):
    """An image fills it, whatever its shape."""

    @classmethod
    def of(cls, size: int, aspect: float, mean: tuple[float, ...], std: tuple[float, ...]) -> Canvas:
        return cls(max(round(size / max(aspect, 1)), 1), max(round(size * min(aspect, 1)), 1), mean, std)

    def fit(self, width: int, height: int, shrink: float = 1.0) -> tuple[int, int]:
        return max(round(self.width / shrink), 1), max(round(self.height / shrink), 1)


@attrs.frozen
class ZooCanvas(Canvas):
    """The model zoo's: resizing does not smooth, and an image that is too high after it is resized once more."""

    def view(self, width: int, height: int) -> tuple[Canvas, tuple[int, int]]:
        return self, self._resizings(width, height)[0][-1]

    def scale(self, width: int, height: int) -> NDArray[np.float64]:
        return np.full(2, 1 / self._resizings(width, height)[1])

    def paint(
        self, image: NDArray[np.uint8], size: tuple[int, int], corner: tuple[int, int] = (0, 0)
    ) -> Floats:
        sizes, _ = self._resizings(image.shape[1], image.shape[0])
        for step in sizes if size == sizes[-1] else [size]:
            image = cv2.resize(image, step, interpolation=cv2.INTER_LINEAR)
        return Canvas.paint(self, image, size, corner)

    def _resizings(self, width: int, height: int) -> tuple[list[tuple[int, int]], float]:
        """The image's size after each, and their joint factor."""
        sizes, total, limits = (
            [(width, height)],
            1.0,
            sorted((self.width, self.height), reverse=width >= height),
        )
        while len(sizes) == 1 or sizes[-1][0] > self.width or sizes[-1][1] > self.height:
            factor = float(np.divide(limits, sizes[-1]).min())
            across, down = (max(int(side * factor + 0.5), 1) for side in sizes[-1])
            sizes, total, limits = [*sizes, (across, down)], total * factor, [self.width, self.height]
        return sizes[1:], total


@attrs.frozen
class OwnShapeCanvas(Canvas):
    """The input of published detectors: outside training, each image is seen at its own shape.

    Its shorter side becomes `short_side`, unless the longer would pass `long_side`. Padding has the mean
    colour. With `torchvision`, resizing does not smooth, and the sides are padded to multiples of 32.
    """

    short_side: int
    long_side: int
    torchvision: bool = False

    @classmethod
    def like(cls, usual: Canvas, short_side: int, long_side: int, torchvision: bool) -> "OwnShapeCanvas":
        """The canvas for training and export: of the size that an image with the aspect ratio of `usual` takes."""
        scale, step = min(short_side / min(usual.width, usual.height), 1), 32 if torchvision else SIDE_STEP
        height, width = (step * max(round(side * scale / step), 1) for side in (usual.height, usual.width))
        return cls(height, width, usual.mean, usual.std, short_side, long_side, torchvision)

    def view(self, width: int, height: int) -> tuple[Canvas, tuple[int, int]]:
        scale = min(self.short_side / min(width, height), self.long_side / max(width, height))
        epsilon = 0 if self.torchvision else 1e-6  # torchvision lets 427 * (800 / 427) round down to 799
        across, down = (max(int(side * scale + epsilon), 1) for side in (width, height))
        step = 32 if self.torchvision else 1
        return attrs.evolve(self, width=_round_up(across, step), height=_round_up(down, step)), (across, down)

    def paint(
        self, image: NDArray[np.uint8], size: tuple[int, int], corner: tuple[int, int] = (0, 0)
    ) -> Floats:
        if self.torchvision:
            resized = cv2.resize(image.astype(np.float32), size, interpolation=cv2.INTER_LINEAR)
        else:
            resized = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR), np.float32)
        planes, (left, top) = np.zeros((3, self.height, self.width), np.float32), corner
        planes[:, top : top + size[1], left : left + size[0]] = self.normalised(resized.transpose(2, 0, 1))
        return planes


def _round_up(side: int, step: int) -> int:
    return -(-side // step) * step
