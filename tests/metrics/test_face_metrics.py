"""The scores, against loops that follow the published protocols."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepcell.metrics import verification
from stepcell.metrics.face import Identification, Verification


def scored_pairs(each, seed):
    """Ten folds, each with `each` matched pairs and then as many mismatched ones."""
    same = np.tile(np.repeat([True, False], each), 10)
    return np.clip(np.random.default_rng(seed).normal(0.4 * same, 0.2), -1, 1), same


def noise(index):
    return np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)


@given(st.integers(1, 12), st.integers(0, 999))
def test_accuracy_follows_insightface(each, seed):
    similarity, same = scored_pairs(each, seed)
    right = (2 - 2 * similarity < np.arange(0, 4, 0.01)[:, None]) == same
    expected = []
    for fold in np.split(np.arange(len(same)), 10):
        expected.append(right[np.delete(right, fold, axis=1).mean(axis=1).argmax(), fold].mean())
    assert verification.fold_accuracies(similarity, same) == pytest.approx(expected)


def test_a_list_with_the_matched_pairs_first_scores_the_same():
    similarity, same = scored_pairs(20, 0)
    order = np.argsort(~same, kind="stable")
    expected = verification.fold_accuracies(similarity, same)
    assert verification.fold_accuracies(similarity[order], same[order]) == pytest.approx(expected)


@pytest.mark.parametrize(("each", "powers"), [(1, []), (50, [1, 2]), (300, [1, 2, 3])])
def test_only_rates_that_the_pairs_can_resolve(each, powers):
    assert list(verification.true_accept_rates(*scored_pairs(each, 0))) == powers


def test_true_accept_rates_of_two_gaussians():
    # The means are two deviations apart, so TAR = Φ(2 - z), where z is 1.282 or 2.326.
    rates = verification.true_accept_rates(*scored_pairs(10_000, 0))
    assert [rates[1], rates[2]] == pytest.approx([0.764, 0.372], abs=0.01)


def test_the_area_under_the_roc_curve_is_the_chance_of_ranking_a_match_higher():
    similarity, same = scored_pairs(10, 0)
    false, true = verification.roc_curve(similarity, same)
    assert np.trapz(true, false) == pytest.approx(np.mean(similarity[same, None] > similarity[~same]))


def test_verification_gives_a_threshold_a_baseline_and_the_hardest_pairs():
    similarity = np.tile([0.9, 0.1], 20)
    similarity[[4, 7]] = 0.6, 0.302
    turns = np.stack([0 * similarity, np.arccos(similarity)], axis=1).ravel()
    metric = Verification(np.arange(80).reshape(-1, 2), np.tile([True, False], 20), noise, "circle")
    scores = metric.summarise(list(np.stack([np.cos(turns), np.sin(turns)], axis=1)))
    assert scores.metrics["accuracy"] == 39 / 40  # The other folds set too strict a threshold for 0.6.
    assert scores.facts["threshold"] == pytest.approx(0.45)
    assert scores.baseline.metrics["accuracy"] < 0.75
    assert np.array_equal(scores.pictures[1][0].image, np.hstack([noise(8), noise(9)]))
    assert np.array_equal(scores.pictures[2][0].image, np.hstack([noise(14), noise(15)]))


def test_each_face_gets_the_margin_of_its_worst_pair():
    turns = np.arccos([1, 0.9, 0.1, 1, 0.9, 0.1, 0.95, 0])
    pairs, same = np.array([[0, 1], [0, 2], [3, 4], [3, 5], [3, 6]]), np.array([1, 0, 1, 0, 0], bool)
    vectors = list(np.stack([np.cos(turns), np.sin(turns)], axis=1))
    columns = Verification(pairs, same, noise, "").breakdown(vectors).samples
    assert columns["margin"] == pytest.approx(
        [0.4, 0.4, 0.4, -0.45, 0.4, 0.4, -0.45, np.nan], abs=0.01, nan_ok=True
    )
    assert columns["wrong pairs"] == [0, 0, 0, 1, 0, 0, 1, 0]


def test_identification_against_a_loop():
    rng = np.random.default_rng(1)
    people = np.tile(rng.normal(size=(30, 8)), (2, 1)) + rng.normal(0, 0.4, (60, 8))
    vectors = verification.unit(np.concatenate([people, rng.normal(size=(600, 8))]))
    pairs = np.arange(60).reshape(2, -1).T
    scores = Identification(pairs, np.ones(30, bool), noise, "", range(60, 660)).summarise(list(vectors))

    def rate(probes_and_partners):
        return np.mean(
            [vectors[a] @ vectors[b] > max(vectors[60:] @ vectors[a]) for a, b in probes_and_partners]
        )

    zj2jk, jk2zj = rate(pairs), rate(pairs[:, ::-1])
    assert 0 < zj2jk != jk2zj < 1
    assert [scores.metrics[k] for k in ("zj2jk", "jk2zj", "accuracy")] == [zj2jk, jk2zj, (zj2jk + jk2zj) / 2]
