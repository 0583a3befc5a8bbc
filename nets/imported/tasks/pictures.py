"""How a graph takes pictures: its input, the range and order of its colours, and the sizes that it runs on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Settings
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.planning import Planning, Values, leaf
from stepcell.nets.imported.sizes import has_sides_built_in
from stepcell.nets.imported.values import Shape, Unsupported
from stepcell.runtime.errors import InputError

Note = Mapping[str, Any]
"""What one of our exports for the same task says of itself. It is empty for any other file."""
Size = tuple[int, int]
_COLOURS = (1, 3)


@attrs.frozen
class Pixels:
    """A network takes (x - mean) / std, of values from 0 to `white`."""

    mean: Any = 0.0
    std: Any = 1.0
    white: float = 1.0
    bgr: bool = False


PLAIN, IMAGENET = Pixels(), Pixels(list(IMAGENET_MEAN), list(IMAGENET_STD))


class Fit(NamedTuple):
    """How a graph serves a task."""

    graph: Graph
    """The part that the task's cell is built from."""
    pixels: Pixels
    """What networks of its kind take."""
    needs: Settings
    """The settings that the graph fixes."""
    defaults: Settings
    facts: Settings
    assumed: str = ""
    """What else of `defaults` is only usual, in words."""


@attrs.frozen
class PicturePort:
    name: str
    channels: int
    channels_last: bool
    declared: Size | None
    """The height and width in the file."""
    fixed: Size | None
    """The same, if no others will do."""

    @classmethod
    def of(cls, graph: Graph, colours: tuple[int, ...] = (3,), alone: bool = True) -> "PicturePort":
        found = [name for name, port in graph.inputs.items() if port.shape is None or len(port.shape) == 4]
        if not found or (alone and len(graph.inputs) > 1):
            raise Unsupported("does not take one batch of pictures")
        dtype, shape = graph.inputs[found[0]]
        _, *sides = shape or (None,) * 4
        channels_last = sides[0] not in _COLOURS and sides[2] in _COLOURS
        channels = sides.pop(2 if channels_last else 0) or 3
        if dtype.kind != "f" or channels not in colours:
            raise Unsupported(f"takes {channels} channels of {dtype}, not {colours[-1]} of floats")
        size = (sides[0], sides[1]) if sides[0] and sides[1] else None
        return cls(found[0], channels, channels_last, size, size if has_sides_built_in(graph) else None)

    def probe(self, graph: Graph, size: Size) -> Values:
        """All tensors, for their shapes on pictures of that size. Other inputs are a mask, or sizes."""
        batch = (graph.inputs[self.name].shape or (1,))[0] or 1
        inputs = []
        for name, (dtype, shape) in graph.inputs.items():
            sides: Shape
            if name == self.name:
                sides = (*size, self.channels) if self.channels_last else (self.channels, *size)
            else:
                declared = (shape or ())[1:]
                sides = tuple(
                    a or b for a, b in zip(declared, size if len(declared) == 2 else (2,), strict=False)
                )
            inputs.append(leaf(None, (batch, *sides), dtype))
        return Planning(graph).values(inputs)

    def output_shapes(self, graph: Graph, size: Size) -> list[Shape]:
        """Of one sample."""
        values = self.probe(graph, size)
        for name in graph.outputs:
            if isinstance(values[name], Exception):
                raise Unsupported("cannot run on {}x{} pixels: {}".format(*size, values[name]))
        return [values[name].shape[1:] for name in graph.outputs]

    def maps_of(self, graph: Graph, size: Size) -> Shape:
        """The channels, height and width of the only output."""
        shapes = self.output_shapes(graph, size)
        if len(shapes) > 1 or len(shapes[0]) != 3:
            raise Unsupported("does not give one batch of maps")
        return (shapes[0][2], *shapes[0][:2]) if self.channels_last else shapes[0]


def own_normalisation(graph: Graph) -> Pixels | None:
    """What a graph takes that starts by normalising its input."""
    name = PicturePort.of(graph, _COLOURS, alone=False).name
    for node in (node for node in graph.nodes if node.op_type != "Shape"):
        if name not in node.input:
            continue
        if node.op_type in ("Cast", "Identity", "Transpose"):
            name = node.output[0]
            continue
        given = [graph.constants[other] for other in node.input if other in graph.constants]
        if node.op_type not in ("Add", "Sub", "Mul", "Div") or not given:
            return None
        amount = np.abs(given[0]).max()
        if amount < 0.02 if node.op_type == "Mul" else amount > 50:
            return Pixels(white=255.0)
        return PLAIN if node.op_type in ("Add", "Sub") else None
    return None


class Feed(nn.Cell):
    """Turns the pictures (N, C, H, W) that a task makes, which are `given`, into those that are `wanted`."""

    def __init__(self, port: PicturePort, given: Pixels, wanted: Pixels) -> None:
        super().__init__()
        if {np.size(wanted.mean), np.size(wanted.std)} - {1, port.channels}:
            raise InputError(
                f"The ONNX graph takes {port.channels} channels. Give as many means and deviations, or one."
            )
        order = np.arange(port.channels)[:: -1 if wanted.bgr else 1]
        mean, std = (
            np.broadcast_to(x, port.channels)[order] * wanted.white / given.white
            for x in (given.mean, given.std)
        )
        scale, shift = (np.reshape(x / wanted.std, (1, -1, 1, 1)) for x in (std, mean - wanted.mean))
        self.scales = not (np.allclose(scale, 1) and np.allclose(shift, 0))
        self.scale, self.shift = Tensor(scale.astype(np.float32)), Tensor(shift.astype(np.float32))
        self.order, self.swaps, self.channels_last = (
            Tensor(order.astype(np.int32)),
            wanted.bgr,
            port.channels_last,
        )

    def construct(self, x: Tensor) -> Tensor:
        if self.swaps:
            x = ops.gather(x, self.order, 1)
        if self.scales:
            x = x * self.scale + self.shift
        return x.transpose(0, 2, 3, 1) if self.channels_last else x

    def channels_first(self, y: Tensor) -> Tensor:
        return y.transpose(0, 3, 1, 2) if self.channels_last else y

    def undone(self, y: Tensor) -> Tensor:
        """A picture that the graph gives, as the task has its own."""
        y = self.channels_first(y)
        if self.scales:
            y = (y - self.shift) / self.scale
        return ops.gather(y, self.order, 1) if self.swaps else y


def keep_statistics(network: nn.Cell) -> None:
    """BatchNorm keeps the file's statistics, as those of a few pictures do harm. Its scale and shift still train."""
    for _, cell in network.cells_and_names():
        if isinstance(cell, nn.BatchNorm2d):
            cell.use_batch_statistics = False


def names_in(note: Note, key: str, count: int) -> bool:
    """Whether the note has so many names under that key."""
    names = note.get(key)
    return isinstance(names, list) and len(names) == count and all(isinstance(name, str) for name in names)
