"""Reductions, and the norms and softmaxes that are made of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import ops

from stepcell.nets.imported.operators.elementwise import absolute, equal, exp, log, sqrt
from stepcell.nets.imported.operators.products import along
from stepcell.nets.imported.values import Known, Operand, Shape, Value, call, cast, ints, reshape, take

Reduction = Callable[[Operand, Shape, bool], Value]


def _by(kind: type) -> Reduction:
    return lambda x, axes, keep: call(kind(keep_dims=keep), x, axes) if axes else x


total, mean, largest = _by(ops.ReduceSum), _by(ops.ReduceMean), _by(ops.ReduceMax)


def _log_sum_exp(x: Operand, axes: Shape, keep: bool) -> Value:
    top = call(ops.StopGradient(), largest(x, axes, True))
    return total(log(total(exp(x - top), axes, True)) + top, axes, keep)


_REDUCTIONS: dict[str, Reduction] = {
    "L1": lambda x, axes, keep: total(absolute(x), axes, keep),
    "L2": lambda x, axes, keep: sqrt(total(x * x, axes, keep)),
    "LogSum": lambda x, axes, keep: log(total(x, axes, keep)),
    "LogSumExp": _log_sum_exp,
    "Max": largest,
    "Mean": mean,
    "Min": _by(ops.ReduceMin),
    "Prod": _by(ops.ReduceProd),
    "Sum": total,
    "SumSquare": lambda x, axes, keep: total(x * x, axes, keep),
}


def _reducing(reduction: Reduction) -> Callable[..., Value]:
    def reduce(
        x: Operand, axes: Known = None, *, dtype: Any, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        every = () if noop_with_empty_axes else tuple(range(x.ndim))
        chosen = ints(axes % x.ndim) if axes is not None and axes.size else every
        y = reduction(cast(x, np.int32) if dtype.kind == "b" else x, chosen, bool(keepdims))
        return y if dtype.kind == "f" else cast(y, dtype)

    return reduce


def _finding(kind: type) -> Callable[..., Value]:
    def find(
        x: Operand, *, out: Shape, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        axis, length, x = axis % x.ndim, x.shape[axis], cast(x, np.float32)
        found = call(kind(axis), take(x, range(length)[::-1], axis) if select_last_index else x)
        return reshape(cast(length - 1 - found if select_last_index else found, np.int64), out)

    return find


def _hardmax(x: Operand, *, axis: int = -1) -> Value:
    axis %= x.ndim
    first = _finding(ops.Argmax)(x, out=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)
    return cast(equal(first, np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))), np.float32)


def _cumulative(x: Operand, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return call(ops.CumSum(bool(exclusive), bool(reverse)), x, axis.item() % x.ndim)


def _standardised(x: Operand, axes: Any, epsilon: float) -> list[Value]:
    """With the mean, and the inverse of the deviation."""
    centre = mean(x, ints(axes), True)
    centred = x - centre
    factor = call(ops.Rsqrt(), mean(centred * centred, ints(axes), True) + epsilon)
    return [centred * factor, centre, factor]


def _by_channel(values: Operand, rank: int) -> Operand:
    return reshape(values, (-1, *[1] * (rank - 2)))


def _layer_norm(
    x: Operand, scale: Operand, bias: Operand = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    y, *statistics = _standardised(x, range(x.ndim)[axis:], epsilon)
    return [y * scale if bias is None else y * scale + bias, *statistics]


def _rms_norm(x: Operand, scale: Operand, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return x * call(ops.Rsqrt(), mean(x * x, ints(range(x.ndim)[axis:]), True) + epsilon) * scale


def _group_norm(
    x: Operand, scale: Operand, bias: Operand, *, num_groups: int = 0, epsilon: float = 1e-5
) -> Value:
    y, *_ = _standardised(reshape(x, (x.shape[0], num_groups or x.shape[1], -1)), [2], epsilon)
    return reshape(y, x.shape) * _by_channel(scale, x.ndim) + _by_channel(bias, x.ndim)


def _batch_norm(x: Operand, *tensors: Operand, epsilon: float = 1e-5, momentum: float = 0.9) -> Value:
    scale, bias, centre, variance = (_by_channel(tensor, x.ndim) for tensor in tensors)
    return (x - centre) * (scale / sqrt(variance + epsilon)) + bias


def _lp_norm(x: Operand, *, axis: int = -1, p: int = 2) -> Value:
    length = _REDUCTIONS[f"L{p}"](x, (axis,), True)
    return x / (length + cast(equal(length, 0.0), np.float32))


def _local_norm(
    x: Operand, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    gaps = np.subtract.outer(*[np.arange(x.shape[1])] * 2)
    near = (-(size // 2) <= gaps) & (gaps <= (size - 1) // 2)
    return x * call(ops.Pow(), along(x * x, x.shape, 1, near * alpha / size) + bias, -beta)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": _reducing(reduction) for name, reduction in _REDUCTIONS.items()},
    "ArgMax": _finding(ops.Argmax),
    "ArgMin": _finding(ops.Argmin),
    "BatchNormalization": _batch_norm,
    "CumSum": _cumulative,
    "GlobalAveragePool": lambda x: mean(x, ints(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: largest(x, ints(range(2, x.ndim)), True),
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": lambda x, *, axis=-1: call(ops.LogSoftmax(axis), x),
    "LpNormalization": _lp_norm,
    "LRN": _local_norm,
    "MeanVarianceNormalization": lambda x, *, axes=(0, 2, 3): _standardised(x, axes, 1e-18)[0],
    "RMSNormalization": _rms_norm,
    "Softmax": lambda x, *, axis=-1: call(ops.Softmax(axis), x),
}
