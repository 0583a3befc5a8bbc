"""What an operator's function works with: tensors that are yet to be computed, as calls of MindSpore's operators."""

import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import ops

Shape = tuple[int, ...]
Known = Annotated[Any, "known"]
"""An input that must follow from constants and sizes, and so comes as an array: a shape, axes, a count."""

_order = itertools.count()
_ADD, _SUB, _MUL, _DIV, _NEG = ops.Add(), ops.Sub(), ops.Mul(), ops.RealDiv(), ops.Neg()
_RESHAPE, _TRANSPOSE, _GATHER, _SLICE, _CAST = (
    ops.Reshape(),
    ops.Transpose(),
    ops.Gather(),
    ops.Slice(),
    ops.Cast(),
)
_SELECT = ops.Select()


class Unsupported(ValueError):
    """What a graph asks for and cannot have."""


@attrs.frozen(eq=False)
class Call:
    """Of an operator or a cell. Without a `function`, it stands for its one argument: a parameter, or an input."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    order: int = attrs.field(factory=lambda: next(_order))


def _infix(operator: Any, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: call(operator, *((other, self) if reflected else (self, other)))


@attrs.frozen(eq=False)
class Value:
    """The result of a call, or one of its results. Only the graph's own tensors have their shape and type."""

    call: Call
    index: int | None = None
    shape: Any = None
    dtype: Any = None

    __array_ufunc__ = None  # An array on the left leaves the arithmetic to this class.
    __add__, __sub__, __mul__, __truediv__ = _infix(_ADD), _infix(_SUB), _infix(_MUL), _infix(_DIV)
    __radd__, __rsub__ = _infix(_ADD, True), _infix(_SUB, True)
    __rmul__, __rtruediv__ = _infix(_MUL, True), _infix(_DIV, True)

    def __neg__(self) -> "Value":
        return call(_NEG, self)

    def __getitem__(self, index: int) -> "Value":
        return Value(self.call, index)

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand = Any
"""A `Value`, or an array where the graph has a constant."""


def call(function: Callable[..., Any], *arguments: Any) -> Value:
    """Arrays among the arguments become constant tensors."""
    return Value(Call(function, arguments))


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Unsupported(f"{what} is not supported")


def ints(numbers: Any) -> Shape:
    return tuple(map(int, np.ravel(numbers)))


def reshape(x: Operand, shape: Sequence[int]) -> Operand:
    shape = ints(shape)
    return x if x.shape == shape else attrs.evolve(call(_RESHAPE, x, shape), shape=shape)


def transpose(x: Operand, order: Sequence[int]) -> Operand:
    order = ints(order)
    shape = x.shape and tuple(x.shape[axis] for axis in order)
    return x if order == tuple(sorted(order)) else attrs.evolve(call(_TRANSPOSE, x, order), shape=shape)


def swapped(x: Operand, first: int, second: int, rank: int) -> Operand:
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def broadcast(x: Operand, shape: Shape) -> Operand:
    return x if x.shape == shape else call(ops.BroadcastTo(ints(shape)), x)


def cast(x: Operand, dtype: Any) -> Operand:
    dtype = narrowed(dtype)
    if x.dtype is not None and narrowed(x.dtype) == dtype:
        return x
    return attrs.evolve(call(_CAST, x, ms.Tensor(np.zeros((), dtype)).dtype), shape=x.shape, dtype=dtype)


def narrowed(dtype: Any) -> Any:
    """Cards compute in float32."""
    return np.dtype(np.float32 if np.dtype(dtype).kind == "f" else dtype)


def take(x: Operand, indices: Any, axis: int) -> Value:
    """By constant indices."""
    return call(_GATHER, x, np.asarray(indices, np.int32), axis)


def window(x: Operand, starts: Sequence[int], sizes: Sequence[int]) -> Operand:
    return (
        x
        if x.shape == ints(sizes)
        else attrs.evolve(call(_SLICE, x, ints(starts), ints(sizes)), shape=ints(sizes))
    )


def select(condition: Operand, chosen: Operand, other: Operand, shape: Shape) -> Value:
    """The result of a call must have that shape already."""
    operands = condition, chosen, other
    return call(_SELECT, *(x if x.shape is None else broadcast(x, shape) for x in operands))


def concat(parts: Sequence[Operand], axis: int) -> Operand:
    return parts[0] if len(parts) == 1 else call(ops.Concat(axis), tuple(parts))
