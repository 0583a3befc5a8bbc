"""A graph from a crop to a heat map for each joint."""

from typing import Any

import numpy as np
from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture, Arrays
from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph, attributes_of, layer_path
from stepcell.nets.imported.layers import LAYERS
from stepcell.nets.imported.tasks.pictures import (
    IMAGENET,
    Feed,
    Fit,
    Note,
    PicturePort,
    keep_statistics,
    names_in,
)
from stepcell.nets.imported.values import Unsupported
from stepcell.nets.pose import published

_STRIDE, _USUAL_SIZE = 4, (256, 192)


class HeatMaps(nn.Cell):
    """(N, 3, H, W) -> (N, joints, H/4, W/4).

    `maps` has a row for each joint, so that the skeleton can change. It is the graph's last layer if that is a
    plain convolution, and else one more that starts as the identity.

    Args:
        chances: Whether a map is a distribution over the joint's places, as the light head's is.
    """

    def __init__(self, onnx: Any, joints: int, chances: bool = False) -> None:
        super().__init__()
        graph = Graph.of(onnx.graph)
        port, last = PicturePort.of(graph), graph.nodes[-1]
        self.feed, self.cut_off, maps = Feed(port, IMAGENET, onnx), layer_path(last, graph.weights), None
        if (
            self.cut_off
            and last.op_type == "Conv"
            and "group" not in (named := attributes_of(last, graph.opset))
        ):
            maps = LAYERS["Conv"]((joints, *graph.weights[last.input[1]][1:]), (joints,), **named)
        if maps is None:
            self.cut_off, count = None, port.maps_of(graph, port.declared or _USUAL_SIZE)[0]
            maps = LAYERS["Conv"]((joints, count, 1, 1), (joints,))
        self.body = ImportedGraph(graph.cut(last.input[:1]) if self.cut_off else graph)
        self.maps: Any = maps
        keep_statistics(self)

    def construct(self, x: Tensor) -> Tensor:
        return self.maps(self.feed.channels_first(self.body(self.feed(x))))

    def added_weights(self, arrays: Arrays) -> Arrays:
        """Those of `maps`, from the graph's."""
        identity = np.eye(self.maps.in_channels, dtype=np.float32)[..., None, None]
        weight = arrays.get(f"{self.cut_off}.weight", identity)
        return {
            "maps.weight": weight,
            "maps.bias": arrays.get(f"{self.cut_off}.bias", np.zeros(len(weight), np.float32)),
        }


def fit(graph: Graph, task: str, note: Note) -> Fit:
    port = PicturePort.of(graph)
    size = port.declared or tuple(note.get("input_shape", (1, 3, *_USUAL_SIZE))[2:])
    count, *sides = port.maps_of(graph, size)
    if tuple(_STRIDE * side for side in sides) != size:
        raise Unsupported("does not give heat maps of a quarter of the picture's size")
    defaults = {
        **published.DEFAULTS,
        "input_size": list(size),
        "sigma": 3.0 if size[0] > 256 else 2.0,
        "bgr": False,
    }
    defaults = {name: note.get("flags", {}).get(name, value) for name, value in defaults.items()}
    facts = published.facts({published.HEAD: (count,)})
    if names_in(note, "joints", count):
        kept = ("joints", "limbs", "classes", "class_ids", "flip_idx", "mean_pose", "settings")
        facts = {name: value for name, value in {**facts, **note}.items() if name in kept}
    defaults |= {"net.options": {"chances": True}} if note.get("chances") else {}
    return Fit(graph, IMAGENET, {}, defaults, facts)


ARCHITECTURE = Architecture(
    cell=HeatMaps, fine_tuning={**published.FINE_TUNING, "lr": 3e-5, "optimizer.rates": {"maps": 30.0}}
)
