"""MindSpore's operators that make, move and pick elements, in ONNX's. `arithmetic` says what a writer takes."""

from typing import Any

import numpy as np

from stepcell.runtime.export.recorded.arithmetic import Writer
from stepcell.runtime.export.recorded.graph import Value, cast, integers, op, several
from stepcell.runtime.export.recorded.sizes import shape_of

_END = np.iinfo(np.int64).max


def arange(length: Any) -> Value:
    return op("Range", 0, cast(length, np.int64), 1)


def squeeze(x: Any, axes: Any) -> Any:
    """Drops these axes, or without any, those of length 1 in this run."""
    axes = np.atleast_1d(axes).tolist() or [axis for axis, length in enumerate(x.shape) if length == 1]
    # MindSpore pools in 3D, between an Unsqueeze and a Squeeze, which cancel here.
    if isinstance(x, Value) and x.node.kind == "Unsqueeze" and list(x.node.inputs[1]) == axes:
        return x.node.inputs[0]
    return op("Squeeze", x, axes) if axes else x


def index(x: Any, key: Any) -> Any:
    """`x[key]`, for integers, slices, None, `...` and one array of integers."""
    parts = [np.array(p) if isinstance(p, list) else p for p in (key if isinstance(key, tuple) else (key,))]
    arrays = [p for p in parts if isinstance(p, Value | np.ndarray)]
    numbers = [p for p in parts if isinstance(p, int)]
    if any(isinstance(p, bool) for p in parts) or any(p.dtype == np.bool_ for p in arrays):
        return NotImplemented
    if any(p.ndim for p in arrays) and len(arrays + numbers) > 1:
        return NotImplemented
    skipped = x.ndim - sum(p is not None and p is not ... for p in parts)
    axis = 0
    for part in parts:
        if part is ...:
            axis += skipped
        elif part is None:
            x, axis = op("Unsqueeze", x, [axis]), axis + 1
        elif isinstance(part, slice):
            x, axis = _slice(x, axis, part), axis + 1
        else:
            x, axis = op("Gather", x, cast(part, np.int64), axis=axis), axis + getattr(part, "ndim", 0)
    return x


def _slice(x: Any, axis: int, part: slice) -> Any:
    if part.start is None and part.stop is None and part.step is None:
        return x
    step = 1 if part.step is None else part.step
    first, last = (0, _END) if step > 0 else (_END, -_END)
    start, stop = first if part.start is None else part.start, last if part.stop is None else part.stop
    return op("Slice", x, integers(start), integers(stop), [axis], integers(step))


def assign(x: Any, key: Any, new: Any, *, dtype: Any) -> Any:
    """`x` after `x[key] = new`: the same key picks the elements' numbers."""
    shape = op("Shape", x)
    numbers = op("Reshape", op("Range", 0, op("Size", x), 1), shape)
    if (picked := index(Value(numbers.node, shape=x.shape), key)) is NotImplemented:
        return NotImplemented
    spread = op("Expand", cast(new, dtype), op("Shape", picked))
    return op("Reshape", op("ScatterElements", *(op("Reshape", v, [-1]) for v in (x, picked, spread))), shape)


def _strided_slice(x: Any, begin: Any, end: Any, strides: Any, *masks: int) -> Any:
    if any(masks):
        return NotImplemented
    return op("Slice", x, integers(begin), integers(end), list(range(len(begin))), integers(strides))


def _slice_by_size(x: Any, begin: Any, size: Any) -> Value:
    ends = [_END if length == -1 else start + length for start, length in zip(begin, size, strict=True)]
    return op("Slice", x, integers(begin), integers(ends))


def _broadcast(x: Any, shape: Any) -> Value:
    if isinstance(shape, tuple | list):
        shape = [1 if length == -1 else length for length in shape]
    return op("Expand", x, integers(shape))


def _tile(x: Any, repeats: Any) -> Value:
    added = list(range(len(repeats) - x.ndim))
    repeats = [1] * (x.ndim - len(repeats)) + list(repeats)
    return op("Tile", op("Unsqueeze", x, added) if added else x, integers(repeats))


def _filled(shape: Any, value: Any, *, dtype: Any) -> Value:
    return op("Expand", cast(value, dtype), integers(shape))


def _linspace(start: Any, stop: Any, count: Any, *, dtype: Any) -> Value:
    start, gaps = cast(start, dtype), op("Max", op("Sub", cast(count, dtype), cast(1, dtype)), cast(1, dtype))
    step = op("Div", op("Sub", cast(stop, dtype), start), gaps)
    return op("Add", start, op("Mul", cast(arange(count), dtype), step))


def _one_hot(indices: Any, depth: Any, on: Any, off: Any, axis: int, *, dtype: Any) -> Value:
    """By comparison, since ONNX's OneHot wraps a negative index round, where MindSpore's marks no class."""
    axis %= indices.ndim + 1
    classes = op("Reshape", arange(depth), [-1] + [1] * (indices.ndim - axis))
    chosen = op("Equal", op("Unsqueeze", cast(indices, np.int64), [axis]), classes)
    return op("Where", chosen, cast(on, dtype), cast(off, dtype))


