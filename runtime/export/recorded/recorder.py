"""Follows an uncompiled run, and gives each tensor that depends on the inputs its ONNX expression.

MindSpore's dispatch mode shows every operator, but not indexing, and only after C++ has turned symbolic sizes
into bare numbers. So for the length of a run, the methods of tensors and primitives are wrapped as well.
"""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import attrs
import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.runtime import internals
from stepcell.runtime.export.outputs import Arrays, flatten
from stepcell.runtime.export.recorded import arithmetic, layers, shaping, sizes
from stepcell.runtime.export.recorded.graph import Unsupported, Value, cast, missing, op
from stepcell.runtime.process.device import uncompiled

WRITERS = arithmetic.WRITERS | shaping.WRITERS | layers.WRITERS
_READERS = ("asnumpy", "numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__index__")


@attrs.frozen
class Recording:
    """One run: its outputs as expressions of its inputs and as arrays, and what `sizes.thresholds` saw."""

    inputs: list[Value]
    outputs: list[Value]
    arrays: Arrays
    thresholds: list[tuple[str, float]]


def record(network: nn.Cell, example: Arrays, symbolic: bool) -> Recording:
    """Run the network once. With `symbolic`, the sizes that it reads from its tensors' shapes are recorded too."""
    ms.runtime.launch_blocking()  # Queued operators bypass the dispatch mode.
    tensors, recorder = [Tensor(array) for array in example], _Recorder(symbolic)
    inputs = [_mark(tensor, op("Input")) for tensor in tensors]
    thresholds: list[tuple[str, float]] = []
    sizes.thresholds.set(thresholds)
    with uncompiled(), recorder.wrapping(), recorder:
        results = flatten(network(*tensors))
    arrays = [tensor.asnumpy().copy() for tensor in results]
    outputs = [_value(t) or _mark(Tensor(a), op("Identity", a)) for t, a in zip(results, arrays, strict=True)]
    return Recording(inputs, outputs, arrays, thresholds)


