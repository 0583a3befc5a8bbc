"""Stock functions that MindSpore cannot write as ONNX, restated in operators that it can.

Each has the stock signature, and leaves the cases that it does not cover to the stock function.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from stepcell.runtime.gather import take

_stock_interpolate, _stock_grid_sample = ops.interpolate, ops.grid_sample
_matmul = ops.MatMul()


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resizing (N, C, H, W) is linear in rows and in columns: two products with constants."""
    if input.ndim != 4 or mode not in ("nearest", "bilinear", "area"):
        return _stock_interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor)
    x = input
    for axis in (1, 0):
        n, c, other, length = x.shape
        taps = _taps("corners" if align_corners else mode, axis, length, size, scale_factor)
        x = _matmul(x.reshape(-1, length), taps).reshape(n, c, other, -1).transpose(0, 1, 3, 2)
    return x


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Each point of `grid` (N, h, w, 2) is a weighted sum of four gathered pixels of (N, C, H, W)."""
    if input.ndim != 4 or mode != "bilinear" or padding_mode == "reflection":
        return _stock_grid_sample(input, grid, mode, padding_mode, align_corners)
    n, c, height, width = input.shape
    pixels, points = input.transpose(0, 2, 3, 1).reshape(n, -1, c), grid.reshape(n, -1, 2)
    columns = _neighbours(points[:, :, :1], width, padding_mode, align_corners)
    total = 0.0
    for row, row_weight in _neighbours(points[:, :, 1:], height, padding_mode, align_corners):
        for column, column_weight in columns:
            values = take(pixels, (row * width + column).astype(ms.int32).reshape(n, -1))
            total = total + values * (row_weight * column_weight)
    return ops.reshape(total, (n, grid.shape[1], grid.shape[2], c)).transpose(0, 3, 1, 2)


def _neighbours(
    points: Tensor, length: int, padding: str, corners: bool | None
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the pixel before each point and the one after it, each with its weight."""
    last = length - 1.0
    spots = points * (last / 2 if corners else length / 2) + last / 2
    if padding == "border":
        spots = ops.minimum(ops.relu(spots), last)
    found = []
    for side in (0.0, 1.0):
        pixel = ops.floor(spots) + side
        inside = ops.minimum(ops.relu(pixel), last)
        found.append((inside, ops.relu(1.0 - ops.abs(spots - pixel) - ops.abs(pixel - inside))))
    return found


@ms.constexpr
def _taps(mode: str, axis: int, length: int, size: Any, factor: Any) -> Tensor:
    """The (length, size) matrix of each input element's share in each output element."""
    size, factor = (given[axis] if isinstance(given, tuple | list) else given for given in (size, factor))
    size = size if size and size > 0 else int(length * (factor or 1))
    source, target = np.arange(length)[:, None], np.arange(size)
    if mode == "area":
        taps = (source >= target * length // size) & (source * size < (target + 1) * length)
    elif mode == "nearest":
        taps = source == target * length // size
    else:
        centres = (
            np.linspace(0, length - 1, size) if mode == "corners" else (target + 0.5) * length / size - 0.5
        )
        taps = np.maximum(1 - np.abs(source - centres.clip(0, length - 1)), 0)
    return Tensor((taps / taps.sum(0)).astype(np.float32))
