"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from mindspore import ops

from stepcell.nets.imported.values import Known, Operand, Shape, Value, call, cast, require, select

Function = Callable[..., Value]


def _of(operator: Any) -> Function:
    return lambda *inputs: call(operator, *inputs)


def _of_all(operator: Any) -> Function:
    return lambda *inputs: reduce(_of(operator), inputs)


_SAME_NAME = "Abs Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Floor Greater Less Log Mish Mul"
_SAME_NAME += " Neg Reciprocal Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh"
_STOCK = {name: getattr(ops, name)() for name in _SAME_NAME.split()}
_STOCK |= {"Acos": ops.ACos(), "Relu": ops.ReLU(), "HardSwish": ops.HSwish()}
_STOCK |= {"And": ops.LogicalAnd(), "Or": ops.LogicalOr(), "Not": ops.LogicalNot(), "Xor": ops.NotEqual()}
_STOCK |= {"GreaterOrEqual": ops.GreaterEqual(), "LessOrEqual": ops.LessEqual()}
absolute, exp, log, sqrt, relu = (_of(_STOCK[name]) for name in ("Abs", "Exp", "Log", "Sqrt", "Relu"))
equal, less, greater, _sign = (_of(_STOCK[name]) for name in ("Equal", "Less", "Greater", "Sign"))
maximum, minimum = _of_all(ops.Maximum()), _of_all(ops.Minimum())
_sum, _floor_divide, _modulo = _of_all(_STOCK["Add"]), _of(ops.FloorDiv()), _of(ops.FloorMod())


def _divide(a: Operand, b: Operand, *, dtype: Any) -> Value:
    """Integers round towards zero."""
    return a / b if dtype.kind == "f" else _floor_divide(absolute(a), absolute(b)) * _sign(a) * _sign(b)


def _mod(a: Operand, b: Operand, *, fmod: int = 0) -> Value:
    return _modulo(absolute(a), absolute(b)) * _sign(a) if fmod else _modulo(a, b)


def _power(x: Operand, exponent: Operand, *, dtype: Any) -> Value:
    if isinstance(exponent, np.ndarray) and not exponent.ndim and exponent in (2, 3):
        return x * x * x if exponent == 3 else x * x
    return cast(call(ops.Pow(), cast(x, np.float32), cast(exponent, np.float32)), dtype)


def _clip(x: Operand, low: Operand = None, high: Operand = None, *, dtype: Any) -> Operand:
    if dtype.kind == "f" and np.array_equal(low, 0) and np.array_equal(high, 6):
        return call(ops.ReLU6(), x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _hard_sigmoid(x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return call(
        ops.HSigmoid(), x if np.allclose((alpha, beta), (1 / 6, 0.5)) else x * (6 * alpha) + (6 * beta - 3)
    )


def _elu(x: Operand, *, alpha: float = 1.0) -> Value:
    return relu(x) + (exp(x - relu(x)) - 1.0) * alpha


def _selu(x: Operand, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return _elu(x, alpha=alpha) * gamma


def _gelu(x: Operand, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return call(ops.GeLU(), x)
    return x * 0.5 * (call(_STOCK["Erf"], x * 0.5**0.5) + 1.0)


def _leaky(x: Operand, slope: Operand) -> Value:
    return relu(x) - relu(-x) * slope


def _shrink(x: Operand, *, lambd: float = 0.5, bias: float = 0.0) -> Value:
    return (x - _sign(x) * bias) * cast(greater(absolute(x), lambd), np.float32)


def _is_infinite(x: Operand, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ends = np.where([detect_negative, detect_positive], [-np.inf, np.inf], np.nan).astype(np.float32)
    return call(_STOCK["Or"], equal(x, ends[0]), equal(x, ends[1]))


def _dropout(x: Operand, ratio: Known = None, training: Known = None, *, seed: int = 0) -> list[Operand]:
    require(training is None or not training or np.array_equal(ratio, 0), "random dropout")
    return [x, np.ones(x.shape, bool)]


def _where(condition: Operand, a: Operand, b: Operand, *, out: Shape) -> Value:
    return select(condition, a, b, out)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _of(operator) for name, operator in _STOCK.items()},
    "Cast": lambda x, *, to, dtype: cast(x, dtype),
    "CastLike": lambda x, _, *, dtype: cast(x, dtype),
    "Celu": lambda x, *, alpha=1.0: _elu(x / alpha) * alpha,
    "Clip": _clip,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "IsNaN": lambda x: call(ops.NotEqual(), x, x),
    "LeakyRelu": lambda x, *, alpha=0.01: _leaky(x, alpha),
    "Max": maximum,
    "Mean": lambda *inputs: _sum(*inputs) / float(len(inputs)),
    "Min": minimum,
    "Mod": _mod,
    "Pow": _power,
    "PRelu": _leaky,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sum": _sum,
    "Swish": lambda x, *, alpha=1.0: x * call(_STOCK["Sigmoid"], x * alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: x * cast(greater(x, alpha), np.float32),
    "Where": _where,
}
