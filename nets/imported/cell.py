"""An ONNX graph as a cell."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn
from mindspore.common.initializer import initializer
from mindspore.ops.primitive import constexpr

from stepcell.nets.imported.graph import Graph, attributes_of, kind_of, layer_path
from stepcell.nets.imported.layers import LAYERS, Chain, linked, stateless_cell
from stepcell.nets.imported.planning import Planning, Shortcuts, Values, leaf
from stepcell.nets.imported.program import Program
from stepcell.nets.imported.sizes import planned
from stepcell.nets.imported.values import Shape, Unsupported, Value, call, reshape
from stepcell.runtime.errors import InputError

_KEPT_PROGRAMS = 32
_NORM_LEAVES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


class Group(nn.Cell):
    """A part of a path. It only holds layers and weights."""


@ms.jit_class
class Planner:
    """Makes a program for each set of input shapes, with all arithmetic on shapes done."""

    def __init__(self, graph: Graph, parameters: dict[str, ms.Parameter], shortcuts: Shortcuts) -> None:
        self.graph, self.parameters, self.shortcuts = graph, parameters, shortcuts
        self.programs: dict[tuple[Shape, ...], Program] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"programs": {}}

    def program(self, shapes: tuple[Shape, ...]) -> Program:
        shapes, ports = tuple(tuple(map(int, shape)) for shape in shapes), self.graph.inputs
        if len(shapes) != len(ports):
            raise InputError(
                f"The ONNX graph takes {len(ports)} inputs, not {len(shapes)}: {', '.join(ports)}."
            )
        if shapes not in self.programs:
            inputs = [
                leaf(None, shape, port.dtype) for shape, port in zip(shapes, ports.values(), strict=True)
            ]
            try:
                outputs = planned(Planning(self.graph, self.parameters, self.shortcuts), inputs)
            except Unsupported as error:
                given = " and ".join("x".join(map(str, shape)) for shape in shapes)
                raise InputError(f"The ONNX graph cannot run on {given}: {error}.") from None
            if len(self.programs) >= _KEPT_PROGRAMS:
                del self.programs[next(iter(self.programs))]
            self.programs[shapes] = Program(inputs, outputs)
        return self.programs[shapes]


@constexpr(reuse_result=False)
def _program(planner: Planner, shapes: tuple[Shape, ...]) -> Program:
    """The compiler leaves this to Python."""
    return planner.program(shapes)


class ImportedGraph(nn.Cell):
    """The graph's inputs in its order -> its output, or a tuple of them. The weights start at 0."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        graph.require_supported()
        self.planner = planner = Planner(graph, {}, {})
        self.steps = nn.CellList()
        cells = dict(self._layers(graph))
        for path, shape in graph.weights.items():
            if path not in planner.parameters:
                planner.parameters[path] = weight = ms.Parameter(initializer("zeros", shape), path)
                holder, name = self._place(path)
                holder.insert_param_to_cell(name, weight)
        shortcuts = {}
        for output, link in linked(graph, cells).items():
            cell = link.cells[0] if len(link.cells) == 1 else Chain(link.cells)
            self.steps.extend(list(_unheld(cell)))
            shortcuts[output] = partial(_through, cell, link.source)
        planner.shortcuts = shortcuts
        for path, weight in planner.parameters.items():
            weight.name = path

    def construct(self, *inputs: Tensor) -> Any:
        shapes: tuple[Shape, ...] = ()
        for x in inputs:
            shapes += (x.shape,)
        return _program(self.planner, shapes).run(*inputs)

    def _layers(self, graph: Graph) -> Iterator[tuple[str, nn.Cell]]:
        """Each with the name of its output. Nodes with the same weights share theirs."""
        layers: dict[str, nn.Cell | None] = {}
        varying = graph.varying([*graph.inputs, *graph.weights])
        for node in graph.nodes:
            if (path := layer_path(node, graph.weights)) is None:
                cell = stateless_cell(node, graph) if varying.intersection(node.input[:1]) else None
            elif path in layers or any(node.output[1:]):
                cell = layers.get(path)
            else:
                tensors = [name for name in node.input[1:] if name]
                shapes = [graph.weights[name] for name in tensors]
                if node.op_type == "PRelu":  # Its cell has the slopes on axis 1 of a picture.
                    shapes = [shapes[0][:1] if shapes[0][1:] == (1, 1) else (0, 0)]
                cell = layers[path] = LAYERS[kind_of(node)](*shapes, **attributes_of(node, graph.opset))
                if cell is not None:
                    holder, name = self._place(path)
                    holder.insert_child_to_cell(name, cell)
                    self.planner.parameters |= {
                        name: _tensor_of(cell, name.rpartition(".")[2]) for name in tensors
                    }
            if cell is not None:
                yield node.output[0], cell

    def _place(self, path: str) -> tuple[nn.Cell, str]:
        """The cell that is to hold `path`, and the name in it. A name that cells have already gets an underscore."""
        holder, parts = self, path.split(".")
        for depth, part in enumerate(parts, 1):
            if hasattr(holder, part) and not isinstance(getattr(holder, part), Group):
                part += "_"
            if depth < len(parts):
                if not hasattr(holder, part):
                    holder.insert_child_to_cell(part, Group())
                holder = getattr(holder, part)
        return holder, part


def _tensor_of(cell: nn.Cell, name: str) -> ms.Parameter:
    return (
        cell.w
        if isinstance(cell, nn.PReLU)
        else getattr(cell, _NORM_LEAVES[name] if hasattr(cell, "gamma") else name)
    )


def _members(cell: nn.Cell) -> Iterator[nn.Cell]:
    yield cell
    for member in (*cell.branch, *(cell.shortcut or ())) if isinstance(cell, Chain) else ():
        yield from _members(member)


def _unheld(cell: nn.Cell) -> Iterator[nn.Cell]:
    return (member for member in _members(cell) if not list(member.get_parameters()))


def _through(cell: nn.Cell, source: str, values: Values) -> Value | None:
    """None where the cell cannot take the tensor, and the operator's function must."""
    x, members = values[source], list(_members(cell))
    if np.dtype(x.dtype).kind != "f":
        return None
    if x.ndim != 4 and any(isinstance(member, nn.PReLU) for member in members):
        raise Unsupported("slopes of (C, 1, 1) need a picture")
    if x.ndim != 4 and any(isinstance(member, nn.BatchNorm2d | nn.GroupNorm) for member in members):
        return reshape(call(cell, reshape(x, (*x.shape[:2], -1, 1))), x.shape)
    return call(cell, x)
