"""Operators that move elements by a fixed rule."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import ops

from stepcell.nets.imported.values import (
    Known,
    Operand,
    Shape,
    broadcast,
    call,
    concat,
    ints,
    reshape,
    select,
    take,
    transpose,
    window,
)


def _reshape(x: Operand, shape: Known = None, *, out: Shape, allowzero: int = 0) -> Operand:
    if math.prod(x.shape) != math.prod(out):
        raise ValueError(f"cannot turn {x.shape} into {out}")
    return reshape(x, out)


def _flatten(x: Operand, *, out: Shape, axis: int = 1) -> Operand:
    return call(ops.Flatten(), x) if axis == 1 else reshape(x, out)


def _expand(x: Operand, shape: Known, *, out: Shape) -> Operand:
    return broadcast(x, out)


def _tile(x: Operand, repeats: Known) -> Operand:
    return call(ops.Tile(), x, ints(repeats))


def _concat(*parts: Operand, axis: int) -> Operand:
    return concat([part for part in parts if part.shape[axis]], axis)


def _split(x: Operand, sizes: Known = None, *, outs: list[Shape], axis: int = 0, num_outputs: int = 0) -> Any:
    if len(set(outs)) == 1 and len(outs) > 1:
        parts = call(ops.Split(axis % x.ndim, len(outs)), x)
        return [parts[index] for index in range(len(outs))]
    starts = np.cumsum([0, *(shape[axis] for shape in outs[:-1])])
    unit = np.eye(x.ndim, dtype=int)[axis]
    return [window(x, start * unit, shape) for start, shape in zip(starts, outs, strict=True)]


def _slice(x: Operand, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Operand:
    spans = [range(length) for length in x.shape]
    for place, axis in enumerate(range(len(starts)) if axes is None else ints(axes)):
        step = 1 if steps is None else int(steps[place])
        spans[axis] = spans[axis][max(int(starts[place]), -x.shape[axis]) : int(ends[place]) : step]
    # The stock strided slice has no gradient outside a compiled graph.
    plain = [span if span.step == 1 else range(length) for span, length in zip(spans, x.shape, strict=True)]
    x = window(x, [span.start for span in plain], [len(span) for span in plain])
    for axis, span in enumerate(spans):
        x = x if span.step == 1 else take(x, span, axis)
    return x


def padded(x: Operand, pairs: Any, value: Any = 0, mode: str = "constant") -> Operand:
    """`pairs` (rank, 2) may be negative. `ops.pad` gives wrong gradients from its second call on."""
    pairs, dtype = np.asarray(pairs, int), x.dtype or np.float32
    if mode == "constant" and min(x.shape + pairs.clip(None, 0).sum(1)) <= 0:
        return broadcast(
            np.asarray(value, dtype) if np.isscalar(value) else value, ints(x.shape + pairs.sum(1))
        )
    x = window(x, (-pairs[:, 0]).clip(0), x.shape + pairs.clip(None, 0).sum(1))
    shape, pairs = list(x.shape), pairs.clip(0)
    if mode == "constant" and np.array_equal(value, 0) and pairs.any():
        return call(ops.Pad(tuple(map(ints, pairs))), x)
    for axis in np.flatnonzero(pairs.any(1)).tolist():
        if mode == "constant":
            filling = np.asarray(value, dtype) if np.isscalar(value) else value
            ends = [
                broadcast(filling, (*shape[:axis], int(n), *shape[axis + 1 :])) if n else None
                for n in pairs[axis]
            ]
            x = concat([part for part in (ends[0], x, ends[1]) if part is not None], axis)
        else:
            x = take(x, np.pad(np.arange(shape[axis]), pairs[axis], mode), axis)  # type: ignore[call-overload]
        shape[axis] += int(pairs[axis].sum())
    return x


def _pad(
    x: Operand, pads: Known, value: Operand = None, axes: Known = None, *, mode: str = "constant"
) -> Operand:
    pairs = np.zeros((x.ndim, 2), int)
    pairs[np.s_[:] if axes is None else axes] = pads.reshape(2, -1).T
    value = value.reshape(()) if isinstance(value, np.ndarray) else value
    return padded(x, pairs, 0 if value is None else value, mode)


def _depth_to_space(x: Operand, *, out: Shape, blocksize: int, mode: str = "DCR") -> Operand:
    count, _, height, width = x.shape
    split, order = (out[1], blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    if mode == "DCR":
        split, order = split[::-1], (0, 3, 4, 1, 5, 2)
    return reshape(transpose(reshape(x, (count, *split, height, width)), order), out)


def _space_to_depth(x: Operand, *, out: Shape, blocksize: int, mode: str = "DCR") -> Operand:
    x = reshape(x, (*x.shape[:2], out[2], blocksize, out[3], blocksize))
    return reshape(transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)), out)


def _triangle(x: Operand, diagonal: Known = 0, *, upper: int = 1) -> Operand:
    kept = (np.triu if upper else np.tril)(np.ones(x.shape[-2:], bool), int(diagonal))
    return select(kept, x, np.zeros((), x.dtype), x.shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _reshape),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Tile": _tile,
    "Transpose": lambda x, *, perm=None: transpose(x, range(x.ndim)[::-1] if perm is None else perm),
    "Trilu": _triangle,
}
