"""An ONNX file's nodes and arrays, at one opset and in float32. It is data: nothing of it runs, and it has limits."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from stepcell.nets.imported.graph import MOST_NODES, OWN, Graph, Node, attributes_of, kind_of, port_of
from stepcell.nets.imported.values import Unsupported
from stepcell.weights.formats.raw import item_size, numbers

OLDEST_OPSET, COMMON_OPSET = 8, 20
MOST_BYTES = 2**32
_HALVES = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_KINDS = {
    getattr(TensorProto, f"{sign}INT{bits}"): f"{sign.lower()}int{bits}"
    for sign in ("", "U")
    for bits in (8, 16, 32, 64)
}
_KINDS |= {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64", TensorProto.BOOL: "bool", **_HALVES}
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")


def read_graph(content: bytes, folder: Path) -> tuple[Graph, dict[str, str]]:
    """The graph with all its arrays as constants, and the file's metadata. External data must lie in `folder`."""
    try:
        model = onnx.ModelProto.FromString(content)
    except Exception:  # protobuf's own kinds
        model = onnx.ModelProto()
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if not (model.graph.output and opset):
        raise Unsupported("is damaged or cut short, or is no ONNX model. Download or copy it again")
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        fix = "Export it again" if opset < OLDEST_OPSET else "Run `pip install --upgrade onnx`"
        raise Unsupported(f"has opset {opset}, not {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}. {fix}")
    _require_few_nodes(model)
    model = inliner.inline_local_functions(model) if model.functions else model
    if quantised := {
        n.op_type for n in _all_nodes(model.graph) if any(word in n.op_type for word in _QUANTISED)
    }:
        raise Unsupported(f"is quantised ({', '.join(sorted(quantised))}). Give the float32 or float16 model")
    graph, arrays = model.graph, dict[str, Any]()
    given = {tensor.name for tensor in graph.initializer}
    inputs = {port.name: port_of(_single(port)) for port in graph.input if port.name not in given}
    outputs, metadata = [port.name for port in graph.output], {e.key: e.value for e in model.metadata_props}
    if len(scans := [node for node in graph.node if node.op_type != "Identity"]) == 1 and _is_over_samples(
        scans[0]
    ):
        graph = attributes_of(scans[0])["body"]
        nodes, outputs = (
            _one_sample(graph, list(inputs), arrays),
            [f"{port.name}/batch" for port in graph.output],
        )
        inputs = {name: port._replace(shape=(1, *(port.shape or ())[1:])) for name, port in inputs.items()}
    else:
        nodes = list(graph.node)
    nodes = list(_flattened(nodes, graph.initializer, _Arrays(arrays, folder), {}, ""))
    found = Graph(nodes, inputs, outputs, arrays, {}, opset)
    return (found if opset >= COMMON_OPSET else _converted(found)), metadata


def _all_nodes(graph: Any) -> Iterator[Node]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g) if attribute.HasField("g") else ()


def _require_few_nodes(model: Any) -> None:
    """Before functions are inlined, as a few that call each other can stand for billions."""
    functions = {(function.domain, function.name): function for function in model.functions}

    @functools.cache
    def size(key: tuple[str, str] | None) -> int:
        called = [(node.domain, node.op_type) for node in _all_nodes(functions[key] if key else model.graph)]
        return sum(size(key) if key in functions else 1 for key in called)

    try:
        count = size(None)
    except RecursionError:
        count = MOST_NODES + 1
    if count > MOST_NODES:
        raise Unsupported(f"has more than {MOST_NODES:,} nodes")


def _single(port: Any) -> Any:
    if port.type.tensor_type.elem_type in _HALVES:
        port.type.tensor_type.elem_type = TensorProto.FLOAT
    return port


def _is_over_samples(node: Node) -> bool:
    """As in our exports of networks that run on one sample at a time."""
    settings = attributes_of(node) if node.op_type == "Scan" else {}
    return settings.keys() == {"body", "num_scan_inputs"} and settings["num_scan_inputs"] == len(node.input)


def _one_sample(body: Any, inputs: list[str], arrays: dict[str, Any]) -> list[Node]:
    arrays["batch/axis"] = np.array([0])
    ports = zip(inputs, body.input, strict=True)
    first = [helper.make_node("Squeeze", [name, "batch/axis"], [port.name]) for name, port in ports]
    last = [
        helper.make_node("Unsqueeze", [port.name, "batch/axis"], [f"{port.name}/batch"])
        for port in body.output
    ]
    return [*first, *body.node, *last]


