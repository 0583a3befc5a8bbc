"""The C++ kernels as differentiable MindSpore operators.

Tensors are float32, and a kernel's settings travel as one more. MindSpore caches the output shapes of an operator
by its attributes, so each gets a number of its own.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from stepcell.kernels.build import build_library, prove
from stepcell.kernels.layouts import Norm
from stepcell.kernels.stages import Chain, Shape

Function = Callable[..., Any]

NO_SECOND_DERIVATIVES = "The fast kernels have no second derivatives: turn them off."
_FLOATS = ms.dtype.TensorType(ms.float32)
_NONE = type(ms.dtype.type_none)
_numbers = itertools.count()


@functools.lru_cache(maxsize=1024)
def floats(*values: float) -> Tensor:
    """A constant vector of these values."""
    return Tensor([float(value) for value in values], ms.float32)


@functools.cache
def filled(count: int, value: float) -> Tensor:
    return Tensor([value] * count, ms.float32)


class Operator(ops.Custom):
    """A kernel as an operator. One that computes a gradient has no `bprop`, and says so when asked for it."""

    def get_bprop(self) -> Function:
        if self.bprop is None:
            raise ValueError(NO_SECOND_DERIVATIVES)
        return self.bprop


class ShapeGuard(ops.PrimitiveWithInfer):
    """Tells whether a kernel can take some tensors: `check(*shapes)` if all are float32 of known shapes, or False.

    The compiler leaves it to Python: as plain code, such checks would take longer to compile than the layers that they
    guard.
    """

    def __init__(self, check: Function) -> None:
        super().__init__("ShapeGuard")
        self.__dict__.update(check=check)
        self.set_const_prim(True)
        self.add_prim_attr("number", next(_numbers))

    def __call__(self, *given: Any) -> Any:
        inputs = _leaves(given)
        fit = all(isinstance(x, Tensor) and x.dtype == ms.float32 for x in inputs)
        return fit and self._check_known([x.shape for x in inputs])

    def __infer__(self, *given: dict[str, Any]) -> dict[str, Any]:
        types = _leaves([x["dtype"] for x in given])
        fit = all(dtype == _FLOATS for dtype in types)
        return {
            "dtype": None,
            "shape": None,
            "value": fit and self._check_known(list(_flat(x["shape"] for x in given))),
        }

    def _check_known(self, shapes: list[Any]) -> Any:
        known = all(shape and min(shape) > 0 for shape in shapes)  # a free size is negative
        return known and self.check(*map(tuple, shapes))


def _leaves(values: Any) -> list[Any]:
    if isinstance(values, tuple | list):
        return [leaf for value in values for leaf in _leaves(value)]
    return [] if values is None or isinstance(values, _NONE) else [values]


@functools.cache
def library() -> Path:
    """This process's kernels, built and tested on first use. Raises `BuildError` or `OSError`."""
    path = build_library()
    prove(path)
    ctypes.CDLL(str(path))
    return path


def set_threads(count: int) -> None:
    ctypes.CDLL(str(library())).set_threads(count)


def has_bfloat16() -> bool:
    """Whether the kernels were built with the CPU's own bfloat16 products."""
    return bool(ctypes.CDLL(str(library())).has_bfloat16())


def _flat(shapes: Any) -> Iterator[Shape]:
    """MindSpore asks for an output's shape both before and after it flattens tuples of tensors."""
    for shape in shapes:
        if shape and any(isinstance(part, tuple | list) for part in shape):
            yield from _flat(shape)
        elif shape is not None:
            yield tuple(shape)


def custom(
    name: str, shape: Function, bprop: Function | None = None, outputs: int = 1, writes: bool = False
) -> Operator:
    """The kernel of this name. `writes` tells the compiler that it changes parameters in place."""
    types = ms.float32 if outputs == 1 else (ms.float32,) * outputs
    operator = Operator(f"{library()}:{name}", lambda *given: shape(*_flat(given)), types, "aot", bprop)
    operator.add_prim_attr("number", next(_numbers))
    return operator.add_prim_attr("side_effect_mem", True) if writes else operator


@functools.cache
def shaped_like(name: str, position: int) -> Operator:
    """A kernel without a gradient, whose output has the shape of one of its inputs."""
    return custom(name, lambda *shapes: shapes[position])


@functools.cache
def chain_operator(chain: Chain, count: int) -> tuple[ShapeGuard, Operator]:
    """A chain's guard, x -> table, and its operator, (x, table, `count` weights, state) -> y, saved."""

    @functools.lru_cache(maxsize=8)
    def table_for(x: Shape) -> Any:
        table = chain.table(x)
        return floats(*table) if table else False

    def shapes(x: Shape, *_: Any) -> tuple[Shape, Shape]:
        outputs = chain.shapes(x)
        return outputs[-1], (chain.saved_size(outputs),)

    def grad_shape(x: Shape, *_: Any) -> Shape:
        return chain.shapes(x)[0] if chain.defers_input_grad else x

    grad = custom("ChainGrad", lambda x, _, *rest: (grad_shape(x), *rest[:count]), outputs=1 + count)
    input_grad = custom("ChainInputGrad", grad_shape) if chain.frozen else None
    deferred = shaped_like("ConvolveGrad", 2) if chain.defers_input_grad else None
    window = floats(*chain.stages[0].window.conv_settings)
    sizes = [size for stage in chain.stages for size in stage.state_sizes] or [1]
    zeros = tuple(filled(size, 0) for size in sizes)

    # A compiled graph drops each of these operators if nobody asks for its results.
    def split_bprop(x: Any, table: Any, weights: Any, state: Any, out: Any, dout: Any) -> Any:
        grads = grad(x, table, weights, state, out, dout[0])
        dx = grads[0] if input_grad is None else input_grad(x, table, weights, state, out, dout[0])
        return dx if deferred is None else deferred(dx, weights[0], x, window), table, grads[1:], zeros

    # The same without the conditions, which take a third of a chain's time to compile.
    def joint_bprop(x: Any, table: Any, weights: Any, state: Any, out: Any, dout: Any) -> Any:
        grads = grad(x, table, weights, state, out, dout[0])
        return grads[0], table, grads[1:], zeros

    bprop = split_bprop if chain.frozen or chain.defers_input_grad else joint_bprop
    writes = any(stage.norm == Norm.LIVE for stage in chain.stages)
    return ShapeGuard(table_for), custom("RunChain", shapes, bprop, outputs=2, writes=writes)
