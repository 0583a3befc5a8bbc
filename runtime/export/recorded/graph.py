"""An ONNX graph as expressions. Only what the outputs depend on is written."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 20
_order = itertools.count()


class Unsupported(Exception):
    """What the network does and the recording cannot write. The message follows the network's name."""


@attrs.frozen(eq=False)
class Node:
    """An ONNX operator. `kind` is "Input" for the graph's own, and "Missing" where there is none to write."""

    kind: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    count: int = 1
    order: int = attrs.field(factory=lambda: next(_order))


@attrs.frozen(eq=False)
class Value:
    """One output of a node. A network's tensor also has its type, and the shape that it had in this run."""

    node: Node
    index: int = 0
    dtype: Any = None
    shape: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


def op(kind: str, *inputs: Any, **attributes: Any) -> Value:
    """An operator's one output. Inputs are values, arrays, None for an omitted one, or what `np.asarray` takes."""
    return Value(Node(kind, inputs, attributes))


def several(count: int, kind: str, *inputs: Any, **attributes: Any) -> list[Value]:
    """Like `op`, for an operator with `count` outputs."""
    node = Node(kind, inputs, attributes, count)
    return [Value(node, index) for index in range(count)]


def missing(why: str) -> Value:
    """A value that cannot be written. It fails the export only if an output needs it."""
    return op("Missing", why=why)


def cast(x: Any, dtype: DTypeLike) -> Any:
    """A value, an array, a number or a symbolic size, as a value or an array of this type."""
    x, dtype = getattr(x, "symbol", x), np.dtype(dtype)
    if not isinstance(x, Value):
        return np.asarray(x).astype(dtype)
    if x.dtype is not None and x.dtype == dtype:
        return x
    return attrs.evolve(op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)), dtype=dtype, shape=x.shape)


def integers(numbers: Any) -> Any:
    """The int64 vector that ONNX takes for shapes and axes, from a tensor, a number or a sequence of them."""
    if isinstance(numbers, Value | np.ndarray):
        return cast(numbers, np.int64) if numbers.ndim else integers([numbers])
    parts = [cast(n, np.int64) for n in (numbers if isinstance(numbers, Sequence) else [numbers])]
    if not any(isinstance(part, Value) for part in parts):
        return np.array(parts, np.int64).reshape(-1)
    return op(
        "Concat", *(op("Reshape", p, [1]) if isinstance(p, Value) else p.reshape(1) for p in parts), axis=0
    )


def for_each_sample(inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """The outputs of a graph for a batch of 1, for any batch: ONNX's Scan runs it on each sample in turn."""
    samples = [op("Input") for _ in inputs]
    swaps = {x.node: op("Unsqueeze", sample, [0]) for x, sample in zip(inputs, samples, strict=True)}
    copies = {node: value.node for node, value in swaps.items()}

    def moved(x: Any) -> Any:
        return Value(copies.get(x.node, x.node), x.index) if isinstance(x, Value) else x

    for node in _needed(outputs):
        if node.kind != "Input":
            copies[node] = Node(node.kind, tuple(map(moved, node.inputs)), node.attributes, node.count)
    body = _graph(
        "sample_",
        {f"sample_in{i}": (s, x.dtype, None) for i, (s, x) in enumerate(zip(samples, inputs, strict=True))},
        {f"sample_out{i}": (op("Squeeze", moved(y), [0]), y.dtype, None) for i, y in enumerate(outputs)},
    )
    return several(len(outputs), "Scan", *inputs, body=body, num_scan_inputs=len(inputs))


Ports = Mapping[str, tuple[Value, Any, Sequence[int | str] | None]]
"""A graph's inputs or outputs, by name: the value, its type and its declared shape."""


def model(inputs: Ports, outputs: Ports) -> Any:
    return helper.make_model_gen_version(
        _graph("", inputs, outputs), opset_imports=[helper.make_opsetid("", OPSET)], producer_name="stepcell"
    )


def _graph(prefix: str, inputs: Ports, outputs: Ports) -> Any:
    names = {value.node: [name] for name, (value, _, _) in inputs.items()}
    constants: dict[Any, Any] = {}

    def name_of(x: Any) -> str:
        if x is None or isinstance(x, Value):
            return "" if x is None else names[x.node][x.index]
        array = np.asarray(x)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in constants:
            constants[key] = numpy_helper.from_array(array, f"{prefix}constant{len(constants)}")
        return constants[key].name

    nodes: list[Any] = []
    for node in _needed([value for value, _, _ in outputs.values()]):
        if node.kind == "Missing":
            raise Unsupported(node.attributes["why"])
        if node.kind == "Input" and node not in names:
            raise Unsupported("keeps a tensor or a size from one call to the next")
        if node.kind != "Input":
            label = f"{prefix}{node.kind}{len(nodes)}"
            names[node] = [f"{label}_{index}" for index in range(node.count)]
            given = [name_of(x) for x in node.inputs]
            nodes.append(helper.make_node(node.kind, given, names[node], label, **node.attributes))
    nodes += [helper.make_node("Identity", [name_of(port[0])], [name]) for name, port in outputs.items()]
    return helper.make_graph(
        nodes, f"{prefix}model", _declared(inputs), _declared(outputs), constants.values()
    )


def _declared(ports: Ports) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (_, dtype, shape) in ports.items()
    ]


def _needed(outputs: Sequence[Value]) -> list[Node]:
    found, waiting = set(), [value.node for value in outputs]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [x.node for x in node.inputs if isinstance(x, Value)]
    return sorted(found, key=lambda node: node.order)
