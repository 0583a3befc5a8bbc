"""The parts of Faster R-CNN in which MindSpore's model zoo differs. Its boxes hold their last pixel: x2 - x1 + 1 wide.

In here they are corners as everywhere else, so x2 and y2 are 1 larger than the zoo's.
"""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor
from numpy.typing import NDArray

from stepcell.nets.detection.boxes import clip, grid_anchors
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import Anchors, Proposals

LAST_PIXEL = Tensor([0, 0, 1, 1], ms.float32)


def inclusive(boxes: Tensor, limits: Tensor) -> Tensor:
    """Boxes as the zoo has them, cut to the canvas."""
    return clip(boxes - LAST_PIXEL, limits)


class ZooAnchors(Anchors):
    """Their first and last pixels are rounded to whole ones."""

    def on(self, canvas: tuple[int, int], shapes: Sequence[tuple[int, int]]) -> list[NDArray[np.float32]]:
        last, found = LAST_PIXEL.asnumpy(), []
        for shape, stride in zip(shapes, self.strides, strict=True):
            first = (grid_anchors((1, 1), stride, self.scale * stride, self.ratios) - last).round() + last
            starts = grid_anchors(shape, stride, 0, [1.0]) - np.float32(stride / 2)
            found.append((starts[:, None] + first).reshape(-1, 4))
        return found


class ZooProposals(Proposals):
    """It measures overlaps as if a box ended before its last pixel."""

    def kernel(self) -> None:  # type: ignore[override]
        return None

    def cut(self, boxes: Tensor, limits: Tensor) -> Tensor:
        return inclusive(boxes, limits) + LAST_PIXEL

    def survivors(self, boxes: Tensor) -> Tensor:
        return super().survivors(boxes - LAST_PIXEL)


class ZooRoIAlign(PyramidRoIAlign):
    """A cell's value lies at its corner, a box may be narrower than a cell, and beyond a level there are zeros."""

    def kernel(self) -> None:  # type: ignore[override]
        return None

    def along(self, low: Tensor, high: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        pixels, weights = super().along(low + 0.5, high + 0.5, length)
        return pixels, weights * (low + (high - low) * self.spots <= length).astype(ms.float32)
