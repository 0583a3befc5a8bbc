"""`--weights`: putting the tensors of a file of any origin into a network, and saying what fitted."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mindspore import nn
from numpy.typing import NDArray

from stepcell.nets.architectures import architecture
from stepcell.runtime.errors import InputError, about, listed
from stepcell.runtime.samples import is_finite
from stepcell.runtime.state import Weights, restore, state_of
from stepcell.trainers.configs.base import TrainConfig
from stepcell.weights.file import Origin, open_weights
from stepcell.weights.matching import Match, Misfit, is_training_state, match_weights
from stepcell.weights.model_file import ModelFile
from stepcell.weights.published import disagreements, translated
from stepcell.weights.recognition import nearest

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
        match = _by_guessing(origin, network, config, adapt, whole)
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
    assert found is not None and origin.model is not None
    said = f"--weights {origin.label}: is {found.published.title}"
    # Another scale or input size shows in the shapes. These could change the function without a trace.
    _require_agreement(said, disagreements(found.needs, config, ("net.", "backbone.")))
    # The file's name may have told another scale than its shapes.
    stated = {name: origin.model.settings.get(name, value) for name, value in found.needs.items()}
    tensors = origin.tensors()
    own = translated(found, tensors, network, whole)
    if own.lacking or own.surplus:
        _require_agreement(said, disagreements(stated, config))
        faults = (("lacks", own.lacking), ("also has", own.surplus))
        differs = " and ".join(f"{verb} {listed(names)}" for verb, names in faults if names)
        raise InputError(f"{said} by its look, but it {differs}. This variant is not built in.")
    weights, shapes = adapt(own.weights, network), _shapes(network)
    loaded = {path: array for path, array in weights.items() if array.shape == shapes.get(path)}
    left_out = [name for name in tensors if not (name.startswith(found.prefix) or is_training_state(name))]
    left_out += [f"{path} {weights[path].shape}" for path in weights if path not in loaded]
    # What has no published name, such as a fixed filter, is right as it was built.
    missing = [path for path in own.weights if path not in loaded]
    if whole and missing:
        _require_agreement(said, disagreements(stated, config))
    return Match(loaded, tuple(left_out), tuple(missing))


def _require_agreement(said: str, differences: Iterator[str]) -> None:
    if difference := next(differences, None):
        raise InputError(f"{said}, which needs {difference}. Leave that setting to the file.")


def _by_guessing(origin: Origin, network: nn.Cell, config: TrainConfig, adapt: Adapter, whole: bool) -> Match:
    try:
        with about("--weights"):
            match = match_weights(dict(adapt(origin.tensors(), network)), _shapes(network), origin.label)
    except Misfit as misfit:
        raise InputError(_misfit_message(origin, config, misfit.cause)) from None
    if whole and match.missing and not origin.model:
        raise InputError(_misfit_message(origin, config, f"it has nothing for {listed(match.missing)}"))
    return match


def _misfit_message(origin: Origin, config: TrainConfig, cause: str) -> str:
    said, found = f"--weights {origin.label}", origin.recognised
    if not config.TASK:  # The user's own task has one network, and no flag for another.
        return f"{said}: does not fit the network: {cause}. Give a file of this network's weights."
    misfit = f"does not fit the network that the settings build: {cause}."
    if origin.model:
        what = f"is {found.published.title}, and " if found else ""
        return f"{said}: {what}{misfit} Leave the network's settings to the file."
    if found:
        hint = f"It holds {found.published.title}, from which pose and detection can train."
    else:
        hint = nearest({name: array.shape for name, array in origin.tensors().items()})
    sentences = (
        f"{said}: is no model that stepcell knows. Its architecture is unknown, and it {misfit}",
        hint,
        "Take a model that docs/models.md lists, or give this one's network: your own class as --net.name,",
        "or the settings that it was trained with here.",
    )
    return " ".join(filter(None, sentences))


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
