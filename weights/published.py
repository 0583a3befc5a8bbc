"""A network's tensors under the names and in the layout of another code base, in both directions."""

import inspect
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from mindspore import nn

from stepcell.nets.architectures import ARCHITECTURES, Published, Settings, architecture
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import BATCH_NORMS, Weights, cells_of, snapshot, state_of
from stepcell.weights.leaves import IN_PYTORCH
from stepcell.weights.matching import is_training_state

_STOCK = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.PReLU, nn.Embedding)


def their_names(published: Published, network: nn.Cell) -> dict[str, str]:
    """The published name of each tensor that has one, by its path in `network`."""
    stock, names = _stock_leaves(network), {}
    for path in state_of(network):
        spelt = path.removesuffix(stock[path]) + IN_PYTORCH[stock[path]] if path in stock else path
        if name := published.name(spelt, network):
            names[path] = name
    return names


def state_dict(network: nn.Cell, config: Any) -> tuple[Published, Weights]:
    """The network as its authors' code saves it. That code must compute the same function from it."""
    return _as_one_of("published", network, config, "--format pth", "Use --format onnx or ckpt.")


def zoo_checkpoint(network: nn.Cell, config: Any) -> tuple[Published, Weights]:
    """Likewise, as a MindSpore script saves it."""
    port, arrays = _as_one_of(
        "ports", network, config, "--zoo_names", "docs/model-zoo.md has the scripts' networks."
    )
    stock = _stock_leaves(network)
    leaves = {name: stock[path] for path, name in their_names(port, network).items() if path in stock}
    return port, {
        port.wrapper + (f"{name.rpartition('.')[0]}.{leaves[name]}" if name in leaves else name): array
        for name, array in arrays.items()
        if not is_training_state(name)
    }


def _stock_leaves(network: nn.Cell) -> dict[str, str]:
    """The last part of each path that ends otherwise in PyTorch."""
    stock = {path for path, cell in cells_of(network) if isinstance(cell, _STOCK)}
    leaves = {path: path.rpartition(".")[2] for path in state_of(network)}
    return {
        path: leaf for path, leaf in leaves.items() if leaf in IN_PYTORCH and path.removesuffix(leaf) in stock
    }


def _as_one_of(kind: str, network: nn.Cell, config: Any, flag: str, fix: str) -> tuple[Published, Weights]:
    name = getattr(getattr(config, "net", None), "name", None)
    if name not in ARCHITECTURES or not isinstance(network, architecture(name).cell):
        raise InputError(f"{flag}: {type(network).__name__} has no published names. {fix}")
    weights, obstacles = snapshot(state_of(network)), []
    for published in getattr(architecture(name), kind):
        try:
            arrays = published.exported(_renamed(weights, their_names(published, network)), network)
            shapes = {key: array.shape for key, array in arrays.items()}
            if all(name in shapes or is_training_state(name) for name in published.landmarks):
                differences = list(disagreements(published.detect(shapes), config))
                if not differences:
                    return published, arrays
                obstacles.append(f"{published.title} has {differences[0]}")
        except (LookupError, ValueError):
            continue
    cause = obstacles[0] if obstacles else f"no published code builds this {name}"
    raise InputError(f"{flag}: {cause}. Nothing was written. {fix}")


def disagreements(needs: Settings, config: Any, groups: Sequence[str] = ("",)) -> Iterator[str]:
    """Each setting, of those that start with one of `groups`, in which `config` is not what the weights need."""
    for name, needed in needs.items():
        # Denoising shares editing's networks, but not all of its settings.
        given = reduce(_setting, name.split("."), config) if name.startswith(tuple(groups)) else None
        if name.endswith(".options") and given is not None:
            given = _defaults(getattr(config, name.partition(".")[0]).name) | given
            pairs = [(f"{name} {key}", value, given.get(key)) for key, value in needed.items()]
        else:
            pairs = [(name, needed, given)]
        for flag, theirs, ours in pairs:
            if ours is not None and not np.array_equal(ours, theirs):
                yield f"--{flag} {theirs}, not {ours}"


def _setting(group: Any, name: str) -> Any:
    return getattr(group, name, None)


def _defaults(name: str) -> dict[str, Any]:
    make = architecture(name).build or architecture(name).cell.__init__  # type: ignore[misc]
    return {key: parameter.default for key, parameter in inspect.signature(make).parameters.items()}


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    """With the counters that PyTorch's BatchNorm expects."""
    arrays = {}
    for path, name in names.items():
        arrays[name] = weights[path]
        if name.endswith("running_var"):
            arrays[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
    return arrays
