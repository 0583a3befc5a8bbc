"""Detection's curves, errors, confusions and baseline, against counted cases and pycocotools."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepcell.metrics.box_errors import KINDS, Curve, Matched
from stepcell.metrics.boxes import BoxAP, Detections
from stepcell.metrics.coco import Objects, coco_ap


def squares(*lefts):
    return np.array([[left, 0, left + 10, 10] for left in lefts], float)


TRUTH = Objects(np.zeros(6, int), squares(0, 100, 200, 300, 400, 500), crowd=np.arange(6) == 5)
# right, again, the wrong class, too far off, both, nothing there, in the crowd, and right but unsure
FOUND = Detections(
    squares(0, 1, 100, 206, 306, 700, 500, 400),
    np.array([0, 0, 1, 0, 1, 0, 0, 0]),
    np.array([0.9, 0.8, 0.8, 0.7, 0.7, 0.6, 0.6, 0.2]),
)


def scored(**options):
    metric = BoxAP([TRUTH], ["cat", "dog"], 100, "drawn", **options)
    records = [metric.record(0, (), FOUND)]
    return metric.summarise(records), metric.breakdown(records)


def test_each_kind_of_error_is_counted_once():
    _, breakdown = scored()
    assert [breakdown.files["errors.csv"][kind]["count"] for kind in KINDS] == [1, 1, 1, 1, 1, 2]
    assert breakdown.samples["f1"] == [2 * 1 / (5 + 6)]
    assert breakdown.files["confusion.csv"] == {
        "cat": {"cat": 1, "dog": 1, "(nothing)": 3},
        "dog": {"cat": 0, "dog": 0, "(nothing)": 0},
        "(nothing)": {"cat": 3, "dog": 1, "(nothing)": 0},
    }


def test_the_threshold_with_the_best_f1_is_stored_unless_the_user_has_one():
    scores, _ = scored()
    assert scores.metrics["f1"] == pytest.approx(1 / 3)
    assert scores.facts == {"settings": {"draw_score": pytest.approx(0.85)}}
    assert scored(tunes=False)[0].facts == {}


def test_classes_that_the_data_does_not_label_are_no_errors():
    assert list(scored(labelled=["cat"])[1].files["confusion.csv"]) == ["cat", "(nothing)"]


def test_finding_nothing_gives_zeros():
    metric = BoxAP([TRUTH], ["cat"], 100, "drawn")
    records = [metric.record(0, (), FOUND.above(1))]
    assert (metric.summarise(records).metrics["f1"], metric.summarise(records).facts) == (0, {})
    assert metric.breakdown(records).samples["missed"] == [5]


@given(st.integers(0, 10**6))
def test_the_curve_gives_pycocotools_ap50(seed):
    rng = np.random.default_rng(seed)
    truth = [
        Objects(np.arange(5) % 2, squares(*rng.uniform(0, 40, 5)), crowd=np.arange(5) == 4) for _ in range(3)
    ]
    found = [Objects(rng.integers(0, 2, 9), squares(*rng.uniform(0, 40, 9)), rng.random(9)) for _ in truth]
    curve = Curve.of([Matched.of(*pair) for pair in zip(truth, found, strict=True)], label=0)
    area = np.mean(
        [curve.precision[curve.recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)]
    )
    assert area == pytest.approx(coco_ap(truth, found, "ab").per_class["a"]["ap50"])


def test_the_baseline_is_high_only_where_places_give_the_objects_away():
    fixed = [Objects(np.array([0, 1]), squares(0, 50))] * 6
    scattered = [Objects(np.array([0, 1]), squares(30 * i, 500 + 30 * i)) for i in range(6)]
    assert BoxAP(fixed, "ab", 100, "").baseline.metrics["ap"] == pytest.approx(1)
    assert BoxAP(scattered, "ab", 100, "").baseline.metrics["ap"] == 0
