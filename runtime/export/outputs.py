"""A network's outputs as arrays, and how far two sets of them are apart."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.device import uncompiled

Arrays = Sequence[NDArray[Any]]
Comparison = Callable[[Arrays, Arrays], float]
"""Gives the difference between the network's outputs and the file's, or raises `RunError` if it is too large."""
Shape = Sequence[int | str]


@attrs.frozen
class Proved:
    """A serialised model, and its largest difference from the network at the first input's `shapes`.

    `data` is empty for a file that MindSpore has written itself. `multiple` is what the height and width must be
    multiples of; None if they are fixed.
    """

    data: bytes
    difference: float
    shapes: list[tuple[int, ...]]
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    multiple: int | None = None


def run_network(network: nn.Cell, example: Arrays) -> list[NDArray[Any]]:
    with uncompiled():
        return [tensor.asnumpy().copy() for tensor in flatten(network(*map(ms.Tensor, example)))]


def flatten(value: Any) -> list[ms.Tensor]:
    """The tensors in nested tuples and lists."""
    if isinstance(value, ms.Tensor):
        return [value]
    if not isinstance(value, tuple | list):
        raise InputError(
            f"build_network: to be exported, it must return tensors, not a {type(value).__name__}."
        )
    return [tensor for part in value for tensor in flatten(part)]


def largest_difference(expected: Arrays, actual: Arrays) -> float:
    """The largest absolute difference in any output; NaN if there is one."""
    return float(
        np.max([np.abs(a.astype(float) - b).max(initial=0) for a, b in zip(expected, actual, strict=True)])
    )


def largest_value(arrays: Arrays) -> float:
    """The largest magnitude among the floats, which sets the scale of their rounding errors."""
    largest = max((np.abs(a).max(initial=0) for a in arrays if a.dtype.kind == "f"), default=0)
    return float(np.nan_to_num(largest, posinf=0))
