"""A slip in the validation's code shows before the first step, and looking for one changes nothing."""

import itertools
import random

import attrs
import numpy as np
import pytest
from mindspore import nn
from slips import Slip, Slippery
from toy import Points, fit, notices, run, variant, without_curves

import stepcell
from stepcell import Panel, Scores
from stepcell.runtime.samples import Shuffled


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


def scoring(summarise, count=5, **hooks):
    """The records are the samples' indices."""
    methods = {"main": "score", "record": lambda self, index, *_: index, "summarise": summarise}
    return variant(
        build_metric=lambda self: type("Own", (stepcell.Metric,), methods)(),
        build_dataset=lambda self, split: Points(self.config, count),
        **hooks,
    )


def predicting(**methods):
    return lambda self, network: type("Own", (stepcell.Predictor,), methods)(network)


def assert_refused_at_the_start(out, task, error, message):
    events = []
    with pytest.raises(error, match=message):
        fit(out, events.append, trainer=task)
    assert not [event for event in events if isinstance(event, stepcell.Stepped)]
    with pytest.raises(error, match=message):
        run("check", task, out=str(out))


@pytest.mark.parametrize("place", ["decode", "draw", "record", "summarise"])
def test_train_and_check_find_a_hook_that_raises(tmp_path, monkeypatch, place):
    monkeypatch.setenv("SLIP", f"{place}!")
    assert_refused_at_the_start(tmp_path, Slippery, Slip, place)


ONE = {"score": 1}
CHANNELS_FIRST = [Panel("", np.zeros((3, 8, 8)))]


@pytest.mark.parametrize(
    ("summarise", "error", "message"),
    [
        (lambda s, r: Scores(ONE, details={"cat": 0.5}), TypeError, r"details\['cat'\] must be a dict"),
        (lambda s, r: Scores(ONE, details={"cat": {"ap": "high"}}), TypeError, "names and numbers"),
        (lambda s, r: Scores(ONE, details=[1]), TypeError, "details must be"),
        (lambda s, r: Scores({"score": r}), TypeError, "Scores.metrics"),
        (lambda s, r: Scores(ONE, "", ONE), TypeError, "Baseline"),
        (lambda s, r: Scores({"score": ONE["scroe"]}), KeyError, "scroe"),
        (lambda s, r: Scores({"other": 1}), stepcell.InputError, "main score score is not among"),
        (lambda s, r: ONE, stepcell.InputError, r"test_rehearsal\.py:\d+\) returned a dict"),
        (lambda s, r: Scores(ONE, facts={"a": {1}}), stepcell.InputError, r"\.py:\d+\) returned .* set"),
        (lambda s, r: Scores(ONE, pictures=[CHANNELS_FIRST]), stepcell.InputError, r"\(3, 8, 8\)"),
    ],
)
def test_they_find_scores_that_cannot_be_logged_drawn_or_saved(tmp_path, summarise, error, message):
    assert_refused_at_the_start(tmp_path, scoring(summarise), error, message)


@pytest.mark.parametrize(
    "methods",
    [{"draw": lambda *_: CHANNELS_FIRST}, {"draw": lambda *_: [np.eye(2)]}, {"decode": lambda *_: {}}],
)
def test_a_result_that_our_code_cannot_use_is_traced_to_its_hook(tmp_path, methods):
    task = variant(
        build_dataset=lambda self, split: [(np.ones(3), np.ones(1))] * 4,
        build_predictor=predicting(**methods),
        build_metric=lambda self: stepcell.Accuracy(),
    )
    message = r"test_rehearsal\.py:\d+\) returned what cannot be used"
    assert_refused_at_the_start(tmp_path, task, stepcell.InputError, message)


def needs_all(self, records):
    return Scores({"score": dict.fromkeys(records, 1)[2]})


def test_a_metric_that_needs_more_samples_raises_no_alarm(tmp_path):
    events = fit(tmp_path / "run", trainer=scoring(needs_all), steps=1)[1]
    run("check", scoring(needs_all), [events.append], out=str(tmp_path / "check"))
    assert not notices(events)


def test_nor_does_a_network_for_one_batch_size_or_a_metric_that_counts_its_records(tmp_path):
    class InFours(nn.Dense):
        def construct(self, x):
            return super().construct(x.reshape(4, 3))

    class Complete(stepcell.Metric):
        main, seen = "score", 0

        def record(self, index, sample, prediction):
            self.seen += 1

        def summarise(self, records):
            assert self.seen == 8
            return Scores(ONE)

    task = variant(
        build_dataset=lambda self, split: Points(self.config, 8),
        build_network=lambda self: InFours(3, 1),
        build_metric=lambda self: Complete(),
    )
    assert not notices(fit(tmp_path, trainer=task, steps=1)[1])


class Started(BaseException):
    pass


@pytest.mark.parametrize(
    ("summarise", "error"), [(needs_all, Started), (lambda s, r: r.mean(), AttributeError)]
)
def test_on_a_long_split_only_a_sure_slip_stops_the_run(tmp_path, summarise, error):
    def stop(event):
        if isinstance(event, stepcell.Stepped):
            raise Started

    events, task = [], scoring(summarise, 10**12, build_sampler=lambda *_: Shuffled(8))
    with pytest.raises(error):
        fit(tmp_path, events.append, stop, trainer=task)
    assert ("may be too few" in notices(events)) == (error is Started)


def test_a_metric_that_needs_a_trained_network_only_gets_a_warning(tmp_path):
    class Precision(stepcell.Metric):
        main = "precision"

        def record(self, index, sample, prediction):
            return float(prediction[0]) > 0.1, bool(sample[1][0] > 0)

        def summarise(self, records):
            found = [right for said, right in records if said]
            return Scores({"precision": sum(found) / len(found)})

    task = variant(
        build_network=lambda self: nn.Dense(3, 1, "zeros", "zeros"), build_metric=lambda self: Precision()
    )
    result, events = fit(tmp_path, trainer=task)
    assert "fails on the starting weights" in notices(events)
    assert result.metrics["precision"] > 0.5


@pytest.mark.parametrize("kept", [False, True])
def test_a_run_is_the_same_without_the_rehearsal(tmp_path, monkeypatch, kept):
    @attrs.define
    class Counting(stepcell.Metric):
        calls: int = 0
        main = "calls"

        def record(self, index, sample, prediction):
            self.calls += 1
            return prediction + sample[0][0] + random.random() + np.random.random()

        def summarise(self, records):
            return Scores({"calls": self.calls, "sum": sum(records)})

    class Numbering(stepcell.Predictor):
        def __init__(self, network):
            super().__init__(network)
            self.numbers = [0]

        def decode(self, sample, outputs):
            self.numbers.append(len(self.numbers))
            return self.numbers[-1] + float(outputs[0][0])

    def outcome(out):
        random.seed(0)
        np.random.seed(0)
        metric, items = Counting(), [(np.full(3, n / 5), np.ones(1)) for n in range(5)]
        task = variant(
            build_dataset=lambda self, split: itertools.islice(items, 5) if split == "val" else items,
            build_metric=lambda self: metric if kept else Counting(),
            build_predictor=lambda self, network: Numbering(network),
        )
        result, events = fit(out, trainer=task, steps=2, val_every=1)
        return result.history, list(map(type, events)), sorted(path.name for path in out.iterdir())

    rehearsed = outcome(tmp_path / "with")
    monkeypatch.setattr("stepcell.trainers.verbs.rehearse", lambda *_: None)
    assert rehearsed == outcome(tmp_path / "without")
