"""A network's outputs as arrays, and how far two sets of them are apart."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.device import uncompiled

Arrays = Sequence[NDArray[Any]]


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
    """The scale of the outputs' rounding errors."""
    largest = max((np.abs(a).max(initial=0) for a in arrays if a.dtype.kind == "f"), default=0)
    return float(np.nan_to_num(largest, posinf=0))
