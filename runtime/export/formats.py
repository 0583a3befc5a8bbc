"""Writing a network as MindIR, ONNX or a MindSpore checkpoint, and proving that the file matches it."""

import functools
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import mindspore as ms
from mindspore import nn

from stepcell.runtime.errors import InputError, RunError, StepcellError
from stepcell.runtime.export.nms import Nms, WithNms, detections_difference
from stepcell.runtime.export.onnx_export import add_metadata, require_onnx, run_onnx, tensor_names, write_onnx
from stepcell.runtime.export.outputs import (
    Arrays,
    Comparison,
    Proved,
    Shape,
    flatten,
    largest_difference,
    largest_value,
    run_network,
)

log = logging.getLogger(__name__)

FORMATS = ("mindir", "onnx", "ckpt")
TOLERANCE = 1e-4
RELATIVE_TOLERANCE = 1e-5  # of the largest output, for outputs so large that float32 cannot hold TOLERANCE
_UNKNOWN_OPERATOR = re.compile(r"(\w+) operator (is not yet supported|in your model is not support)")


@attrs.frozen
class Exported:
    """The files written, how far the model in them is from the trained one, and the input shapes that showed it."""

    files: tuple[Path, ...]
    difference: float
    shapes: tuple[tuple[int, ...], ...]


def export_model(
    network: nn.Cell,
    example: Arrays,
    fmt: str,
    out: Path,
    description: dict[str, Any],
    rebuild: Callable[[], nn.Cell],
    difference: Callable[[Any, Any], float] = largest_difference,
    *,
    dynamic: bool = False,
    resizable: bool = True,
    nms: Nms | None = None,
) -> Exported:
    """Write `model.<fmt>` and `model.json` to `out`, or nothing unless the file agrees on `example`.

    Args:
        network: In eval mode, and made of stock operators.
        rebuild: Gives an untrained network of its kind.
        difference: Compares the network's outputs with the file's.
        dynamic: Leave an ONNX file's batch size free, and if `resizable`, its height and width where they can be.
        nms: Ends a detector's model with this suppression.
    """
    if fmt not in FORMATS:
        raise InputError(f"The format {fmt} is not one of {', '.join(FORMATS)}.")
    if (dynamic and fmt != "onnx") or (nms and fmt == "ckpt"):
        raise InputError(f"A {fmt} file cannot hold {'free sizes' if dynamic else 'an NMS'}. Export as onnx.")
    name = type(network).__name__
    if nms:
        network, difference = WithNms(network, nms), detections_difference
        description = {**description, **nms.describe()}
    expected, compare = run_network(network, example), functools.partial(_compare, fmt, difference)
    # Not in `out`: MindSpore refuses some characters in paths, and changes the folder's permissions.
    with tempfile.TemporaryDirectory(prefix="stepcell-export-") as folder:
        model, about = Path(folder, f"model.{fmt}"), Path(folder, "model.json")
        if fmt == "onnx":
            proved = _write_onnx(name, network, example, expected, model, compare, dynamic, resizable)
        else:
            try:
                actual = _round_trip(network, example, model, rebuild)
            except StepcellError:
                raise
            except Exception as error:  # MindSpore raises many kinds
                raise RunError(
                    f"{name} could not be exported as {fmt} and loaded again: {_first_line(error)} "
                    "Nothing was written."
                ) from error
            proved = _at_one_shape(example, expected, compare(expected, actual))
        facts = {"input_shape": list(example[0].shape), **description}
        facts |= {"size_multiple": proved.multiple} if proved.multiple else {}
        facts["tensors"] = {
            "inputs": _tensors("input", example, proved.inputs),
            "outputs": _tensors("output", expected, proved.outputs),
        }
        if fmt == "onnx":
            add_metadata(model, facts)
        about.write_text(json.dumps(facts, indent=2, ensure_ascii=False, default=str) + "\n", "utf-8")
        return Exported(_publish([model, about], out), proved.difference, tuple(proved.shapes))


def _compare(fmt: str, difference: Callable[[Any, Any], float], expected: Arrays, actual: Arrays) -> float:
    alike = [array.shape for array in expected] == [array.shape for array in actual]
    gap = difference(tuple(expected), tuple(actual)) if alike else float("inf")
    if not gap <= (limit := max(TOLERANCE, RELATIVE_TOLERANCE * largest_value(expected))):
        raise RunError(
            f"The exported {fmt} model differs from the trained one by {gap:.3g} "
            f"(the limit is {limit:.2g}). Nothing was written."
        )
    return gap


