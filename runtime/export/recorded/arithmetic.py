"""MindSpore's elementwise operators, reductions and products, in ONNX's.

A writer takes the operator's arguments, with a `Value` or an array for each tensor. Its keyword-only parameters
are the primitive's attributes of those names, but `dtype` and `shape` are those of the first output.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stepcell.runtime.export.recorded.graph import Value, cast, integers, op, several
from stepcell.runtime.export.recorded.sizes import floor_divide, modulo, shape_of

Writer = Callable[..., Any]


def _elementwise(kind: str, **attributes: Any) -> Writer:
    return lambda *inputs, dtype: op(kind, *(cast(x, dtype) for x in inputs), **attributes)


def _scaled(kind: str) -> Writer:
    def write(a: Any, b: Any, alpha: float, *, dtype: Any) -> Value:
        b = cast(b, dtype) if alpha == 1 else op("Mul", cast(b, dtype), cast(alpha, dtype))
        return op(kind, cast(a, dtype), b)

    return write


def _multiply(a: Any, b: Any, *, dtype: Any) -> Value:
    return op("And" if dtype == np.bool_ else "Mul", cast(a, dtype), cast(b, dtype))


def _compare(kind: str) -> Writer:
    def write(a: Any, b: Any) -> Value:
        dtype = np.result_type(*(getattr(x, "dtype", type(x)) for x in (a, b)))
        floats = [x.dtype for x in (a, b) if isinstance(x, Value) and x.dtype.kind == "f"]
        return op(kind, *(cast(x, np.result_type(*floats) if floats else dtype) for x in (a, b)))

    return write


def _bitwise(kind: str) -> Writer:
    return lambda a, b, *, dtype: op(
        kind if dtype == np.bool_ else f"Bitwise{kind}", cast(a, dtype), cast(b, dtype)
    )


def _clamp(x: Any, low: Any, high: Any, *, dtype: Any) -> Any:
    x = cast(x, dtype) if low is None else op("Max", cast(x, dtype), cast(low, dtype))
    return x if high is None else op("Min", x, cast(high, dtype))


def _select(condition: Any, a: Any, b: Any, *, dtype: Any) -> Value:
    inner = np.uint8 if dtype == np.bool_ else dtype  # onnxruntime has no Where for booleans
    return op("Where", condition, cast(a, inner), cast(b, inner))


def _atan2(y: Any, x: Any, *, dtype: Any) -> Value:
    y, x, zero = cast(y, dtype), cast(x, dtype), cast(0, dtype)
    angle = op("Where", op("Equal", y, zero), zero, op("Atan", op("Div", y, op("Abs", x))))
    half_turn = op("Where", op("Less", y, zero), cast(-np.pi, dtype), cast(np.pi, dtype))
    return op("Where", op("Less", x, zero), op("Sub", half_turn, angle), angle)


def _reduce(kind: str, inner: Any = None) -> Writer:
    def write(x: Any, axes: Any = None, keep: bool = False, *_: Any, dtype: Any) -> Value:
        axes = None if axes is None or axes in ((), []) else integers(axes)
        return op(kind, cast(x, inner or dtype), axes, keepdims=int(keep))

    return write


def _std_and_mean(x: Value, axes: Any, unbiased: bool, keep: bool, *, dtype: Any) -> list[Value]:
    axes = np.atleast_1d(axes).tolist() or list(range(x.ndim))
    count = functools.reduce(lambda a, b: a * b, [shape_of(x)[axis] for axis in axes]) - int(unbiased)
    centred = op("Sub", x, op("ReduceMean", x, axes))
    squares = op("ReduceSumSquare", centred, axes, keepdims=int(keep))
    return [op("Sqrt", op("Div", squares, cast(count, dtype))), op("ReduceMean", x, axes, keepdims=int(keep))]


def _extreme(kind: str, order: int) -> Writer:
    """A maximum or minimum along an axis: its index and its value, or with `order` -1 the reverse."""
    return lambda x, axis, keep: [
        op(f"Arg{kind}", x, axis=int(axis), keepdims=int(keep)),
        op(f"Reduce{kind}", x, integers(axis), keepdims=int(keep)),
    ][::order]


def _transposed(x: Any, transpose: bool) -> Any:
    if not transpose:
        return x
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return op("Transpose", x, perm=order) if isinstance(x, Value) else x.transpose(order)


def _product(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return op("MatMul", _transposed(a, transpose_a), _transposed(b, transpose_b))


def _dense(x: Any, weight: Any, bias: Any) -> Value:
    y = _product(x, weight, transpose_b=weight.ndim > 1)
    return y if bias is None else op("Add", y, bias)


def _sort(x: Value, *, axis: int, descending: bool) -> list[Value]:
    return several(2, "TopK", x, integers(shape_of(x)[axis]), axis=axis, largest=int(descending))


def _nms(rows: Value, *, iou_threshold: float) -> list[Value]:
    """(M, 5) boxes with their scores -> those by falling score, their numbers, and which are kept."""
    count = shape_of(rows)[0]
    scores, order = several(2, "TopK", op("Gather", rows, 4, axis=1), integers(count))
    ranked = op("Gather", rows, order)
    boxes = op("Unsqueeze", op("Slice", ranked, [0], [4], [1]), [0])
    scores = op("Unsqueeze", scores, [0, 1])
    chosen = op("NonMaxSuppression", boxes, scores, integers(count), cast([iou_threshold], np.float32))
    kept = op("Gather", chosen, 2, axis=1)
    mask = op(
        "ScatterElements", op("Expand", [0], integers(count)), kept, op("Expand", [1], op("Shape", kept))
    )
    return [ranked, op("Range", 0, cast(count, np.int64), 1), mask]


_SAME_NAME = "Abs Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Mish Neg Pow Reciprocal"
_SAME_NAME += " Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh"
_RENAMED = {
    "ACos": "Acos",
    "Divs": "Div",
    "RealDiv": "Div",
    "HSwish": "HardSwish",
    "ReLU": "Relu",
    "SeLU": "Selu",
}
_RENAMED |= {"Maximum": "Max", "Minimum": "Min", "PowTensorScalar": "Pow", "PowScalarTensor": "Pow"}
_RENAMED |= {"LogicalAnd": "And", "LogicalOr": "Or", "LogicalXor": "Xor", "LogicalNot": "Not"}
_RENAMED |= {name: name for name in _SAME_NAME.split()}
_COMPARED = {"Equal": "Equal", "EqScalar": "Equal", "Greater": "Greater", "Less": "Less"}
_COMPARED |= {"GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual"}
_REDUCED = {"MeanExt": "Mean", "SumExt": "Sum", "ProdExt": "Prod", "Max": "Max", "Min": "Min"}
_REDUCED |= {f"Reduce{name}": name for name in ("Mean", "Sum", "Prod", "Max", "Min")}

WRITERS: dict[str, Writer] = {
    **{name: _elementwise(kind) for name, kind in _RENAMED.items()},
    **{name: _compare(kind) for name, kind in _COMPARED.items()},
    **{name: _reduce(f"Reduce{kind}") for name, kind in _REDUCED.items()},
    **{f"Bitwise{kind}": _bitwise(kind) for kind in ("And", "Or", "Xor")},
    **dict.fromkeys(["AddExt", "AddScalar"], _scaled("Add")),
    **dict.fromkeys(["SubExt", "SubScalar"], _scaled("Sub")),
    **dict.fromkeys(["Mul", "Muls"], _multiply),
    **dict.fromkeys(["ClampScalar", "ClampTensor"], _clamp),
    **dict.fromkeys(["MatMul", "MatMulExt", "BatchMatMul", "BatchMatMulExt"], _product),
    **dict.fromkeys(["ReduceAny", "AnyExt", "Any"], _reduce("ReduceMax", np.int32)),
    "ReduceAll": _reduce("ReduceMin", np.int32),
    "ReduceStd": _std_and_mean,
    "AddN": lambda parts: op("Sum", *parts),
    "FloorDiv": lambda a, b, *, dtype: floor_divide(cast(a, dtype), cast(b, dtype), dtype),
    "FloorMod": lambda a, b, *, dtype: modulo(cast(a, dtype), cast(b, dtype), dtype),
    "NotEqual": lambda a, b: op("Not", _compare("Equal")(a, b)),
    "Round": lambda x, decimals: NotImplemented if decimals else op("Round", x),
    "Rsqrt": lambda x: op("Reciprocal", op("Sqrt", x)),
    "Square": lambda x: op("Mul", x, x),
    "Atan2": _atan2,
    "Select": _select,
    "MaskedFill": lambda x, mask, value, *, dtype: _select(mask, value, x, dtype=dtype),
    "Elu": lambda x, alpha: op("Elu", x, alpha=alpha),
    "GeLU": _elementwise("Gelu", approximate="tanh"),
    "HSigmoid": _elementwise("HardSigmoid", alpha=1 / 6, beta=0.5),
    "ReLU6": lambda x, *, dtype: op("Clip", x, cast(0, dtype), cast(6, dtype)),
    "SiLU": lambda x: op("Mul", x, op("Sigmoid", x)),
    "Softmax": lambda x, axes: op("Softmax", x, axis=axes[0]) if len(axes) == 1 else NotImplemented,
    "LogSoftmax": lambda x, axis: op("LogSoftmax", x, axis=axis),
    "CumSum": lambda x, axis, exclusive, reverse: op(
        "CumSum", x, cast(axis, np.int64), exclusive=int(exclusive), reverse=int(reverse)
    ),
    "Argmax": lambda x, axis, _: op("ArgMax", x, axis=axis, keepdims=0),
    "Argmin": lambda x, axis, _: op("ArgMin", x, axis=axis, keepdims=0),
    "ArgMaxWithValue": _extreme("Max", 1),
    "ArgMinWithValue": _extreme("Min", 1),
    "MaxDim": _extreme("Max", -1),
    "MinDim": _extreme("Min", -1),
    "TopK": lambda x, count: several(2, "TopK", x, integers(count)),
    "Sort": _sort,
    "Dense": _dense,
    "NMSWithMask": _nms,
}
