"""Cached features give the run that the frozen network would, for a fraction of its work."""

import subprocess
import time

import mindspore as ms
import numpy as np
import pytest
from cached import Cached, Network, WithoutBatchEffects
from commands import ROOT, command
from commands import stepcell as cli
from mindspore import nn
from toy import Loss, fit, notices, weights, without_curves

import stepcell
from stepcell.runtime.loader import Loader
from stepcell.runtime.state import load_state, snapshot, state_of

RUN = {"trainer": Cached, "steps": 24, "val_every": 8}  # 96 samples of 22
CACHE = {"cut": "features", "views": 2}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


def variant(**hooks):
    return type("Variant", (Cached,), {"__module__": __name__, **hooks})


def views_done(events):
    return [event.done for event in events if isinstance(event, stepcell.Progressed)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    fit(out, **RUN, cache=CACHE)
    return out


@pytest.mark.parametrize(
    ("cut", "frozen", "mode"),
    [
        ("backbone", ["backbone"], "graph"),
        ("features", ["backbone", "shift"], "graph"),
        ("backbone.0", ["backbone.0"], "pynative"),
    ],
)
def test_it_is_the_frozen_run_on_the_same_views(tmp_path, monkeypatch, cut, frozen, mode):
    cached, events = fit(tmp_path / "a", **RUN, cache={"cut": cut, "views": 2}, mode=mode)
    assert views_done(events)[-1] == 44
    item = Loader.item
    monkeypatch.setattr(Loader, "item", lambda self, epoch, index: item(self, epoch % 2, index))
    plain, _ = fit(tmp_path / "b", **RUN, optimizer={"frozen": frozen})
    assert weights(tmp_path / "a").keys() == weights(tmp_path / "b").keys()
    for name, array in weights(tmp_path / "b").items():
        np.testing.assert_allclose(weights(tmp_path / "a")[name], array, atol=1e-5, err_msg=name)
    losses = [[line["loss"] for line in result.history["val"]] for result in (cached, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(set(losses[0])) == 3


@pytest.mark.parametrize(
    "more", [{"cache": CACHE | {"memory": 0}}, {"cache": CACHE | {"memory": 2e-6}, "workers": 2}]
)
def test_features_on_disk_give_the_same_run_and_leave_no_file(tmp_path, monkeypatch, whole, more):
    monkeypatch.setenv("STEPCELL_CACHE", str(tmp_path / "cache"))
    fit(tmp_path / "run", **RUN, **more)
    np.testing.assert_equal(weights(tmp_path / "run"), weights(whole))
    assert list((tmp_path / "cache/features").iterdir()) == []


def test_the_cut_sees_each_view_and_validation_sample_once_and_without_dropout(tmp_path):
    calls = []

    class Counting(Network):
        def features(self, x):
            calls.append((len(x), self.backbone[3].training))
            return super().features(x)

    task = variant(build_network=lambda self: Counting(dropout=0.5))
    fit(tmp_path / "short", **RUN | {"trainer": task}, cache=CACHE)
    short, calls[:] = list(calls), []
    fit(tmp_path / "long", **RUN | {"trainer": task, "steps": 48}, cache=CACHE)
    assert calls == short and not any(training for _, training in calls)
    assert sum(count for count, _ in calls) <= 44 + 5 + 6  # and two samples for each of three trials


def test_two_views_are_both_sides_of_a_mirror(tmp_path):
    seen = []

    class Mirrored(stepcell.Samples):
        def __len__(self):
            return 12

        def sample(self, index, rng):
            return np.full(3, (index + 1.0) * rng.choice([-1, 1])), np.zeros(1)

    class Noting(Loss):
        def construct(self, x, y):
            seen.extend(x.asnumpy()[:, 0].tolist())
            return super().construct(x, y)

    task = variant(
        build_dataset=lambda self, split: Mirrored() if split == "train" else None,
        build_loss=lambda self, n: Noting(n, ""),
    )
    fit(tmp_path, trainer=task, steps=12, cache=CACHE)
    assert sorted(seen[-24:]) == [*range(-12, 0), *range(1, 13)]


def test_a_callback_that_runs_the_network_gets_the_real_one(tmp_path):
    built, gaps, x = [], [], ms.Tensor([[1.0, 2, 3]])

    class Trying(stepcell.Callback):
        def after_step(self, run):
            load_state(fresh := Network(), snapshot(state_of(built[0])))
            gaps.append(np.abs(built[0].features(x)[1].asnumpy() - fresh.features(x)[1].asnumpy()).max())

    task = variant(
        build_network=lambda self: built.append(Network()) or built[-1],
        build_callbacks=lambda self: [Trying()],
    )
    _, events = fit(tmp_path, **RUN | {"trainer": task}, cache=CACHE, mode="graph")
    assert views_done(events) and len(gaps) == 24 and max(gaps) < 1e-6


class Changed(Loss):
    """The network's input is no function of the sample alone."""

    def __init__(self, network, how):
        super().__init__(network, "")
        self.how, self.uniform, self.gain = how, stepcell.Uniform(), ms.Parameter(ms.Tensor([1.0]))

    def construct(self, x, y):
        x = x * self.gain if self.how == "trained" else x
        x = x + self.uniform(x.shape) if self.how == "random" else x
        x = x - x.mean(0) if self.how == "batch" else x
        again = self.network(-x).mean() if self.how == "twice" else 0
        return super().construct(x, y)["fit"] + again + 0 * self.gain.sum()


def changed(how):
    return {"trainer": variant(build_loss=lambda self, network: Changed(network, how))}


def two_objectives(self, network, loss, lr):
    other = Loss(network, "")
    return [
        stepcell.Objective(n, own, self.build_optimizer(own.trainable_params(), lr))
        for n, own in (("a", loss), ("b", other))
    ]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"count": 48}, "the run draws 96 samples, and there would be 96 views"),
        (changed("trained"), "its input changes"),
        (changed("random"), "its input changes"),
        (changed("batch"), "its input changes"),
        (changed("twice"), "the loss runs it 2 times"),
        (
            {"trainer": variant(collate=lambda self, items: tuple(map(np.stack, zip(*items, strict=True))))},
            "a cache takes neither",
        ),
        ({"trainer": variant(build_objectives=two_objectives)}, "an objective has a loss of its own"),
    ],
)
def test_where_a_cache_cannot_serve_the_run_trains_as_usual(tmp_path, settings, reason):
    _, events = fit(tmp_path / "a", **RUN | settings, cache=CACHE)
    assert f"without a cache, since {reason}" in notices(events) and not views_done(events)
    fit(tmp_path / "b", **RUN | settings, optimizer={"frozen": ["backbone", "shift"]})
    np.testing.assert_equal(weights(tmp_path / "a"), weights(tmp_path / "b"))


