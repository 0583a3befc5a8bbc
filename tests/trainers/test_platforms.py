"""The operators of every preset's loss and step, against what MindSpore says of their platforms."""

import inspect
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.ops import auto_generate
from mindspore.scipy import ops as scipy_ops

from stepcell.runtime.locate import locate
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.samples import narrowed, stack
from stepcell.trainers.configs.base import LossScaleConfig, OptimizerConfig
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.doctor.miniatures import MINIATURES
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.step import TrainStep
from stepcell.trainers.tasks import TASKS, config_class, trainer_spec

NARROW = {"backbone.width": 4, "backbone.pretrained": "none"}
SIZES = {
    "denoising": {name: size for name, size in MINIATURES["denoising"][1].items() if name != "net.depth"},
    "editing": {"patch": 32},
    "pose": {"input_size": [32, 32], **NARROW},
    "face": MINIATURES["face"][1],
    "detection": {"image_size": 64, "short_side": None, **NARROW},
}
OPTIONS = {
    "editing": [{"adversarial": True, "discriminator.width": 2}],
    "face": [{"sample_rate": 0.5}],
    "detection": [{"two_view": True}, {"backbone.name": "mobilenetv3_small"}],
}
# Inner operators, by the public function that calls them.
DOCUMENTED_AS = {"AnyExt": "any", "Divs": "div", "EqScalar": "equal", "MatMulExt": "matmul", "Muls": "mul"}
DOCUMENTED_AS |= {"PowTensorScalar": "pow", "Range": "arange", "TransposeExtView": "swapaxes"}
ON_THE_CPU = {"LinearSumAssignment": {"GPU"}}  # where its cell places it on these cards
AVOIDED = {"IOU", "MaxPool3DWithArgmax"}  # on Ascend, in float16 and on the AI CPU


class Seen(ms.MsDispatchMode):
    def __init__(self):
        self.names = set()

    def __ms_dispatch__(self, func, args, kwargs=None):
        self.names.add(func.name)
        return func(*args)


def platforms(name):
    """From the docstring of the primitive, or of the function that it refers to."""
    function = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = [DOCUMENTED_AS[name]] if name in DOCUMENTED_AS else [name, function]
    homes = ops, ops.operations.nn_ops, auto_generate, scipy_ops
    for thing in filter(None, (getattr(home, word, None) for word in words for home in homes)):
        text = inspect.getdoc(thing) or ""
        if other := re.search(r"Refer to :func:`mindspore\.ops\.(\w+)`", text):
            text += inspect.getdoc(getattr(ops, other[1], None)) or ""
        if line := re.search(r"Supported Platforms:\s+(``.*)", text):
            return set(re.findall(r"``(\w+)``", line[1]))
    return set()


def configs():
    """Presets that differ only in sizes and rates are run once."""
    found = {}
    for task in TASKS:
        kind = config_class(task)
        for settings in [*({"preset": name} for name in kind.PRESETS), *OPTIONS.get(task, [])]:
            config = resolve(kind, {**SIZES[task], **settings})
            loss = getattr(getattr(config, "loss", None) or getattr(config, "margin", None), "name", "")
            option = None if "preset" in settings else str(settings)
            found.setdefault(
                (task, config.net.name, getattr(config, "job", ""), loss, option), (task, config)
            )
    return found


def operators_of_loss(task, config):
    trainer = locate(trainer_spec(task))(config)
    trainer.training, trainer.total_steps = True, 1
    network, samples = trainer.build_network(), trainer.samples("train")
    batch = stack([samples.sample(index, np.random.default_rng(0)) for index in range(2)])
    objectives = trainer.build_objectives(network, trainer.build_loss(network), 0.1)
    with uncompiled(), (seen := Seen()):
        for objective in objectives:
            objective.loss.set_train()(*(ms.Tensor(narrowed(array)) for array in batch))
    return seen.names


def assert_portable(names):
    assert len(names) > 5
    assert names & AVOIDED == set()
    lacking = {name: {"Ascend", "GPU"} - platforms(name) for name in names if not name.islower()}
    assert {name: cards for name, cards in lacking.items() if cards != ON_THE_CPU.get(name, set())} == {}


@pytest.mark.parametrize(("task", "config"), configs().values(), ids=map(str, configs()))
def test_a_loss_runs_on_cards(monkeypatch, task, config):
    monkeypatch.setattr(ms, "get_context", {"device_target": "Ascend"}.get)
    assert_portable(operators_of_loss(task, config))


@pytest.mark.parametrize(("name", "clip_norm"), [("sgd", 1.0), ("adamw", None)])
def test_the_step_runs_on_cards(name, clip_norm):
    loss = nn.WithLossCell(nn.SequentialCell(nn.Dense(2, 2), nn.BatchNorm1d(2)), nn.MSELoss())
    optimizer = make_optimizer(OptimizerConfig(name=name, weight_decay=0.1), loss.trainable_params(), 0.1, 2)
    options = {
        "scaling": LossScaleConfig(name="dynamic"),
        "clip_norm": clip_norm,
        "accumulate": 2,
        "ema": 0.9,
    }
    step = TrainStep(loss, optimizer, **options).set_train()
    with uncompiled(), (seen := Seen()):
        for _ in range(2):
            step(ops.ones((2, 2)), ops.ones((2, 2)))
    assert_portable(seen.names)


def test_an_operator_that_a_card_lacks_is_found():
    with pytest.raises(AssertionError, match="Cholesky"):
        assert_portable({"Add", "Mul", "Conv2D", "ReLU", "Reshape", "Cholesky"})
