"""The sizes that denoising gives to networks other than DnCNN."""

import attrs
import pytest
import yaml

import stepcell
from stepcell.nets.architectures import architecture
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import state_of
from stepcell.weights.model_file import read_model

MINE = """
from mindspore import nn
class Wide(nn.SequentialCell):
    def __init__(self, colours, width=5):
        super().__init__(nn.Conv2d(colours, width, 3), nn.Conv2d(width, colours, 3))
"""


def trainer(settings, verb="train"):
    return stepcell.DenoisingTrainer(stepcell.resolve(stepcell.DenoisingConfig, settings, verb), quiet=True)


def shapes(network):
    return [tuple(tensor.shape) for tensor in state_of(network).values()]


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return {"net.name": f"{tmp_path / 'mine.py'}:Wide"}


@pytest.mark.parametrize(("given", "width"), [({}, 5), ({"net.width": 48}, 48), ({"net.width": 32}, 32)])
def test_a_class_gets_the_width_that_is_given_and_no_other(mine, given, width):
    assert shapes(trainer(mine | given).build_network())[0] == (width, 1, 3, 3)


@pytest.mark.parametrize(("name", "value"), [("net.levels", 2), ("net.batch_norm", False)])
def test_a_setting_that_a_class_does_not_take_is_refused(mine, name, value):
    with pytest.raises(InputError, match=f"--{name}: .* has no such argument"):
        trainer(mine | {name: value}).build_network()


@pytest.mark.parametrize("name", ["rrdb", "nafnet", "imdn"])
def test_editings_networks_have_their_published_sizes(name):
    residual = {} if name == "nafnet" else {"residual": True}
    published = architecture(name).cell(in_channels=1, out_channels=1, scale=1, **residual)
    assert shapes(trainer({"net.name": name}).build_network()) == shapes(published)


@pytest.mark.parametrize("took_effect", [True, False])
def test_a_stored_width_counts_only_where_it_was_trained_with(tmp_path, mine, took_effect, monkeypatch):
    run, width = tmp_path / "run", 7 if took_effect else 5
    settings = {"net.width": width, "steps": 1, "patch": 8, "batch_size": 2, "mode": "pynative", "out": run}
    trainer(mine | settings).fit()
    path = run / "model.safetensors"
    if not took_effect:  # as format 2 stored `--net.width 48`
        (model, weights), config = read_model(path), yaml.safe_load((run / "config.yaml").read_text())
        config |= {"format_version": 2, "net": {"name": mine["net.name"], "depth": 12, "width": 48}}
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        with monkeypatch.context() as patch:
            patch.setattr("stepcell.weights.migrations.FORMAT", 2)
            attrs.evolve(model, settings=model.settings | {"net": config["net"]}).write(path, weights)
    assert shapes(trainer(mine | {"weights": path}, "predict").predictor().network)[0][0] == width
    for steps in (2, 3):
        assert trainer({"resume": True, "out": run, "steps": steps}).fit().complete
    assert shapes(trainer(mine | {"weights": path}, "predict").predictor().network)[0][0] == width
