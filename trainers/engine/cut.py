"""The part of a network that `--cache.cut` names: finding it, freezing it, and putting something in its place."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any, TypeAlias
from unittest import mock

import attrs
import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from stepcell.runtime.errors import InputError
from stepcell.runtime.internals import tensors_in
from stepcell.runtime.io.store import Arrays
from stepcell.runtime.predictor import by_plans
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.state import BATCH_NORMS, cells_of, restore, snapshot, state_of
from stepcell.trainers.engine.diagnosis import check_terms

Features: TypeAlias = Tensor | Sequence[Tensor]


class NotCacheableError(Exception):
    """Says why the features cannot be kept. The run then computes them at every step."""


class _ReachedError(Exception):
    """Ends a forward pass at the cut, with the features."""


@attrs.frozen
class Cut:
    """A method of a cell, or a cell's `construct`."""

    cell: nn.Cell
    method: str
    name: str

    @classmethod
    def of(cls, network: nn.Cell, name: str) -> "Cut":
        cells = dict(cells_of(network))
        if f"{name}." in cells:
            return cls(cells[f"{name}."], "construct", name)
        method = name.rpartition(".")[2]
        owner = cells.get(name.removesuffix(method))
        if inspect.ismethod(getattr(owner, method, None)) and not hasattr(nn.Cell, method):
            return cls(owner, method, name)
        parts = ", ".join(network.name_cells()) or "none"
        raise InputError(f"--cache.cut {name}: the network has no such part or method. Its parts: {parts}.")

    @property
    def function(self) -> Callable[..., Features]:
        return getattr(self.cell, self.method)

    def replace(self, function: Callable[..., Features]) -> None:
        """Only this cell changes, and its class, children and weights stay."""
        vars(self.cell)[self.method] = function

    @contextmanager
    def replaced(self, function: Callable[..., Features]) -> Iterator[None]:
        own = vars(self.cell)
        before = {self.method: own[self.method]} if self.method in own else {}
        self.replace(function)
        try:
            yield
        finally:
            del own[self.method]
            own.update(before)


class Frozen:
    """The cut as a loss uses it. All weights that it reads are frozen, and it runs as in validation.

    Args:
        cut: A part of the network that `loss` holds.
        loss: With each parameter named by its path.
    """

    def __init__(self, cut: Cut, loss: nn.Cell) -> None:
        self.cut, self.loss, self._function = cut, loss, cut.function
        self.weights: list[Parameter] = []

    def freeze(self, batch: Arrays) -> list[Features]:
        """Run the loss on a batch, and freeze what the cut reads in it. Returns the result of each of its calls."""
        names: set[str] = set()
        found = []

        def traced(*inputs: Any, **named: Any) -> Features:
            with _noting_parameters(names):
                found.append(self._evaluated(*inputs, **named))
            return found[-1]

        with self.leaving_no_trace(), self.cut.replaced(traced):
            check_terms(self.loss, _tensors(batch))
        if not found:
            raise InputError(
                f"--cache.cut {self.cut.name}: the loss never runs it. Name a part that it calls."
            )
        own = state_of(self.cut.cell).values() if self.cut.method == "construct" else ()
        names |= {weight.name for weight in own}
        self.weights = [weight for weight in state_of(self.loss).values() if weight.name in names]
        for weight in self.weights:
            weight.requires_grad = False
        for _, cell in cells_of(self.loss):
            if isinstance(cell, BATCH_NORMS) and cell.gamma.name in names:
                cell.use_batch_statistics = False
        if not self.loss.trainable_params():
            raise InputError(f"--cache.cut {self.cut.name}: leaves nothing to train. Name an earlier part.")
        return found

    def require_constant(self, batch: Arrays, found: Sequence[Features]) -> None:
        """Raise `NotCacheableError` unless what `freeze` has found follows from each sample alone."""
        if len(found) > 1:
            raise NotCacheableError(f"the loss runs it {len(found)} times")
        features = found[0] if isinstance(found[0], tuple | list) else [found[0]]
        if not all(isinstance(x, Tensor) and x.shape[:1] == (len(batch[0]),) for x in features):
            raise NotCacheableError(
                "it does not return a tensor, or a tuple of them, with a row for each sample"
            )
        rng, trained = np.random.default_rng(0), self.loss.trainable_params()
        with self.leaving_no_trace():
            for weight in trained:
                ops.assign(weight, weight + Tensor(rng.normal(0, 0.1, weight.shape), weight.dtype))
            for _, cell in cells_of(self.loss):
                if isinstance(cell, Uniform):
                    ops.assign(cell.key, cell.key + 2**20)
            # The first sample stays, among other neighbours.
            again = self.features(tuple(np.repeat(array[:1], len(array), 0) for array in batch))
        for before, after in zip(arrays_of(found[0]), again, strict=True):
            if np.abs(after[0] - before[0].astype(float)).max(initial=0) > 1e-4 * np.abs(before[0]).max(
                initial=0
            ):
                raise NotCacheableError(
                    "its input changes with the trained weights, the rest of the batch or the step's random numbers"
                )

    def features(self, batch: Arrays) -> Arrays:
        """The loss runs uncompiled, as far as the cut."""

        def last(*inputs: Any, **named: Any) -> Features:
            with _in_mode(self.cut.cell, training=False), by_plans(self.cut.cell):
                raise _ReachedError(arrays_of(self._function(*inputs, **named)))

        with uncompiled(), self.cut.replaced(last):
            try:
                self.loss.construct(*_tensors(batch))  # A call of a step's own cell would record a gradient.
            except _ReachedError as reached:
                return reached.args[0]
        raise InputError(
            f"--cache.cut {self.cut.name}: the loss skips it for some samples. Pass --cache.cut null."
        )

    def _evaluated(self, *inputs: Any, **named: Any) -> Features:
        with _in_mode(self.cut.cell, training=False):
            return self._function(*inputs, **named)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """The loss runs as in training, and is as before afterwards."""
        kept = {id(weight) for weight in self.weights}
        state = {path: tensor for path, tensor in state_of(self.loss).items() if id(tensor) not in kept}
        state |= {path: cell.key for path, cell in cells_of(self.loss) if isinstance(cell, Uniform)}
        before = snapshot(state)
        try:
            with uncompiled(), _in_mode(self.loss, training=True):
                yield
        finally:
            restore(state, before)


