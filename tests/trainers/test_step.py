"""The train step against the same arithmetic in NumPy."""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from stepcell.kernels.fastpath import accelerate
from stepcell.runtime.errors import InputError
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.randomness import Dropout
from stepcell.runtime.state import load_state, snapshot, state_of
from stepcell.trainers.configs.base import LossScaleConfig, OptimizerConfig
from stepcell.trainers.engine.optimizers import fuse, make_optimizer
from stepcell.trainers.step import Report, TrainStep

RNG = np.random.default_rng(0)
# A bias of one whole vector of 16 floats, and a weight of several.
START = {"weight": RNG.normal(size=(16, 5)), "bias": RNG.normal(size=16)}
BATCHES = [(RNG.normal(size=(4, 5)), RNG.normal(size=(4, 16))) for _ in range(8)]


class Regression(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def construct(self, x, y):
        out = self.network(x)
        return {"fit": ((out - y) ** 2).mean(), "size": 0.1 * (out**2).mean()}


def linear():
    network = nn.Dense(5, 16)
    load_state(network, START)
    return network


def call(step, x, y):
    return Report.read(step(ms.Tensor(x, ms.float32), ms.Tensor(y, ms.float32)))


def reference(config, rates, accumulate, clip, ema):
    """Weights and their average after `rates`, as PyTorch's documentation defines the optimizers."""
    weights = {name: value.copy() for name, value in START.items()}
    average = {name: value.copy() for name, value in START.items()}
    first, second = dict.fromkeys(START, 0.0), dict.fromkeys(START, 0.0)
    for t, rate in enumerate(rates.astype(float), 1):
        x, y = map(np.concatenate, zip(*BATCHES[(t - 1) * accumulate : t * accumulate], strict=True))
        out = x @ weights["weight"].T + weights["bias"]
        slope = (2 * (out - y) + 0.2 * out) / out.size
        grads = {"weight": slope.T @ x, "bias": slope.sum(0)}
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        for name, grad in grads.items():
            grad = grad * min(1, (clip or np.inf) / norm)
            decay = config.weight_decay * (name == "weight")
            lr = rate * config.rates.get(name, 1) * (t > config.thaw.get(name, 0) * len(rates))
            if config.name == "adamw":
                weights[name] *= 1 - lr * decay
            else:
                grad = grad + decay * weights[name]
            if config.name == "sgd":
                first[name] = 0.9 * first[name] + grad
                weights[name] -= lr * first[name]
            else:
                first[name] = 0.9 * first[name] + 0.1 * grad
                second[name] = 0.999 * second[name] + 0.001 * grad**2
                root = np.sqrt(second[name] / (1 - 0.999**t))
                weights[name] -= lr * first[name] / (1 - 0.9**t) / (root + config.eps)
            average[name] += (weights[name] - average[name]) * (1 - min(ema, t / (t + 9)))
    return weights, average


@pytest.mark.parametrize(("compiled", "fast"), [(True, False), (False, False), (True, True), (False, True)])
@pytest.mark.parametrize(
    ("config", "scaling", "accumulate", "clip"),
    [
        (OptimizerConfig(name="sgd", weight_decay=0.1, rates={"bias": 0.5}), "static", 2, None),
        (OptimizerConfig(name="adam", weight_decay=0.1, eps=0.01, thaw={"bias": 0.5}), "none", 1, None),
        (OptimizerConfig(name="adamw", weight_decay=0.1, eps=0.01), "dynamic", 2, 0.5),
    ],
)
def test_step_equals_numpy(config, scaling, accumulate, clip, compiled, fast):
    network, rates = linear(), np.array([0.05, 0.1, 0.08, 0.02], np.float32)
    loss = Regression(network)
    optimizer = make_optimizer(config, network.trainable_params(), 0.1, len(rates))
    options = {"scaling": LossScaleConfig(name=scaling, window=2), "clip_norm": clip, "ema": 0.2}
    if fast:
        fuse(optimizer)
    step = TrainStep(loss, optimizer, rates, accumulate=accumulate, fast_kernels=fast, **options).set_train()
    assert step.fused == fast
    with uncompiled(not compiled):
        reports = [call(step, *batch) for batch in BATCHES[: 4 * accumulate]]

    weights, average = reference(config, rates, accumulate, clip, 0.2)
    for (name, value), mean in zip(snapshot(state_of(network)).items(), step.average.values, strict=True):
        np.testing.assert_allclose(value, weights[name], atol=2e-5)
        np.testing.assert_allclose(mean.asnumpy(), average[name], atol=2e-5)
    out = BATCHES[0][0] @ START["weight"].T + START["bias"]
    expected = {"fit": ((out - BATCHES[0][1]) ** 2).mean(), "size": 0.1 * (out**2).mean()}
    assert reports[0].terms == pytest.approx(expected)
    assert [report.lr for report in reports[accumulate - 1 :: accumulate]] == pytest.approx(rates)


@pytest.mark.parametrize(("accumulate", "compiled"), [(1, True), (2, True), (2, False)])
def test_a_skip_changes_only_the_counters_and_the_scale(accumulate, compiled):
    network = nn.SequentialCell([linear(), nn.BatchNorm1d(16)])
    loss = Regression(network)
    optimizer = nn.Adam(network.trainable_params(), 0.1)
    scaling = LossScaleConfig(name="dynamic", value=8, window=2, floor=4)
    rates = np.linspace(0.1, 0.03, 8, dtype=np.float32)
    step = TrainStep(loss, optimizer, rates, scaling=scaling, ema=0.9, accumulate=accumulate).set_train()
    guarded = dict(enumerate([*network.get_parameters(), *step.average.values, *optimizer.moment1]))
    x, y = BATCHES[0]

    def run(bad):
        return [call(step, x * (np.inf if bad and last else 1), y) for last in [0, 1][-accumulate:]][-1]

    with uncompiled(not compiled):
        reports = [run(False)]
        before = snapshot(guarded)
        reports += [run(True), run(True)]
        np.testing.assert_equal(snapshot(guarded), before)
        reports += [run(False), run(False), run(False)]

    assert all(
        np.isfinite(v).all() and (v != before[k]).any() for k, v in snapshot(guarded).items() if k != 1
    )
    assert [r.applied for r in reports] == [True, False, False, True, True, True]
    assert [r.loss_scale for r in reports] == [8, 8, 4, 4, 4, 8]
    assert [(r.skipped, r.streak) for r in reports] == [(0, 0), (1, 1), (2, 2), (2, 0), (2, 0), (2, 0)]
    assert [r.lr for r in reports] == pytest.approx(rates[:6])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skip_takes_back_what_the_kernels_did_to_the_statistics(accumulate):
    network = nn.SequentialCell([nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU()])
    accelerate(network, 1)
    fuse(optimizer := make_optimizer(OptimizerConfig(name="adam"), network.trainable_params(), 0.1, 4))
    step = TrainStep(Regression(network), optimizer, accumulate=accumulate, fast_kernels=True).set_train()
    x = BATCHES[0][0].reshape(2, 1, 2, 5)

    def run(x):
        applied = [call(step, x, 0).applied for _ in range(accumulate)][-1]
        return applied, snapshot(state_of(network))

    (first, before), (second, after), (third, last) = run(x), run(x * np.inf), run(x)
    assert (first, second, third) == (True, False, True)
    np.testing.assert_equal(after, before)
    assert all(np.isfinite(value).all() and (value != before[name]).any() for name, value in last.items())


class Masks(nn.Cell):
    """Two dropout masks from one cell, read as binary numbers."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor(2.0 ** np.arange(20), ms.float32))
        self.dropout = Dropout(0.5)

    def construct(self, x, y):
        return {"a": self.dropout(self.weight).sum(), "b": self.dropout(self.weight).sum()}


def test_dropout_is_a_function_of_seed_and_step():
    def masks(seed, first_step=0, mode=contextlib.nullcontext):
        loss = Masks()
        step = TrainStep(loss, nn.SGD(loss.trainable_params(), 0.0), seed=seed).set_train()
        step.steps.set_data(ms.Tensor(first_step))
        with mode():
            return [value for _ in range(3) for value in call(step, *BATCHES[0]).terms.values()]

    drawn = masks(1)
    assert len(set(drawn)) == 6
    assert masks(1, 1, uncompiled)[:4] == drawn[2:]
    assert not set(masks(2, 0, uncompiled)) & set(drawn)


@pytest.mark.parametrize("options", [{"learning_rate": [0.1, 0.2]}, {"loss_scale": 1024.0}])
def test_an_optimizer_that_scales_or_schedules_by_itself_is_refused(options):
    network = linear()
    with pytest.raises(InputError, match="build_optimizer"):
        TrainStep(Regression(network), nn.Adam(network.trainable_params(), **options))
