"""Which cells of a network run by a plan, and for how long a plan holds.

A plan skips the Python of a `construct`. So it serves only cells whose code is the library's, which depends on nothing
but their attributes and weights, and it is dropped when any of those changes. A user's own cells run as they are.
"""

import ctypes
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from stepcell.kernels.cells import is_float32
from stepcell.kernels.layers import is_fast
from stepcell.kernels.operators import library
from stepcell.kernels.planned.packing import Packer
from stepcell.kernels.planned.snapshot import Snapshot
from stepcell.kernels.planned.steps import Unplannable
from stepcell.kernels.planned.tracing import Plan, constructing, trace
from stepcell.runtime.internals import is_wrapped, prepare_call, records_gradient, tensors_in
from stepcell.runtime.process.device import uncompiled

log = logging.getLogger(__name__)

KEPT_PLANS = 32
_NETWORKS = "stepcell.nets."
_LIBRARY = (_NETWORKS, "stepcell.runtime.blocks", "stepcell.runtime.randomness")
_STOCK = {
    *(nn.SequentialCell, nn.CellList, nn.Identity, nn.Flatten, nn.Pad, nn.PixelShuffle, nn.Dropout),
    *(nn.Conv2d, nn.Conv2dTranspose, nn.Dense, nn.MaxPool2d, nn.AvgPool2d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.Sigmoid, nn.HSigmoid, nn.HSwish, nn.Tanh),
}


class Runner:
    """The plans of a network, or of those parts of it that can have one."""

    def __init__(self, network: nn.Cell, threads: int, bfloat16: bool = False) -> None:
        self.network, self.threads, self.bfloat16 = network, threads, bfloat16
        self.planned: dict[nn.Cell, Planned] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"planned": {}}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, a call of such a part runs its plan. No compiler could follow that, so none runs."""
        self.planned = dict(self._parts(self.network))
        running = {cell: partial(own.run, vars(cell).get("construct")) for cell, own in self.planned.items()}
        with uncompiled(bool(running)), constructing(running):
            yield

    def _parts(self, cell: nn.Cell) -> Iterator[tuple[nn.Cell, "Planned"]]:
        """A few stock layers among a user's code are no part: as a chain, they need no change of layout."""
        if cell in self.planned and self.planned[cell].is_possible:
            yield cell, self.planned[cell]
        elif (cell is self.network or type(cell).__module__.startswith(_NETWORKS)) and _is_plannable(cell):
            yield cell, Planned(cell, self.threads, self.bfloat16)
        else:
            for child in cell.cells():
                yield from self._parts(child)


class Planned:
    """A cell's plans, by the shapes of its arguments."""

    def __init__(self, cell: nn.Cell, threads: int, bfloat16: bool) -> None:
        self.cell, self.threads, self.bfloat16 = cell, threads, bfloat16
        self.is_possible = True
        """False once the cell has been changed beyond what can be planned."""
        self.plans: dict[Any, Plan | None] = {}
        self.snapshot: Snapshot | None = None

    def run(self, own_construct: Callable[..., Any] | None, *arguments: Any, **named: Any) -> Any:
        with constructing({self.cell: own_construct}):
            key = None if named or records_gradient() else _key(arguments)
            plan = self._plan(key, arguments) if key is not None and self._follow() else None
            return plan(tensors_in(arguments)) if plan else self.cell.construct(*arguments, **named)

    def _follow(self) -> bool:
        """Drop the plans if the cell has changed, and tell whether it can have any."""
        if self.snapshot is None or not self.snapshot.is_current():
            self.plans, self.snapshot, self.is_possible = {}, None, _is_plannable(self.cell)
            self.packer = Packer(ctypes.CDLL(str(library())), self.bfloat16)
        if self.snapshot is None and self.is_possible:
            for _, child in self.cell.cells_and_names():
                prepare_call(child)
            self.snapshot = Snapshot(self.cell, self.packer.library)
        return self.is_possible

    def _plan(self, key: Any, arguments: Any) -> Plan | None:
        if key not in self.plans:
            if len(self.plans) >= KEPT_PLANS:
                del self.plans[next(iter(self.plans))]
            try:
                self.plans[key] = trace(self.cell, arguments, self.packer, self.threads)
            except (Unplannable, ValueError, TypeError, IndexError, RuntimeError) as error:
                log.debug("%s has no plan: %r", type(self.cell).__name__, error)
                self.plans[key] = None  # If the input is at fault, the stock operators say how.
        return self.plans[key]


def _key(value: Any) -> Any:
    """What a plan may depend on: shapes, types and plain values. None for anything else."""
    if isinstance(value, Tensor):
        return (value.shape, value.dtype) if value.size and value.dtype != ms.bfloat16 else None
    if type(value) in (tuple, list):
        keys = tuple(map(_key, value))
        return None if None in keys else (type(value), keys)
    return (type(value), value) if value is None or type(value) in (bool, int, float, str) else None


def _is_plannable(cell: nn.Cell) -> bool:
    kind = type(cell)
    known = kind in _STOCK or kind.__module__.startswith(_LIBRARY)
    if not known or cell.training or cell.requires_grad or is_wrapped(cell) or not is_float32(cell):
        return False
    own = {
        name: value
        for name, value in vars(cell).items()
        if callable(value) and not isinstance(value, nn.Cell)
    }
    if any(hasattr(kind, name) and not (name == "construct" and is_fast(cell)) for name in own):
        return False  # A method has been replaced.
    functions = [f.func if isinstance(f, partial) else f for f in (*own.values(), kind.construct)]
    modules = [getattr(function, "__module__", None) or "" for function in functions]
    return all(name.startswith(("mindspore.", "stepcell.")) for name in modules) and all(
        map(_is_plannable, cell.cells())
    )
