"""A recorded ONNX model, with as many sizes free as are asked for and can be proved."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from mindspore import nn

from stepcell.runtime.errors import RunError
from stepcell.runtime.export.onnx_export import run_onnx, tensor_names
from stepcell.runtime.export.outputs import Arrays, Comparison, Proved, Shape, run_network
from stepcell.runtime.export.recorded import graph
from stepcell.runtime.export.recorded.graph import Unsupported
from stepcell.runtime.export.recorded.recorder import Recording, record

log = logging.getLogger(__name__)

MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


def fixed_model(network: nn.Cell, example: Arrays, expected: Arrays, compare: Comparison) -> Proved:
    """A model of fixed sizes. It is recorded on other values than it is proved on, so none passes for a constant."""
    recording = record(network, [np.roll(array, 1) for array in example], symbolic=False)
    return _proved(recording, recording.outputs, [(example, expected)], compare)


def free_model(
    network: nn.Cell, example: Arrays, expected: Arrays, compare: Comparison, resizable: bool
) -> Proved:
    """A model with a free batch size; and with a free height and width, or else a warning that says why not."""
    if resizable and example[0].ndim >= 4:
        try:
            multiple, sizes = _other_sizes(network, example)
            return attrs.evolve(_free_batch(network, example, expected, compare, sizes), multiple=multiple)
        except (Unsupported, RunError) as error:
            why = error if isinstance(error, Unsupported) else "uses its input's size in Python or NumPy"
        proved = _free_batch(network, example, expected, compare, [None, None])
        height, width = example[0].shape[-2:]
        log.warning("The height and width stay %d and %d: the network %s.", height, width, why)
        return proved
    return _free_batch(network, example, expected, compare, [None, None])


def _free_batch(
    network: nn.Cell, example: Arrays, expected: Arrays, compare: Comparison, sizes: Sequence[Any]
) -> Proved:
    others = [_reshaped(example, batch, size) for batch, size in zip((2, 3), sizes, strict=True)]
    try:
        first, second = (record(network, inputs, symbolic=True) for inputs in others)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise Unsupported("does not run on another batch size") from error
    cases = [(example, expected), (others[0], first.arrays), (others[1], second.arrays)]
    try:
        _refuse_thresholds(first, second)
        return _proved(first, first.outputs, cases, compare)
    except (Unsupported, RunError):
        if any(len(x) != len(inputs[0]) for inputs, outputs in cases for x in outputs if x.ndim):
            raise
    # Python has looped over the samples, or counted them. A graph for one sample can loop in its place.
    first, second = (record(network, [x[:1] for x in inputs], symbolic=any(sizes)) for inputs in others)
    _refuse_thresholds(first, second)
    return _proved(first, graph.for_each_sample(first.inputs, first.outputs), cases, compare)


def _refuse_thresholds(first: Recording, second: Recording) -> None:
    """Refuse a network that compares a size with a limit: three shapes prove nothing of the other branch."""
    if places := sorted(place for place, _ in set(first.thresholds) ^ set(second.thresholds)):
        raise Unsupported(f"compares a size with a limit ({places[0]})")


def _other_sizes(network: nn.Cell, example: Arrays) -> tuple[int, list[tuple[int, int]]]:
    """A wide and a tall size that the network runs at: odd multiples of as small a number as it allows."""
    for multiple in MULTIPLES:
        a, b, c, d = (((side // multiple | 1) + 2) * multiple for side in (41, 75, 101, 51))
        sizes = [(a, b + 2 * multiple), (c + 2 * multiple, d)]
        try:
            for size in sizes:
                run_network(network, _reshaped(example, len(example[0]), size))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            continue
        return multiple, sizes
    raise Unsupported("does not run at other sizes")


def _reshaped(example: Arrays, batch: int, size: tuple[int, int] | None) -> Arrays:
    """Different samples from the first one, cropped or mirrored to `size` in each input of its height and width."""
    arrays = []
    for array in example:
        if size and array.ndim >= 3 and array.shape[-2:] == example[0].shape[-2:]:
            array = array[..., : size[0], : size[1]]
            extra = [(0, new - old) for new, old in zip(size, array.shape[-2:], strict=True)]
            array = np.pad(array, [(0, 0)] * (array.ndim - 2) + extra, "symmetric")
        arrays.append(np.stack([np.roll(array[0], 3 * row + 1) for row in range(batch)]))
    return arrays


def _proved(
    recording: Recording,
    outputs: Sequence[graph.Value],
    cases: Sequence[tuple[Arrays, Arrays]],
    compare: Comparison,
) -> Proved:
    shapes = [inputs[0].shape for inputs, _ in cases]
    ports, declared = [], []
    for side, (kind, values) in enumerate([("input", recording.inputs), ("output", outputs)]):
        names, runs = tensor_names(kind, len(values)), list(zip(*(case[side] for case in cases), strict=True))
        declared.append([_declare(name, arrays, shapes) for name, arrays in zip(names, runs, strict=True)])
        described = zip(values, [arrays[0].dtype for arrays in runs], declared[-1], strict=True)
        ports.append(dict(zip(names, described, strict=True)))
    data = graph.model(*ports).SerializeToString()
    try:
        results = [run_onnx(data, inputs) for inputs, _ in cases]
    except Exception as error:  # onnxruntime's have no common base
        raise RunError(f"onnxruntime cannot run the exported model: {error}".splitlines()[0]) from error
    gap = max(compare(expected, actual) for (_, expected), actual in zip(cases, results, strict=True))
    return Proved(data, gap, shapes, declared[0], declared[1])


def _declare(name: str, arrays: Arrays, inputs: Sequence[tuple[int, ...]]) -> Shape:
    """A tensor's shape, from what it was for each shape of the first input."""

    def length(axis: int, seen: list[int]) -> int | str:
        if len(set(seen)) == 1:
            return seen[0]
        for word, position in ("batch", 0), ("height", -2), ("width", -1):
            ratios = {ours / shape[position] for ours, shape in zip(seen, inputs, strict=True)}
            if len(ratios) == 1 and (ratio := ratios.pop()).is_integer():
                return word if ratio == 1 else f"{ratio:.0f}*{word}"
        return f"{name}_{axis}"

    return [
        length(axis, list(seen)) for axis, seen in enumerate(zip(*(a.shape for a in arrays), strict=True))
    ]
