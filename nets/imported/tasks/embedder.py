"""A graph from an aligned face to its embedding, as in InsightFace's packs."""

from typing import Any

from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture
from stepcell.nets.face.recipes import FINE_TUNING, PUBLISHED
from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.tasks.pictures import Feed, Fit, Note, PicturePort, Pixels
from stepcell.nets.imported.values import Unsupported

_MIDDLE = 127.5


class Embedder(nn.Cell):
    """(N, 3, H, W) -> (N, embedding)."""

    def __init__(self, onnx: Any, input_std: float) -> None:
        super().__init__()
        graph = Graph.of(onnx.graph)
        self.feed = Feed(PicturePort.of(graph), Pixels(_MIDDLE, input_std, 255.0), onnx)
        self.body = ImportedGraph(graph)

    def construct(self, x: Tensor) -> Tensor:
        return self.body(self.feed(x)).reshape(x.shape[0], -1)


def fit(graph: Graph, task: str, note: Note) -> Fit:
    port = PicturePort.of(graph)
    size = port.declared or (112, 112)
    shape, *more = port.output_shapes(graph, size)
    lengths = [length for length in shape if length > 1]
    if more or len(lengths) != 1:
        raise Unsupported("does not give one embedding for each picture")
    own = {name: note[name] for name in ("input_std", "flip_test") if name in note}
    defaults = {**PUBLISHED, **own, **({"detector": None} if note and "landmarks" not in note else {})}
    facts = {"threshold": note["threshold"]} if isinstance(note.get("threshold"), float) else {}
    pixels = Pixels(_MIDDLE, own.get("input_std", _MIDDLE), 255.0)
    return Fit(graph, pixels, {"input_size": list(size), "net.embedding": lengths[0]}, defaults, facts)


ARCHITECTURE = Architecture(cell=Embedder, fine_tuning=FINE_TUNING)
