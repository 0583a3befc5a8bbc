"""What a user's subclass gets from the base, and what its usual mistakes are told."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from toy import Loss, fit, notices, run, variant, weights

import stepcell
from stepcell.runtime.reporting.records import read_lines


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    return fit(out, steps=45, log_every=20, width=6, mode="graph", ema=0.5)[0]


def test_the_run_folder(trained):
    lines = read_lines(trained.out / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 20, 40, 45]
    assert all(line["loss"] == pytest.approx(line["fit"] + line["size"]) for line in lines)
    assert json.loads((trained.out / "result.json").read_text())["metrics"] == trained.metrics
    assert trained.metrics["loss"] < lines[0]["loss"] / 3
    assert "step 45/45" in (trained.out / "train.log").read_text()
    assert (trained.out / "curves.png").stat().st_size


def test_the_first_step_gives_no_pace_since_it_compiles(trained):
    steps = [line for line in (trained.out / "train.log").read_text().splitlines() if "/45" in line]
    assert [("samples/s" in line, "left" in line) for line in steps] == [(False, False)] + [(True, True)] * 3


def test_graph_and_pynative_agree(trained, tmp_path):
    fit(tmp_path, steps=45, width=6, ema=0.5)
    for name, value in weights(trained.out).items():
        np.testing.assert_allclose(weights(tmp_path)[name], value, atol=1e-4)


def test_a_model_file_needs_no_other_flag(trained, tmp_path):
    model = str(trained.out / "model.safetensors")
    assert run("eval", weights=model, out=str(tmp_path / "eval"), batch_size=4).metrics == trained.metrics

    x, w = np.float32([0.5, -1, 2]), weights(trained.out)
    hidden = (w["0.weight"] @ x - w["1.moving_mean"]) / np.sqrt(w["1.moving_variance"] + 1e-5)
    expected = w["4.weight"] @ np.tanh(hidden * w["1.gamma"] + w["1.beta"]) + w["4.bias"]
    np.testing.assert_allclose(stepcell.load(model)(x), expected, rtol=1e-4)
    np.save(tmp_path / "x.npy", x)
    [written] = run("predict", weights=model, input=str(tmp_path / "x.npy"), out=str(tmp_path / "predicted"))
    np.testing.assert_allclose(np.load(written), expected, rtol=1e-4)


def test_eval_does_not_overwrite_a_runs_result(trained):
    with pytest.raises(stepcell.InputError, match="holds another run"):
        run("eval", weights=str(trained.out / "model.safetensors"), out=str(trained.out))


def test_a_flipped_bit_in_a_model_file_is_found(trained, tmp_path):
    content = bytearray((trained.out / "model.safetensors").read_bytes())
    content[-2] ^= 1
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(stepcell.InputError, match="checksum"):
        stepcell.load(tmp_path / "model.safetensors")


def test_accumulating_equals_the_larger_batch(tmp_path):
    for name, settings in {"large": {"batch_size": 8}, "split": {"accumulate": 2}}.items():
        fit(tmp_path / name, norm=False, dropout=0, **settings)
    for name, value in weights(tmp_path / "large").items():
        np.testing.assert_allclose(weights(tmp_path / "split")[name], value, atol=1e-5)


def test_frozen_parts_keep_their_weights_and_statistics(trained, tmp_path):
    fit(tmp_path, weights=str(trained.out / "model.safetensors"), optimizer={"frozen": ["0", "1"]})
    moved = {name for name, value in weights(tmp_path).items() if (value != weights(trained.out)[name]).any()}
    assert moved == {"4.weight", "4.bias"}


@pytest.mark.parametrize(("amp", "mode"), [("O2", "graph"), ("O3", "pynative")])
def test_mixed_precision_overflows_at_first_and_then_learns(trained, tmp_path, amp, mode):
    result, events = fit(tmp_path, steps=45, width=6, amp=amp, mode=mode, loss_scale={"value": 2.0**19})
    last = [event for event in events if isinstance(event, stepcell.Logged)][-1]
    assert 1 <= last.skipped < 10
    assert last.loss_scale == 2.0 ** (19 - last.skipped)
    assert result.metrics["loss"] < 2 * trained.metrics["loss"] + 0.05
    assert {array.dtype.name for array in weights(tmp_path).values()} == {"float32"}


def test_a_stock_optimizer_with_groups_resumes_exactly(tmp_path):
    def build_optimizer(self, params, lr):
        return nn.Adam([{"params": params[:1], "lr": lr / 10}, {"params": params[1:]}], lr)

    task = variant(build_optimizer=build_optimizer)
    fit(tmp_path / "whole", trainer=task, mode="graph")
    fit(tmp_path / "halves", trainer=task, mode="graph", max_time=1e-3)
    fit(tmp_path / "halves", trainer=task, mode="graph", max_time=None, resume=True)
    np.testing.assert_equal(weights(tmp_path / "halves"), weights(tmp_path / "whole"))


class OneArgument(Loss):
    def construct(self, x):
        return {"mean": self.network(x).mean()}


@pytest.mark.parametrize(
    ("hooks", "settings", "message"),
    [
        ({}, {"fault": "vector", "mode": "graph"}, r"build_loss: the term 'fit' has the shape \(4, 1\)"),
        ({"build_loss": lambda s, net: OneArgument(net, "")}, {}, "build_loss: .* cannot take the 2 arrays"),
        ({"build_loss": lambda s, net: nn.MSELoss()}, {}, "build_loss: .* no trainable parameter"),
        ({"build_network": lambda s: nn.Dense}, {}, "build_network: returned a"),
        (
            {"build_network": lambda s: vars(s).setdefault("one", nn.Dense(3, 1))},
            {},
            "build_network: .* twice",
        ),
        ({"build_dataset": lambda s, split: 3}, {}, "build_dataset: .* neither indexed nor iterated"),
        ({"build_dataset": lambda s, split: []}, {}, "build_dataset: .* is empty"),
        ({"build_dataset": lambda s, split: [(np.ones(3), "cat")]}, {}, "build_dataset: .* numeric arrays"),
        (
            {"build_dataset": lambda s, split: [(np.ones(3), np.ones(1 + n // 9)) for n in range(10)]},
            {},
            r"build_dataset: sample 9 has the shapes \[\(3,\), \(2,\)\]",
        ),
        ({"build_lr": lambda s, per_epoch: np.ones(3)}, {}, "build_lr: .* 8 steps"),
        ({}, {"optimizer.frozen": ["trunk"]}, "--optimizer.frozen: the network has no part trunk"),
        ({}, {"device_target": "Ascend"}, "--device_target Ascend"),
    ],
)
def test_the_usual_mistakes_name_their_hook(tmp_path, hooks, settings, message):
    with pytest.raises(stepcell.InputError, match=message):
        fit(tmp_path, trainer=variant(**hooks), **settings)
    assert not ms.graph.api._pynative_executor.grad_flag()  # Else the next run in this process would fail.


def test_a_weight_without_a_gradient_and_stock_dropout_are_pointed_out(tmp_path):
    task = variant(build_network=lambda self: nn.SequentialCell([nn.Dropout(p=0.1), nn.Dense(3, 1)]))
    said = notices(fit(tmp_path, trainer=task, fault="unused")[1])
    assert "build_loss: no gradient reached main.unused.weight, main.unused.bias in" in said
    assert "will not be bit-exact" in said


class Padded(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Dense(3, 64), nn.Dense(144, 1)

    def construct(self, x):
        return self.last(ops.pad(self.first(x).reshape(-1, 1, 8, 8), (2, 2, 2, 2)).reshape(-1, 144))


def test_check_passes_a_sound_task(tmp_path):
    events = []
    run("check", listeners=[events.append], out=str(tmp_path))
    assert not notices(events)
    assert (tmp_path / "result.json").exists()


def test_check_finds_mindspores_wrong_gradient_of_constant_padding(tmp_path):
    ms.set_seed(0)
    with pytest.raises(
        stepcell.InputError, match=r"gradient of network\.first\.bias, network\.first\.weight differs"
    ):
        run("check", variant(build_network=lambda self: Padded()), out=str(tmp_path))


def test_check_names_a_sample_that_is_not_finite(tmp_path):
    with pytest.raises(stepcell.InputError, match=r"point 9\.npy holds NaN"):
        run("check", spoilt=9, out=str(tmp_path))


def test_profile_shows_the_wait_and_the_operators(tmp_path):
    fit(tmp_path, profile=True, mode="graph")
    log = (tmp_path / "train.log").read_text()
    assert "data wait" in log
    assert "fast kernels" in log
