"""`--weights`: putting the tensors of a file of any origin into a network, and saying what fitted."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mindspore import nn
from numpy.typing import NDArray

from stepcell.nets.architectures import architecture
from stepcell.runtime.errors import InputError, about, listed
from stepcell.runtime.samples import is_finite
from stepcell.runtime.state import Weights, restore, state_of
from stepcell.runtime.weights.matching import Match, is_training_state, match_weights
from stepcell.runtime.weights.model_file import ModelFile
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.weights.origin import Origin, open_weights
from stepcell.trainers.weights.published import disagreements, translated
from stepcell.trainers.weights.recognition import nearest

log = logging.getLogger(__name__)

Adapter = Callable[[Weights, nn.Cell], Mapping[str, NDArray[Any]]]


def origin_of(config: TrainConfig) -> ModelFile | None:
    """What `--weights` says of itself. Published architectures mean nothing to a task that builds none."""
    if not config.weights:
        return None
    try:
        origin = open_weights(config.weights).for_task(config.TASK)
    except InputError:
        if config.resume:
            return None  # A checkpoint does not need the run's first weights.
        raise
    return origin.model if config.TASK or not origin.recognised else None


def is_fine_tuning(config: TrainConfig) -> bool:
    """Whether `--weights` is a published model, or descends from one."""
    return bool(config.weights and config.TASK and open_weights(config.weights).architecture)


def load(network: nn.Cell, config: TrainConfig, adapt: Adapter, whole: bool) -> None:
    """Write `--weights` into `network`. With `whole`, no tensor of it may be left with its random start."""
    origin = open_weights(str(config.weights))
    found = origin.recognised
    if found and origin.model and config.TASK and isinstance(network, architecture(found.name).cell):
        match = _by_published_names(origin, network, config, adapt, whole)
    else:
        match = _by_guessing(origin, network, adapt)
    if whole and origin.model and not found and match.left_out and not match.missing:
        raise InputError(
            f"--weights {origin.label}: also has {listed(match.left_out)}, which this network lacks. "
            "Leave the network's settings to the file."
        )
    _install(network, match, origin.label, whole)
    if not whole and config.lr > 2 * (safe := origin.fine_tuning.get("lr", config.lr)):
        log.warning(
            "--lr %g may ruin what %s has learnt. Its fine-tuning rate is %g.", config.lr, origin.label, safe
        )


def _by_published_names(
    origin: Origin, network: nn.Cell, config: TrainConfig, adapt: Adapter, whole: bool
) -> Match:
    found = origin.recognised
    assert found is not None
    said = f"--weights {origin.label}: is {found.published.title}"
    # Another scale or input size shows in the shapes. These could change the function without a trace.
    if differences := list(disagreements(found.needs, config, ("net.", "backbone."))):
        raise InputError(f"{said}, which needs {differences[0]}. Leave that setting to the file.")
    tensors = origin.tensors()
    own = translated(found, tensors, network, whole)
    if own.lacking or own.surplus:
        faults = (("lacks", own.lacking), ("also has", own.surplus))
        differs = " and ".join(f"{verb} {listed(names)}" for verb, names in faults if names)
        raise InputError(f"{said} by its look, but it {differs}. This variant is not built in.")
    weights, shapes = adapt(own.weights, network), _shapes(network)
    loaded = {path: array for path, array in weights.items() if array.shape == shapes.get(path)}
    left_out = [name for name in tensors if not (name.startswith(found.prefix) or is_training_state(name))]
    left_out += [f"{path} {weights[path].shape}" for path in weights if path not in loaded]
    # What has no published name, such as a fixed filter, is right as it was built.
    missing = [path for path in own.weights if path not in loaded]
    return Match(loaded, tuple(left_out), tuple(missing))


def _by_guessing(origin: Origin, network: nn.Cell, adapt: Adapter) -> Match:
    tensors = origin.tensors()
    try:
        with about("--weights", "Check --preset and the --net flags."):
            return match_weights(dict(adapt(tensors, network)), _shapes(network), origin.label)
    except InputError as error:
        if origin.recognised:
            hint = (
                f"It is {origin.recognised.published.title}: without those flags, it builds its own network."
            )
        else:
            hint = "" if origin.model else nearest({name: array.shape for name, array in tensors.items()})
        raise InputError(f"{error} {hint}".strip()) from None


def _install(network: nn.Cell, match: Match, label: str, whole: bool) -> None:
    if whole and match.missing:
        raise InputError(
            f"--weights {label}: has nothing for {listed(match.missing)}. "
            "Give the settings of the network that it was trained as."
        )
    if non_finite := [name for name, array in match.loaded.items() if not is_finite([array])]:
        raise InputError(
            f"--weights {label}: {listed(non_finite)} holds NaN or infinity. Take an earlier file."
        )
    restore(state_of(network), match.loaded)
    count = len(match.loaded) + len(match.missing)
    log.info("Loaded %d of the network's %d tensors from %s.", len(match.loaded), count, label)
    if match.left_out:
        log.warning("Left out of %s: %s.", Path(label).name, listed(match.left_out))
    if match.missing:
        log.warning("Not in %s, and trained from their start: %s.", Path(label).name, listed(match.missing))


def _shapes(network: nn.Cell) -> dict[str, tuple[int, ...]]:
    return {path: tuple(parameter.shape) for path, parameter in state_of(network).items()}
