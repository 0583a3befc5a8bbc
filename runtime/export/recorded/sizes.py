"""Numbers that remember how they follow from a tensor's shape.

They are real `int`s and `float`s, so any code takes them. Whatever reads the bare number, as `range`, `int` and
NumPy do, fixes it in the file; the export's proof at other shapes finds that.
"""

import math
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from stepcell.runtime.export.recorded.graph import Value, cast, op

thresholds: ContextVar[list[tuple[str, float]]] = ContextVar("thresholds")
"""Each place where the network's own code has compared a size with a limit, with that size."""


class Symbolic:
    """A number with the ONNX expression that computes it."""

    symbol: Value


class SymbolicInt(Symbolic, int):
    def __deepcopy__(self, memo: Any) -> "SymbolicInt":
        return self


class SymbolicFloat(Symbolic, float):
    def __floor__(self) -> Any:
        return symbolic(math.floor(float(self)), cast(op("Floor", self.symbol), np.int64))

    def __ceil__(self) -> Any:
        return symbolic(math.ceil(float(self)), cast(op("Ceil", self.symbol), np.int64))


def symbolic(number: float, symbol: Value) -> Any:
    """`number` with its expression: an int64 scalar for an int, and a float64 one for a float."""
    made = SymbolicInt(number) if isinstance(number, int) else SymbolicFloat(number)
    made.symbol = attrs.evolve(symbol, dtype=np.dtype(type(number)), shape=())
    return made


def shape_of(x: Any) -> tuple[Any, ...]:
    """A value's shape in `SymbolicInt`s; an array's as it is."""
    if not isinstance(x, Value):
        return x.shape
    shape = op("Shape", x)
    return tuple(symbolic(length, op("Gather", shape, axis)) for axis, length in enumerate(x.shape))


def floor_divide(a: Any, b: Any, dtype: Any) -> Value:
    """Python's `a // b`. ONNX's own division of integers rounds towards zero."""
    if np.dtype(dtype).kind == "f":
        return op("Floor", op("Div", a, b))
    return op("Div", op("Sub", a, op("Mod", a, b)), b)


def modulo(a: Any, b: Any, dtype: Any) -> Value:
    if np.dtype(dtype).kind == "f":
        return op("Sub", a, op("Mul", floor_divide(a, b, dtype), b))
    return op("Mod", a, b)


def _plain(number: Any) -> float:
    return int(number) if isinstance(number, int) else float(number)


def _arithmetic(name: str, write: str | Callable[..., Value], reflected: bool) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        number = getattr(operator, name)(*map(_plain, pair))
        dtype = np.dtype(type(number))
        a, b = (cast(x, dtype) for x in pair)
        return symbolic(number, op(write, a, b) if isinstance(write, str) else write(a, b, dtype))

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        caller = sys._getframe(1)
        # Limits up to 2 only ask whether there is anything at all. MindSpore's own comparisons check arguments.
        own = not caller.f_globals.get("__name__", "").startswith(("mindspore.", __package__))
        if own and not isinstance(other, Symbolic) and other > 2:
            thresholds.get([]).append((f"{caller.f_code.co_filename}, line {caller.f_lineno}", _plain(self)))
        return getattr(operator, name)(_plain(self), _plain(other))

    return method


_WRITERS: dict[str, str | Callable[..., Value]] = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "pow": "Pow",
    "floordiv": floor_divide,
    "mod": modulo,
}
for _name, _write in _WRITERS.items():
    setattr(Symbolic, f"__{_name}__", _arithmetic(_name, _write, False))
    setattr(Symbolic, f"__r{_name}__", _arithmetic(_name, _write, True))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Symbolic, f"__{_name}__", _comparison(_name))
setattr(Symbolic, "__neg__", lambda self: 0 - self)  # noqa: B010
