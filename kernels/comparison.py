"""Proof that a user's network computes the same with and without the fast path."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import nn

from stepcell.kernels.fastpath import accelerate, plan_ahead, stock_operators
from stepcell.runtime.errors import InputError
from stepcell.runtime.export.outputs import Arrays, largest_difference, largest_value, run_network
from stepcell.runtime.predictor import by_plans

# Of the largest output, or of 1. Rounding adds up over hundreds of layers; a wrong layer is off by far more.
TOLERANCE = 1e-3


def compare_outputs(
    network: nn.Cell,
    example: Arrays,
    threads: int,
    difference: Callable[[Any, Any], float] = largest_difference,
) -> float:
    """The difference that the fast path makes to a prediction. More than rounding is an `InputError`."""
    with stock_operators(network):
        stock = run_network(network, example)
        accelerate(network, threads)
        plan_ahead(network, threads)
        with by_plans(network):
            fast = run_network(network, example)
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
