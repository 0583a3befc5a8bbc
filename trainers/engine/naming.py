"""Which tensors a part of `--optimizer.frozen`, `rates` or `thaw` names."""

from collections.abc import Collection, Mapping

from mindspore import Parameter

from stepcell.runtime.errors import InputError
from stepcell.runtime.state import State, is_under
from stepcell.trainers.configs.base import OptimizerConfig


def assign_parts(state: State, config: OptimizerConfig) -> None:
    """Note on each tensor, keyed `network.<path>` or `loss.<path>`, how deep each of the config's parts holds it."""
    flags = {part: flag for flag in ("thaw", "rates", "frozen") for part in getattr(config, flag)}
    places = {part: _place(part, state, flag) for part, flag in flags.items()}
    for path, parameter in state.items():
        parameter.part_depths = {
            part: len(at) if f"{path}.".startswith(f"{at}.") else 0 for part, at in places.items()
        }


def holder(parts: Collection[str], parameter: Parameter) -> str | None:
    """The innermost of `parts` that holds the tensor. A part that the config does not name matches at any depth."""
    known: Mapping[str, int] = getattr(parameter, "part_depths", {})
    depths = {part: known.get(part, len(part) if is_under(parameter.name, part) else 0) for part in parts}
    return max((part for part in parts if depths[part]), key=depths.__getitem__, default=None)


def _place(part: str, paths: Collection[str], flag: str) -> str:
    """A path from the network's root, or else from the loss's."""
    for place in (f"network.{part}", f"loss.{part}", part):
        if any(f"{path}.".startswith(f"{place}.") for path in paths):
            return place
    known = ", ".join(dict.fromkeys(path.split(".")[1] for path in paths))
    ends = [above for path in paths for above, match, _ in [f"{path}.".partition(f".{part}.")] if match]
    hint = f"Did you mean {ends[0].partition('.')[2]}.{part}?" if ends else f"Its parts: {known}."
    raise InputError(f"--optimizer.{flag}: the network has no part {part}. {hint}")