class _Arrays:
    """Reads tensors into `found`, within the limit on their bytes."""

    def __init__(self, found: dict[str, Any], folder: Path) -> None:
        self.found, self.folder, self.bytes = found, folder.resolve(), 0

    def read(self, tensor: Any) -> Any:
        if tensor.data_type not in _KINDS:
            raise Unsupported(
                f"holds {tensor.name}, a tensor of the type {TensorProto.DataType.Name(tensor.data_type)}"
            )
        size = math.prod(tensor.dims) * item_size(kind := _KINDS[tensor.data_type])
        self.bytes += abs(size)
        if self.bytes > MOST_BYTES:
            raise Unsupported(f"has more than {MOST_BYTES // 2**30} GB of tensors")
        if tensor.data_location == TensorProto.EXTERNAL:
            array = numbers(self._external(tensor, size), kind).reshape(tensor.dims)
        else:
            array = numpy_helper.to_array(tensor)
        return array.astype(np.float32) if tensor.data_type in _HALVES else array

    def _external(self, tensor: Any, size: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries.get("location", "")
        if not (path := (self.folder / name).resolve()).is_relative_to(self.folder):
            raise Unsupported(
                f"keeps its tensors in {name}, which lies outside its folder. Copy that file beside it"
            )
        if not path.is_file():
            raise Unsupported(f"keeps its tensors in {name}, which is missing. Copy that file beside it")
        with path.open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            if size < 0 or len(data := file.read(size)) < size:
                raise Unsupported(f"keeps its tensors in {name}, which is cut short. Copy that file again")
        return data


def _flattened(
    nodes: Any, tensors: Any, arrays: _Arrays, outer: dict[str, str], scope: str
) -> Iterator[Node]:
    """With constants as arrays, and each `If` as both its branches and a choice. `outer` gets the names of `scope`."""
    outer |= {tensor.name: scope + tensor.name for tensor in tensors}
    arrays.found |= {scope + tensor.name: arrays.read(tensor) for tensor in tensors}
    for node in nodes:
        node.input[:] = [outer.get(name, name) for name in node.input]
        outer |= {name: scope + name for name in node.output if name}
        node.output[:] = [name and scope + name for name in node.output]
        kind, settings = kind_of(node), attributes_of(node)
        if kind == "Constant" and settings.keys() & {
            "value",
            "value_float",
            "value_floats",
            "value_int",
            "value_ints",
        }:
            [(key, value)] = settings.items()
            plain = np.float32 if "float" in key else np.int64
            arrays.found[node.output[0]] = arrays.read(value) if key == "value" else np.array(value, plain)
        elif kind == "If":
            ends = []
            for key in ("then_branch", "else_branch"):
                branch, inner = settings[key], dict(outer)
                yield from _flattened(
                    branch.node, branch.initializer, arrays, inner, f"{node.output[0]}/{key}/"
                )
                ends.append([inner.get(port.name, port.name) for port in branch.output])
            for name, *both in zip(node.output, *ends, strict=True):
                yield helper.make_node("Choice", [node.input[0], *both], [name], domain=OWN)
        else:
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype") and attribute.i in _HALVES:
                    attribute.i = TensorProto.FLOAT
                if attribute.HasField("t"):
                    attribute.t.CopyFrom(numpy_helper.from_array(arrays.read(attribute.t)))
            yield node


def _converted(graph: Graph) -> Graph:
    """At the common opset. Each node goes alone, so that one which nobody knows is still refused by its name."""
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if (
            node.op_type == "Split"
            and graph.opset < 18
            and not (any(node.input[1:]) or "split" in attributes_of(node))
        ):
            node.attribute.append(helper.make_attribute("num_outputs", len(node.output)))
            nodes.append(node)
            continue
        if (
            node.op_type == "BatchNormalization"
        ):  # MXNet writes `spatial` 0 beside statistics for each channel.
            for attribute in [attribute for attribute in node.attribute if attribute.name == "spatial"]:
                node.attribute.remove(attribute)
            nodes.append(node)
            continue
        if not _has_changed(kind_of(node), graph.opset):
            nodes.append(node)
            continue
        if (node.op_type == "Resize" and graph.opset < 11) or node.op_type == "Upsample":
            nodes.append(_as_resize(node, constants))
            continue
        if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and graph.opset < 13:
            nodes += _over_flattened(node)
            continue
        names = dict.fromkeys(filter(None, node.input))
        ports = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in side if n]
            for side in (names, node.output)
        ]
        alone = helper.make_model(
            helper.make_graph([node], "", *ports), opset_imports=[helper.make_opsetid("", graph.opset)]
        )
        try:
            new = version_converter.convert_version(alone, COMMON_OPSET).graph
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
            node.domain = f"opset{graph.opset}"
            nodes.append(node)
            continue
        kept = {name: name for name in (*node.input, *node.output)}
        scope = f"{node.output[0]}/"
        for made in _flattened(
            new.node, new.initializer, _Arrays(constants, Path()), renamed := dict(kept), scope
        ):
            made.output[:] = [
                name.removeprefix(scope) if name.removeprefix(scope) in kept else name for name in made.output
            ]
            renamed |= kept
            nodes.append(made)
    return Graph(nodes, graph.inputs, graph.outputs, constants, {}, COMMON_OPSET)


@functools.cache
def _has_changed(kind: str, opset: int) -> bool:
    """Whether the operator's inputs, attributes or meaning have. Most versions only add types."""
    if not onnx.defs.has(kind, opset):
        return False
    old, new = (onnx.defs.get_schema(kind, version) for version in (opset, COMMON_OPSET))
    is_redefined = kind in ("Upsample", "GridSample") or (
        opset < 13 and kind in ("Softmax", "LogSoftmax", "Hardmax")
    )
    return (
        is_redefined
        or bool(old.attributes.keys() - new.attributes.keys())
        or (kind == "Resize" and opset < 11)
    )


def _as_resize(node: Node, constants: dict[str, Any]) -> Node:
    """The version converter would move the pixels by half of one."""
    settings, name = attributes_of(node), f"{node.output[0]}/scales"
    if "scales" in settings:
        constants[name] = np.array(settings["scales"], np.float32)
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    inputs = [node.input[0], "", name if "scales" in settings else node.input[1]]
    return helper.make_node(
        "Resize", inputs, node.output, node.name, mode=settings.get("mode", "nearest"), **placing
    )


def _over_flattened(node: Node) -> list[Node]:
    """An old softmax runs over all axes from its own on. The converter would need the tensor's rank."""
    [x], [y], axis = node.input, node.output, attributes_of(node).get("axis", 1)
    if axis == -1:
        return [node]
    return [
        helper.make_node("Flatten", [x], [f"{y}/rows"], axis=axis),
        helper.make_node(node.op_type, [f"{y}/rows"], [f"{y}/shares"], node.name, axis=-1),
        helper.make_node("Shape", [x], [f"{y}/shape"]),
        helper.make_node("Reshape", [f"{y}/shares", f"{y}/shape"], [y]),
    ]
