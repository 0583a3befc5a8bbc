"""A classifier's graph, cut at a feature map for each stride."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture
from stepcell.nets.backbones.resnet import freeze, freeze_norm
from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.operators import OF_SIZES
from stepcell.nets.imported.tasks.pictures import IMAGENET, Feed, Fit, Note, PicturePort
from stepcell.nets.imported.values import Unsupported

STRIDES, _USUAL_SIZE = (4, 8, 16, 32), (224, 224)


class FeatureMap(NamedTuple):
    name: str
    stride: int
    channels: int
    channels_last: bool


class Backbone(nn.Cell):
    """(N, 3, H, W) -> a feature map for each of `strides`, with `channels`. The arguments are as `ResNet`'s."""

    def __init__(self, onnx: Any, stages: int = 4, frozen_norm: bool = False, frozen_stages: int = 0) -> None:
        super().__init__()
        graph = Graph.of(onnx.graph)
        names, self.strides, self.channels, self.channels_last = zip(
            *_feature_maps(graph)[:stages], strict=True
        )
        self.feed, self.body = Feed(PicturePort.of(graph), IMAGENET, onnx), ImportedGraph(graph.cut(names))
        if frozen_norm:
            freeze_norm(self)
        if frozen_stages:
            stem = next(node.output[0] for node in graph.nodes if graph.weights.keys() & set(node.input))
            self._freeze(graph.cut([stem, *names][:frozen_stages]))

    def construct(self, x: Tensor) -> tuple[Tensor, ...]:
        maps = self.body(self.feed(x))
        if len(self.strides) == 1:
            maps = (maps,)
        outputs: tuple[Tensor, ...] = ()
        for index in range(len(self.strides)):
            outputs += (maps[index].transpose(0, 3, 1, 2) if self.channels_last[index] else maps[index],)
        return outputs

    def _freeze(self, part: Graph) -> None:
        for path in part.weights:
            self.body.planner.parameters[path].requires_grad = False
        for _, cell in self.cells_and_names():
            if isinstance(cell, nn.BatchNorm2d) and not cell.gamma.requires_grad:
                freeze(cell)


def _narrows(graph: Graph) -> Iterator[str]:
    """The tensors through which all that follows sees the picture."""
    varying, left, alive = graph.varying(graph.inputs), graph.uses(), set(graph.inputs)
    for node in graph.nodes:
        left.subtract(() if node.op_type in OF_SIZES else node.input)
        alive = {name for name in (*alive, *node.output) if name in varying and left[name] > 0}
        yield from alive if len(alive) == 1 else ()


@functools.lru_cache(4)
def _feature_maps(graph: Graph) -> list[FeatureMap]:
    """The outputs if there are several, and else the last tensor of each stride."""
    port = PicturePort.of(graph)
    size, found = port.declared or _USUAL_SIZE, {}
    values = port.probe(graph, size)
    for name in graph.outputs if len(graph.outputs) > 1 else _narrows(graph):
        shape = getattr(values[name], "shape", ())
        for stride in STRIDES if len(shape) == 4 else ():
            sides = tuple(math.ceil(side / stride) for side in size)
            if sides in (shape[2:], shape[1:3]):
                is_last = shape[2:] != sides
                found[stride] = FeatureMap(name, stride, shape[3 if is_last else 1], is_last)
    if not found or tuple(sorted(found)) != STRIDES[: len(found)]:
        strides = ", ".join(map(str, sorted(found))) or "none"
        raise Unsupported(f"has no feature maps of the strides 4, 8, 16 and 32 in turn (it has {strides})")
    return [found[stride] for stride in sorted(found)]


def fit(graph: Graph, task: str, note: Note) -> Fit:
    return Fit(graph.cut([found.name for found in _feature_maps(graph)]), IMAGENET, {}, {}, {})


# Exporters fold BatchNorm into the convolutions. Without it, a backbone bears a far lower rate.
ARCHITECTURE = Architecture(cell=Backbone, pretrained_rate=0.1)
