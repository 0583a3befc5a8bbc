"""The stock cells for a graph's nodes, and the chains of them that the CPU fast path runs as one operator."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from mindspore import nn

from stepcell.nets.imported.graph import Graph, Node, attributes_of, kind_of
from stepcell.nets.imported.operators.spatial import Window
from stepcell.nets.imported.values import Shape, ints
from stepcell.runtime.blocks import Enlarge, Gelu, Paths, Shortcut

Cells = tuple[nn.Cell, ...]


def _convolution(
    kind: type, weight: Shape, bias: Shape | None = None, *, group: int = 1, **named: Any
) -> Any:
    named["kernel_shape"] = weight[2:]
    extra, is_sized = named.pop("output_padding", 0), named.pop("output_shape", None)
    window, is_transposed = Window.of(**named), kind is nn.Conv2dTranspose
    if (
        len(weight) != 4
        or is_sized
        or window.auto_pad in ("SAME_LOWER", "SAME_UPPER" if is_transposed else "")
    ):
        return None
    pads = window.pads - np.outer(np.broadcast_to(extra, 2), [0, 1])
    channels = (weight[0], weight[1] * group) if is_transposed else (weight[1] * group, weight[0])
    padding = (
        {"pad_mode": "same"}
        if window.auto_pad == "SAME_UPPER"
        else {"pad_mode": "pad", "padding": ints(pads)}
    )
    sizes = {"stride": ints(window.strides), "dilation": ints(window.dilations), "group": group, **padding}
    if pads.min() < 0:
        return None
    return kind(*channels, weight[2:], has_bias=bool(bias), weight_init="zeros", bias_init="zeros", **sizes)


def _layer_norm(weight: Shape, bias: Shape | None = None, *, axis: int = -1, epsilon: float = 1e-5) -> Any:
    return (
        nn.LayerNorm(weight, epsilon=epsilon) if axis == -1 and len(weight) == 1 and bias == weight else None
    )


def _group_norm(weight: Shape, bias: Shape, *, num_groups: int = 0, epsilon: float = 1e-5) -> nn.Cell:
    return nn.GroupNorm(num_groups or weight[0], weight[0], epsilon)


LAYERS: dict[str, Callable[..., nn.Cell | None]] = {
    "Conv": lambda *shapes, **named: _convolution(nn.Conv2d, *shapes, **named),
    "ConvTranspose": lambda *shapes, **named: _convolution(nn.Conv2dTranspose, *shapes, **named),
    "stepcell.Dense": lambda weight, bias=None: nn.Dense(
        *weight[::-1], "zeros", "zeros", has_bias=bool(bias)
    ),
    "BatchNormalization": lambda weight, *_, epsilon=1e-5, momentum=0.9: nn.BatchNorm2d(
        weight[0], epsilon, momentum
    ),
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "PRelu": lambda weight: nn.PReLU(weight[0]) if len(weight) == 1 else None,
}
"""From the shapes of a layer's tensors and its attributes: its cell, or None if no stock one computes it."""


def stateless_cell(node: Node, graph: Graph) -> nn.Cell | None:
    """For a node without weights that has a kernel on the fast path."""
    kind, named = kind_of(node), attributes_of(node, graph.opset)
    if kind == "Relu":
        return nn.ReLU()
    if kind == "LeakyRelu" and 0 <= named.get("alpha", 0.01) <= 1:
        return nn.LeakyReLU(named.get("alpha", 0.01))
    if kind == "Gelu" and not named:
        return Gelu()
    if kind == "DepthToSpace" and named.get("mode") == "CRD":
        return nn.PixelShuffle(named["blocksize"])
    if (
        kind == "MaxPool"
        and len(node.output) == 1
        and named.keys() <= {"kernel_shape", "strides", "pads", "dilations"}
    ):
        window = Window.of(**named)
        is_even = (window.pads[:, 0] == window.pads[:, 1]).all() and (
            window.pads[:, 0] <= window.size // 2
        ).all()
        if len(window.size) == 2 and is_even and (window.dilations == 1).all():
            padding = {"pad_mode": "pad", "padding": ints(window.pads[:, 0])} if window.pads.any() else {}
            return nn.MaxPool2d(ints(window.size), ints(window.strides), **padding)
    if kind == "Resize" and not {"mode", "axes"} & named.keys():
        scales = list(graph.constants.get("".join(node.input[2:3]), ()))
        placing = (
            named.get("coordinate_transformation_mode", "half_pixel"),
            named.get("nearest_mode", "round"),
        )
        if (
            placing in (("asymmetric", "floor"), ("half_pixel", "round"))
            and scales[:2] == [1, 1]
            and len(scales) == 4
        ):
            return Enlarge(int(scales[2])) if scales[2] == scales[3] == int(scales[2]) else None
    return None


class Chain(Shortcut):
    """Cells in a row, or a residual block of them. It does not hold them: they lie under their own paths."""

    def __init__(self, branch: Cells, shortcut: Cells | None = None) -> None:
        super().__init__()
        self.__dict__.update(branch=branch, shortcut=shortcut)

    def paths(self) -> Paths:
        return self.branch, self.shortcut, ()


class Link(NamedTuple):
    """Cells in a row, and the name of the first one's input."""

    cells: Cells
    source: str


def linked(graph: Graph, cells: Mapping[str, nn.Cell]) -> dict[str, Link]:
    """`cells`, by their outputs, joined as far as nothing else reads the tensors between them."""
    uses, links, open_ends = graph.uses(), dict[str, Link](), set[str]()

    def leading_to(name: str, readers: int = 1) -> Link:
        return links[name] if name in open_ends and uses[name] == readers else Link((), name)

    for node in graph.nodes:
        name = node.output[0]
        if name in cells and not _chains(cells[name]):
            links[name] = Link((cells[name],), node.input[0])
            continue
        if name in cells:
            added, absorbed, before = cells[name], [], leading_to(node.input[0])
        elif kind_of(node) == "Add":
            shortcut, branch = sorted(map(leading_to, node.input), key=lambda link: len(link.cells))
            if branch.source != shortcut.source or not any(map(_is_spatial, branch.cells)):
                continue
            absorbed = [end for end in node.input if end != branch.source]
            added, before = Chain(branch.cells, shortcut.cells), leading_to(branch.source, 2)
        else:
            continue
        absorbed += [(branch.source if name not in cells else node.input[0])] if before.cells else []
        for end in absorbed:
            del links[end]
        links[name] = Link((*before.cells, added), before.source)
        open_ends.add(name)
    return links


def _is_spatial(cell: nn.Cell) -> bool:
    return isinstance(cell, nn.Conv2d | nn.Conv2dTranspose | Chain)


def _chains(cell: nn.Cell) -> bool:
    if isinstance(cell, nn.Conv2d | nn.Conv2dTranspose):
        return cell.group == 1 or cell.group == cell.in_channels == cell.out_channels
    return isinstance(cell, nn.BatchNorm2d | nn.ReLU | nn.LeakyReLU | nn.PReLU)
