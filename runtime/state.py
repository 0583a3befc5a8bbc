"""A cell's tensors by attribute path. `Parameter.name` is no key: wrapping a cell rewrites it."""

from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from numpy.typing import NDArray

from stepcell.runtime.randomness import Uniform
from stepcell.runtime.turns import in_turn

Weights = dict[str, NDArray[Any]]
State = dict[str, ms.Parameter]

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def cells_of(cell: nn.Cell, path: str = "") -> Iterator[tuple[str, nn.Cell]]:
    """The cell and all below it, each with the dotted prefix of its attributes."""
    yield path, cell
    for name, child in cell.name_cells().items():
        yield from cells_of(child, f"{path}{name}.")


def state_of(cell: nn.Cell) -> State:
    """Weights and running statistics in the order of their definition, a shared one under its first path."""
    found: dict[int, tuple[str, ms.Parameter]] = {}
    for path, part in cells_of(cell):
        if not isinstance(part, Uniform):  # Its key is derived from the step.
            for name, parameter in part.parameters_and_names(expand=False):
                found.setdefault(id(parameter), (path + name, parameter))
    return dict(found.values())


def running_statistics(cell: nn.Cell) -> list[ms.Parameter]:
    """The BatchNorm statistics that a forward pass in training changes."""
    norms = {id(part): part for _, part in cells_of(cell) if isinstance(part, BATCH_NORMS)}.values()
    live = [norm for norm in norms if norm.use_batch_statistics is not False]
    return [tensor for norm in live for tensor in (norm.moving_mean, norm.moving_variance)]


def is_sharded(parameter: ms.Parameter) -> bool:
    """Whether each rank holds its own equal share of the rows."""
    return bool(parameter.layerwise_parallel)


def snapshot(state: Mapping[str, ms.Parameter]) -> Weights:
    """Copies of the parameters' values. `asnumpy` alone would alias them."""
    return {name: parameter.asnumpy().copy() for name, parameter in state.items()}


@in_turn
def restore(state: Mapping[str, ms.Parameter], weights: Mapping[str, NDArray[Any]]) -> None:
    """Write each of `weights` into the parameter of its name."""
    for name, array in weights.items():
        parameter = state[name]
        if array.shape != tuple(parameter.shape):
            raise ValueError(f"{name} has the shape {tuple(parameter.shape)}, not {array.shape}")
        # A graph that has run can go on with the old values after `set_data`; it always sees `assign`.
        ops.assign(parameter, ms.Tensor(np.array(array, order="C"), parameter.dtype))


def load_state(cell: nn.Cell, weights: Mapping[str, NDArray[Any]]) -> None:
    """Write `weights`, keyed by attribute path, into a cell."""
    restore(state_of(cell), weights)


def is_under(path: str, part: str) -> bool:
    """Whether the dotted `part` names the attribute at `path` or one above it, however the cell was wrapped."""
    return f".{part}." in f".{path}."
