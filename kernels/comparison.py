"""Proof that a user's network computes the same with and without the fast path."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import nn

from stepcell.kernels.fastpath import without_and_with
from stepcell.runtime.errors import InputError
from stepcell.runtime.export.outputs import Arrays, largest_difference, largest_value, run_network

# Of the largest output, or of 1. Rounding adds up over hundreds of layers; a wrong layer is off by far more.
TOLERANCE = 1e-3


def compare_outputs(
    network: nn.Cell,
    example: Arrays,
    threads: int,
    difference: Callable[[Any, Any], float] = largest_difference,
) -> float:
    """The difference that the fast path makes to a network in eval mode. More than rounding is an `InputError`."""
    stock, fast = without_and_with(network, threads, lambda: run_network(network, example))
    if not all(np.isfinite(array).all() for array in stock):
        return float("nan")  # no fault of the fast path, and the caller's to report
    alike = [array.shape for array in stock] == [array.shape for array in fast]
    gap = difference(tuple(stock), tuple(fast)) if alike else float("inf")
    if not gap <= TOLERANCE * max(1, largest_value(stock)):
        raise InputError(
            f"{type(network).__name__} gives outputs that differ by {gap:.3g} with and without the fast kernels. "
            "Unless it draws random numbers outside training, turn them off."
        )
    return gap
