"""Undoing what exporters do to layers: nodes that only pass a tensor on, and layers that are spelt as several nodes."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from onnx import helper

from stepcell.nets.imported.graph import OWN, Graph, Node, attributes_of, kind_of
from stepcell.nets.imported.planning import Planning

_LAYOUTS = ("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze")


class _Rewriting:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, dict(graph.constants)
        self.makers: dict[str, Node] = {}
        self.origins: dict[str, str] = {}

    def made_by(self, name: str, kind: str) -> Node | None:
        node = self.makers.get(name)
        return node if node is not None and kind_of(node) == kind else None

    def beside(self, node: Node | None, number: float) -> str:
        """The input of a node whose other one is that constant, or ""."""
        for ours, other in (node.input, node.input[::-1]) if node is not None else ():
            value = self.constants.get(other)
            if (
                value is not None
                and value.size == 1
                and value.ndim < 2
                and np.isclose(value, number, 1e-3).all()
            ):
                return str(ours)
        return ""

    def derived(self, name: str, how: str, array: Any) -> str:
        self.constants[new := f"{name}/{how}"] = array
        self.origins[new] = self.origins.get(name, name)
        return new


def simplified(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Also the name in the file of each constant that was made from one. Nodes that are no longer needed stay."""
    state, nodes, aliases = _Rewriting(graph), [], dict[str, str]()
    planning = Planning(graph)
    for node in graph.nodes:
        node.input[:] = [aliases.get(name, name) for name in node.input]
        kind, name = kind_of(node), "".join(node.output[:1])
        if kind in _LAYOUTS and all(given in state.constants for given in node.input):
            [state.constants[name]] = planning.results(node, [state.constants[x] for x in node.input], {})
            # PyTorch writes equal tensors once, and their other names as those of identities.
            state.origins[name] = (
                name if kind == "Identity" else state.origins.get(node.input[0], node.input[0])
            )
            continue
        if kind == "Identity" or (kind == "Dropout" and not any(node.input[2:])):
            aliases[name] = node.input[0]
        for pattern in _PATTERNS.get(kind, ()):
            if (new := pattern(node, state)) is not None:
                node = new
                break
        state.makers[name] = node
        nodes.append(node)
    return attrs.evolve(graph, nodes=nodes, constants=state.constants), state.origins


def _dense(node: Node, *inputs: str, name: str = "") -> Node:
    return helper.make_node("Dense", inputs, node.output, name or node.name, domain=OWN)


def _product_as_dense(node: Node, state: _Rewriting) -> Node | None:
    settings, (x, weight, *bias) = attributes_of(node, state.graph.opset), filter(None, node.input)
    matrix, *vector = (state.constants.get(name) for name in (weight, *bias))
    if matrix is None or matrix.ndim != 2 or matrix.dtype.kind != "f" or settings.keys() - {"transB"}:
        return None
    matrix = matrix if settings else matrix.T
    if any(values is None or values.shape not in (matrix.shape[:1], (1, len(matrix))) for values in vector):
        return None
    flat = [state.derived(name, "flat", state.constants[name].ravel()) for name in bias]
    return _dense(node, x, state.derived(weight, "rows" if settings else "columns", matrix), *flat)


def _with_bias(node: Node, state: _Rewriting) -> Node | None:
    for product, bias in node.input, node.input[::-1]:
        dense, values = state.made_by(product, f"{OWN}.Dense"), state.constants.get(bias)
        if dense is None or len(dense.input) > 2 or values is None:
            continue
        if values.shape == state.constants[dense.input[1]].shape[:1]:
            return _dense(node, *dense.input, bias, name=dense.name)
    return None


def _gelu(node: Node, state: _Rewriting) -> Node | None:
    """The product of x, 1 + erf(x / sqrt(2)) and a half, in any order."""
    for first, second in node.input, node.input[::-1]:
        factors = [second, *inner.input] if (inner := state.made_by(first, "Mul")) is not None else []
        for factor in factors:
            erf = state.made_by(state.beside(state.made_by(factor, "Add"), 1), "Erf")
            if erf is None:
                continue
            ratio = state.made_by(erf.input[0], "Div")
            x = (
                state.beside(ratio, 2**0.5)
                if ratio is not None
                else state.beside(state.made_by(erf.input[0], "Mul"), 0.5**0.5)
            )
            rest = helper.make_node("Mul", [other for other in factors if other != factor], [])
            if (
                x
                and len(rest.input) == 2
                and state.beside(rest, 0.5) == x
                and (ratio is None or ratio.input[0] == x)
            ):
                return helper.make_node("Gelu", [x], node.output, node.name)
    return None


def _channel_slopes(node: Node, state: _Rewriting) -> Node | None:
    slopes = state.constants.get(node.input[1])
    if slopes is None or slopes.shape != (1, slopes.size, 1, 1):
        return None
    return helper.make_node(
        "PRelu", [node.input[0], state.derived(node.input[1], "slopes", slopes[0])], node.output, node.name
    )


def _kept_by_nms(node: Node, state: _Rewriting) -> Node | None:
    """Our own exports turn NonMaxSuppression's list, whose length no shape tells, back into a mask."""
    column = state.made_by(node.input[1], "Gather")
    nms = column and state.made_by(column.input[0], "NonMaxSuppression")
    scores = nms and len(nms.input) == 4 and not nms.attribute and state.made_by(nms.input[1], "Unsqueeze")
    if not (
        nms
        and scores
        and any(scores.input[0] == top.output[0] and top.op_type == "TopK" for top in state.makers.values())
    ):
        return None
    zeros, ones = (state.made_by(node.input[place], "Expand") for place in (0, 2))
    if not (zeros and ones) or [
        np.ravel(state.constants.get(n.input[0], ())).tolist() for n in (zeros, ones)
    ] != [[0], [1]]:
        return None
    return helper.make_node(
        "KeptByNms", [node.input[0], nms.input[0], nms.input[1], nms.input[3]], node.output, domain=OWN
    )


_PATTERNS: dict[str, list[Callable[[Node, _Rewriting], Node | None]]] = {
    "Add": [_with_bias],
    "Gemm": [_product_as_dense],
    "MatMul": [_product_as_dense],
    "Mul": [_gelu],
    "PRelu": [_channel_slopes],
    "ScatterElements": [_kept_by_nms],
}