def _unstack(x: Value, *, axis: int) -> list[Value]:
    return [op("Gather", x, position, axis=axis) for position in range(x.shape[axis])]


def _pad(x: Any, pads: Any, value: Any = None, *, mode: str, paddings_contiguous: bool, dtype: Any) -> Any:
    """`pads` are pairs, from the last axis backwards."""
    count = (pads.shape[0] if isinstance(pads, Value | np.ndarray) else len(pads)) // 2
    order = np.arange(2 * count).reshape(count, 2).T.ravel() if paddings_contiguous else np.arange(2 * count)
    vector = integers(pads)
    vector = op("Gather", vector, order) if isinstance(vector, Value) else vector[order]
    value = None if value is None else cast(value, dtype)
    axes = [x.ndim - 1 - axis for axis in range(count)]
    return op("Pad", x, vector, value, axes, mode="wrap" if mode == "circular" else mode)


def _mirror(x: Value, pairs: Any, *, mode: str) -> Any:
    if mode == "REFLECT":
        return op("Pad", x, op("Reshape", op("Transpose", cast(pairs, np.int64)), [-1]), mode="reflect")
    if isinstance(pairs, Value):
        return NotImplemented
    for axis, (length, (before, after)) in enumerate(zip(shape_of(x), pairs.tolist(), strict=True)):
        if before or after:
            sources = op(
                "Mod", op("Range", -before, cast(length + after, np.int64), 1), cast(2 * length, np.int64)
            )
            x = op(
                "Gather", x, op("Min", sources, op("Sub", cast(2 * length - 1, np.int64), sources)), axis=axis
            )
    return x


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(["Reshape", "View"], lambda x, shape: op("Reshape", x, integers(shape), allowzero=0)),
    **dict.fromkeys(["StopGradient", "Identity", "Depend", "Contiguous", "Clone"], lambda x, *_: x),
    "Cast": lambda x, _, *, dtype: cast(x, dtype),
    "Flatten": lambda x: op("Flatten", x),
    "ExpandDims": lambda x, axis: op("Unsqueeze", x, [int(axis)]),
    "Squeeze": squeeze,
    "Transpose": lambda x, order: op("Transpose", x, perm=[int(axis) % x.ndim for axis in order]),
    "BroadcastTo": _broadcast,
    "Tile": _tile,
    "Concat": lambda parts, axis, *, dtype: op("Concat", *(cast(x, dtype) for x in parts), axis=int(axis)),
    "Stack": lambda parts, *, axis: op("Concat", *(op("Unsqueeze", x, [axis]) for x in parts), axis=axis),
    "Split": lambda x, axis, count: several(int(count), "Split", x, axis=int(axis), num_outputs=int(count)),
    "Unstack": _unstack,
    "Slice": _slice_by_size,
    "StridedSlice": _strided_slice,
    "ReverseV2": lambda x, axes: op(
        "Slice", x, [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)
    ),
    "Gather": lambda x, indices, axis, batch_dims: (
        NotImplemented if batch_dims else op("Gather", x, indices, axis=int(axis))
    ),
    "GatherD": lambda x, axis, indices: op("GatherElements", x, indices, axis=int(axis)),
    "GatherNd": lambda x, indices: op("GatherND", x, cast(indices, np.int64)),
    "ScatterNd": lambda indices, updates, shape, *, dtype: op(
        "ScatterND", _filled(shape, 0, dtype=dtype), cast(indices, np.int64), updates, reduction="add"
    ),
    "OneHot": _one_hot,
    "DepthToSpace": lambda x, *, block_size: op("DepthToSpace", x, blocksize=block_size),
    "PadV3": _pad,
    "Pad": lambda x, *, paddings: op(
        "Pad", x, integers([pair[side] for side in (0, 1) for pair in paddings])
    ),
    "MirrorPad": _mirror,
    "FillV2": _filled,
    "Zeros": lambda shape, _, *, dtype: _filled(shape, 0, dtype=dtype),
    "Ones": lambda shape, _, *, dtype: _filled(shape, 1, dtype=dtype),
    "NewZeros": lambda x, shape, _, *, dtype: _filled(shape, 0, dtype=dtype),
    "NewOnes": lambda x, shape, _, *, dtype: _filled(shape, 1, dtype=dtype),
    "ZerosLike": lambda x, *, dtype: op("Expand", cast(0, dtype), op("Shape", x)),
    "OnesLike": lambda x, *, dtype: op("Expand", cast(1, dtype), op("Shape", x)),
    "Range": lambda *bounds, dtype: op("Range", *(cast(bound, dtype) for bound in bounds[:3])),
    "LinSpace": _linspace,
}
