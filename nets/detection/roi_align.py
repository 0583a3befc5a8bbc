"""RoIAlign over a feature pyramid, as one gather and one matrix product.

`ops.ROIAlign` has a wrong gradient in one of its modes, and with static shapes it must pool every box from
every level. This form equals torchvision's for boxes inside the canvas.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from stepcell.runtime.blocks import Fusable, Kernel, Shape
from stepcell.runtime.gather import take

Shapes = tuple[tuple[int, ...], ...]


class PyramidRoIAlign(Fusable):
    """Levels (N, C, H, W) and boxes (N, R, 4) -> (N * R, bins * bins * C), by row, column and channel.

    Args:
        shapes: Height and width of each level to pool from, finest first, on the usual canvas. Further
            levels are passed over.
        strides: Their strides, each twice the last.
        finest: Boxes with sides under twice this pool from the first level; each doubling moves up one.
        bins: Bins along each side.
        samples: Bilinear samples along each side of a bin.
        aligned: A cell's value lies at its centre. Otherwise it lies at its corner, and a box is at least
            one cell wide, as in the first RoIAlign.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        strides: Sequence[int],
        finest: float = 56,
        bins: int = 7,
        samples: int = 2,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.shapes, self.strides, self.aligned = tuple(map(tuple, shapes)), tuple(strides), aligned
        self.depth, self.finest, self.bins, self.samples = len(shapes), float(finest), bins, samples
        spots = (np.arange(bins * samples) + 0.5) / (bins * samples)
        self.spots = Tensor(np.repeat(spots, 2), ms.float32)  # each sample has a pixel before and after it
        self.sides = Tensor(np.tile([0, 1], bins * samples), ms.float32)
        self.columns, self.product = ops.Split(1, 4), ops.BatchMatMul()
        self.to_float(ms.float32)  # float16 is too coarse for pixels

    def construct(self, levels: tuple[Tensor, ...], boxes: Tensor) -> Tensor:
        batch, channels = levels[0].shape[:2]
        pixels, shapes = self.pixels(levels)
        indices, weights = self.taps(ops.stop_gradient(boxes).reshape(-1, 4), shapes)
        taps = 4 * self.samples * self.samples
        values = take(pixels.astype(ms.float32).transpose(0, 2, 1), indices.reshape(batch, -1)).reshape(
            -1, taps, channels
        )
        pooled = self.product(weights.reshape(-1, 1, taps), values)
        return pooled.reshape(-1, self.bins * self.bins * channels)

    def pixels(self, levels: tuple[Tensor, ...]) -> tuple[Tensor, Shapes]:
        """(N, C, the pixels of all levels), and each level's height and width."""
        used = levels[: self.depth]
        flat = tuple([ops.reshape(x, x.shape[:2] + (-1,)) for x in used])
        return ops.concat(flat, 2), tuple([x.shape[2:] for x in used])

    def taps(self, boxes: Tensor, shapes: Shapes | None = None) -> tuple[Tensor, Tensor]:
        """(M, bins, bins, taps) each bin's pixels, numbered through all levels, and their weights."""
        x1, y1, x2, y2 = self.columns(boxes)
        octave = ops.log((x2 - x1) * (y2 - y1) * self.finest**-2 + 1e-6) * (0.5 / math.log(2))
        level = ops.minimum(ops.relu(octave), self.depth - 1.0).astype(ms.int32)
        table = _table(self.shapes if shapes is None else shapes, self.strides)
        scale, height, width, start = self.columns(ops.gather(table, level.reshape(-1), 0))
        rows, row_weights = self.along(y1 * scale, y2 * scale, height)
        columns, column_weights = self.along(x1 * scale, x2 * scale, width)
        down, across = (-1, self.bins, 1, 2 * self.samples, 1), (-1, 1, self.bins, 1, 2 * self.samples)
        indices = (rows * width + start).reshape(down) + columns.reshape(across)
        weights = row_weights.reshape(down) * column_weights.reshape(across)
        return ops.stop_gradient(indices.astype(ms.int32)), ops.stop_gradient(weights)

    def along(self, low: Tensor, high: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """(M, bins * samples * 2) pixel numbers and weights along one axis."""
        last = length - 1.0
        start, side = (low - 0.5, high - low) if self.aligned else (low, ops.maximum(high - low, 1.0))
        spots = ops.minimum(ops.relu(start + side * self.spots), last)
        pixels = ops.floor(spots) + self.sides
        return ops.minimum(pixels, last), (1.0 - ops.abs(spots - pixels)) * (1 / self.samples)

    def kernel(self) -> Kernel:
        settings = self.bins, self.samples, self.finest**-2, self.aligned
        return Kernel("RoIAlign", self.output, self.fits, settings, gradients=1)

    def fused(self, run: Callable[..., Tensor], *inputs: Any) -> Tensor:
        pixels, shapes = self.pixels(inputs[0])
        return run(pixels, ops.stop_gradient(inputs[1]), _table(shapes, self.strides))

    @staticmethod
    def output(settings: Any, pixels: Shape, boxes: Shape, table: Shape) -> Shape:
        return boxes[0] * boxes[1], settings[0] ** 2 * pixels[1]

    @staticmethod
    def fits(settings: Any, *shapes: Shape) -> bool:
        return len(shapes[-1]) == 3 and shapes[-1][::2] == (shapes[0][0], 4)


@ms.constexpr(reuse_result=False)
def _table(shapes: Shapes, strides: tuple[int, ...]) -> Tensor:
    """(levels, 4) each level's scale, height and width, and the number of its first pixel."""
    heights, widths = np.array(shapes).T
    starts = np.cumsum(heights * widths) - heights * widths
    return Tensor(np.stack([1 / np.array(strides), heights, widths, starts], 1), ms.float32)
