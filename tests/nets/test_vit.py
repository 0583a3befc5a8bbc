"""The vision transformers compute what transformers and timm recorded, from their files alone."""

import ast
import importlib
from pathlib import Path

import numpy as np
import pytest
from mindspore import Tensor
from safetensors.numpy import save_file

import stepcell
from stepcell.runtime.state import state_of
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.weights.placing import pretrained_parts

ROOT = Path(__file__).parents[2]
RECORDED = np.load(ROOT / "tests/formats/transformers.npz")
CASES = sorted({name.partition("/")[0] for name in RECORDED})
SMALL = {"dim": 64, "blocks": 8}


@pytest.fixture
def parity(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.parity.vit")


def saved(parity, case, folder):
    save_file(
        parity.seeded(ast.literal_eval(RECORDED[f"{case}/shapes"].item().decode())), folder / "a.safetensors"
    )
    return str(folder / "a.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_tokens_equal_the_recorded_ones(parity, case, tmp_path):
    found, recorded = (
        parity.tokens_of(saved(parity, case, tmp_path), parity.SMALL_GRID),
        RECORDED[f"{case}/output"],
    )
    np.testing.assert_allclose(parity.part(found), recorded, atol=1e-5 * np.abs(recorded).max())


def test_registers_are_never_dropped_in_silence(parity, tmp_path):
    options = {"dim": 128, "blocks": 2, "patch": 4, "grid": 5}
    file = saved(parity, "transformers_dinov2_registers", tmp_path)
    with pytest.raises(stepcell.InputError, match="options registers 4, not 0"):
        pretrained_parts(
            stepcell.build_backbone(stepcell.BackboneConfig(name="dinov2", options=options, pretrained=file))
        )


@pytest.mark.parametrize("size", [(64, 96), (37, 50), (5, 9)])
def test_the_pyramid_has_a_resnets_sizes(size):
    image = Tensor(np.zeros((1, 3, *size), np.float32))
    configs = stepcell.BackboneConfig(name="dinov2", options=SMALL), stepcell.BackboneConfig(width=2)
    ours, resnets = ([x.shape[2:] for x in stepcell.build_backbone(config)(image)] for config in configs)
    assert ours == resnets


def test_frozen_stages_are_quarters_and_the_rest_learns_slowly():
    backbone = stepcell.build_backbone(stepcell.BackboneConfig(name="dinov2", options=SMALL, frozen_stages=4))
    trained = {
        ".".join(path.split(".")[:2]) for path, weight in state_of(backbone).items() if weight.requires_grad
    }
    assert trained == {"blocks.6", "blocks.7", "norm.gamma", "norm.beta"}
    optimizer = make_optimizer(stepcell.OptimizerConfig(), backbone.trainable_params(), 1.0, 1)
    assert [float(multiple) for multiple in optimizer.multiples] == pytest.approx([0.02])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "huge"}, "size must be one of"),
        ({"depth": 3}, "has no depth"),
        ({"heads": 5}, "multiple of the 5 heads"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(stepcell.InputError, match=message):
        stepcell.build_backbone(stepcell.BackboneConfig(name="vit", options=options))
