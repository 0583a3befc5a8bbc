"""Finding the place in a network for each tensor of a file, whoever wrote it."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mindspore import nn
from numpy.typing import NDArray

from stepcell.nets.architectures import ARCHITECTURES, architecture
from stepcell.runtime.errors import InputError, about, listed
from stepcell.runtime.samples import is_finite
from stepcell.runtime.state import Weights, cells_of, state_of
from stepcell.weights import migrations
from stepcell.weights.file import WeightsFile
from stepcell.weights.matching import Match, Misfit, is_training_state, match_weights
from stepcell.weights.published import disagreements, their_names
from stepcell.weights.recognition import Recognised, nearest, own_tensors

log = logging.getLogger(__name__)

Adapter = Callable[[Weights, nn.Cell], Mapping[str, NDArray[Any]]]


def place(
    file: WeightsFile,
    network: nn.Cell,
    *,
    whole: bool = True,
    found: Recognised | None = None,
    config: Any = None,
    adapt: Adapter | None = None,
) -> Weights:
    """The file's tensors by their paths in `network`. A file that does not fit is refused.

    Args:
        whole: Whether every tensor of the network must be there. Otherwise the file only starts a training.
        found: How the file names the tensors, if that is not how it was recognised: it may hold more than `network`.
        config: The settings that built the network, if a built-in task did. The file must agree with them.
        adapt: Renames or drops tensors, once they have the network's names.
    """
    own = file.recognised
    if found is None and config and own and file.model and isinstance(network, architecture(own.name).cell):
        found = own
    shapes = {path: tuple(parameter.shape) for path, parameter in state_of(network).items()}

    def adapted(weights: Weights) -> Weights:
        return (
            dict(adapt({name: array.copy() for name, array in weights.items()}, network))
            if adapt
            else weights
        )

    if found:
        match = _by_published_names(file, found, network, config, whole, adapted, shapes)
    else:
        match = _by_guessing(file, adapted, shapes, config, whole)
    if whole and match.missing:
        raise InputError(
            f"{file}: has nothing for {listed(match.missing)}. Give the settings of the network that it was trained as."
        )
    if non_finite := [name for name, array in match.loaded.items() if not is_finite([array])]:
        raise InputError(f"{file}: {listed(non_finite)} holds NaN or infinity. Take an earlier file.")
    if file.flag == "--weights":
        _report(match, file.label)
    return match.loaded


def pretrained_parts(network: nn.Cell) -> Weights:
    """The starting tensors of each cell that can fetch its own, as a backbone can, by their paths in `network`."""
    weights: Weights = {}
    for path, cell in cells_of(network):
        if fetch := getattr(cell, "pretrained_weights", None):
            weights |= {path + name: array for name, array in fetch(cell).items()}
    return weights


def _by_published_names(
    file: WeightsFile,
    found: Recognised,
    network: nn.Cell,
    config: Any,
    whole: bool,
    adapted: Callable[[Weights], Weights],
    shapes: Mapping[str, tuple[int, ...]],
) -> Match:
    published, said = found.published, f"{file}: is {found.published.title}"
    # Another scale or input size shows in the shapes. These could change the function without a trace.
    _require_agreement(said, disagreements(found.needs, config, ("net.", "backbone.")))
    # The file's name may have told another scale than its shapes.
    stated = {
        name: (file.model.settings if file.model else {}).get(name, value)
        for name, value in found.needs.items()
    }
    arrays = own_tensors(file.tensors, found.prefix) if published.landmarks else dict(file.tensors)
    arrays, names = published.imported(arrays, network), their_names(published, network)
    lacking, used = [name for name in names.values() if name not in arrays], set(names.values())
    surplus = [
        n for n in arrays if n not in used and not (is_training_state(n) or re.search(published.ignored, n))
    ]
    if found.name in ARCHITECTURES and found.task == "backbone":
        # A deeper network holds all of a shallower one's names and shapes, but not its function. Heads may go.
        surplus = [name for name in surplus if _stage(name) in set(map(_stage, used))]
    if lacking or surplus:
        _require_agreement(said, disagreements(stated, config))
        faults = (("lacks", lacking), ("also has", surplus))
        differs = " and ".join(f"{verb} {listed(names)}" for verb, names in faults if names)
        raise InputError(f"{said} by its look, but it {differs}. This variant is not built in.")
    weights = adapted({path: arrays[name] for path, name in names.items()})
    loaded = {path: array for path, array in weights.items() if array.shape == shapes.get(path)}
    left_out = [
        name for name in file.tensors if not (name.startswith(found.prefix) or is_training_state(name))
    ]
    left_out += [f"{path} {weights[path].shape}" for path in weights if path not in loaded]
    # What has no published name, such as a fixed filter, is right as it was built.
    missing = [path for path in names if path not in loaded]
    if whole and missing:
        _require_agreement(said, disagreements(stated, config))
    return Match(loaded, tuple(left_out), tuple(missing))


def _by_guessing(
    file: WeightsFile,
    adapted: Callable[[Weights], Weights],
    shapes: Mapping[str, tuple[int, ...]],
    config: Any,
    whole: bool,
) -> Match:
    try:
        with about(file.flag):
            match = match_weights(adapted(migrations.tensors(file.tensors, shapes)), shapes, file.label)
    except Misfit as misfit:
        raise InputError(_misfit_message(file, config, misfit.cause)) from None
    if whole and match.missing and not file.model:
        raise InputError(_misfit_message(file, config, f"it has nothing for {listed(match.missing)}"))
    is_our_model = file.model and not file.recognised and file.flag == "--weights"
    if whole and is_our_model and match.left_out and not match.missing:
        raise InputError(
            f"{file}: also has {listed(match.left_out)}, which this network lacks. "
            "Leave the network's settings to the file."
        )
    return match


def _require_agreement(said: str, differences: Iterator[str]) -> None:
    if difference := next(differences, None):
        raise InputError(f"{said}, which needs {difference}. Leave that setting to the file.")


def _misfit_message(file: WeightsFile, config: Any, cause: str) -> str:
    found = file.recognised
    if config is None:  # There is one network, and no flag for another.
        return f"{file}: does not fit the network: {cause}. Give a file of this network's weights."
    misfit = f"does not fit the network that the settings build: {cause}."
    if file.model:
        what = f"is {found.published.title}, and " if found else ""
        return f"{file}: {what}{misfit} Leave the network's settings to the file."
    sentences = (
        f"{file}: is no model that stepcell knows. Its architecture is unknown, and it {misfit}",
        f"It holds {found.published.title}, from which pose and detection can train."
        if found
        else nearest(file.shapes),
        "Take a model that docs/models.md lists, or give this one's network: your own class as --net.name,",
        "or the settings that it was trained with here.",
    )
    return " ".join(filter(None, sentences))


def _report(match: Match, label: str) -> None:
    count = len(match.loaded) + len(match.missing)
    log.info("Loaded %d of the network's %d tensors from %s.", len(match.loaded), count, label)
    if match.left_out:
        log.warning("Left out of %s: %s.", Path(label).name, listed(match.left_out))
    if match.missing:
        log.warning("Not in %s, and trained from their start: %s.", Path(label).name, listed(match.missing))


def _stage(name: str) -> str:
    """A tensor's name up to its first number: `layer3`, or `blocks.3`."""
    return re.split(r"(?<=\d)\.", name)[0]
