"""A graph from a picture to a picture, for denoising and editing."""

import functools
from typing import Any

from mindspore import Tensor, nn

from stepcell.nets.architectures import Architecture
from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.tasks.pictures import PLAIN, Feed, Fit, Note, PicturePort, keep_statistics
from stepcell.nets.imported.values import Unsupported
from stepcell.nets.restoration.enlarge import to_multiple
from stepcell.nets.restoration.parts import FINE_TUNING, enlarging
from stepcell.runtime.errors import InputError

_MULTIPLES, _SIDE = (1, 2, 4, 8, 16, 32, 64), 128


class Restorer(nn.Cell):
    """(N, C, H, W) -> (N, C, sH, sW). The input is mirrored out to a size that the graph takes."""

    def __init__(self, onnx: Any, out_channels: int, scale: int) -> None:
        super().__init__()
        graph = Graph.of(onnx.graph)
        port, self.scale, self.size_multiple = _measured(graph)
        if (out_channels, scale) != (port.channels, self.scale):
            raise InputError(
                f"The ONNX graph has --channels {port.channels} and --scale {self.scale}. Leave those to the file."
            )
        self.rows, self.columns = port.fixed or (self.size_multiple,) * 2
        self.only_side = port.fixed and min(port.fixed)
        self.feed, self.body = Feed(port, PLAIN, onnx), ImportedGraph(graph)
        keep_statistics(self)

    def construct(self, x: Tensor) -> Tensor:
        padded = to_multiple(x, self.rows, self.columns)
        y = self.feed.undone(self.body(self.feed(padded)))
        return y if padded.shape == x.shape else y[:, :, : self.scale * x.shape[2], : self.scale * x.shape[3]]


@functools.lru_cache(4)
def _measured(graph: Graph) -> tuple[PicturePort, int, int]:
    """Also the enlargement, and the number of which both sides must be multiples."""
    port, cause = PicturePort.of(graph, (1, 3)), Unsupported()
    for multiple in _MULTIPLES:
        height, width = port.fixed or (_SIDE + multiple,) * 2
        try:
            shape = port.maps_of(graph, (height, width))
            if not (scale := shape[1] // height) or shape != (port.channels, scale * height, scale * width):
                raise Unsupported("does not give a picture of the same size, or of a multiple of it")
        except Unsupported as error:
            cause = error
        else:
            return port, scale, multiple
    raise cause


def fit(graph: Graph, task: str, note: Note) -> Fit:
    port, scale, _ = _measured(graph)
    if task == "denoising" and scale > 1:
        raise Unsupported(f"enlarges {scale} times, as models of the task editing do")
    defaults = {"patch": min(port.fixed) if port.fixed else FINE_TUNING["patch"]}
    facts = {name: note[name] for name in ("real_noise", "least_bits") if name in note}
    if task == "editing":
        return Fit(graph, PLAIN, enlarging(port.channels, scale), defaults, facts)
    if isinstance(sigma := note.get("sigma"), list) and sigma:
        defaults |= {"blind": True, "max_sigma": sigma[-1]}
    elif sigma:
        defaults |= {"sigma": sigma}
    return Fit(graph, PLAIN, {"channels": port.channels}, defaults, {"real_noise": not sigma} | facts)


ARCHITECTURE = Architecture(
    cell=Restorer, fine_tuning={name: value for name, value in FINE_TUNING.items() if name != "patch"}
)
