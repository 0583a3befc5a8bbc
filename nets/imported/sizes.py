"""Running a graph on other sizes than those that its file has fixed."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from stepcell.nets.imported.graph import Graph, Node, attributes_of, kind_of
from stepcell.nets.imported.operators import OF_SIZES, elementwise, reducing
from stepcell.nets.imported.planning import Planning, Values
from stepcell.nets.imported.values import Operand, Shape, Unsupported, Value, broadcast, concat, take, window

_CHANNELS = 4  # A fixed size up to this is not a side.
_ANY_AXIS = {*elementwise.OPERATORS, *(name for name in reducing.OPERATORS if name.startswith("Reduce"))}
_ANY_AXIS |= {
    "Concat",
    "Expand",
    "Gather",
    "MatMul",
    "Reshape",
    "Slice",
    "Softmax",
    "Split",
    "Squeeze",
    "Transpose",
}
_ANY_AXIS |= {"LayerNormalization", "Unsqueeze", "stepcell.Dense"}
_ANY_SIDE = {
    *elementwise.OPERATORS,
    *reducing.OPERATORS,
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "SpaceToDepth",
}
_ANY_SIDE |= {"Concat", "Flatten", "Gemm", "MaxPool", "Pad", "Transpose", "stepcell.Dense"}
_USUAL_AXIS = {"Gather": 0, "GatherElements": 0, "Split": 0, "ArgMax": 0, "ArgMin": 0, "Flatten": 1}
_MIXING = (
    "CumSum",
    "Einsum",
    "GatherND",
    "MeanVarianceNormalization",
    "Pad",
    "ScatterElements",
    "ScatterND",
    "Trilu",
)


def has_sides_built_in(graph: Graph) -> bool:
    """Whether any node may hold a height or a width. Otherwise the graph runs on any, whatever its file declares."""
    varying = graph.varying(graph.inputs)

    def is_free(node: Node) -> bool:
        kind, attributes = kind_of(node), attributes_of(node)
        if kind == "Resize":
            return not any(node.input[3:])
        if kind == "AveragePool":  # A large window may stand for the whole picture.
            return max(attributes["kernel_shape"]) <= 3
        if kind in ("Split", "Slice"):
            axes = (
                attributes.get("axis")
                if kind == "Split"
                else graph.constants.get("".join(node.input[3:4]), ())
            )
            return np.asarray(axes).ravel().tolist() == [1]
        return kind in _ANY_SIDE and "output_shape" not in attributes

    return not all(is_free(node) for node in graph.nodes if varying.intersection(node.input))


def planned(planning: Planning, inputs: Sequence[Value]) -> list[Operand]:
    """The outputs for inputs of any sizes that the graph can take."""
    graph, ports = planning.graph, list(planning.graph.inputs.values())
    for x, port in zip(inputs, ports, strict=True):
        declared = x.shape if port.shape is None else port.shape
        other = [
            fixed
            for given, fixed in zip(x.shape[1:], declared[1:], strict=False)
            if fixed not in (None, given)
        ]
        if len(declared) != x.ndim or (other and (min(other) <= _CHANNELS or has_sides_built_in(graph))):
            sizes = "x".join(str(length or "any") for length in declared[1:])
            raise Unsupported(
                f"it takes only samples of {sizes}. Give that size, or export it with free ones"
            )
    fixed, batch = (
        (ports[0].shape or (None,))[0] if ports else None,
        inputs[0].shape[0] if inputs and inputs[0].ndim else 1,
    )
    if fixed is None or batch == fixed:
        return planning.outputs(inputs)
    if batch % fixed == 0:
        try:
            return _Widening.outputs_of(planning, inputs, batch // fixed)
        except Unsupported:
            pass
    return _in_parts(planning, inputs, fixed)


def _in_parts(planning: Planning, inputs: Sequence[Value], fixed: int) -> list[Operand]:
    """Slow to compile, but right for any graph. The last part is filled with repeats."""
    count, parts = inputs[0].shape[0], []
    for start in range(0, count, fixed):
        rows = np.arange(start, start + fixed) % count
        part = [attrs.evolve(take(x, rows, 0), shape=(fixed, *x.shape[1:]), dtype=x.dtype) for x in inputs]
        parts.append(planning.outputs(part))
    if any(y.shape[:1] != (fixed,) for y in parts[0]):
        raise Unsupported(f"it takes only batches of {fixed}, and its outputs have no row for each sample")
    return [
        window(concat(same, 0), [0] * same[0].ndim, (count, *same[0].shape[1:]))
        for same in zip(*parts, strict=True)
    ]


@attrs.define
class _Widening(Planning):
    """A larger batch in one pass. It follows the axis that has the samples as its outermost factor through the graph.

    Any node that might mix them fails.
    """

    narrow: Values = attrs.field(factory=dict)
    """The values for the file's own batch."""
    factor: int = 1

    @classmethod
    def outputs_of(cls, planning: Planning, inputs: Sequence[Value], factor: int) -> list[Operand]:
        narrow = planning.values(
            [attrs.evolve(x, shape=(x.shape[0] // factor, *x.shape[1:])) for x in inputs]
        )
        widening = cls(planning.graph, planning.parameters, planning.shortcuts, narrow=narrow, factor=factor)
        outputs = widening.outputs(inputs)
        if any(widening._axis(name, y) != 0 for name, y in zip(planning.graph.outputs, outputs, strict=True)):
            raise Unsupported("an output has no row for each sample")
        return outputs

    def results(self, node: Node, inputs: list[Any], values: Values) -> list[Any]:
        if any(isinstance(x, Exception) for x in inputs) and node.op_type not in OF_SIZES:
            return super().results(node, inputs, values)
        axes = [] if node.op_type in OF_SIZES else list(map(self._axis, node.input, inputs))
        if all(axis is None for axis in axes):
            return [self.narrow.get(name) for name in node.output]
        if _may_mix(node, inputs, axes):
            raise Unsupported("may mix the samples")
        results = super().results(node, self._widened(node, inputs, axes), values)
        if any(self._axis(name, y) is None for name, y in zip(node.output, results, strict=False) if name):
            raise Unsupported("loses the samples")
        return results

    def _axis(self, name: str, wide: Any) -> int | None:
        if not isinstance(wide, Value):
            return None
        if isinstance(narrow := self.narrow[name], Exception):
            raise narrow
        changed = [
            axis for axis, pair in enumerate(zip(narrow.shape, wide.shape, strict=True)) if len(set(pair)) > 1
        ]
        if changed and wide.shape != self._scaled(narrow.shape, changed[0]):
            raise Unsupported("spreads the samples")
        return changed[0] if changed else None

    def _scaled(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], shape[axis] * self.factor, *shape[axis + 1 :])

    def _widened(self, node: Node, inputs: list[Any], axes: list[int | None]) -> list[Any]:
        """The inputs, with the larger batch in the shapes among them."""
        x, axis, out = inputs[0], next(a for a in axes if a is not None), self.narrow[node.output[0]]
        if isinstance(out, Exception):
            raise out
        if node.op_type == "Reshape":
            starts = [math.prod(out.shape[:place]) for place in range(out.ndim)]
            return [x, np.array(self._scaled(out.shape, starts.index(math.prod(x.shape[:axis]))))]
        if node.op_type == "Expand":
            return [x, np.array(self._scaled(out.shape, axis + out.ndim - x.ndim))]
        if (
            node.op_type == "Resize"
            and len(inputs) > 3
            and inputs[3] is not None
            and len(inputs[3]) == x.ndim
        ):
            return [*inputs[:3], np.array(self._scaled(out.shape, 0))]
        if node.op_type == "Concat":  # as of a class token
            return [
                part if own is not None else self._repeated(part, axis)
                for part, own in zip(inputs, axes, strict=True)
            ]
        return inputs

    def _repeated(self, x: Operand, axis: int) -> Value:
        shape = self._scaled(x.shape, axis)
        wide = broadcast(x, shape) if x.shape[axis] == 1 else concat([x] * self.factor, axis)
        return attrs.evolve(wide, shape=shape, dtype=x.dtype)


def _may_mix(node: Node, inputs: list[Any], axes: list[int | None]) -> bool:
    kind, axis = kind_of(node), axes[0]
    if kind not in _ANY_AXIS and (axis != 0 or any(axes)):
        return True
    if kind in ("GridSample", "GatherElements") and None in axes:
        return True
    if kind in ("Pad", "Tile"):
        return bool(inputs[1][0] != (kind == "Tile")) or any(node.input[3:])
    if kind == "Concat":
        axis = next(a for a in axes if a is not None)
    if kind in _MIXING or axis is None:
        return kind in _MIXING
    acted_on = np.atleast_1d(attributes_of(node).get("axis", _USUAL_AXIS.get(kind, [])))
    if kind == "Slice":
        acted_on = inputs[3] if any(node.input[3:4]) else np.arange(len(inputs[1]))
    if kind in ("Softmax", "LogSoftmax", "LayerNormalization") and not acted_on.size:
        acted_on = np.array([-1])
    acted_on = acted_on % inputs[0].ndim
    return bool(axis >= acted_on[0] if kind == "LayerNormalization" else axis in acted_on)
