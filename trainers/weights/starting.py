"""`--weights`: reading a file of any origin, putting its tensors into a network, and saying what fitted."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import is_finite
from stepcell.runtime.state import Weights, restore, state_of
from stepcell.runtime.weights.matching import match_weights, read_foreign
from stepcell.runtime.weights.model_file import ModelFile, read_weights
from stepcell.trainers.diagnostics.diagnosis import listed

log = logging.getLogger(__name__)


def read(path: Path) -> Weights:
    return read_weights(path) if ModelFile.read(path) else read_foreign(path)


def install(network: nn.Cell, found: Mapping[str, NDArray[Any]], path: Path, whole: bool) -> None:
    """With `whole`, no tensor of the network may be left with its random start."""
    state = state_of(network)
    match = match_weights(dict(found), {name: tuple(p.shape) for name, p in state.items()}, str(path))
    if whole and match.missing:
        raise InputError(
            f"--weights {path}: has nothing for {listed(match.missing)}. "
            "Give the settings of the network that it was trained as."
        )
    if non_finite := [name for name, array in match.loaded.items() if not is_finite([array])]:
        raise InputError(
            f"--weights {path}: {listed(non_finite)} holds NaN or infinity. Take an earlier file."
        )
    restore(state, match.loaded)
    log.info("Loaded %d of the network's %d tensors from %s.", len(match.loaded), len(state), path)
    if match.left_out:
        log.warning("Left out of %s: %s.", path.name, listed(match.left_out))
    if match.missing:
        log.warning("Not in %s, and trained from their start: %s.", path.name, listed(match.missing))
