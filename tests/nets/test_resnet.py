"""The shared ResNet backbones, and their weights under other libraries' names."""

import re

import huggingface_hub
import mindspore as ms
import numpy as np
import pytest
import safetensors.numpy

from stepcell.nets.backbones.resnet import ResNet, backbone_path, stem_pool
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.vision.backbones import build_backbone
from stepcell.weights.placing import pretrained_parts

# Of each stage's output in PyTorch 2.13: the mean, the mean of the top right pixel, and the maximum.
PYTORCH_FEATURES = {
    18: [
        (2.676016, 2.849883, 16.62268),
        (1.720839, 1.87914, 14.07231),
        (1.160804, 0.966778, 23.18196),
        (0.085526, 0.048635, 6.29429),
    ],
    50: [
        (0.768537, 0.753325, 9.48407),
        (1.63057, 1.729418, 35.22841),
        (0.946495, 0.775985, 37.41884),
        (0.056311, 0.011538, 12.27398),
    ],
}


def trainable(network):
    return sum(parameter.size for parameter in network.trainable_params())


def zoo_weights(depth, prefix=""):
    """Random weights of a narrow backbone, by our names and by the model zoo's."""
    rng = np.random.default_rng(0)
    ours = {path: rng.random(p.shape, np.float32) for path, p in ResNet(depth, 2).state_dict().items()}

    def zoo_name(path):
        path = re.sub(r"stages\.(\d)", lambda m: f"layer{int(m[1]) + 1}", path.replace("stem", "branch.0"))
        path = re.sub(r"branch\.(\d)\.(\d)", lambda m: f"{('conv', 'bn')[int(m[2])]}{int(m[1]) + 1}", path)
        return prefix + path.replace("shortcut", "down_sample_layer")

    return ours, {zoo_name(path): value for path, value in ours.items()}


@pytest.mark.parametrize(
    ("depth", "with_classifier"),
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)],
)
def test_parameter_counts_are_torchvisions(depth, with_classifier):
    backbone = ResNet(depth)
    assert trainable(backbone) + (backbone.channels[-1] + 1) * 1000 == with_classifier


@pytest.mark.parametrize("depth", [18, 50])
def test_imagenet_features_equal_pytorchs(depth):
    try:
        weights = pretrained_parts(build_backbone(BackboneConfig(depth=depth)))
    except InputError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is out of reach")
    backbone = ResNet(depth)
    for path, parameter in backbone.state_dict().items():
        parameter.set_data(ms.Tensor(weights[path]))
    image = np.sin(np.arange(3 * 64 * 70) * 0.37).reshape(1, 3, 64, 70).astype(np.float32)
    outputs = [output.asnumpy() for output in backbone(ms.Tensor(image))]
    found = [(x.mean(), x[0, :, 0, -1].mean(), x.max()) for x in outputs]
    np.testing.assert_allclose(found, PYTORCH_FEATURES[depth], rtol=1e-4, atol=1e-5)


def test_freezing_the_stem_and_first_stage():
    assert trainable(ResNet(50)) - trainable(ResNet(50, frozen_stages=2)) == 225_344


def test_frozen_norm_keeps_its_statistics_and_a_deep_backbone_keeps_its_scale():
    backbone = build_backbone(BackboneConfig(depth=34, width=4, frozen_norm=True)).set_train()
    image = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    assert 0.1 < backbone(ms.Tensor(image))[-1].asnumpy().std() < 20
    assert not backbone.stem[1].moving_mean.asnumpy().any()
    assert all(parameter.ndim == 4 for parameter in backbone.trainable_params())


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("bn1.running_var", "stem.1.moving_variance"),
        ("layer2.0.downsample.1.weight", "stages.1.0.shortcut.1.gamma"),
        ("layer2.0.down_sample.0.weight", "stages.1.0.shortcut.0.weight"),
        ("layer3.1.bn2d.beta", "stages.2.1.branch.1.1.beta"),
        ("layer1.0.bn_down_sample.moving_mean", "stages.0.0.shortcut.1.moving_mean"),
        ("layer1.0.bn1.num_batches_tracked", None),
        ("fc.weight", None),
    ],
)
def test_foreign_names(name, path):
    assert backbone_path(name) == path


def test_a_model_zoo_checkpoint_loads_beside_its_optimizer_and_head(tmp_path):
    ours, zoo = zoo_weights(18, "backbone.")
    zoo |= {f"moments.{name}": value + 1 for name, value in zoo.items()} | {"head.conv1.weight": np.ones(3)}
    file = str(tmp_path / "zoo.ckpt")
    ms.save_checkpoint([{"name": name, "data": ms.Tensor(value)} for name, value in zoo.items()], file)
    found = pretrained_parts(build_backbone(BackboneConfig(width=2, pretrained=file)))
    np.testing.assert_equal(found, ours)


@pytest.mark.parametrize(("saved", "wanted"), [(18, 34), (34, 18), (50, 34)])
def test_weights_of_another_depth_are_refused(tmp_path, saved, wanted):
    safetensors.numpy.save_file(zoo_weights(saved)[1], tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"needs --backbone.depth .*, not {wanted}"):
        pretrained_parts(build_backbone(BackboneConfig(depth=wanted, width=2, pretrained=str(tmp_path))))


def test_without_a_network_the_message_names_both_ways_out(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"--backbone.pretrained a local file.*--backbone.pretrained none"):
        pretrained_parts(build_backbone(BackboneConfig()))
    with pytest.raises(InputError, match="is not a file"):
        pretrained_parts(build_backbone(BackboneConfig(pretrained="weights/resnet.ckpt")))
    assert pretrained_parts(build_backbone(BackboneConfig(pretrained="none"))) == {}


def test_the_accelerators_pooling_has_the_cpus_values_and_gradients():
    def both(device):
        pool = ms.nn.SequentialCell([ms.nn.ReLU(), stem_pool(device)])
        return pool(image).asnumpy(), ms.grad(lambda x: (pool(x) ** 2).sum())(image).asnumpy()

    for seed in range(2):  # some of MindSpore's paddings have a wrong gradient from the second call on
        image = ms.Tensor(np.random.default_rng(seed).normal(-1, 1, (2, 3, 9, 10)).astype(np.float32))
        for restated, padded in zip(both("Ascend"), both("CPU"), strict=True):
            np.testing.assert_allclose(restated, padded, 1e-6)
