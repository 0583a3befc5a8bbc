"""Parts by their paths, and runs and batches beyond what memory holds."""

import re
import shutil

import mindspore as ms
import numpy as np
import psutil
import pytest
from mindspore import nn
from toy import Loss, fit, notices, run, variant, weights, without_curves

import stepcell
from stepcell.datasets.imaging.photos import train_photos
from stepcell.runtime.locate import locate
from stepcell.runtime.state import state_of
from stepcell.trainers.engine import assembly, memory
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.engine.schedules import rate_table, table_steps
from stepcell.trainers.step import EXACT_RATES, Report, rate_stride
from stepcell.trainers.tasks import trainer_spec


class Nested(nn.Cell):
    def __init__(self, inner=None):
        super().__init__()
        self.body = nn.SequentialCell([nn.Dense(1, 1, has_bias=False), inner or nn.Tanh()])
        self.trunk = nn.Dense(1, 1, has_bias=False) if inner else None
        self.gate = None if inner else nn.Dense(1, 1, has_bias=False)


def prepared(**optimizer):
    network = Nested(Nested())
    config = stepcell.TrainConfig(optimizer=optimizer)
    assembly.prepare(network, Loss(network, ""), config)
    return state_of(network), config.optimizer


@pytest.mark.parametrize(
    ("part", "frozen"),
    [
        ("body.0", "body.0.weight"),
        ("network.body.0", "body.0.weight"),
        ("body.1.body", "body.1.body.0.weight"),
    ],
)
def test_a_part_is_a_path_from_the_root(part, frozen):
    state, _ = prepared(frozen=[part])
    assert [path for path, parameter in state.items() if not parameter.requires_grad] == [frozen]


def test_the_end_of_a_path_is_refused_with_the_whole():
    with pytest.raises(stepcell.InputError, match=r"no part gate\. Did you mean body\.1\.gate\?"):
        prepared(frozen=["gate"])


def test_the_innermost_part_gives_a_tensor_its_learning_rate():
    state, config = prepared(rates={"body": 0.5, "body.0": 2.0, "trunk": 0.25})
    optimizer = make_optimizer(config, list(state.values()), 1.0, 10)
    assert dict(
        zip(state, (float(optimizer.multiples[group]) for group in optimizer.groups), strict=True)
    ) == {
        "body.0.weight": 2.0,
        "body.1.body.0.weight": 0.5,
        "body.1.gate.weight": 0.5,
        "trunk.weight": 0.25,
    }


def test_a_billion_steps_run_until_the_time_is_up(tmp_path, monkeypatch):
    without_curves(monkeypatch)
    result, _ = fit(tmp_path, steps=10**9, max_time=1e-3, schedule={"warmup": 10})
    assert not result.complete
    assert result.history["train"][0]["lr"] == pytest.approx(0.005)


def test_late_in_a_billion_steps_the_learning_rate_follows_its_schedule():
    total, network = 10**9, nn.Dense(3, 1)
    rates = rate_table(stepcell.ScheduleConfig(), 1.0, total)
    assert len(rates) == len(table_steps(total)) <= 2 * EXACT_RATES
    optimizer = nn.SGD(network.trainable_params(), 1.0)
    step = stepcell.TrainStep(Loss(network, ""), optimizer, rates, stride=rate_stride(total))
    ms.ops.assign(step.steps, ms.Tensor(total // 3, step.steps.dtype))
    assert Report.read(step(ms.ops.ones((2, 3)), ms.ops.ones((2, 1)))).lr == pytest.approx(0.75, abs=1e-5)


def with_room(monkeypatch, gigabytes):
    """Beyond what this process has taken already."""
    monkeypatch.setattr(
        memory, "memory_limit", lambda: psutil.Process().memory_info().rss + int(gigabytes * 1e9)
    )


def test_a_batch_whose_activations_cannot_fit_is_refused(tmp_path, monkeypatch):
    with_room(monkeypatch, 1)
    task = variant(
        build_dataset=lambda self, split: [(np.ones((1, 50, 50)),) * 2],
        build_network=lambda self: nn.SequentialCell([nn.Conv2d(1, 100, 1), nn.Conv2d(100, 1, 1)]),
    )
    with pytest.raises(stepcell.InputError, match="--batch_size 2000: a step needs about") as caught:
        fit(tmp_path / "run", trainer=task, batch_size=2000)
    need, room = map(float, re.findall(r"([\d.]+) GB", str(caught.value)))
    # The second layer's input is 1 MB for each sample, where the data are 0.02 MB.
    assert 2 <= need - (room - 1) < 2.5
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("denoising", {"preset": "swinir_paper"}),
        ("editing", {"preset": "swinir_paper"}),
        ("editing", {"preset": "basicvsrpp_paper", "stills": True}),
    ],
)
def test_a_published_recipe_that_cannot_fit_is_refused(task, settings, tmp_path, monkeypatch):
    """Each of these has filled 24 GB."""
    with_room(monkeypatch, 24)
    monkeypatch.setattr(assembly.Assembly, "__call__", lambda *_: pytest.fail("The run has started."))
    (data := tmp_path / "photos").mkdir()
    for photo in train_photos():
        shutil.copy(photo, data)
    with pytest.raises(stepcell.InputError, match="a step needs more than"):
        fit(tmp_path / "run", trainer=locate(trainer_spec(task)), data=str(data), **settings)


def test_what_follows_from_the_weights_alone_is_counted_once(tmp_path, monkeypatch):
    class Normalised(nn.Dense):
        def construct(self, x):
            return ms.ops.matmul(x, (self.weight / self.weight.square().sum(1, keepdims=True)).T)[:, :1]

    without_curves(monkeypatch)
    with_room(monkeypatch, 0.3)  # 100 times the 4 MB of the weight, and its three temporaries, would not fit
    task = variant(
        build_dataset=lambda self, split: [(np.ones(1000), np.ones(1))],
        build_network=lambda self: Normalised(1000, 1000, has_bias=False),
    )
    monkeypatch.setattr(memory, "_DOUBT", 1000)  # so that it is measured
    assert fit(tmp_path, trainer=task, batch_size=100, steps=1)[0].complete


def test_measuring_memory_changes_no_weight_or_statistic(tmp_path, monkeypatch):
    without_curves(monkeypatch)
    fit(tmp_path / "plain", steps=2)
    monkeypatch.setattr(memory, "_DOUBT", 1e12)
    _, events = fit(tmp_path / "measured", steps=2)
    assert "a step needs about" in notices(events)
    np.testing.assert_equal(weights(tmp_path / "measured"), weights(tmp_path / "plain"))


def test_validation_by_loss_takes_the_batch_size(tmp_path, monkeypatch):
    without_curves(monkeypatch)
    sizes = []

    class Counting(Loss):
        def construct(self, x, y):
            sizes.append(len(x))
            return super().construct(x, y)

    task = variant(build_loss=lambda self, network: Counting(network, ""))
    run("fit", task, out=str(tmp_path), steps=1, batch_size=2, mode="pynative")
    assert sizes[-3:] == [2, 2, 1]
