"""Writing a network as MindIR, ONNX or a MindSpore checkpoint, and proving that the file matches it."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import mindspore as ms
from mindspore import nn

from stepcell.runtime.errors import InputError, RunError, StepcellError
from stepcell.runtime.export.onnx_export import run_onnx, tensor_names, write_onnx
from stepcell.runtime.export.outputs import Arrays, flatten, largest_difference, largest_value, run_network

FORMATS = ("mindir", "onnx", "ckpt")
TOLERANCE = 1e-4
RELATIVE_TOLERANCE = 1e-5  # of the largest output, for outputs so large that float32 cannot hold TOLERANCE


@attrs.frozen
class Exported:
    """The files written, and how far the model in them is from the trained one."""

    files: tuple[Path, ...]
    difference: float


def export_model(
    network: nn.Cell,
    example: Arrays,
    fmt: str,
    out: Path,
    description: dict[str, Any],
    rebuild: Callable[[], nn.Cell],
    difference: Callable[[Any, Any], float] = largest_difference,
) -> Exported:
    """Write `model.<fmt>` and `model.json` to `out`, or nothing unless the file agrees on `example`.

    `network` is in eval mode and made of stock operators. `rebuild` gives an untrained one of its kind.
    `difference` compares the network's outputs with the file's.
    """
    if fmt not in FORMATS:
        raise InputError(f"--format {fmt}: is not one of {', '.join(FORMATS)}.")
    expected = run_network(network, example)
    # Not in `out`: MindSpore refuses some characters in paths, and changes the folder's permissions.
    with tempfile.TemporaryDirectory(prefix="stepcell-export-") as folder:
        model, about = Path(folder, f"model.{fmt}"), Path(folder, "model.json")
        try:
            actual = _round_trip(network, example, expected, model, rebuild)
        except StepcellError:
            raise
        except Exception as error:  # the exporters and onnxruntime raise many kinds
            raise _cannot_export(network, fmt, error) from error
        alike = [array.shape for array in expected] == [array.shape for array in actual]
        gap = difference(tuple(expected), tuple(actual)) if alike else float("inf")
        if not gap <= (limit := max(TOLERANCE, RELATIVE_TOLERANCE * largest_value(expected))):
            raise RunError(
                f"The exported {fmt} model differs from the trained one by {gap:.3g} "
                f"(the limit is {limit:.2g}). Nothing was written."
            )
        tensors = {"inputs": _tensors("input", example), "outputs": _tensors("output", expected)}
        facts = {"input_shape": list(example[0].shape), **description, "tensors": tensors}
        about.write_text(json.dumps(facts, indent=2, ensure_ascii=False, default=str) + "\n", "utf-8")
        return Exported(_publish([model, about], out), gap)


def _round_trip(
    network: nn.Cell, example: Arrays, outputs: Arrays, path: Path, rebuild: Callable[[], nn.Cell]
) -> Arrays:
    """Write the file, load it as its user would, and run that."""
    if path.suffix == ".onnx":
        write_onnx(network, example, outputs, path)
        return run_onnx(path, example)
    if path.suffix == ".mindir":
        ms.export(network, *map(ms.Tensor, example), file_name=str(path), file_format="MINDIR")
        return [
            tensor.asnumpy() for tensor in flatten(nn.GraphCell(ms.load(str(path)))(*map(ms.Tensor, example)))
        ]
    # Training wraps the network, which renames its parameters: the file gets the names of a new one.
    fresh, trained = rebuild(), dict(network.parameters_and_names())
    entries = [
        {"name": new.name, "data": ms.Tensor(trained[at].asnumpy())}
        for at, new in fresh.parameters_and_names()
    ]
    ms.save_checkpoint(entries, str(path))
    ms.load_param_into_net(fresh, ms.load_checkpoint(str(path)), strict_load=True)
    return run_network(fresh.set_train(False), example)


def _cannot_export(network: nn.Cell, fmt: str, error: Exception) -> StepcellError:
    what = f"--format {fmt}: {type(network).__name__}"
    if operator := re.search(
        r"(\w+) operator (is not yet supported|in your model is not support)", str(error)
    ):
        return InputError(
            f"{what} uses the operator {operator[1]}, which MindSpore cannot write in this format. "
            "Nothing was written. Use --format mindir or ckpt."
        )
    cause = str(error).strip().partition("\n")[0]
    return RunError(f"{what} could not be exported and loaded again: {cause} Nothing was written.")


def _tensors(kind: str, arrays: Arrays) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(array.shape), "dtype": str(array.dtype)}
        for name, array in zip(tensor_names(kind, len(arrays)), arrays, strict=True)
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
