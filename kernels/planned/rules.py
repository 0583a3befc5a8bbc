"""The steps that each cell and operator becomes.

A rule takes the builder and the arguments, with a `View` for each tensor, or `Joined` for pictures (N, C, H, W) that
only a convolution may ever read. It gives the same, a list of them, or `NotImplemented` for what it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from mindspore import nn

from stepcell.kernels.cells import MaxPool
from stepcell.kernels.fusable import FusableKind
from stepcell.kernels.layers import ChainBuilder, is_fast, kind_of, window_of
from stepcell.kernels.layouts import Norm, Operation, Product
from stepcell.kernels.planned.packing import Packer
from stepcell.kernels.planned.steps import Builder, Joined
from stepcell.kernels.planned.views import View
from stepcell.kernels.stages import Shape, Stage, Window

Value = View | Joined
Rule = Callable[..., Any]

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def shape_of(x: Value) -> Shape:
    return tuple(x.shape[axis] for axis in _CHANNELS_FIRST) if isinstance(x, Joined) else x.shape


def plain(b: Builder, x: Any) -> View:
    """A value, or a number, as a view."""
    if isinstance(x, Joined):
        return x.view(b).transposed(_CHANNELS_FIRST)
    return x if isinstance(x, View) else View.constant(x)


def _pictures(x: Value) -> Joined:
    return x if isinstance(x, Joined) else Joined([x.transposed(_CHANNELS_LAST)])


def _rows(b: Builder, x: View) -> View:
    """(..., C) as pictures that are one pixel high. The batch stays."""
    count = x.shape[0] if len(x.shape) > 1 else 1
    return x if len(x.shape) == 4 else b.reshaped(x, (count, 1, x.size // count // x.shape[-1], x.shape[-1]))


# Cells


def _layer(cell: nn.Cell, b: Builder, x: Value) -> Any:
    chain = ChainBuilder()
    if not kind_of(cell).extend(chain, cell) or (stage := chain.stages[0]).output([shape_of(x)]) is None:
        return NotImplemented
    arrays = [tensor.asnumpy() for tensor in (*chain.weights, *chain.state)]
    if stage.product:
        return _product(b, x, stage, *arrays)
    x = plain(b, x)

    def by_channel(values: Any) -> View:
        return View.constant(values.reshape(-1, *[1] * (len(x.shape) - 2)))

    if stage.norm == Norm.FROZEN:
        gamma, beta, mean, variance = arrays
        scale = gamma / np.sqrt(variance + np.float32(stage.epsilon))
        return b.map(
            Operation.ADD, b.map(Operation.MULTIPLY, x, by_channel(scale)), by_channel(beta - mean * scale)
        )
    if stage.norm:
        return NotImplemented
    return b.map(Operation.SLOPE, x, by_channel(arrays[0]) if arrays else View.constant(stage.slope))


def _product(b: Builder, x: Value, stage: Stage, filters: Any, bias: Any = None) -> Any:
    window = stage.window
    if stage.product == Product.DENSE:
        y = b.convolve(Joined([_rows(b, plain(b, x))]), filters[:, :, None, None], Window())
    elif stage.product == Product.CONVOLUTION:
        y = b.convolve(_pictures(x), filters, window)
    elif window.dilation == (1, 1) and all(np.greater_equal(window.size, window.stride)):
        is_depthwise = filters.shape[1] != stage.channels[1]
        y = b.deconvolve(_pictures(x), filters if is_depthwise else filters.swapaxes(0, 1), window)
    else:
        return NotImplemented
    y = y if bias is None else b.map(Operation.ADD, y, View.constant(bias))
    if stage.product == Product.DENSE:
        return b.reshaped(y, (*shape_of(x)[:-1], len(filters)))
    return y.transposed(_CHANNELS_FIRST)


def _max_pool(cell: nn.Cell, b: Builder, x: Value) -> Any:
    if len(x.shape) != 4 or (window := MaxPool.window(cell)) is None:
        return NotImplemented
    return b.max_pool(_pictures(x).view(b), window).transposed(_CHANNELS_FIRST)


def _attend(cell: nn.Cell, b: Builder, queries: View, keys: View, values: View, *added: View | None) -> Any:
    if not cell.fits((cell.heads,), *(x.shape for x in (queries, keys, values, *added) if x)):
        return NotImplemented
    return b.attend([queries, keys, values], *added, heads=cell.heads, scale=cell.scale)


def _channel_norm(cell: nn.Cell, b: Builder, x: Value) -> View:
    gamma, beta = (View.constant(weight.asnumpy()) for weight in (cell.gamma, cell.beta))
    return _normalised(b, _pictures(x).view(b), gamma, beta, cell.kernel().settings[0]).transposed(
        _CHANNELS_FIRST
    )


def _normalised(b: Builder, x: View, gamma: View, beta: View, epsilon: float) -> View:
    return b.map(Operation.ADD, b.map(Operation.MULTIPLY, b.normalise(x, epsilon), gamma), beta)


def _contrast(cell: nn.Cell, b: Builder, x: Value) -> View:
    return b.moments(_pictures(x), 1, *cell.kernel().settings).transposed(_CHANNELS_FIRST)


_CELLS: dict[type, Rule] = {
    **dict.fromkeys([nn.Conv2d, nn.Conv2dTranspose, nn.Dense, nn.BatchNorm2d], _layer),
    **dict.fromkeys([nn.ReLU, nn.LeakyReLU, nn.PReLU], _layer),
    nn.MaxPool2d: _max_pool,
}
_KERNELS: dict[str, Rule] = {
    "Gelu": lambda _, b, x: b.map(Operation.GELU, plain(b, x)),
    "Attend": _attend,
    "Contrast": _contrast,
    "LayerNorm": _channel_norm,
    **dict.fromkeys(
        ["Join", "AddEnlarged", "Gate", "WeighChannels"], lambda *_: NotImplemented
    ),  # Their operators have rules.
}


def of_cell(cell: nn.Cell) -> Rule | None:
    """The rule for a cell on the fast path. With None it runs as it is, so that a kernel of its own is a call."""
    if kind_of(cell) is FusableKind:
        rule = (kernel := cell.kernel()) and _KERNELS.get(kernel.name)
    else:
        rule = _CELLS.get(type(cell)) or (is_fast(cell) and (lambda *_: NotImplemented))
    return partial(rule, cell) if rule else None


# Operators


def _elementwise(operation: Operation, b: Builder, *operands: Any) -> View:
    return b.map(operation, *(plain(b, x) for x in operands))


def _scaled(operation: Operation, b: Builder, x: Any, y: Any, alpha: float) -> Any:
    return _elementwise(operation, b, x, y) if alpha == 1 else NotImplemented


def _multiply(b: Builder, x: Any, y: Any) -> Value:
    """A gate on the channels of joined pictures waits for their reader."""
    if isinstance(x, Joined) and not x.gate and isinstance(y, View) and y.shape == (*shape_of(x)[:2], 1, 1):
        return Joined(x.parts, y.transposed(_CHANNELS_LAST))
    return _elementwise(Operation.MULTIPLY, b, x, y)


def _convolve(convolution: Any, b: Builder, x: Value, filters: Value) -> Any:
    """With constant filters. They may have been computed for this shape, so only this plan keeps them packed."""
    window = window_of(convolution)
    if (
        not isinstance(filters, View)
        or filters.buffer.array is None
        or not (filters.is_whole and filters.is_row_major)
    ):
        return NotImplemented
    if convolution.group != 1 or len(x.shape) != 4 or filters.shape[1:] != (shape_of(x)[1], *window.size):
        return NotImplemented
    own = Builder(Packer(b.packer.library), b.steps)
    return own.convolve(_pictures(x), filters.buffer.array.reshape(filters.shape), window).transposed(
        _CHANNELS_FIRST
    )


def _layer_norm(b: Builder, x: Value, gamma: View, beta: View, axis: int, _: int, epsilon: float) -> Any:
    x = plain(b, x)
    if axis not in (-1, len(x.shape) - 1) or len(gamma.shape) != 1:
        return NotImplemented
    y = _normalised(b, _rows(b, x), gamma, beta, epsilon)
    unused = View.constant(np.nan)  # the mean and the variance, which only a gradient takes
    return [b.reshaped(y, x.shape), unused, unused]


def _mean(b: Builder, x: Value, axes: Any, keep: bool, *_: Any) -> Any:
    if len(x.shape) != 4 or not isinstance(axes, tuple | list) or sorted(axis % 4 for axis in axes) != [2, 3]:
        return NotImplemented
    y = b.moments(_pictures(x)).transposed(_CHANNELS_FIRST)
    return y if keep else b.reshaped(y, y.shape[:2])


def _bilinear(b: Builder, x: Value, size: Sequence[int], corners: bool, centres: bool) -> View:
    def places(old: int, new: int) -> Any:
        scale = np.float32((old - 1) / (new - 1) if corners and new > 1 else old / new)
        half = np.float32(0.5 * centres)
        return (np.arange(new, dtype=np.float32) + half) * scale - half

    return b.resize(_pictures(x).view(b), *map(places, shape_of(x)[2:], size)).transposed(_CHANNELS_FIRST)


def _nearest(b: Builder, x: Value, size: Sequence[int], corners: bool, centres: bool) -> Any:
    source = _pictures(x).view(b)
    count, height, width, channels = source.shape
    if corners or size[0] % height or size[1] % width:
        return NotImplemented
    spread = count, height, size[0] // height, width, size[1] // width, channels
    copies = b.reshaped(source, (count, height, 1, width, 1, channels)).broadcast(spread)
    return b.reshaped(copies, (count, *size, channels)).transposed(_CHANNELS_FIRST)


def _concat(b: Builder, parts: Sequence[Value], axis: int) -> Any:
    shapes = [list(shape_of(part)) for part in parts]
    axis %= len(shapes[0])
    lengths = [shape.pop(axis) for shape in shapes]
    if any(shape != shapes[0] for shape in shapes):
        return NotImplemented
    if axis == 1 and len(shapes[0]) == 3:
        joined = [_pictures(plain(b, part) if getattr(part, "gate", None) else part) for part in parts]
        if any(view.strides[3] == 1 for own in joined for view in own.parts):
            return Joined([view for own in joined for view in own.parts])
    out, start = View.new((*shapes[0][:axis], sum(lengths), *shapes[0][axis:])), 0
    for part, length in zip(parts, lengths, strict=True):
        b.map(Operation.COPY, plain(b, part), out=out.sliced(axis, start, length))
        start += length
    return out


def _reshape(b: Builder, x: Value, shape: Any) -> Any:
    x = plain(b, x)
    known = math.prod(length for length in shape if length != -1)
    shape = [x.size // max(known, 1) if length == -1 else length for length in shape]
    return b.reshaped(x, shape) if math.prod(shape) == x.size else NotImplemented


def _slice(b: Builder, x: Value, starts: Sequence[int], sizes: Sequence[int]) -> Any:
    spans = zip(starts, sizes, strict=True)
    return index(b, x, tuple(slice(start, None if size == -1 else start + size) for start, size in spans))


def _split(b: Builder, x: Value, axis: int, count: int) -> Any:
    x = plain(b, x)
    length, rest = divmod(x.shape[axis], count)
    return NotImplemented if rest else [x.sliced(axis, part * length, length) for part in range(count)]


def index(b: Builder, x: Value, key: Any) -> Any:
    """`x[key]`, for integers, slices that go forwards, None and `...`."""
    x, parts, shape = plain(b, x), key if isinstance(key, tuple) else (key,), list[int]()
    axis, skipped = 0, len(x.shape) - sum(part is not None and part is not ... for part in parts)
    for part in parts:
        if part is None:
            shape.append(1)
        elif part is ...:
            shape, axis = [*shape, *x.shape[axis : axis + skipped]], axis + skipped
        elif type(part) is int:
            x, axis = x.sliced(axis, range(x.shape[axis])[part], 1), axis + 1
        elif isinstance(part, slice) and (span := range(x.shape[axis])[part]) and span.step > 0:
            x, shape, axis = x.sliced(axis, span.start, len(span), span.step), [*shape, len(span)], axis + 1
        else:
            return NotImplemented
    return b.reshaped(x, (*shape, *x.shape[axis:]))


_ELEMENTWISE = {
    "Add": Operation.ADD,
    "Sub": Operation.SUBTRACT,
    **dict.fromkeys(["Div", "Divs", "RealDiv"], Operation.DIVIDE),
    "Sigmoid": Operation.SIGMOID,
    "ReLU6": Operation.RELU6,
    "HSigmoid": Operation.HARD_SIGMOID,
    "HSwish": Operation.HARD_SWISH,
}
_OPERATORS: dict[str, Rule] = {
    **{name: partial(_elementwise, operation) for name, operation in _ELEMENTWISE.items()},
    **dict.fromkeys(["AddExt", "AddScalar"], partial(_scaled, Operation.ADD)),
    **dict.fromkeys(["SubExt", "SubScalar"], partial(_scaled, Operation.SUBTRACT)),
    **dict.fromkeys(["Mul", "Muls"], _multiply),
    "Neg": lambda b, x: _multiply(b, x, -1),
    "ReLU": lambda b, x: _elementwise(Operation.SLOPE, b, x, 0),
    "LayerNorm": _layer_norm,
    **dict.fromkeys(["ReduceMean", "MeanExt"], _mean),
    **dict.fromkeys(["ResizeNearestNeighbor", "ResizeNearestNeighborV2"], _nearest),
    "ResizeBilinearV2": _bilinear,
    "Concat": _concat,
    "Reshape": _reshape,
    "Transpose": lambda b, x, order: plain(b, x).transposed(order),
    "ExpandDims": lambda b, x, axis: index(b, x, (*[slice(None)] * (axis % (len(x.shape) + 1)), None)),
    "BroadcastTo": lambda b, x, shape: NotImplemented if -1 in shape else plain(b, x).broadcast(tuple(shape)),
    "Slice": _slice,
    "Split": _split,
    "StopGradient": lambda b, x: x if isinstance(x, View | Joined) else list(x),
}


def of_operator(name: str, primitive: Any) -> Rule | None:
    """`primitive` is the operator's instance, where that holds its settings."""
    return partial(_convolve, primitive) if name == "Conv2D" else _OPERATORS.get(name)
