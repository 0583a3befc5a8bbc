"""Switches a built network to the CPU kernels, in place, and back."""

import copyreg
import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from mindspore import nn

from stepcell.kernels.build import BuildError
from stepcell.kernels.cells import ATTRIBUTE, BFLOAT16, FastPath
from stepcell.kernels.layers import is_fast, kind_of
from stepcell.kernels.operators import library, set_threads
from stepcell.kernels.planned.runner import Runner
from stepcell.runtime.errors import RunError
from stepcell.runtime.predictor import PLANS
from stepcell.runtime.process import device

logger = logging.getLogger(__name__)

REQUIRED = "STEPCELL_REQUIRE_KERNELS"
"""Set to 1, this variable makes it an error to fall back on the stock operators."""


def accelerate(cell: nn.Cell, threads: int) -> None:
    """Makes the stock cells under `cell` run the C++ kernels, on `threads` threads in the whole process.

    Call it before the first run. Classes, children, parameters and settings stay, and may still be changed.
    Subclasses, and cells with settings that no kernel covers, run as before; so does everything when the
    kernels cannot be built. A second call takes in the cells that were added since.
    """
    if not available():
        return
    set_threads(threads)
    for child in _tree(cell):
        # Alone, the stock ReLU is as fast. A `construct` of the cell's own is its user's, or already ours.
        if kind_of(child) and type(child) is not nn.ReLU and "construct" not in vars(child):
            _switch_on(child)


def plan_ahead(network: nn.Cell, threads: int, bfloat16: bool = False) -> None:
    """Makes a predictor run the accelerated `network`, or the library's parts of it, by plans: see `planned`.

    With `bfloat16`, their matrix products may round their factors to that.
    """
    if available():
        vars(network)[PLANS] = Runner(network, threads, bfloat16)


def multiply_in_bfloat16(cell: nn.Cell) -> None:
    """In training, the fast convolutions and dense layers under `cell` may round their factors to bfloat16.

    Weights, sums and outputs stay float32, and so does a cell that has asked for it with `to_float`.
    """
    for child in _tree(cell):
        if is_fast(child) and not child.get_flags().get("fp32"):
            vars(child)[BFLOAT16] = True


def decelerate(cell: nn.Cell) -> None:
    """The reverse of `accelerate`. Graphs that are compiled already keep their kernels."""
    vars(cell).pop(PLANS, None)
    for child in filter(is_fast, _tree(cell)):
        del vars(child)[ATTRIBUTE], vars(child)["construct"]


@contextmanager
def stock_operators(cell: nn.Cell) -> Iterator[None]:
    """Uncompiled runs inside the block bypass the fast path. After it, the same cells use it as before."""
    before, plans = list(filter(is_fast, _tree(cell))), vars(cell).get(PLANS)
    decelerate(cell)
    try:
        yield
    finally:
        decelerate(cell)
        for child in before:
            _switch_on(child)
        if plans:
            vars(cell)[PLANS] = plans


def _tree(cell: nn.Cell) -> list[nn.Cell]:
    return [child for _, child in cell.cells_and_names()]


def _switch_on(cell: nn.Cell) -> None:
    kind = kind_of(cell)
    vars(cell).update({ATTRIBUTE: FastPath(cell, kind), "construct": MethodType(kind.construct, cell)})


def _unpickled(cell: nn.Cell, kind: Any) -> FastPath:
    """Rebuilds a pickled fast path. In a new process, `accelerate` has not told the kernels of their threads."""
    if setup := device.setup():
        set_threads(setup.threads)
    return FastPath(cell, kind)


copyreg.pickle(FastPath, lambda path: (_unpickled, (path.cell, path.kind)))


@functools.cache
def available() -> bool:
    """Whether the kernels can be built, and pass their self-test. If not, it says so once."""
    try:
        return bool(library())
    except (BuildError, OSError) as error:
        report_fallback(
            f"the fast kernels could not be built ({error}). They need a sound C++17 compiler, as c++ or $CXX."
        )
        return False


def report_fallback(cause: str) -> None:
    if os.environ.get(REQUIRED) == "1":
        raise RunError(f"{REQUIRED} is set, and {cause}")
    logger.warning("Using the slower stock operators: %s", cause)
