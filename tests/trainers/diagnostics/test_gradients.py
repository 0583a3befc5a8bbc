"""`check` tells a wrong gradient from a choice that rounding has decided."""

import os

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from toy import Toy, ToyConfig, run, variant

import stepcell
from stepcell.trainers.engine.resuming import Progress


@ms.ops.constexpr(reuse_result=False, check=False)
def rounding():
    """Stands for the last bit, in which compiled and uncompiled operators differ."""
    return -1e-7 if os.environ.get("MS_JIT") == "0" else 1e-7


class Choosing(nn.Cell):
    """Trains one of two outputs for each sample, by the sign of a margin."""

    def __init__(self, network, ties, wrong):
        super().__init__()
        self.network, self.ties = network, ties
        self.slope = Slope(wrong)
        self.speeds = ms.Tensor(np.random.default_rng(0).uniform(1e5, 1e6, (250, 4)), ms.float32)

    def construct(self, x, y):
        weight, errors = self.network.weight, (self.slope(self.network(x)) - y) ** 2
        if self.ties == "one":  # The first two weights start equal.
            first = (weight[0, 0] - weight[0, 1] + rounding() > 0).astype(ms.float32)
        else:  # At any weights, rounding decides some of 1,000 choices.
            margins = ops.sin((weight[0, 0] + 10 * rounding()) * self.speeds)
            first = (margins > 0).astype(ms.float32).sum(0) / 50 - 2
        first = ops.stop_gradient(first)
        return (first * errors[:, 0] + (1 - first) * errors[:, 1]).mean()


class Slope(nn.Cell):
    """The identity, with a gradient that is off by the share `wrong` when compiled."""

    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def construct(self, x):
        return x + (x - ops.stop_gradient(x)) * (self.wrong if rounding() > 0 else 0.0)


def check(out, ties, wrong=0.0):
    start = ms.Tensor([[0.5, 0.5, -0.3], [0.2, -0.7, 0.4]])
    task = variant(
        build_dataset=lambda self, split: (
            [(row, row[:1]) for row in np.eye(4, 3)] if split == "train" else None
        ),
        build_network=lambda self: nn.Dense(3, 2, start, "ones"),
        build_loss=lambda self, network: Choosing(network, ties, wrong),
    )
    events = []
    run("check", task, [events.append], out=str(out))
    return next(event.rows["main"] for event in events if getattr(event, "title", "") == "gradients")


def test_a_near_tie_is_no_fault(tmp_path):
    assert "rounding" not in check(tmp_path, "one")


def test_nor_are_ties_at_every_point(tmp_path):
    assert "rounding alone moves them" in check(tmp_path, "many")


@pytest.mark.parametrize(("ties", "wrong"), [("one", 0.03), ("many", 2.0)])
def test_a_wrong_gradient_is_found_beside_them(tmp_path, ties, wrong):
    with pytest.raises(stepcell.InputError, match=r"gradient of network\.bias, network\.weight differs"):
        check(tmp_path, ties, wrong)


def test_stock_dropout_is_no_fault(tmp_path):
    task, events = (
        variant(build_network=lambda self: nn.SequentialCell([nn.Dropout(p=0.5), nn.Dense(3, 1)])),
        [],
    )
    run("check", task, [events.append], out=str(tmp_path))
    assert "rounding alone" not in str(events)


def test_nor_is_a_first_loss_scale_that_training_would_lower(tmp_path):
    run("check", out=str(tmp_path), amp="O2", loss_scale={"value": 2.0**24})
    with pytest.raises(stepcell.InputError, match="not finite"):
        run("check", out=str(tmp_path), amp="O2", loss_scale={"name": "static", "value": 2.0**24})


def test_random_draws_stay_the_same_under_float16():
    drawn = []
    for amp in ("O0", "O3"):
        config = stepcell.resolve(ToyConfig, {"amp": amp, "mode": "pynative"})
        with Toy(config, quiet=True)._open("check", training=True) as (parts, _):
            assembly, _ = parts.assemble(parts.loader(), Progress(), fresh=True)
            drawn.append(assembly.network[3].uniform((5,)).asnumpy())
    np.testing.assert_equal(*drawn)
