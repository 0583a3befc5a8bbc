"""For inputs of known shapes: each tensor's shape, and its value in NumPy or the calls that compute it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from stepcell.nets.imported.graph import (
    CHOICE,
    OWN,
    Graph,
    Node,
    attributes_of,
    kind_of,
    known_inputs,
    signature,
)
from stepcell.nets.imported.operators import OPERATORS, spatial
from stepcell.nets.imported.values import Call, Operand, Shape, Unsupported, Value

MOST_ELEMENTS, MOST_FOLDED = 2**31, 2**28
"""Of a tensor, and of all that are computed in NumPy."""
_SHORT = 64  # A longer array is no shape.
_FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, AssertionError)
_FAULTS += (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError)  # type: ignore[assignment]

Values = dict[str, Any]
"""By name: a `Value`, an array, or the error that it ran into. That counts only if an output needs it."""
Shortcuts = Mapping[str, Callable[[Values], Value | None]]
"""For the tensors that a cell computes, by name: how."""


def leaf(source: Any, shape: Shape, dtype: Any) -> Value:
    return Value(Call(None, (source,)), None, shape, np.dtype(dtype))


@attrs.define
class Planning:
    graph: Graph
    parameters: Mapping[str, Any] = attrs.field(factory=dict)
    """By path. For shapes alone, none are needed."""
    shortcuts: Shortcuts = attrs.field(factory=dict)
    _folded: int = 0

    def values(self, inputs: Sequence[Value]) -> Values:
        graph = self.graph
        values = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        values |= {
            path: leaf(self.parameters.get(path), shape, np.float32) for path, shape in graph.weights.items()
        }
        for node in graph.nodes:
            try:
                results = self.results(node, [values[name] if name else None for name in node.input], values)
            except _FAULTS as error:
                cause = str(error).strip().partition("\n")[0].rpartition("Error] ")[2][:160]
                results = [Unsupported(f"{node.op_type} {node.name or node.output[0]}: {cause}")] * len(
                    node.output
                )
            values |= dict(zip(node.output, results, strict=False))
        return values

    def outputs(self, inputs: Sequence[Value]) -> list[Operand]:
        values = self.values(inputs)
        outputs = [values[name] for name in self.graph.outputs]
        if failed := [output for output in outputs if isinstance(output, Exception)]:
            raise failed[0]
        return outputs

    def results(self, node: Node, inputs: list[Any], values: Values) -> list[Any]:
        kind = kind_of(node)
        if kind == CHOICE and isinstance(inputs[0], np.ndarray):
            return [inputs[1] if inputs[0].item() else inputs[2]]
        if failed := [x for x in inputs if isinstance(x, Exception)]:
            return failed[:1] * len(node.output)
        if kind == "Shape":
            span = attributes_of(node)
            return [np.array(inputs[0].shape[span.get("start") : span.get("end")], np.int64)]
        if kind == "Size":
            return [np.array(math.prod(inputs[0].shape), np.int64)]
        if kind == "NonZero":
            return [np.array(np.nonzero(np.atleast_1d(inputs[0])), np.int64)]
        if kind in ("EyeLike", "CastLike"):  # They read a shape or a type, and no values.
            inputs[-1] = np.broadcast_to(
                np.zeros((), inputs[-1].dtype), inputs[-1].shape if kind == "EyeLike" else ()
            )
        inputs = [np.zeros(x.shape, x.dtype) if isinstance(x, Value) and 0 in x.shape else x for x in inputs]
        types = self._types(node, inputs)
        if not any(math.prod(shape) for shape, _ in types):
            return [np.zeros(shape, dtype) for shape, dtype in types]
        if (
            not any(isinstance(x, Value) for x in inputs)
            and kind not in spatial.OPERATORS
            and node.domain != OWN
        ):
            return self._fold(node, inputs, types)
        results = self.shortcuts[node.output[0]](values) if node.output[0] in self.shortcuts else None
        results = self._convert(node, inputs, types) if results is None else results
        return [
            attrs.evolve(result, shape=shape, dtype=dtype) if isinstance(result, Value) else result
            for result, (shape, dtype) in zip(
                results if isinstance(results, list) else [results], types, strict=False
            )
        ]

    def _convert(self, node: Node, inputs: list[Any], types: list[tuple[Shape, Any]]) -> Any:
        kind, shapes = (
            kind_of(node),
            [shape for (shape, _), name in zip(types, node.output, strict=True) if name],
        )
        offered = {"out": types[0][0], "dtype": types[0][1], "outs": shapes}
        wanted = {name: offered[name] for name in signature(kind).kwonlyargs if name in offered}
        return OPERATORS[kind](*inputs, **attributes_of(node, self.graph.opset), **wanted)

    def _fold(self, node: Node, inputs: list[Any], types: list[tuple[Shape, Any]]) -> list[Any]:
        self._folded += sum(math.prod(shape) for shape, _ in types)
        if self._folded > MOST_FOLDED:
            raise Unsupported(f"the graph's constants would have more than {MOST_FOLDED:,} elements")
        given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(node, opsets={"": self.graph.opset}).run(None, given)
        return [np.asarray(x, dtype).reshape(shape) for x, (shape, dtype) in zip(results, types, strict=True)]

    def _types(self, node: Node, inputs: list[Any]) -> list[tuple[Shape, Any]]:
        """The shape and type of each output."""
        if node.domain == OWN:
            first, weight = inputs[:2]
            if node.op_type == "Dense" and first.shape[-1:] != weight.shape[1:]:
                raise ValueError(f"takes {weight.shape[1]} features, not {first.shape}")
            return [
                (
                    (*first.shape[:-1], weight.shape[0]) if node.op_type == "Dense" else first.shape,
                    first.dtype,
                )
            ]
        if node.op_type == "Pad" and any(node.input[3:]):  # Its inference reads only int64.
            inputs = [*inputs[:3], inputs[3].astype(np.int64)]
        given, known = (
            {name: x for name, x in zip(node.input, inputs, strict=True) if name},
            known_inputs(node),
        )
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self.graph.opset),
            node,
            {
                n: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in given.items()
            },
            {
                name: numpy_helper.from_array(x, name)
                for name, x in given.items()
                if isinstance(x, np.ndarray) and (x.size <= _SHORT or name in known)
            },
            opset_imports=[helper.make_opsetid("", self.graph.opset)],
        )
        return [_checked(found[name].tensor_type) if name else ((), None) for name in node.output]


def _checked(tensor: Any) -> tuple[Shape, Any]:
    shape = tuple(length.dim_value if length.HasField("dim_value") else -1 for length in tensor.shape.dim)
    if not tensor.HasField("shape") or min(shape, default=0) < 0:
        raise ValueError("has no output for inputs of this size")
    if math.prod(shape) > MOST_ELEMENTS:
        raise Unsupported(f"would have more than {MOST_ELEMENTS:,} elements")
    return shape, np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
