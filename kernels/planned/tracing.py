"""Follows an uncompiled `construct` on stand-ins for its tensors, and collects the steps that it would run.

What follows from the weights and the shapes alone is computed there and then. An operator without a rule stays
MindSpore's, as a call between the routines.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import NDArray

from stepcell.kernels.layouts import Operation
from stepcell.kernels.planned import rules
from stepcell.kernels.planned.packing import Packer
from stepcell.kernels.planned.routine import Program
from stepcell.kernels.planned.steps import Builder, Call, Joined, Unplannable
from stepcell.kernels.planned.views import FLOAT32, View
from stepcell.runtime import internals, workspace

Plan = Callable[[Sequence[Tensor]], Any]


def trace(cell: nn.Cell, arguments: Sequence[Any], packer: Packer, threads: int) -> Plan:
    """What computes `cell.construct(*arguments)` from the tensors among other arguments of the same shapes."""
    tracer, inputs = _Tracer(Builder(packer)), list[View]()

    def stand_in(tensor: Tensor) -> Tensor:
        array = tensor.asnumpy()
        inputs.append(View.new(array.shape, array.dtype))
        return _marked(inputs[-1], None if array.dtype == FLOAT32 else array.copy())

    given, index = _mapped(stand_in, arguments), Tensor.__getitem__
    indexing = mock.patch.object(Tensor, "__getitem__", lambda x, key: tracer.index(index, x, key))
    cells = {child: tracer.construct_of(child) for _, child in cell.cells_and_names()}
    # A dispatch mode does not see indexing.
    with constructing({child: own for child, own in cells.items() if own}), indexing, tracer:
        result = cell.construct(*given)
    outputs: list[View] = []
    for tensor in internals.tensors_in(result):
        view = tracer.builder.row_major(tracer.view(tensor))
        is_foreign = view.buffer.array is not None or any(view.buffer is x.buffer for x in inputs)
        if is_foreign and view.buffer.dtype != FLOAT32:
            raise Unplannable("an output that is not computed")
        outputs.append(
            tracer.builder.map(Operation.COPY, view, out=View.new(view.shape)) if is_foreign else view
        )
    program, form = Program(tracer.builder, inputs, outputs, threads), _mapped(lambda _: _BLANK, result)

    def run(tensors: Sequence[Tensor]) -> Any:
        return _filled(form, program([tensor.asnumpy() for tensor in tensors], workspace.allocate))

    return run


@contextmanager
def constructing(functions: Mapping[nn.Cell, Callable[..., Any] | None]) -> Iterator[None]:
    """Within the block, each of these cells has another `construct`, or with None that of its class."""
    before = {cell: vars(cell).get("construct") for cell in functions}
    _set_constructs(functions)
    try:
        yield
    finally:
        _set_constructs(before)


def _set_constructs(functions: Mapping[nn.Cell, Callable[..., Any] | None]) -> None:
    for cell, function in functions.items():
        if function is None:
            vars(cell).pop("construct", None)
        else:
            vars(cell)["construct"] = function


class _Tracer(ms.MsDispatchMode):
    def __init__(self, builder: Builder) -> None:
        self.builder, self.thread = builder, threading.get_ident()

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        if threading.get_ident() != self.thread:
            return func(*args)
        if func.name.startswith(("Assign", "Inplace")):
            raise Unplannable("an operator that changes a tensor")
        operands = args[2] if isinstance(args[0], ops.Primitive) else args
        if not any(map(internals.note_of, internals.tensors_in(operands))):
            return func(*args)
        rule = rules.of_operator(func.name, args[0])
        result = self.by_rule(rule, operands) if rule else NotImplemented
        return (
            self.call(internals.lasting(func, args), args, func(*args))
            if result is NotImplemented
            else result
        )

    def index(self, stock: Any, x: Tensor, key: Any) -> Any:
        if threading.get_ident() != self.thread:
            return stock(x, key)
        if not any(map(internals.note_of, internals.tensors_in((x, key)))):
            return stock(x, key)
        if (result := self.by_rule(rules.index, (x, key))) is NotImplemented:
            raise Unplannable("this kind of indexing")
        return result

    def construct_of(self, cell: nn.Cell) -> Callable[..., Any] | None:
        """The cell's rule, and its stock `construct` for what that does not cover."""
        if (rule := rules.of_cell(cell)) is None:
            return None
        stock = type(cell).construct.__get__(cell)

        def construct(*arguments: Any, **named: Any) -> Any:
            result = NotImplemented if named else self.by_rule(rule, arguments)
            return stock(*arguments, **named) if result is NotImplemented else result

        return construct

    def by_rule(self, rule: Callable[..., Any], operands: Any) -> Any:
        tensors = internals.tensors_in(operands)
        if not all(tensor.dtype == ms.float32 and tensor.size for tensor in tensors):
            return NotImplemented
        result = rule(
            self.builder, *_mapped(lambda x: internals.note_of(x) or View.constant(x.asnumpy()), operands)
        )
        if result is NotImplemented:
            return result
        return tuple(map(_marked, result)) if isinstance(result, list) else _marked(result)

    def call(self, function: Callable[..., Any], arguments: Any, result: Any) -> Any:
        """Notes a call, whose `result` on the stand-ins tells the shapes."""
        if not internals.tensors_in(result):
            return result  # a shape
        varying = [x for x in internals.tensors_in(arguments) if internals.note_of(x)]
        reads = [self.builder.row_major(self.view(x)) for x in varying]
        form = _mapped(lambda x: _BLANK if internals.note_of(x) else x, arguments)
        writes: list[View] = []

        def written(tensor: Tensor) -> Tensor:
            array = tensor.asnumpy()
            writes.append(View.new(array.shape, array.dtype))
            return _marked(writes[-1], array.copy())

        def again(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
            return [tensor.asnumpy() for tensor in internals.tensors_in(function(*_filled(form, arrays)))]

        self.builder.steps.append(Call(again, reads, writes))
        return _mapped(written, result)

    def view(self, tensor: Tensor) -> View:
        if (value := internals.note_of(tensor)) is None and tensor.dtype != ms.float32:
            raise Unplannable("an output that is not computed")
        return rules.plain(self.builder, value or View.constant(tensor.asnumpy()))


_BLANK = object()


def _marked(value: View | Joined, array: NDArray[Any] | None = None) -> Tensor:
    """A stand-in. Zeros that nobody writes to take no memory."""
    tensor = Tensor.from_numpy(np.zeros(rules.shape_of(value), np.float32) if array is None else array)
    internals.set_note(tensor, value)
    return tensor


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` of each of its tensors, at any depth."""
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, part) for part in value)
    return function(value) if isinstance(value, Tensor) or value is _BLANK else value


def _filled(form: Any, arrays: Sequence[NDArray[Any]]) -> Any:
    remaining = iter(arrays)
    return _mapped(lambda x: Tensor.from_numpy(next(remaining)) if x is _BLANK else x, form)
