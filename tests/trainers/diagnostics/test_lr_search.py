"""`find_lr`, against gradient descent on a parabola."""

import numpy as np
from mindspore import nn
from toy import run, variant

from stepcell.trainers.diagnostics import lr_search


def test_the_suggestion_lies_a_little_below_the_limit_of_stability(tmp_path):
    # The loss is (10 w - 50)^2. Its curvature is 200, so SGD diverges above a learning rate of 0.01.
    task = variant(
        build_dataset=lambda self, split: [(np.full(1, 10.0), np.full(1, 50.0))],
        build_network=lambda self: nn.Dense(1, 1, has_bias=False),
        build_loss=lambda self, network: nn.WithLossCell(network, nn.MSELoss()),
    )
    result = run(
        "find_lr", task, out=str(tmp_path), optimizer={"name": "sgd", "momentum": 0}, mode="pynative"
    )
    assert 5e-4 <= result.metrics["lr"] <= 5e-3
    assert result.steps < 100
    assert {"lr.png", "lr.csv", "result.json"} == {file.name for file in tmp_path.glob("[!.]*")}


def test_noise_alone_gives_no_suggestion():
    rng = np.random.default_rng(0)
    assert sum(lr_search.suggest(rng.normal(1, 0.1, 80)) is not None for _ in range(100)) <= 10
