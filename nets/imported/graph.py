"""An imported graph: its nodes and constants, and the shapes of its weights. docs/onnx.md has the stored form."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper

from stepcell.nets import graphs
from stepcell.nets.imported.operators import OF_SIZES, ONLY_FOLDED, OPERATORS
from stepcell.nets.imported.values import Known, Shape, Unsupported
from stepcell.runtime.errors import listed

Node = Any
"""An `onnx.NodeProto`."""
OWN = "stepcell"
"""The domain of the operators that patterns of several become."""
CHOICE = f"{OWN}.Choice"
MOST_NODES = 50_000
LAYER_LEAVES = {
    **dict.fromkeys(["Conv", "ConvTranspose", f"{OWN}.Dense"], ("weight", "bias")),
    **dict.fromkeys(
        ["LayerNormalization", "InstanceNormalization", "GroupNormalization"], ("weight", "bias")
    ),
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
    "PRelu": ("weight",),
}
"""For each operator that is a layer, the names of its inputs after the first."""
_WINDOW = ("kernel_shape", "strides", "dilations", "pads", "auto_pad")


class Port(NamedTuple):
    dtype: Any
    shape: tuple[int | None, ...] | None
    """None for a free size."""


@attrs.frozen(eq=False)
class Graph:
    nodes: Sequence[Node]
    inputs: Mapping[str, Port]
    outputs: Sequence[str]
    constants: Mapping[str, Any]
    weights: Mapping[str, Shape]
    """By attribute path."""
    opset: int

    def cut(self, outputs: Sequence[str]) -> "Graph":
        """The part that computes these tensors."""
        made = {
            *self.inputs,
            *self.constants,
            *self.weights,
            *(name for n in self.nodes for name in n.output),
        }
        if unknown := [name for name in outputs if not name or name not in made]:
            last = [node.output[0] for node in self.nodes[-6:]]
            raise Unsupported(f"has no tensor {listed(unknown)}. Its last ones are {', '.join(last)}")
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.output)):
                needed.update(node.input)
                nodes.append(node)
        tables: list[Mapping[str, Any]] = [self.inputs, self.constants, self.weights]
        inputs, constants, weights = ({name: t[name] for name in t if name in needed} for t in tables)
        return Graph(nodes[::-1], inputs, list(outputs), constants, weights, self.opset)

    def uses(self) -> Counter[str]:
        """How often each tensor is read. Reading its shape does not count."""
        read = (name for node in self.nodes if node.op_type not in OF_SIZES for name in node.input)
        return Counter([*read, *self.outputs])

    def varying(self, sources: Iterable[str]) -> set[str]:
        """The tensors whose values depend on those of `sources`."""
        found = set(sources)
        for node in self.nodes:
            read = node.input[:1] if node.op_type == "CastLike" else node.input
            if node.op_type not in (*OF_SIZES, "EyeLike") and found.intersection(read):
                found.update(filter(None, node.output))
        return found

    def require_supported(self) -> None:
        """Name all that is missing at once."""
        varying, missing = self.varying([*self.inputs, *self.weights]), dict[str, None]()
        for node in self.nodes:
            kind = kind_of(node)
            holds_more = any(a.t.data_location or a.tensors or a.g.node or a.graphs for a in node.attribute)
            if holds_more or kind not in (*OPERATORS, *OF_SIZES, *ONLY_FOLDED, CHOICE):
                missing[kind] = None
            elif varying.intersection(known_inputs(node)):
                missing[f"{kind} with a shape or setting that depends on a tensor's values"] = None
            elif kind in OPERATORS:
                missing |= dict.fromkeys(f"{kind} with {what}" for what in _refused(node, self.opset))
        if missing:
            raise Unsupported(f"needs operators that are not supported: {'; '.join(missing)}")

    def stored(self) -> str:
        """The name under which `of` finds it."""
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in self.inputs.items()
        ]
        tensors = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        tensors += [onnx.TensorProto(name=name, dims=shape) for name, shape in self.weights.items()]
        graph = helper.make_graph(
            self.nodes, "", ports, [onnx.ValueInfoProto(name=n) for n in self.outputs], tensors
        )
        model = onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", self.opset)])
        return graphs.keep(model.SerializeToString(deterministic=True))

    @classmethod
    @functools.lru_cache(4)
    def of(cls, name: str | None) -> "Graph":
        model = onnx.ModelProto.FromString(graphs.content(name))
        graph, tensors = model.graph, model.graph.initializer
        if any(tensor.data_location for tensor in tensors) or len(graph.node) > MOST_NODES:
            raise Unsupported("names other files, or is too large")
        return cls(
            list(graph.node),
            {port.name: port_of(port) for port in graph.input},
            [port.name for port in graph.output],
            {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type},
            {tensor.name: tuple(tensor.dims) for tensor in tensors if not tensor.data_type},
            model.opset_import[0].version,
        )


def kind_of(node: Node) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def port_of(port: Any) -> Port:
    if not (tensor := port.type.tensor_type).elem_type:
        raise Unsupported(f"takes {port.name}, which is no tensor")
    shape = tuple(length.dim_value if length.dim_value > 0 else None for length in tensor.shape.dim)
    return Port(
        np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)),
        shape if tensor.HasField("shape") else None,
    )


def attributes_of(node: Node, opset: int | None = None) -> dict[str, Any]:
    """With an `opset`, only those that differ from their defaults."""
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if opset and given and node.domain != OWN:
        usual = _defaults(node.op_type, opset)
        given = {name: value for name, value in given.items() if name not in usual or value != usual[name]}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in given.items()}


def known_inputs(node: Node) -> list[str]:
    """The inputs whose values are needed before anything runs."""
    kind = kind_of(node)
    if kind not in OPERATORS:
        return list(
            node.input[: 1 if kind == CHOICE else None if kind in ONLY_FOLDED and kind != "EyeLike" else 0]
        )
    spec = signature(kind)
    return [
        name for name, role in zip(node.input, spec.args, strict=False) if spec.annotations.get(role) is Known
    ]


def layer_path(node: Node, weights: Mapping[str, Shape]) -> str | None:
    """The path of the layer that holds all the node's tensors, if it is one."""
    leaves, given = LAYER_LEAVES.get(kind_of(node), ()), [name for name in node.input[1:] if name]
    path = given[0].rpartition(".")[0] if leaves and given else ""
    wanted = [f"{path}.{leaf}" for leaf in leaves][: len(given)]
    return path if path and given == wanted and all(name in weights for name in given) else None


@functools.cache
def signature(kind: str) -> inspect.FullArgSpec:
    return inspect.getfullargspec(OPERATORS[kind])


def _refused(node: Node, opset: int) -> Iterator[str]:
    """The attributes that the operator's function does not name, and values outside its `Literal` types."""
    spec = signature(kind_of(node))
    for name, value in attributes_of(node, opset).items():
        if name not in (*spec.kwonlyargs, *(_WINDOW if spec.varkw else ())):
            yield name
        elif get_origin(choices := spec.annotations.get(name)) is Literal and value not in get_args(choices):
            yield f"{name} {value}"
    if node.op_type in ("Attention", "MaxPool") and any(node.output[1:]):
        yield "more than one output"


@functools.cache
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(kind, opset).attributes
    return {
        name: helper.get_attribute_value(a.default_value)
        for name, a in attributes.items()
        if a.default_value.type
    }
