"""An ONNX file as a published model of a task: its settings, its facts, and how its weights reach the network."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
from mindspore import nn

from stepcell.nets.architectures import ARCHITECTURES, IMPORTED, Arrays, Published
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.tasks.pictures import Fit, Pixels, own_normalisation
from stepcell.nets.imported.values import Unsupported
from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate
from stepcell.runtime.state import state_of
from stepcell.weights.onnx_import.importing import OnnxFile, refusing
from stepcell.weights.published import their_names
from stepcell.weights.recognition import Recognised

_FACE_SIDES = (112, 160)  # A classifier's signature is an embedder's, but for its size.


class Fitted(NamedTuple):
    recognised: Recognised
    weights: Arrays
    settings: dict[str, Any]
    facts: dict[str, Any]
    assumed: str | None
    """What is taken as usual beside the pixels, in words. None if the file states those."""


def fitted(file: OnnxFile, task: str, outputs: Sequence[str] | None) -> Fitted:
    """`task` may be "backbone". The file keeps the answer, since a command asks several times."""
    if (task, outputs) not in file.fits:
        file.fits[task, outputs] = _fitted(file, task, outputs)
    return file.fits[task, outputs]


def _fitted(file: OnnxFile, task: str, outputs: Sequence[str] | None) -> Fitted:
    (graph, weights), note = file.part(outputs), _note(file)
    is_ours = note.get("task") == task and not outputs
    group = "backbone" if task == "backbone" else "net"
    with refusing(file.path):
        try:
            fit = _fit(graph, task, note if is_ours else {})
        except Unsupported as error:
            other = (
                "Give a classifier as --backbone.pretrained, or"
                if task in ("pose", "detection")
                else "You may"
            )
            raise InputError(
                f"{file.path}: {error}, so it is no {task}{' model' * (group == 'net')}. "
                f"It turns {_signature(graph)} into {', '.join(graph.outputs)}. "
                f"{other} name other tensors with --{group}.onnx.outputs."
            ) from None
        stated = fit.pixels if is_ours else _stated_pixels(note)
        pixels = attrs.asdict(stated or own_normalisation(graph) or fit.pixels)
        needs = {f"{group}.name": IMPORTED[task], f"{group}.onnx.graph": fit.graph.stored(), **fit.needs}
    settings = {**fit.defaults, **{f"{group}.onnx.{name}": value for name, value in pixels.items()}, **needs}
    recognised = Recognised(IMPORTED[task], _PUBLISHED, needs, "")
    return Fitted(recognised, weights, settings, dict(fit.facts), None if stated else fit.assumed)


def task_of(file: OnnxFile, outputs: Sequence[str] | None) -> str:
    """The one that the file names, or else the first that its inputs and outputs suit."""
    if isinstance(task := _note(file).get("task"), str) and task in IMPORTED.keys() - {"backbone"}:
        return task
    graph, _ = file.part(outputs)
    for task in ("denoising", "editing", "pose", "detection", "face"):
        with suppress(Unsupported):
            if _fit(graph, task, {}).needs.get("input_size", _FACE_SIDES)[0] in _FACE_SIDES:
                return task
    raise InputError(
        f"{file.path}: turns {_signature(graph)} into {', '.join(graph.outputs)}, which suits no task. "
        "Pass trainer=, or open it as a cell with stepcell.import_onnx."
    )


def _fit(graph: Graph, task: str, note: dict[str, Any]) -> Fit:
    return locate(f"stepcell.nets.{ARCHITECTURES[IMPORTED[task]].home}:fit")(graph, task, note)


def _note(file: OnnxFile) -> dict[str, Any]:
    """The file's metadata, whose values are JSON, over the JSON file of the same name beside it."""
    note: dict[str, Any] = {}
    if "task" not in file.metadata:
        with suppress(OSError, ValueError, TypeError):
            note |= json.loads(file.path.with_suffix(".json").read_bytes())
    for key, text in file.metadata.items():
        with suppress(ValueError, RecursionError):
            note[key] = json.loads(text)
    return note


def _stated_pixels(note: dict[str, Any]) -> Pixels | None:
    stated = {name: note[name] for name in attrs.fields_dict(Pixels) if name in note}
    return Pixels(**stated) if stated else None


def _signature(graph: Graph) -> str:
    shapes = ("x".join(str(side or "any") for side in port.shape or ()) for port in graph.inputs.values())
    return " and ".join(f"{name} ({shape})" for name, shape in zip(graph.inputs, shapes, strict=True))


def _placed(arrays: Arrays, network: nn.Cell) -> Arrays:
    """A task's cell holds the graph as `body`, and says what the layers that it adds start from."""
    paths = {id(parameter): path for path, parameter in state_of(network).items()}
    parameters, names = network.body.planner.parameters, their_names(_PUBLISHED, network)
    placed = {paths[id(tensor)]: arrays[name].reshape(tensor.shape) for name, tensor in parameters.items()}
    placed |= network.added_weights(arrays) if hasattr(network, "added_weights") else {}
    return {names[path]: array for path, array in placed.items()}


_PUBLISHED = Published(
    title="an ONNX graph", landmarks=(), detect=lambda shapes: {}, name=lambda path, _: path, imported=_placed
)
