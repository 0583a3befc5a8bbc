"""Operators that pick and place elements by indices."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from mindspore import ops

from stepcell.nets.imported.operators.elementwise import equal, greater, less
from stepcell.nets.imported.values import (
    Known,
    Operand,
    Shape,
    Value,
    call,
    cast,
    reshape,
    select,
    swapped,
    window,
)

Reduction = Literal["none", "add"]
_GATHER, _SUM = ops.Gather(), ops.ReduceSum()


def _wrapped(indices: Operand, length: Any) -> Operand:
    """Negative indices count from the end."""
    length = np.asarray(length, np.int32)
    if isinstance(indices, np.ndarray):
        if ((indices < -length) | (indices >= length)).any():
            raise ValueError(f"has an index beyond {length}")
        return np.asarray(indices % length, np.int32)
    return call(ops.FloorMod(), cast(indices, np.int32), length)


def _gather(x: Operand, indices: Operand, *, out: Shape, axis: int = 0) -> Operand:
    axis, wrapped = axis % x.ndim, _wrapped(indices, x.shape[axis])
    if isinstance(wrapped, np.ndarray) and wrapped.size == 1:  # A slice has a far quicker gradient.
        sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return reshape(window(x, wrapped.item() * np.eye(x.ndim, dtype=int)[axis], sizes), out)
    return call(_GATHER, x, wrapped, axis)


def _strides(shape: Shape) -> Any:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int32)


def _element_places(x: Operand, indices: Operand, axis: int) -> Operand:
    """In the flattened `x`."""
    strides, grids = _strides(x.shape), list(np.indices(indices.shape, np.int32, sparse=True))
    grids[axis] = np.zeros_like(grids[axis], shape=[1] * x.ndim)
    others = np.asarray(sum(grid * stride for grid, stride in zip(grids, strides, strict=True)), np.int32)
    return _wrapped(indices, x.shape[axis]) * np.asarray(strides[axis]) + others


def _row_places(x: Operand, indices: Operand, skipped: int = 0) -> tuple[Operand, int]:
    """In `x` as so many rows, with all indexed axes merged."""
    lengths = x.shape[skipped : skipped + indices.shape[-1]]
    places = call(_SUM, _wrapped(indices, lengths) * _strides(lengths), (-1,))
    batches = np.arange(math.prod(x.shape[:skipped]), dtype=np.int32) * np.int32(math.prod(lengths))
    starts = batches.reshape(x.shape[:skipped] + (1,) * (indices.ndim - 1 - skipped))
    return cast(places, np.int32) + starts, batches.size * math.prod(lengths)


def _gather_elements(x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    return call(_GATHER, reshape(x, [-1]), _element_places(x, indices, axis), 0)


def _gather_nd(x: Operand, indices: Operand, *, out: Shape, batch_dims: int = 0) -> Operand:
    places, rows = _row_places(x, indices, batch_dims)
    return reshape(call(_GATHER, reshape(x, (rows, -1)), places, 0), out)


def _scattered(x: Operand, places: Operand, updates: Operand, rows: int, reduction: str) -> Operand:
    shape = (rows, math.prod(x.shape) // rows)
    count, places = math.prod(updates.shape) // shape[1], reshape(places, (-1, 1))
    placed = call(ops.ScatterNd(), places, reshape(updates, (count, shape[1])), shape)
    if reduction == "add":
        return x + reshape(placed, x.shape)
    hits = call(ops.ScatterNd(), places, np.ones((count, shape[1]), np.float32), shape)
    # Of several updates of one place, any may win. They are taken to be equal.
    placed = cast(cast(placed, np.float32) / call(ops.Maximum(), hits, 1.0), x.dtype)
    return reshape(select(greater(hits, 0.0), placed, reshape(x, shape), shape), x.shape)


def _scatter_elements(
    x: Operand, indices: Operand, updates: Operand, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    return _scattered(x, _element_places(x, indices, axis), updates, math.prod(x.shape), reduction)


def _scatter_nd(x: Operand, indices: Operand, updates: Operand, *, reduction: Reduction = "none") -> Operand:
    places, rows = _row_places(x, indices)
    return _scattered(x, places, updates, rows, reduction)


def _one_hot(indices: Operand, depth: Known, values: Known, *, out: Shape, axis: int = -1) -> Value:
    axis %= len(out)
    indices = reshape(cast(indices, np.int32), (*out[:axis], 1, *out[axis + 1 :]))
    indices = indices + cast(less(indices, 0), np.int32) * out[axis]
    classes = np.arange(out[axis], dtype=np.int32).reshape(-1, *[1] * (len(out) - axis - 1))
    return select(equal(indices, classes), values[1, ...], values[0, ...], out)


def _top(x: Operand, count: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Operand]:
    last = swapped(cast(x, np.float32), axis, -1, x.ndim)
    found = call(ops.TopK(), last if largest else -last, count.item())
    values, indices = cast(found[0] if largest else -found[0], x.dtype), cast(found[1], np.int64)
    return [swapped(part, axis, -1, x.ndim) for part in (values, indices)]


def _kept_by_nms(like: Operand, boxes: Operand, scores: Operand, threshold: Known) -> Operand:
    """1 for each of the boxes (1, M, 4), which come by falling score, that NonMaxSuppression keeps."""
    falling = np.arange(like.shape[0], 0, -1, np.float32)[:, None]
    rows = call(ops.Concat(1), (call(ops.StopGradient(), reshape(boxes, (-1, 4))), falling))
    return cast(call(ops.NMSWithMask(threshold.item()), rows)[2], like.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TopK": _top,
    "stepcell.KeptByNms": _kept_by_nms,
}
