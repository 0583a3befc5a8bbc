"""Which of a graph's arrays are weights, and the path of each. ONNX itself tells neither."""

import itertools
import re
import zlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from stepcell.nets.imported.graph import LAYER_LEAVES, Graph, Node, attributes_of, kind_of, known_inputs
from stepcell.nets.imported.operators import OF_SIZES

_LEARNT = re.compile(
    r"(?i)(weight|bias|gamma|beta|alpha|token|embed(ding)?s?|table|scale\d?|lambda\d?|kernel|w_0)$"
)
_FIXED = re.compile(r"(?i)(mask|anchors?|mean|std|grid|coords|index|filt|points|constant(_\d+)?_output_0)$")
_UNNAMED = re.compile(r"(?i)::|constant|^[a-z_]*\d*$|/")
_LEAF = re.compile(r"(?i)[._](weight|bias|gamma|beta|kernel|[wb](_0)?)$")
_FEW = 4  # So many values may be a picture's mean, or the scales of a resize.


def with_weights(graph: Graph, origins: Mapping[str, str]) -> tuple[Graph, dict[str, Any]]:
    """The graph with its weights under their paths, and their values."""
    fixed, paths, weights = _settings(graph), _Paths(), dict[str, Any]()
    layers, loose, nodes = dict[Any, str](), dict[str, str](), []

    def is_weight(name: str) -> bool:
        return (
            name in graph.constants
            and name not in fixed
            and _looks_learnt(origins.get(name, name), graph.constants[name])
        )

    for old in graph.nodes:
        (node := type(old)()).CopyFrom(old)
        kind, tensors = kind_of(node), [name for name in node.input[1:] if name]
        is_layer = kind in LAYER_LEAVES and all(name in graph.constants for name in tensors)
        if is_layer and (
            kind == "BatchNormalization" or is_weight(tensors[0]) or _is_affine(kind, tensors, graph)
        ):
            # A layer that runs twice may have its transposed weight twice in the file. Its bias tells.
            sources = [origins.get(name, name) for name in tensors]
            sums = [zlib.crc32(np.ascontiguousarray(graph.constants[name]).data) for name in tensors]
            key = kind, *(_stems(sources) or sources), *sums, repr(attributes_of(node))
            if key not in layers:
                layers[key] = paths.new(
                    next(iter(_stems(sources)), _scope(node) or f"{node.op_type.lower()}{len(layers)}")
                )
            node.input[1:] = [f"{layers[key]}.{leaf}" for leaf in LAYER_LEAVES[kind][: len(tensors)]]
            weights |= {
                path: graph.constants[name] for path, name in zip(node.input[1:], tensors, strict=True)
            }
        else:
            for place, name in enumerate(node.input):
                if name not in loose and is_weight(name):
                    origin = origins.get(name, name)
                    is_named = _LEARNT.search(origin) or not _UNNAMED.search(origin)
                    loose[name] = paths.new(
                        origin if is_named else f"{_scope(node) or 'tensors'}.weight{len(loose)}"
                    )
                    weights[loose[name]] = graph.constants[name]
                node.input[place] = loose.get(name, name)
        nodes.append(node)
    taken = {name for node in nodes for name in node.output} | set(graph.inputs)
    if clash := taken & weights.keys():
        raise ValueError(f"both a weight and a result are called {min(clash)}")
    constants = {name: array for name, array in graph.constants.items() if name not in weights}
    shapes = {path: array.shape for path, array in weights.items()}
    named = attrs.evolve(graph, nodes=nodes, constants=constants, weights=shapes).cut(graph.outputs)
    return named, {path: np.require(weights[path], np.float32, "C") for path in named.weights}


def _settings(graph: Graph) -> set[str]:
    """The tensors from which a shape or another setting is computed."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        found.update(known_inputs(node))
        if node.op_type not in OF_SIZES and found.intersection(filter(None, node.output)):
            found.update(node.input)
    return found


def _looks_learnt(name: str, array: Any) -> bool:
    """By its name, or else by its values: masks, grids and fixed filters have few, or round ones."""
    if array.dtype != np.float32 or not array.size or not np.abs(array).max() < 1e6 or _FIXED.search(name):
        return False
    if _LEARNT.search(name):
        return True
    sample = array.ravel()[np.random.default_rng(0).integers(array.size, size=512)]
    distinct = np.unique(sample)
    return array.size > _FEW and len(distinct) > min(array.size / 2, 64) and bool((distinct * 256 % 1).any())


def _is_affine(kind: str, tensors: list[str], graph: Graph) -> bool:
    """PyTorch spells GroupNorm with an InstanceNorm of ones and zeros, which is no layer."""
    return kind == "LayerNormalization" or (
        kind.endswith("Normalization") and np.ptp(graph.constants[tensors[0]]) > 0
    )


def _stems(tensors: list[str]) -> list[str]:
    """The layer's name in each of its tensors' names that has one."""
    return [stem for name in tensors if (stem := _LEAF.sub("", name)) != name and "::" not in name]


def _scope(node: Node) -> str:
    """PyTorch calls a node `/layer1/layer1.0/conv1/Conv`, after the modules that ran it."""
    scopes = node.name.strip("/").split("/")[:-1]
    return ".".join(a for a, b in itertools.pairwise([*scopes, ""]) if not b.startswith(f"{a}."))


class _Paths:
    """Makes dotted paths of names, such that none is another one or lies below it."""

    def __init__(self) -> None:
        self.ends, self.groups = set[str](), set[str]()

    def new(self, name: str) -> str:
        parts = [
            re.sub(r"\W+", "_", part, flags=re.ASCII).strip("_")[:80] for part in re.split(r"[./]", name)
        ]
        parts, path = [part for part in parts if part][-16:] or ["tensor"], ""
        for depth, part in enumerate(parts, 1):
            is_last = depth == len(parts)
            choices = (f"{path}{part}{f'_{n}' if n > 1 else ''}" for n in itertools.count(1))
            path = next(c for c in choices if c not in self.ends and not (is_last and c in self.groups))
            (self.ends if is_last else self.groups).add(path)
            path += "" if is_last else "."
        return path
