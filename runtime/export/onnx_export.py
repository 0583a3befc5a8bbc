"""Running an ONNX file, and writing one with MindSpore's own exporter for a network that cannot be recorded."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.export.outputs import Arrays


def tensor_names(kind: str, count: int) -> list[str]:
    """`input` for a lone tensor, else `input0`, `input1` and so on."""
    return [kind] if count == 1 else [f"{kind}{index}" for index in range(count)]


def require_onnx() -> None:
    if not find_spec("onnxruntime"):
        raise InputError("An ONNX export is proved in onnxruntime. Run `pip install onnxruntime`.")


def add_metadata(path: Path, facts: Mapping[str, Any]) -> None:
    """Each of `facts` as JSON, under its own key."""
    import onnx

    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: json.dumps(value, default=str) for key, value in facts.items()})
    onnx.save(model, path)


def write_onnx(network: nn.Cell, example: Arrays, outputs: Arrays, path: Path) -> None:
    """Run MindSpore's exporter on `example`, and mend its mistakes. `outputs` is what the network gives."""
    import onnx

    inputs = tensor_names("input", len(example))
    ms.onnx.export(_TupleOutputs(network), *map(ms.Tensor, example), file_name=str(path), input_names=inputs)
    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            _fix_convolution(node)
    # The declared types are sometimes wrong (after ArgMax, say), which onnxruntime refuses.
    del model.graph.value_info[:]
    for output, name, array in zip(
        model.graph.output, tensor_names("output", len(outputs)), outputs, strict=True
    ):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.node.append(onnx.helper.make_node("Cast", [output.name], [name], to=kind))
        output.CopyFrom(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    onnx.save(model, path)


def run_onnx(path: Path | bytes, example: Arrays) -> list[NDArray[Any]]:
    """The outputs of an exported file, or of its bytes, in onnxruntime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its failures are raised as well
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, dict(zip(tensor_names("input", len(example)), example, strict=True))))


class _TupleOutputs(nn.Cell):
    """Turns a network's list of outputs, which MindSpore's exporter refuses, into a tuple."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, *inputs: ms.Tensor) -> Any:
        outputs = self.network(*inputs)
        return tuple(outputs) if isinstance(outputs, list) else outputs


def _fix_convolution(node: Any) -> None:
    for attribute in list(node.attribute):
        if attribute.name == "output_shape":  # wrongly holds batch and channels; the pads imply it
            node.attribute.remove(attribute)
        elif attribute.name == "pads" and len(attribute.ints) == 4:  # left in MindSpore's order
            top, bottom, left, right = attribute.ints
            attribute.ints[:] = [top, left, bottom, right]
        elif attribute.name == "auto_pad" and attribute.s == b"SAME_LOWER":  # "same" pads the end more
            attribute.s = b"SAME_UPPER"
