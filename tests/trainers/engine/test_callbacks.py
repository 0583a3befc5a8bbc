"""Callbacks that steer a run, MindSpore's own callbacks and metrics, and the plateau schedule."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, train
from toy import fit, notices, variant, weights, without_curves

import stepcell
from stepcell.runtime.sources.stock_metrics import as_metric

SHORT = {"steps": 6, "norm": False, "dropout": 0, "count": 8}  # two steps an epoch


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    without_curves(monkeypatch)


def steered(out, *callbacks, hooks=None, **settings):
    trainer = variant(build_callbacks=lambda self: callbacks, **(hooks or {}))
    return fit(out, trainer=trainer, **SHORT | settings)


def steps_of(events, kind):
    return [event.step for event in events if isinstance(event, kind)]


class Steering(stepcell.Callback):
    def after_step(self, run):
        run.state["seen"] = [*run.state.get("seen", []), run.step]
        {2: run.save, 3: run.validate}.get(run.step, list)()
        self.run = run

    def after_validation(self, run, scores):
        if run.step == 3:
            run.stop()


class Flat(stepcell.Metric):
    main = "score"

    def record(self, index, sample, prediction):
        return 0

    def summarise(self, records):
        return stepcell.Scores({"score": 0.5})


FLAT = {"build_metric": lambda self: Flat()}


def test_a_callback_saves_validates_stops_reads_the_network_and_keeps_its_state(tmp_path):
    steered(tmp_path, Steering(), max_time=1e-3)
    result, events = steered(tmp_path, callback := Steering(), resume=True, max_time=None)
    assert (steps_of(events, stepcell.Saved), steps_of(events, stepcell.Validated)) == ([2, 3], [3])
    assert (result.steps, result.complete) == (3, True)
    assert callback.run.state == {"seen": [1, 2, 3]}
    np.testing.assert_equal(callback.run.weights(), weights(tmp_path))
    assert callback.run.loss == pytest.approx(result.history["train"][-1]["loss"])


def test_a_failing_callback_loses_no_step(tmp_path):
    class Failing(stepcell.Callback):
        def after_step(self, run):
            1 / (run.step - 2)

    with pytest.raises(ZeroDivisionError):
        steered(tmp_path, Failing())
    assert (tmp_path / "checkpoints/step-00000002").is_dir()


def test_the_last_step_ends_an_epoch_that_is_not_full(tmp_path):
    ends = []

    class Counting(stepcell.Callback):
        def after_epoch(self, run):
            ends.append(run.step)

    steered(tmp_path, Counting(), steps=5)
    assert ends == [2, 4, 5]


def test_stock_callbacks_hear_what_a_model_tells_them(tmp_path):
    class Hearing(train.Callback):
        def __init__(self):
            self.heard = []
            for name in ("begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end"):
                setattr(self, f"on_train_{name}", lambda context, name=name: self.hear(name, context))

        def hear(self, name, context):
            told = context.original_args()
            place = () if name == "begin" else (told.cur_epoch_num, told.cur_step_num * ("begin" not in name))
            self.heard.append((name, told.batch_num, told.epoch_num, *place))

    network, ours, theirs = nn.Dense(1, 1), Hearing(), Hearing()
    data = ms.dataset.NumpySlicesDataset((np.ones((2, 1, 1), np.float32),) * 2, ["x", "y"])
    train.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params())).train(3, data, [theirs])
    steered(tmp_path, ours)
    assert ours.heard == theirs.heard


def test_the_usual_stock_callbacks_work(tmp_path, capsys):
    history, stopping = train.History(), train.EarlyStopping("score", patience=1)
    saving = train.ModelCheckpoint("net", str(tmp_path / "stock"), train.CheckpointConfig(2))
    stock = [history, stopping, saving, train.LossMonitor(), train.TimeMonitor()]
    result, _ = steered(tmp_path / "run", *stock, hooks=FLAT)
    assert result.steps == 4
    assert history.history["score"] == [0.5, 0.5]
    assert (
        f"epoch: 2 step: 1, loss is {result.history['train'][2]['loss']:.3f}"[:-1] in capsys.readouterr().out
    )
    saved = ms.load_checkpoint(str(tmp_path / "stock/net-2_2.ckpt"))
    np.testing.assert_equal(saved["network.0.weight"].asnumpy(), weights(tmp_path / "run")["0.weight"])


def set_rate(context):
    ms.ops.assign(context.original_args().optimizer.learning_rate, ms.Tensor(0.5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train.ReduceLROnPlateau(), "ReduceLROnPlateau .* --schedule.name plateau"),
        (lambda: train.EarlyStopping(restore_best_weights=True), "EarlyStopping .* restore_best_weights"),
        (lambda: train.EarlyStopping("acc"), "monitors acc. The scores are eval_loss"),
        (lambda: train.LambdaCallback(on_eval_step_end=print), "on_eval_step_end would never be called"),
        (lambda: train.LambdaCallback(on_train_step_end=set_rate), "sets the learning rate"),
        (
            lambda: train.LambdaCallback(on_train_begin=lambda c: c.original_args().loss_fn),
            "cb_params.loss_fn",
        ),
        (lambda: print, "Give an instance"),
    ],
)
def test_what_would_not_work_is_refused_by_name(tmp_path, make, message):
    with pytest.raises(stepcell.InputError, match=message):
        steered(tmp_path, make())


def test_plateau_lowers_the_compiled_learning_rate_and_survives_a_resume(tmp_path):
    class Pausing(stepcell.Callback):
        def after_validation(self, run, scores):
            assert run.step != 3

    schedule = {"name": "plateau", "patience": 2, "gamma": 0.5, "floor": 0.3}
    settings = {"schedule": schedule, "val_every": 1, "lr": 0.1, "hooks": FLAT}
    whole, _ = steered(tmp_path / "whole", mode="graph", **settings)
    with pytest.raises(AssertionError):
        steered(tmp_path / "halves", Pausing(), **settings)
    halves, events = steered(tmp_path / "halves", resume=True, **settings)
    for result in whole, halves:
        assert [line["lr"] for line in result.history["train"]] == pytest.approx(
            [0.1] * 3 + [0.05, 0.05, 0.03]
        )
    assert "falls to 0.3 times" in notices(events)
    np.testing.assert_allclose(weights(halves.out)["0.weight"], weights(whole.out)["0.weight"], atol=1e-5)


def scored(metric, predictions, labels):
    adapted = as_metric(metric, 2)
    rows = enumerate(zip(predictions, labels, strict=True))
    return adapted, adapted.summarise([adapted.record(n, (None, y), np.float32(x)) for n, (x, y) in rows])


def test_stock_metrics_give_their_scores_and_direction():
    outputs = [[1, 0], [1, 0], [0, 1], [0, 1], [0, 1]]
    metric, scores = scored({"acc": train.Accuracy(), "recall": train.Recall()}, outputs, [0, 0, 0, 0, 1])
    assert (metric.main, metric.higher_is_better) == ("acc", True)
    assert scores.metrics == pytest.approx({"acc": 0.6, "recall": 0.75})
    assert scores.details["class 0"] == pytest.approx({"recall": 0.5})
    metric, scores = scored(train.MAE(), [[1], [2], [6]], [[0]] * 3)
    assert (scores.metrics, metric.higher_is_better) == ({"mae": 3}, False)
    assert metric.breakdown([(np.ones(1), np.zeros(1)), (np.ones(1),) * 2]).samples == {"mae": [1, 0]}
    with pytest.raises(stepcell.InputError, match="ConfusionMatrix gives no single score"):
        as_metric(train.ConfusionMatrix(2), 2)
