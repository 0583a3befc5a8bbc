"""Which tensors a part of `--optimizer.frozen`, `rates` or `thaw` names."""

import logging
from collections.abc import Collection, Mapping

from mindspore import Parameter

from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.state import State, is_under
from stepcell.trainers.configs.base import OptimizerConfig

log = logging.getLogger(__name__)

_SYNONYMS = {"backbone": "trunk", "trunk": "backbone"}  # Pose and detection store their backbone as `trunk`.


def assign_parts(state: State, config: OptimizerConfig) -> None:
    """Note on each tensor, keyed `network.<path>` or `loss.<path>`, how deep each of the config's parts holds it."""
    flags = {part: flag for flag in ("thaw", "rates", "frozen") for part in getattr(config, flag)}
    places = {part: _places(part, state, flag) for part, flag in flags.items()}
    for path, parameter in state.items():
        parameter.part_depths = {
            part: max((len(place) for place in own if f"{path}.".startswith(f"{place}.")), default=0)
            for part, own in places.items()
        }


def holder(parts: Collection[str], parameter: Parameter) -> str | None:
    """The innermost of `parts` that holds the tensor. A part that the config does not name matches at any depth."""
    known: Mapping[str, int] = getattr(parameter, "part_depths", {})
    depths = {part: known.get(part, len(part) * is_under(parameter.name, part)) for part in parts}
    return max((part for part in parts if depths[part]), key=depths.__getitem__, default=None)


def _places(part: str, paths: Collection[str], flag: str) -> list[str]:
    """A path from the network's root, or else from the loss's. Failing that, wherever it ends a longer path."""
    head, dot, rest = part.partition(".")
    for name in dict.fromkeys([part, _SYNONYMS.get(head, head) + dot + rest]):
        for place in (f"network.{name}", f"loss.{name}", name):
            if any(f"{path}.".startswith(f"{place}.") for path in paths):
                return [place]
        found = (f"{path}.".partition(f".{name}.") for path in paths)
        if deeper := list(dict.fromkeys(f"{above}.{name}" for above, match, _ in found if match)):
            shown = listed([place.removeprefix("network.") for place in deeper])
            log.warning("--optimizer.%s %s: is no path from the network's root. Took %s.", flag, part, shown)
            return deeper
    known = ", ".join(dict.fromkeys(path.split(".")[1].replace("trunk", "backbone") for path in paths))
    raise InputError(f"--optimizer.{flag}: the network has no part {part}. Its parts: {known}.")