def test_without_room_on_the_disk_too(tmp_path, monkeypatch):
    monkeypatch.setattr("stepcell.runtime.io.store._SPARED", 10**18)
    result, events = fit(tmp_path, **RUN, cache=CACHE | {"memory": 0})
    assert result.steps == 24 and "has no room" in notices(events)


@pytest.mark.parametrize(
    ("cut", "network", "message"),
    [
        ("bakcbone", Network, "no such part or method. Its parts: beside, backbone, head"),
        ("set_train", Network, "no such part or method"),
        ("0", lambda: nn.SequentialCell(nn.Dense(3, 1), nn.Tanh()), "leaves nothing to train"),
    ],
)
def test_a_wrong_cut_is_refused(tmp_path, cut, network, message):
    with pytest.raises(stepcell.InputError, match=f"--cache.cut {cut}: .*{message}"):
        fit(tmp_path, trainer=variant(build_network=lambda self: network()), cache={"cut": cut})


class Crash(BaseException):
    """Like a kill, it saves nothing."""


def test_a_run_that_dies_in_each_filling_and_between_them_resumes_exactly(tmp_path, whole):
    for kind, name, value in [
        (stepcell.Progressed, "done", 16),
        (stepcell.Logged, "step", 11),
        (stepcell.Progressed, "done", 24),
    ]:

        def crash(event, kind=kind, name=name, value=value):
            if isinstance(event, kind) and getattr(event, name) == value:
                raise Crash

        with pytest.raises(Crash):
            fit(tmp_path, crash, **RUN, cache=CACHE, resume=True)
    _, events = fit(tmp_path, trainer=Cached, resume=True)
    assert "step-00000008" in notices(events)
    np.testing.assert_equal(weights(tmp_path), weights(whole))
    assert (tmp_path / "validation.jsonl").read_text() == (whole / "validation.jsonl").read_text()


def test_check_find_lr_and_replay_use_the_cache(tmp_path):
    def trainer(verb, **settings):
        events.clear()
        return Cached(
            stepcell.resolve(Cached.config_class(), {"cache": CACHE, **settings}, verb),
            [events.append],
            quiet=True,
        )

    events = []
    trainer("check", steps=24, out=tmp_path / "check").check()
    assert views_done(events) == [8]
    assert trainer("find_lr", out=tmp_path / "lr").find_lr().metrics["lr"] > 0 and 44 in views_done(events)
    with pytest.raises(stepcell.RunError, match="the loss term 'log' is nan"):
        fit(tmp_path / "run", **RUN, cache=CACHE, fault="term", max_skips=1)
    assert "'log' is nan" in trainer("replay", input=tmp_path / "run/blackbox").replay()["now"]


@pytest.mark.slow
def test_two_ranks_share_the_filling_and_equal_one(tmp_path):
    fit(tmp_path / "one", trainer=WithoutBatchEffects, steps=12, batch_size=8, cache=CACHE)
    flags = (
        "--steps",
        12,
        "--cache.cut",
        "features",
        "--cache.views",
        2,
        "--ranks",
        2,
        "--out",
        tmp_path / "two",
    )
    done = cli(
        f"{ROOT}/tests/support/cached.py:WithoutBatchEffects",
        *flags,
        env={"PYTHONPATH": str(ROOT / "tests/support")},
    )
    assert "cache: 2 views of each sample" in done.stdout
    for name, array in weights(tmp_path / "one").items():
        np.testing.assert_allclose(weights(tmp_path / "two")[name], array, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_sigkill_while_the_cache_fills_and_in_training_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    flags = "--steps 24 --save_every 4 --cache.cut features --cache.views 2 --cache.memory 0 --deterministic --resume"
    task = f"{ROOT}/tests/support/cached.py:Cached", *flags.split()
    cli(*task, "--out", tmp_path / "whole")
    for moment in ("Computing the frozen", "step 10/24", "Computing the frozen"):
        killed = command(*task, "--pause", 0.02, "--out", tmp_path / "killed")
        with subprocess.Popen(killed, stdout=subprocess.PIPE, text=True) as process:
            assert any(moment in line for line in process.stdout)
            time.sleep(0.3 if "frozen" in moment else 0)
            process.kill()
    assert "Resuming from" in cli(*task, "--out", tmp_path / "killed").stdout
    np.testing.assert_equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))
