"""Parts by their paths, and runs and batches beyond what memory holds."""

import logging

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from toy import Loss, fit, run, variant, without_curves

import stepcell
from stepcell.runtime.state import state_of
from stepcell.trainers.engine import assembly, memory
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.engine.schedules import rate_table, table_steps
from stepcell.trainers.step import EXACT_RATES, Report, rate_stride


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
    ("part", "frozen", "said"),
    [
        ("body.0", "body.0.weight", ""),
        ("network.body.0", "body.0.weight", ""),
        ("body.1.body", "body.1.body.0.weight", ""),
        ("gate", "body.1.gate.weight", "Took body.1.gate."),
        ("backbone", "trunk.weight", ""),
        ("trunk", "trunk.weight", ""),
    ],
)
def test_a_part_is_a_path_from_the_root(caplog, part, frozen, said):
    with caplog.at_level(logging.INFO, "stepcell"):
        state, _ = prepared(frozen=[part])
    assert [path for path, parameter in state.items() if not parameter.requires_grad] == [frozen]
    assert said in caplog.text
    assert bool(said) == bool(caplog.text)


def test_the_innermost_part_gives_a_tensor_its_learning_rate():
    state, config = prepared(rates={"body": 0.5, "body.0": 2.0, "backbone": 0.25})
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


def test_a_batch_whose_activations_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**9)
    task = variant(
        build_dataset=lambda self, split: [(np.ones((1, 50, 50)),) * 2],
        build_network=lambda self: nn.SequentialCell([nn.Conv2d(1, 100, 1), nn.Conv2d(100, 1, 1)]),
    )
    # The second layer's input is 1 MB for each sample, where the data are 0.02 MB.
    with pytest.raises(stepcell.InputError, match=r"--batch_size 2000: a batch needs at least 2\.1 GB"):
        fit(tmp_path / "run", trainer=task, batch_size=2000)
    assert not (tmp_path / "run").exists()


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