@ms.jit_class
class Slots:
    """Where a step leaves a batch's features for the cut. They are no part of any cell's state."""

    def __init__(self, features: Features, batch_size: int) -> None:
        self.single, self.listed = isinstance(features, Tensor), isinstance(features, list)
        self.values = tuple(
            Parameter(
                ops.zeros((batch_size, *x.shape[1:]), x.dtype), f"features{number}", requires_grad=False
            )
            for number, x in enumerate(tensors_in(features))
        )

    def read(self) -> Features:
        if self.single:
            return self.values[0].value()
        values = [slot.value() for slot in self.values]
        return values if self.listed else tuple(values)

    def standing_in(self, cut: Cut) -> AbstractContextManager[None]:
        """Within the block, and in a graph that is compiled there, the cut returns what the slots hold."""
        vars(cut.cell)["_stepcell_slots"] = self
        return cut.replaced(MethodType(_from_slots, cut.cell))


def _from_slots(self: Any, *inputs: Any, **named: Any) -> Features:
    return self._stepcell_slots.read()


class FromFeatures(nn.Cell):
    """A loss that takes the cut's features after its own batch."""

    def __init__(self, loss: nn.Cell, slots: Slots) -> None:
        super().__init__(auto_prefix=False)
        self.loss, self.slots, self.count = loss, slots, len(slots.values)

    def construct(self, *batch: Tensor) -> Any:
        own = len(batch) - self.count
        for number in range(self.count):
            ops.assign(self.slots.values[number], batch[own + number])
        return self.loss(*batch[:own])


def arrays_of(features: Features) -> Arrays:
    return tuple(tensor.asnumpy() for tensor in tensors_in(features))


def _noting_parameters(names: set[str]) -> AbstractContextManager[Any]:
    """Within the block, add the name of each parameter that a cell looks up. A dispatch mode would miss slicing."""
    look_up = nn.Cell.__getattr__

    def noting(cell: nn.Cell, name: str) -> Any:
        value = look_up(cell, name)
        names.update(tensor.name for tensor in tensors_in(value) if isinstance(tensor, Parameter))
        return value

    return mock.patch.object(nn.Cell, "__getattr__", noting)


@contextmanager
def _in_mode(cell: nn.Cell, training: bool) -> Iterator[None]:
    before = cell.training
    cell.set_train(training)
    try:
        yield
    finally:
        cell.set_train(before)


def _tensors(batch: Arrays) -> list[Tensor]:
    return [Tensor(array) for array in batch]