def _write_onnx(
    name: str,
    network: nn.Cell,
    example: Arrays,
    expected: Arrays,
    path: Path,
    compare: Comparison,
    dynamic: bool,
    resizable: bool,
) -> Proved:
    """Record the network, or else try MindSpore's exporter, which knows a few other operators."""
    require_onnx()
    from stepcell.runtime.export.onnx_model import Unsupported, fixed_model, free_model

    try:
        if dynamic:
            proved = free_model(network, example, expected, compare, resizable)
        else:
            proved = fixed_model(network, example, expected, compare)
    except Unsupported as error:
        why = f"{name} {error}"
    except RunError:
        why = f"a recording of {name} gives other outputs"
    else:
        path.write_bytes(proved.data)
        return proved
    if dynamic:
        raise InputError(
            f"The batch size cannot be freed: {why}. Nothing was written. Export it with fixed sizes."
        )
    log.warning("Trying MindSpore's own ONNX exporter, at opset 11: %s.", why)
    try:
        write_onnx(network, example, expected, path)
        actual = run_onnx(path, example)
    except Exception as error:  # the exporter and onnxruntime raise many kinds
        operator = _UNKNOWN_OPERATOR.search(str(error))
        failure = f"lacks the operator {operator[1]}" if operator else f"fails ({_first_line(error)})"
        raise InputError(
            f"ONNX cannot be written: {why}, and MindSpore's own exporter {failure}. "
            "Nothing was written. Export it as mindir or ckpt."
        ) from error
    return _at_one_shape(example, expected, compare(expected, actual))


def _at_one_shape(example: Arrays, outputs: Arrays, difference: float) -> Proved:
    """The proof of a file that MindSpore has written itself."""
    shapes = [[list(array.shape) for array in arrays] for arrays in (example, outputs)]
    return Proved(b"", difference, [example[0].shape], shapes[0], shapes[1])


def _round_trip(network: nn.Cell, example: Arrays, path: Path, rebuild: Callable[[], nn.Cell]) -> Arrays:
    """Write a MindIR file or a checkpoint, load it as its user would, and run that."""
    if path.suffix == ".mindir":
        ms.export(network, *map(ms.Tensor, example), file_name=str(path), file_format="MINDIR")
        return [
            tensor.asnumpy() for tensor in flatten(nn.GraphCell(ms.load(str(path)))(*map(ms.Tensor, example)))
        ]
    # Training wraps the network, which renames its parameters: the file gets the names of a new one.
    fresh, trained = rebuild(), dict(network.parameters_and_names())
    write_checkpoint(path, {new.name: trained[at].asnumpy() for at, new in fresh.parameters_and_names()})
    ms.load_param_into_net(fresh, ms.load_checkpoint(str(path)), strict_load=True)
    return run_network(fresh.set_train(False), example)


def write_checkpoint(path: Path, arrays: Mapping[str, Any]) -> None:
    """By way of a folder of its own: MindSpore refuses some characters in paths, and changes the permissions."""
    with tempfile.TemporaryDirectory(prefix="stepcell-export-") as folder:
        file = str(Path(folder, "model.ckpt"))
        ms.save_checkpoint(
            [{"name": name, "data": ms.Tensor(array.copy())} for name, array in arrays.items()], file
        )
        shutil.copyfile(file, path)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _tensors(kind: str, arrays: Arrays, shapes: Sequence[Shape]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": shape, "dtype": str(array.dtype)}
        for name, array, shape in zip(tensor_names(kind, len(arrays)), arrays, shapes, strict=True)
    ]


def _publish(files: list[Path], out: Path) -> tuple[Path, ...]:
    """Copy all, then rename all, so that a full disk ruins no earlier export."""
    partial = [out / f".{file.name}.partial" for file in files]
    try:
        out.mkdir(parents=True, exist_ok=True)
        for file, copy in zip(files, partial, strict=True):
            shutil.copyfile(file, copy)
        return tuple(copy.replace(out / file.name) for file, copy in zip(files, partial, strict=True))
    except OSError as error:
        for copy in filter(Path.exists, partial):
            copy.unlink()
        raise RunError(f"{out}: the export cannot be written ({error.strerror}).") from error
