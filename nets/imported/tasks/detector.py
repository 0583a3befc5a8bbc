"""A graph from a picture to logits and boxes for a set of queries, as DETR, RT-DETR and D-FINE give them."""

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Arrays
from stepcell.nets.detection.coco import COCO_SLOTS, USED_CLASSES, class_facts
from stepcell.nets.detection.detr import SetDetector, shares_of
from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.tasks.pictures import (
    IMAGENET,
    PLAIN,
    Feed,
    Fit,
    Note,
    PicturePort,
    Size,
    keep_statistics,
    names_in,
)
from stepcell.nets.imported.values import Unsupported

_USUAL_SIZE = (640, 640)


class Head(nn.Cell):
    """A query's logits and box, joined -> both. `logits` starts as the identity, so that the classes can change."""

    def __init__(self, known: int, classes: int) -> None:
        super().__init__()
        self.logits, self.slice = nn.Dense(known, classes + 1, "zeros", "zeros"), ops.Slice()

    def construct(self, states: Tensor) -> tuple[Tensor, Tensor]:
        batch, count, width = states.shape
        logits = self.logits(self.slice(states, (0, 0, 0), (batch, count, width - 4)))
        return logits.astype(ms.float32), self.slice(states, (0, 0, width - 4), (batch, count, 4))