class _Recorder(ms.MsDispatchMode):
    def __init__(self, symbolic: bool) -> None:
        self.symbolic, self.thread = symbolic, threading.get_ident()
        self.inside = False
        """Whether an operator is running that is written as a whole."""
        self.given: tuple[Any, ...] = ()
        """The arguments of the innermost wrapped call."""

    @property
    def watching(self) -> bool:
        return not self.inside and threading.get_ident() == self.thread

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        if not self.watching:
            return func(*args)
        primitive = args[0] if args and isinstance(args[0], ops.Primitive) else None
        inputs = args if primitive is None else args[2]
        name, attributes = func.name.removeprefix("Inplace"), {} if primitive is None else primitive.attrs
        with self.unwatched():
            inputs = [self.with_sizes(x) for x in inputs]
            if not _varies(inputs):
                return func(*args)
            operands = _operand(inputs)
            result = func(*args) if name != func.name else _copied(func(*args))
            _write(func.name, WRITERS.get(name), operands, result, attributes)
        return result

    def with_sizes(self, argument: Any) -> Any:
        """An operator's argument as its caller gave it, where that held symbolic sizes."""
        scalars: list[Any] = [x for x in self.given if isinstance(x, sizes.Symbolic)]
        if isinstance(argument, tuple | list) and all(type(x) is int for x in argument):
            runs = [x for x in (*self.given, self.given[1:], scalars) if isinstance(x, tuple | list)]
            runs = [run for run in runs if all(isinstance(x, int) for x in run)]
            return next((run for run in runs if list(run) == list(argument)), argument)
        if scalars and isinstance(argument, Tensor) and argument.ndim == 0 and not _value(argument):
            number = argument.asnumpy()
            return next((x for x in scalars if np.asarray(x).astype(number.dtype) == number), argument)
        if type(argument) in (int, float):
            return next((x for x in scalars if np.float32(x) == np.float32(argument)), argument)
        return argument

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        self.inside = True
        try:
            yield
        finally:
            self.inside = False

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        methods: dict[str, Any] = dict.fromkeys(internals.native_tensor_methods(), self.call)
        methods |= dict.fromkeys(_READERS, self.read) | {
            "__getitem__": self.index,
            "__setitem__": self.assign,
        }
        methods["__init__"] = self.create
        methods["expand_as"] = lambda _, x, other: x.broadcast_to(
            other.shape
        )  # C++ would read the bare shape
        methods["view_as"] = lambda _, x, other: x.reshape(other.shape)
        swaps: list[Any] = [
            (Tensor, name, self.wrap(getattr(Tensor, name), how)) for name, how in methods.items()
        ]
        swaps += [
            (kind, "__call__", self.wrap(kind.__call__, self.call)) for kind in _primitives(ops.Primitive)
        ]
        if self.symbolic:
            swaps.append((Tensor, "shape", property(self.wrap(Tensor.shape.fget, self.shape))))
            swaps.append(
                (Tensor, "size", property(self.wrap(Tensor.size.fget, lambda _, x: math.prod(x.shape))))
            )
        with ExitStack() as stack, internals.fresh_primitives():
            for kind, name, wrapper in swaps:
                stack.enter_context(mock.patch.object(kind, name, wrapper))
            yield

    def wrap(self, stock: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(stock, *args, **kwargs) if self.watching else stock(*args, **kwargs)

        return wrapper

    def call(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, self.given = self.given, (*args, *kwargs.values())
        try:
            result = stock(*args, **kwargs)
        finally:
            self.given = outer
        if isinstance(args[0], ops.ScalarToTensor):  # It goes through NumPy.
            _write("ScalarToTensor", _convert, [args[1]], result)
        # What was made from a marked tensor without a recorded operator would pass for a constant.
        elif any(_value(x) for argument in args for x in _tensors(argument)):
            what = (
                f"Tensor.{stock.__name__}" if isinstance(args[0], Tensor) else f"the operator {args[0].name}"
            )
            for tensor in _tensors(result):
                if not _value(tensor):
                    _mark(tensor, missing(f"uses {what}"))
        return result

    def read(self, stock: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if _value(tensor):
            raise Unsupported("reads a tensor's values in Python")
        return stock(tensor, *args, **kwargs)

    def shape(self, stock: Any, tensor: Tensor) -> Any:
        return sizes.shape_of(value) if (value := _value(tensor)) else stock(tensor)

    def create(self, stock: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        with self.unwatched():
            stock(tensor, *args, **kwargs)
            _write("Tensor", _convert, [args[0] if args else kwargs.get("input_data")], tensor)

    def index(self, stock: Any, tensor: Tensor, key: Any) -> Any:
        with self.unwatched():
            if not _varies([tensor, key]):
                return stock(tensor, key)
            result = _copied(stock(tensor, key))
            _write("for this kind of indexing", shaping.index, [tensor, key], result)
        return result

    def assign(self, stock: Any, tensor: Tensor, key: Any, new: Any) -> Any:
        with self.unwatched():
            before = _value(tensor) or tensor.asnumpy().copy()
            result = stock(tensor, key, new)
            _write("for this kind of assignment", shaping.assign, [before, key, new], tensor)
        return result


def _write(name: str, writer: Any, inputs: list[Any], result: Any, attributes: Any = None) -> None:
    """Mark each tensor in `result` with the ONNX expression that `writer` gives it, unless it is a constant."""
    if not _varies(inputs) or not (tensors := _tensors(result)):
        return
    values: Any = NotImplemented
    if writer is not None:
        known = {**(attributes or {}), "dtype": _dtype(tensors[0]), "shape": tensors[0].shape}
        wanted = inspect.getfullargspec(writer).kwonlyargs
        values = writer(*map(_operand, inputs), **{key: known[key] for key in wanted})
    values = [] if values is NotImplemented else values if isinstance(values, list) else [values]
    for position, tensor in enumerate(tensors):
        value = values[position] if position < len(values) else missing(f"uses the operator {name}")
        value = value if isinstance(value, Value) else op("Identity", value)
        # ONNX has types of its own for indices and masks.
        _mark(tensor, value if _dtype(tensor).kind == "f" else cast(value, _dtype(tensor)))


def _copied(result: Any) -> Any:
    """Copies in place of views: MindSpore hands an operator a new tensor for each view, without the view's mark."""
    if isinstance(result, tuple | list):
        return type(result)(map(_copied, result))
    return Tensor(result.asnumpy().copy()) if isinstance(result, Tensor) else result


def _convert(data: Any, *, dtype: Any) -> Any:
    if not isinstance(data, tuple | list):
        return cast(data, dtype)
    parts = [op("Unsqueeze", _convert(part, dtype=dtype), [0]) for part in data]
    return op("Concat", *parts, axis=0)


def _varies(x: Any) -> bool:
    """Whether an argument depends on the network's inputs, by their values or their sizes."""
    if isinstance(x, tuple | list | slice):
        return any(map(_varies, (x.start, x.stop, x.step) if isinstance(x, slice) else x))
    return isinstance(x, sizes.Symbolic | Value) or (isinstance(x, Tensor) and _value(x) is not None)


def _operand(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(map(_operand, x))
    return (_value(x) or x.asnumpy().copy()) if isinstance(x, Tensor) else x


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]


def _dtype(tensor: Tensor) -> Any:
    return np.dtype(ms.dtype_to_nptype(tensor.dtype))


def _value(tensor: Tensor) -> Value | None:
    return internals.note_of(tensor)


def _mark(tensor: Tensor, value: Value) -> Value:
    value = attrs.evolve(value, dtype=_dtype(tensor), shape=internals.bare_shape(tensor))
    internals.set_note(tensor, value)
    return value


def _primitives(kind: type) -> set[Any]:
    """The classes of operators that have a `__call__` of their own. Those of `constexpr` are local: plain Python."""
    own = {kind} if "__call__" in vars(kind) and "<locals>" not in kind.__qualname__ else set()
    return own.union(*map(_primitives, kind.__subclasses__()))
