"""The network that `--net.name` or `--backbone.name` names: a row of the table, or the user's own class."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import numpy as np
from mindspore import Tensor, nn

from stepcell.runtime.errors import InputError

Shape = tuple[int, ...]


def build_named(group: Any, flag: str = "--net", **needs: Any) -> nn.Cell:
    """The constructor gets the `options` of a group of settings, and whatever else of it and of `needs` it names.

    Args:
        group: A config with `name` and `options`. Its fields that are None are left to the constructor.
        flag: The group's flag, for messages.
        needs: What the task requires, such as `in_channels` or `joints`.
    """
    make = constructor_of(group, flag)
    parameters = parameters_of(make)
    own = {name: value for name, value in attrs.asdict(group, recurse=False).items() if value is not None}
    options = own.pop("options")
    for field in attrs.fields(type(group)):
        if field.default is None and field.name in own and field.name not in {*parameters, *needs}:
            raise InputError(
                f"{flag}.{field.name}: {group.name} has no such setting. Pass {flag}.{field.name} null."
            )
    offered = own | needs
    arguments = {name: value for name, value in offered.items() if name in parameters} | options
    _require_fit(make, arguments, f"{flag}.name {group.name}", offered)
    network = make(**arguments)
    if not isinstance(network, nn.Cell):
        raise InputError(f"{flag}.name {group.name}: is not a subclass of mindspore.nn.Cell.")
    return network


def require_output(network: nn.Cell, given: Shape, wanted: Shape, said: str, advice: str) -> None:
    """Try a user's network. A wrong size would fail deep in the compiler, and wrong channels would be broadcast."""
    network.init_parameters_data()
    found = getattr(network(Tensor(np.zeros(given, np.float32))), "shape", "no single tensor")
    if found != wanted:
        raise InputError(f"{said}: turns {given} into {found}, not {wanted}. {advice}")


def parameters_of(make: Callable[..., Any]) -> Collection[str]:
    """The names of a function's or a constructor's arguments."""
    return inspect.signature(make.__init__ if isinstance(make, type) else make).parameters  # type: ignore[misc]


def is_backbone(network: nn.Cell) -> bool:
    """A backbone returns a feature map for each of its `strides`, with as many `channels` as it reports."""
    return hasattr(network, "strides") and hasattr(network, "channels")


def constructor_of(group: Any, flag: str = "--net") -> Callable[..., Any]:
    make = group.architecture.build or group.architecture.cell
    if not (issubclass(make, nn.Cell) if isinstance(make, type) else inspect.isfunction(make)):
        raise InputError(f"{flag}.name {group.name}: is not a subclass of mindspore.nn.Cell.")
    return make


def _require_fit(make: Any, arguments: Mapping[str, Any], said: str, offered: Mapping[str, Any]) -> None:
    try:
        if isinstance(make, type):  # The signature of a cell's class is that of its metaclass.
            inspect.signature(make.__init__).bind(None, **arguments)  # type: ignore[misc]
        else:
            inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{said}: {error}. It can be given {', '.join(offered)}, and its options.") from None