class Detector(SetDetector):
    def __init__(self, onnx: Any, classes: int, softmax: bool = False) -> None:
        graph = Graph.of(onnx.graph)
        port, (queries, known) = _measured(graph)
        super().__init__(classes, queries, 1, softmax)
        self.feed, self.body, self.head = (
            Feed(port, IMAGENET, onnx),
            ImportedGraph(graph),
            Head(known, classes),
        )
        masks = [mask for name, mask in graph.inputs.items() if name != port.name]
        self.is_masked, self.mask_is_first = bool(masks), next(iter(graph.inputs)) != port.name
        sides: Any = masks[0].shape if masks else (0, 0, 0)
        self.mask_rows, self.mask_columns = sides[1] or 0, sides[2] or 0
        self.mask_type = Tensor(np.zeros((), masks[0].dtype)).dtype if masks else None
        keep_statistics(self)

    def states(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        x, shares = self.feed(images), shares_of(images, sizes)
        if self.is_masked:
            rows, columns = self.mask_rows or images.shape[2], self.mask_columns or images.shape[3]
            mask = inside(shares, rows, columns).astype(self.mask_type)
            logits, boxes = self.body(mask, x) if self.mask_is_first else self.body(x, mask)
        else:  # Its boxes are fractions of all that it sees.
            logits, boxes = self.body(x)
            boxes = boxes / shares
        return (ops.concat((logits.astype(ms.float32), boxes.astype(ms.float32)), 2),)

    def added_weights(self, arrays: Arrays) -> Arrays:
        known = self.head.logits.in_channels
        weight = np.eye(known + (not self.softmax), known, dtype=np.float32)
        return {"head.logits.weight": weight, "head.logits.bias": np.zeros(len(weight), np.float32)}


class Exported(nn.Cell):
    """One of our own exports, which ends in boxes and scores. With `blank`, its padding has the mean colour."""

    takes_sizes = True

    def __init__(self, graph: Graph, blank: bool) -> None:
        super().__init__()
        self.body, self.blank, self.passes_sizes = ImportedGraph(graph), blank, len(graph.inputs) > 1

    def construct(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        if self.blank:
            images = images * inside(shares_of(images, sizes), *images.shape[2:]).expand_dims(1)
        return self.body(images, sizes) if self.passes_sizes else self.body(images)


def inside(shares: Tensor, rows: int, columns: int) -> Tensor:
    """(N, rows, columns): 1 on the part of a grid over the canvas that the image covers."""
    across, down, _, _ = ops.Split(2, 4)(shares)
    x, y = (
        (ops.arange(columns, dtype=ms.float32) + 0.5) / columns,
        (ops.arange(rows, dtype=ms.float32) + 0.5) / rows,
    )
    return (x.reshape(1, 1, -1) < across).astype(ms.float32) * (y.reshape(1, -1, 1) < down).astype(ms.float32)


def build(onnx: Any, classes: int, softmax: bool = False, blank: bool | None = None) -> nn.Cell:
    return Detector(onnx, classes, softmax) if blank is None else Exported(Graph.of(onnx.graph), blank)


@functools.lru_cache(4)
def _measured(graph: Graph) -> tuple[PicturePort, tuple[int, ...]]:
    """Also the shape of a picture's logits."""
    port = PicturePort.of(graph, alone=False)
    return port, port.output_shapes(graph, port.declared or _USUAL_SIZE)[0]


def _logits_and_boxes(graph: Graph, port: PicturePort, size: Size) -> list[str]:
    """The outputs, or else the tensors from which a file for deployment picks its best detections."""
    shapes, (pick, *_) = (
        port.output_shapes(graph, size),
        [*(n for n in graph.nodes[::-1] if n.op_type == "TopK"), None],
    )
    if len(shapes) == 2 and all(len(shape) == 2 for shape in shapes) and 4 in (shapes[0][1], shapes[1][1]):
        is_turned = shapes[1][1] != 4 or (
            shapes[0][1] == 4 and any(w in graph.outputs[0] for w in ("box", "det"))
        )
        return list(graph.outputs[:: -1 if is_turned else 1])
    scores = [node for node in graph.cut(pick.input[:1]).nodes if node.op_type == "Sigmoid"] if pick else []
    values, sized = port.probe(graph, size), graph.varying(graph.inputs.keys() - {port.name})
    if scores and sized and len(shape := values[logits := scores[-1].input[0]].shape) == 3:
        for node in graph.nodes[::-1]:
            boxes = values[name := node.output[0]]
            is_centred = (
                node.op_type != "Concat" and name not in sized
            )  # Corners are joined from their parts.
            if is_centred and getattr(boxes, "shape", ()) == (*shape[:2], 4) and boxes.dtype.kind == "f":
                return [logits, name]
    raise Unsupported("does not give logits (N, queries, classes) and boxes (N, queries, 4)")


def _fit_export(graph: Graph, note: Note) -> Fit:
    if "nms" in note:
        raise Unsupported("ends in an NMS. Take the model that it was exported from")
    (height, width), steps = note["input_shape"][2:], note["postprocessing"]
    needs = {"image_size": max(height, width), "aspect": width / height, "short_side": None}
    defaults = {name: steps[name] for name in ("nms_iou", "max_detections")} | {
        "draw_score": steps["min_score"]
    }
    defaults |= {
        "net.options": {"blank": any(note["preprocessing"]["padding"])},
        "stretch": note.get("stretch", False),
    }
    defaults |= {"tile": note["tiles"]["side"]} if "tiles" in note else {}
    defaults |= {"min_score": 0.0} if len(graph.inputs) > 1 else {}
    return Fit(graph, IMAGENET, needs, defaults, {name: note[name] for name in ("classes", "class_ids")})


def fit(graph: Graph, task: str, note: Note) -> Fit:
    port = PicturePort.of(graph, alone=False)
    size = port.declared or _USUAL_SIZE
    if names_in(note, "classes", len(note.get("class_ids", ()))):
        return _fit_export(graph, note)
    graph = graph.cut(_logits_and_boxes(graph, port, size))
    others = [other.shape for name, other in graph.inputs.items() if name != port.name]
    if len(others) > 1 or any(len(shape or ()) != 3 for shape in others):
        raise Unsupported("takes more than pictures and their masks")
    count = _measured(graph)[1][1]
    softmax = count == len(COCO_SLOTS) + 1 or (bool(others) and count != len(COCO_SLOTS))
    is_real_time = not softmax and not others and count != len(COCO_SLOTS)
    if port.declared or is_real_time:
        sizes = {"stretch": True, "image_size": max(size), "aspect": size[1] / size[0], "short_side": None}
    else:
        sizes = {"short_side": 800, "image_size": 1333}
    facts = class_facts(count - softmax, first_id=0)
    facts |= USED_CLASSES if count - softmax == len(USED_CLASSES["classes"]) else {}
    defaults = {**sizes, "net.softmax": softmax, "nms_iou": 1.0, "min_score": 0.0}
    assumed = [f"--{name} {str(defaults.get(name, False)).lower()}" for name in ("stretch", "net.softmax")]
    assumed += ["COCO's classes"] if facts else []
    return Fit(graph, PLAIN if is_real_time else IMAGENET, {}, defaults, facts, ", ".join(assumed))


ARCHITECTURE = Architecture(
    cell=Detector,
    build=build,
    fine_tuning={
        "steps": 800,
        "batch_size": 2,
        "lr": 1e-5,
        "optimizer": {"weight_decay": 1e-4, "rates": {"head.logits": 100.0}},
        "clip_norm": 0.1,
    },
)
