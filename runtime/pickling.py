"""Pickling objects that hold a network, which MindSpore's operators alone would prevent."""

import io
import pickle
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from stepcell.runtime.internals import operator_arguments
from stepcell.runtime.locate import locate, spec_of
from stepcell.runtime.process import device
from stepcell.runtime.turns import turn


def pack(value: Any) -> bytes:
    """Pickle `value` with its weights, and with how this process set MindSpore up."""
    stream = io.BytesIO()
    pickle.dump(device.setup(), stream)
    with turn():
        _Pickler(stream).dump(value)
    return stream.getvalue()


def unpack(packed: bytes) -> Any:
    """Unpickle what `pack` made. If MindSpore is not set up yet, that is done as in the process that packed."""
    stream = io.BytesIO(packed)
    with turn():
        if (setup := pickle.load(stream)) and not device.setup():
            device.start(setup.target, setup.device_id, setup.threads, local_ranks=1)
        return pickle.load(stream)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ops.Primitive):
            return _operator, (type(value), operator_arguments(value), value.attrs)
        if isinstance(value, ms.Parameter):  # Its own way may store the initializer in place of the values.
            return _parameter, (value.asnumpy(), value.name, value.requires_grad)
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Cell):
            return _method, (value.__func__, value.__self__)  # By its name, it would be the class's method.
        if isinstance(value, type) and value.__module__.startswith("stepcell_task_"):
            return locate, (spec_of(value),)  # The name of such a module means nothing to another process.
        return NotImplemented


def _operator(kind: type, arguments: dict[str, Any], attributes: dict[str, Any]) -> ops.Primitive:
    operator = kind(**arguments)
    for name, value in attributes.items():
        if name not in operator.attrs or repr(operator.attrs[name]) != repr(value):
            operator.add_prim_attr(name, value)
    return operator


def _parameter(values: Any, name: str, requires_grad: bool) -> ms.Parameter:
    return ms.Parameter(ms.Tensor(values), name, requires_grad)


def _method(function: Any, cell: nn.Cell) -> MethodType:
    return MethodType(function, cell)
