"""Box geometry in the graph. Boxes are x1, y1, x2, y2 in pixels, and a box's width is x2 - x1.

All but `overlaps` keep to operators that ONNX can export.
"""

import math
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from numpy.typing import NDArray

MAX_LOG_GROWTH = math.log(1000 / 16)  # keeps exp() finite while the network is young

_INCLUSIVE = Tensor([0, 0, 1, 1], ms.float32)


def grid_anchors(
    shape: tuple[int, int], stride: int, size: float, ratios: Sequence[float]
) -> NDArray[np.float32]:
    """(rows * columns * ratios, 4) boxes of area size², centred on the cells. Ratios are height / width."""
    rows, columns = np.indices(shape)
    centres = (np.stack([columns, rows], -1).reshape(-1, 1, 2) + 0.5) * stride
    half = size / 2 * np.array(ratios)[:, None] ** np.array([-0.5, 0.5])
    return np.concatenate([centres - half, centres + half], -1).reshape(-1, 4).astype(np.float32)


def torchvision_anchors(
    shape: tuple[int, int], canvas: tuple[int, int], size: float, ratios: Sequence[float]
) -> NDArray[np.float32]:
    """The same as torchvision lays them: whole pixels, around the cells' corners, with a rounded-down stride."""
    rows, columns = np.indices(shape)
    starts = np.stack([columns * (canvas[1] // shape[1]), rows * (canvas[0] // shape[0])] * 2, -1)
    base = (grid_anchors((1, 1), 0, size, ratios)).round()
    return np.asarray((starts.reshape(-1, 1, 4) + base).reshape(-1, 4), np.float32)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    first, second = ops.Split(x.ndim - 1, 2)(x)  # a negative axis cannot be exported
    return first, second


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4) -> (..., 2), (..., 2)."""
    low, high = _halves(boxes)
    return (low + high) * 0.5, high - low


def corners(boxes: Tensor) -> Tensor:
    """(..., 4) centres and sizes -> corners."""
    centre, size = _halves(boxes)
    return ops.concat((centre - size * 0.5, centre + size * 0.5), boxes.ndim - 1)


def encode(boxes: Tensor, references: Tensor) -> Tensor:
    """(..., 4) the shifts, in units of the references' sizes, and log growths that turn them into `boxes`."""
    centre, size = centre_and_size(boxes)
    origin, unit = centre_and_size(references)
    # Empty slots hold boxes of no size. Their targets are masked, but a NaN would pass through the mask.
    size, unit = ops.maximum(size, 1e-2), ops.maximum(unit, 1e-2)
    return ops.concat(((centre - origin) / unit, ops.log(size / unit)), -1)


def decode(deltas: Tensor, references: Tensor) -> Tensor:
    """The inverse of `encode`."""
    shift, growth = _halves(deltas)
    origin, unit = centre_and_size(references)
    centre, half = origin + shift * unit, ops.exp(ops.minimum(growth, MAX_LOG_GROWTH)) * unit * 0.5
    return ops.concat((centre - half, centre + half), -1)


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Boxes cut to a canvas, where `limits` is its width, height, width, height."""
    return ops.minimum(ops.relu(boxes), limits)


def overlaps(rows: Tensor, columns: Tensor, of_row: bool = False) -> Tensor:
    """(N, A, 4), (N, B, 4) -> (N, A, B) intersection over union, or over the row's area."""
    if _has_exact_iou():  # it adds 1 to each side, and takes no batch
        rows, columns, kernel = rows - _INCLUSIVE, columns - _INCLUSIVE, ops.IOU("iof" if of_row else "iou")
        tables: tuple[Tensor, ...] = ()
        for i in range(rows.shape[0]):
            tables += (kernel(columns[i], rows[i]),)
        return ops.stack(tables)
    left, top, right, bottom = ops.Split(2, 4)(rows)
    x1, y1, x2, y2 = ops.Split(1, 4)(columns.transpose(0, 2, 1))
    across, down = (
        ops.minimum(right, x2) - ops.maximum(left, x1),
        ops.minimum(bottom, y2) - ops.maximum(top, y1),
    )
    shared, area = ops.relu(across) * ops.relu(down), (right - left) * (bottom - top)
    return shared / ((area if of_row else area + (x2 - x1) * (y2 - y1) - shared) + 1e-10)


@ms.constexpr(reuse_result=False)
def _has_exact_iou() -> bool:
    """`ops.IOU` is 24 times as quick as broadcasting on a CPU. It is deprecated, and float16 on Ascend."""
    return ms.get_context("device_target") == "CPU" and hasattr(ops, "IOU")
