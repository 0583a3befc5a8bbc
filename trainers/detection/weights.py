"""Another detector's output layers, made to fit other classes."""

import logging
from collections.abc import Sequence

import numpy as np
from mindspore import nn

from stepcell.runtime.errors import listed
from stepcell.runtime.state import Weights, snapshot, state_of

log = logging.getLogger(__name__)

OUTPUT_LAYERS = ("head.logits.", "head.deltas.")


def fitted(weights: Weights, network: nn.Cell, known: Sequence[str] | None, wanted: Sequence[str]) -> Weights:
    """`weights`, which are for the `known` classes, as far as they serve a `network` for the `wanted` ones."""
    fresh = snapshot({path: p for path, p in state_of(network).items() if path.startswith(OUTPUT_LAYERS)})
    return for_classes(weights, known, wanted, fresh)


def for_classes(
    weights: Weights, known: Sequence[str] | None, wanted: Sequence[str], fresh: Weights | None = None
) -> Weights:
    """Keep the class and box layers' rows for the background and for each `wanted` class that is `known`.

    Other classes take their rows from `fresh`, an untrained network's tensors. Without those, or if no class
    matches, Faster R-CNN's layers are dropped. Where the weights name no classes, their count has to decide.
    """
    if "head.logits.bias" not in weights or known == wanted:
        return weights
    if known is None and len(weights["head.logits.bias"]) == 1 + len(wanted):
        log.info("The weights name no classes. Taking theirs to be these %d, in the same order.", len(wanted))
        return weights
    outputs = [path for path in weights if path.startswith(OUTPUT_LAYERS)]
    pairs = _pairs(known or [], wanted)
    # A new class starts as "some object", beside the learnt "no object".
    if is_detr := _predicts_sets(weights):
        fresh = {path: np.stack([weights[path][:-1].mean(0)] * (1 + len(wanted))) for path in outputs}
    fillable = fresh is not None and all(
        path in fresh and weights[path].shape[1:] == fresh[path].shape[1:] for path in outputs
    )
    if not (pairs or is_detr) or (len(pairs) < len(wanted) and not fillable):
        log.info("The weights are for other classes, so the class and box layers start afresh.")
        return {path: value for path, value in weights.items() if path not in outputs}
    if new := [name for place, name in enumerate(wanted) if place not in pairs]:
        log.info("The weights know %d of the %d classes. New: %s.", len(pairs), len(wanted), listed(new))
    adapted = dict(weights)
    for path in outputs:
        ours, theirs = (
            _rows(path, np.array(list(places), int), weights) for places in (pairs, pairs.values())
        )
        adapted[path] = np.array(fresh[path] if fresh and new else weights[path][theirs])
        adapted[path][ours] = weights[path][theirs]
    return adapted


def _pairs(known: Sequence[str], wanted: Sequence[str]) -> dict[int, int]:
    """Each wanted class's place among the known ones: by its exact name, or else whatever its case."""
    places = {name.casefold(): i for i, name in enumerate(known)} | {name: i for i, name in enumerate(known)}
    found = (places.get(name, places.get(name.casefold())) for name in wanted)
    return {ours: theirs for ours, theirs in enumerate(found) if theirs is not None}


def _rows(path: str, places: np.ndarray, weights: Weights) -> np.ndarray:
    """The rows of these classes, and the background's: DETR has that last, and Faster R-CNN first."""
    if path.startswith("head.deltas."):
        return (4 * places[:, None] + np.arange(4)).ravel()
    return np.append(places, -1) if _predicts_sets(weights) else np.append(0, places + 1)


def _predicts_sets(weights: Weights) -> bool:
    """Only Faster R-CNN has boxes for each class."""
    return "head.deltas.bias" not in weights
