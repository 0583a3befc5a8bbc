"""The authors' files of Simple Baselines and HRNet, and users' own networks.

benchmarks/parity/pose.py writes tests/formats/pose.npz.
"""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
from mindspore import Tensor, nn

import stepcell
from stepcell.nets.pose.hrnet import HRNet
from stepcell.runtime.errors import InputError
from stepcell.trainers.pose.config import PoseConfig
from stepcell.trainers.pose.networks import make_network, with_new_joints
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.formats.reading import read_foreign

ROOT = Path(__file__).parents[3]
RECORDED = np.load(ROOT / "tests/formats/pose.npz")
part, picture, seeded = map(
    runpy.run_path(str(ROOT / "benchmarks/parity/backbones.py")).get, ("part", "picture", "seeded")
)


def saved(case, file):
    write_pytorch(file, seeded(ast.literal_eval(RECORDED[f"{case}/shapes"].item().decode())))
    return file


@pytest.mark.parametrize(
    ("case", "name", "size", "bgr", "mirror"),
    [
        (
            "resnet",
            "model_best.pth.tar",
            (256, 256),
            True,
            (5, 4, 3, 2, 1, 0, 6, 7, 8, 9, 15, 14, 13, 12, 11, 10),
        ),
        (
            "hrnet",
            "pose_hrnet_w4_384x288.pth",
            (384, 288),
            False,
            (0, *np.arange(1, 17).reshape(8, 2)[:, ::-1].flat),
        ),
    ],
)
def test_a_file_alone_gives_the_recorded_maps_and_is_written_back(case, name, size, bgr, mirror, tmp_path):
    file, recorded = saved(case, tmp_path / name), RECORDED[f"{case}/output"]
    model = stepcell.load(file)
    [maps] = model.forward(picture((3, 64, 32)))
    np.testing.assert_allclose(part(maps), recorded, atol=1e-4 * np.abs(recorded).max())
    assert (model.framing.size, model.framing.bgr, model.framing.classic) == (size, bgr, True)
    assert model.skeleton.mirror == mirror

    settings = {"weights": str(file), "format": "pth", "out": str(tmp_path / "out")}
    stepcell.PoseTrainer(stepcell.resolve(PoseConfig, settings, "export"), quiet=True).export()
    written = read_foreign(tmp_path / "out/model.pth")
    np.testing.assert_equal(
        {n: a for n, a in written.items() if "tracked" not in n}, dict(read_foreign(file))
    )


def test_a_file_brings_a_gentle_recipe_unless_it_is_caffe_style(tmp_path):
    file = saved("hrnet", tmp_path / "a.pth")
    config = stepcell.resolve(PoseConfig, {"weights": str(file), "data": "d"})
    assert (config.net.name, config.net.modules, config.input_size) == ("hrnet", [1, 2, 1], (256, 192))
    assert config.lr < PoseConfig().lr / 10
    with pytest.raises(InputError, match="Caffe-style"):
        stepcell.load(file.rename(tmp_path / "pose_resnet_50_caffe.pth"))


@pytest.mark.parametrize(("width", "millions"), [(32, 28.5), (48, 63.6)])
def test_hrnet_has_the_published_size(width, millions):
    assert round(sum(weight.size for weight in HRNet(17, width).trainable_params()) / 1e6, 1) == millions


class Whole(nn.Cell):
    def __init__(self, joints, stride=4):
        super().__init__()
        self.maps = nn.Conv2d(3, joints, stride, stride, has_bias=True)

    def construct(self, x):
        return self.maps(x)


class Backbone(nn.Cell):
    def __init__(self, stride=16):
        super().__init__()
        self.strides, self.channels, self.layer = (stride,), (5,), nn.Conv2d(3, 5, stride, stride)

    def construct(self, x):
        return (self.layer(x),)


def own(group, kind, stride):
    settings = {f"{group}.name": f"{__name__}:{kind}", f"{group}.options": {"stride": stride}}
    return make_network(stepcell.resolve(PoseConfig, settings), 7)


@pytest.mark.parametrize(
    ("group", "kind", "stride"),
    [("net", "Whole", 4), ("net", "Backbone", 4), ("net", "Backbone", 16), ("backbone", "Backbone", 8)],
)
def test_a_users_network_or_backbone_gives_heat_maps(group, kind, stride):
    assert own(group, kind, stride)(Tensor(picture((3, 32, 16)))).shape == (1, 7, 8, 4)


@pytest.mark.parametrize(("group", "kind"), [("net", "Whole"), ("net", "Backbone"), ("backbone", "Backbone")])
def test_one_of_another_stride_is_refused(group, kind):
    with pytest.raises(InputError, match=rf"--{group}.name .* into \(1, 7, 32, 32\), not \(1, 7, 16, 16\)"):
        own(group, kind, 2)


def test_joints_keep_their_rows_however_they_are_spelled():
    network, weights = Whole(3), {"maps.bias": np.array([10, 20, 30], np.float32)}
    known = ["nose", "left_wrist", "right_wrist"]
    found = with_new_joints(weights, network, known, ["Right Wrist", "tail", "leftWrist"])["maps.bias"]
    assert found.tolist() == [30, network.maps.bias.asnumpy()[1], 20]
    unnamed = with_new_joints(weights, network, ["joint_1", "joint_2", "joint_3"], known)
    assert unnamed["maps.bias"].tolist() == [10, 20, 30]


@pytest.mark.parametrize("preset", PoseConfig.PRESETS)
def test_every_preset_has_a_small_demo_that_needs_no_download(preset):
    config = stepcell.resolve(PoseConfig, {"preset": preset})
    assert (config.steps, config.epochs) == (200, None)
    assert config.net.name != "poseresnet" or config.backbone.from_scratch
    assert sum(weight.size for weight in make_network(config, 14).trainable_params()) < 500_000
