"""Scores for embeddings: pair verification, and identification against distractors."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]

FOLDS = 10
# InsightFace tries squared distances 0, 0.01, ... 3.99 between unit vectors; these are their cosines.
THRESHOLDS = 1 - np.arange(400) * 0.005


def unit(vectors: Floats) -> NDArray[np.float32]:
    """Scale the rows of (N, E) to length 1. A row of zeros stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def fold_numbers(same: Flags) -> NDArray[np.int64]:
    """Deal each kind of pair into consecutive, unshuffled folds.

    For LFW's list these are the official folds. A list with all matched pairs first still gets mixed folds.
    """
    folds = np.empty(len(same), np.int64)
    for kind in (same, ~same):
        count = int(kind.sum())
        folds[kind] = np.arange(count) * FOLDS // max(count, 1)
    return folds


def best_thresholds(similarity: Floats, same: Flags) -> Floats:
    """The thresholds with the best accuracy, strictest first. A pair is accepted above its threshold."""
    missed = np.searchsorted(np.sort(similarity[same]), THRESHOLDS, side="right")
    refused = np.searchsorted(np.sort(similarity[~same]), THRESHOLDS, side="right")
    return THRESHOLDS[refused - missed == np.max(refused - missed)]


def safest_threshold(similarity: Floats, same: Flags) -> float:
    """The middle one of the best thresholds. On pairs that separate well, the strictest would refuse new matches."""
    best = best_thresholds(similarity, same)
    return round(float(best[len(best) // 2]), 3)


def fold_accuracies(similarity: Floats, same: Flags) -> NDArray[np.float64]:
    """Each fold's accuracy at the threshold that is best on the other folds."""
    folds = fold_numbers(same)
    scores = []
    for fold in np.unique(folds):
        held = folds == fold
        threshold = best_thresholds(similarity[~held], same[~held])[0]
        scores.append(np.mean((similarity[held] > threshold) == same[held]))
    return np.array(scores)


def true_accept_rates(similarity: Floats, same: Flags) -> dict[int, float]:
    """Map k to the true accept rate at a false accept rate of 10^-k, with thresholds from the other folds.

    A rate is left out unless those folds hold enough mismatched pairs to allow one false accept.
    """
    folds = fold_numbers(same)
    held_out = [folds == fold for fold in np.unique(folds[same])]
    impostors = [np.sort(similarity[~same & ~held])[::-1] for held in held_out]
    rates = {}
    power = 1
    while 10**power <= min(map(len, impostors)):
        accepted = [
            np.mean(similarity[same & held] > scores[len(scores) // 10**power])
            for held, scores in zip(held_out, impostors, strict=True)
        ]
        rates[power] = float(np.mean(accepted))
        power += 1
    return rates


def roc_curve(similarity: Floats, same: Flags) -> tuple[Floats, Floats]:
    """False and true accept rates over all pairs, at every distinct threshold, from (0, 0) to (1, 1)."""
    thresholds = np.append(np.unique(similarity)[::-1], -np.inf)

    def accepted(scores: Floats) -> Floats:
        return 1 - np.searchsorted(np.sort(scores), thresholds, side="right") / len(scores)

    return accepted(similarity[~same]), accepted(similarity[same])


def nearest_similarity(probes: Floats, distractors: Iterable[Floats]) -> Floats:
    """Each unit probe's best cosine (P,) among distractors, which come as chunks of unit rows."""
    best = np.full(len(probes), -np.inf, np.float32)
    for chunk in distractors:
        best = np.maximum(best, (probes @ chunk.T).max(axis=1))
    return best
