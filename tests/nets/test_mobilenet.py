"""MobileNetV3 computes what timm and torchvision recorded, from their files alone."""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from stepcell.nets.backbones.mobilenet import MobileNetV3
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.vision.backbones import build_backbone
from stepcell.weights.placing import pretrained_parts

ROOT = Path(__file__).parents[2]
RECORDED = np.load(ROOT / "tests/formats/backbones.npz")
features_of, part, seeded = map(
    runpy.run_path(str(ROOT / "benchmarks/parity/backbones.py")).get, ("features_of", "part", "seeded")
)


def saved(case, folder):
    save_file(seeded(ast.literal_eval(RECORDED[f"{case}/shapes"].item().decode())), folder / "a.safetensors")
    return folder / "a.safetensors"


@pytest.mark.parametrize("case", ["timm_mobilenetv3_large", "torchvision_mobilenetv3_small"])
def test_features_equal_the_recorded_ones(case, tmp_path):
    for found, recorded in zip(features_of(saved(case, tmp_path)), RECORDED[f"{case}/outputs"], strict=True):
        np.testing.assert_allclose(part(found), recorded, atol=1e-4 * np.abs(recorded).max())


def test_the_first_stages_load_alone_and_can_be_frozen(tmp_path):
    file = str(saved("timm_mobilenetv3_small", tmp_path))
    weights = pretrained_parts(
        build_backbone(BackboneConfig(name="mobilenetv3_small", pretrained=file), stages=2)
    )
    backbone = MobileNetV3("mobilenetv3_small", stages=2, frozen_stages=2)
    assert (backbone.strides, backbone.channels) == ((4, 8), (16, 24))
    assert set(weights) == set(backbone.state_dict())
    assert backbone.trainable_params() == backbone.stages[1].trainable_params() != []


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("timm_mobilenetv3_large", "needs --backbone.name mobilenetv3_large"),
        ("torchvision_mobilenetv3_small", "needs --backbone.options eps 0.001, not 1e-05"),
    ],
)
def test_weights_of_another_size_or_epsilon_are_refused(case, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pretrained_parts(
            build_backbone(BackboneConfig(name="mobilenetv3_small", pretrained=str(saved(case, tmp_path))))
        )
