"""Files of MindSpore code that has a known network's names, and computes something else."""

import mindspore as ms
import numpy as np
import pytest

import stepcell
from stepcell import InputError
from stepcell.nets.architectures import architecture
from stepcell.nets.backbones.resnet import ResNet, torchvision_name
from stepcell.nets.restoration.mimo import MIMOUNet
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.nets.restoration.srvgg import SRVGG
from stepcell.nets.video.basicvsr import BasicVSR
from stepcell.runtime.state import snapshot, state_of
from stepcell.weights.file import open_weights
from stepcell.weights.formats.pytorch import write_pytorch
from stepcell.weights.placing import place
from stepcell.weights.published import their_names

NETWORKS = {
    "mimo": lambda: MIMOUNet(width=4, depth=1),
    "basicvsr": lambda: BasicVSR(width=4, depth=1, head_width=64),
    "srvgg": lambda: SRVGG(width=4, depth=1),
}


def by_the_authors_names(name):
    network = NETWORKS[name]()
    ours = snapshot(state_of(network))
    return {
        theirs: ours[path] for path, theirs in their_names(architecture(name).published[-1], network).items()
    }


def saved_by_mindspore(path, arrays, kind="ckpt"):
    entries = [{"name": name, "data": ms.Tensor(array)} for name, array in arrays.items()]
    ms.save_checkpoint(entries, str(path.with_suffix(f".{kind}")), format=kind)
    return path.with_suffix(f".{kind}").rename(path)


@pytest.mark.parametrize("kind", ["ckpt", "safetensors"])
@pytest.mark.parametrize(("name", "cause"), [("mimo", "bilinearly"), ("basicvsr", "SPyNet's mean")])
def test_the_container_tells_a_port_and_the_suffix_does_not(tmp_path, name, cause, kind):
    arrays = by_the_authors_names(name)
    with pytest.raises(InputError, match=f"is a MindSpore checkpoint.*{cause}"):
        stepcell.load(saved_by_mindspore(tmp_path / "port.pth", arrays, kind))
    assert stepcell.load(write_pytorch(tmp_path / "authors.ckpt", arrays)).config.net.name == name


def test_a_network_without_such_a_port_opens_from_a_checkpoint(tmp_path):
    file = saved_by_mindspore(tmp_path / "net.ckpt", by_the_authors_names("srvgg"))
    assert stepcell.load(file).config.net.name == "srvgg"


def test_an_exported_checkpoint_opens_and_computes_the_same(tmp_path):
    arrays = {name: array + np.float32(0.01) for name, array in by_the_authors_names("mimo").items()}
    authors = write_pytorch(tmp_path / "authors.pth", arrays)
    flags = {"weights": authors, "format": "ckpt", "out": tmp_path / "out", "mode": "pynative", "patch": 16}
    stepcell.EditingTrainer(stepcell.resolve(stepcell.EditingConfig, flags, "export")).export()
    net = {"net.name": "mimo", "net.width": 4, "net.depth": 1, "job": "restore", "scale": 1}
    exported = stepcell.load(
        tmp_path / "out/model.ckpt", trainer=stepcell.EditingTrainer, mode="pynative", **net
    )
    picture = np.random.default_rng(0).random((16, 16, 3), np.float32)
    np.testing.assert_array_equal(exported(picture), stepcell.load(authors, mode="pynative")(picture))


@pytest.mark.parametrize(
    ("file", "scale"), [("3x_Anime.pth", 3), ("net_X3.pth", 3), ("2x_3x3_kernels.pth", 2)]
)
def test_an_esrgan_that_enlarges_once_has_the_scale_of_its_name(tmp_path, file, scale):
    network = RRDB(scale=3, width=4, depth=1)
    ours, names = snapshot(state_of(network)), their_names(architecture("rrdb").published[1], network)
    path = write_pytorch(tmp_path / file, {theirs: ours[path] for path, theirs in names.items()})
    assert stepcell.load(path)(np.zeros((4, 5, 3), np.uint8)).shape == (4 * scale, 5 * scale, 3)


@pytest.fixture
def zoo_detector(tmp_path, request):
    """A narrow one of three classes. With resnet_v1_50 and with resnet_v1.5_50, the file is the same."""
    backbone, rpn = ResNet(50, 4), "rpn_with_loss.rpn_convs_list.0"
    arrays, anchors = {}, getattr(request, "param", 3)
    for path, array in snapshot(state_of(backbone)).items():
        name = torchvision_name(path, backbone)
        name = name.replace("downsample.0", "conv_down_sample").replace("downsample.1", "bn_down_sample")
        arrays[f"backbone.{name}"] = array
    filters = {
        f"{rpn}.rpn_conv": (8, 8, 3, 3),
        f"{rpn}.rpn_cls": (anchors, 8, 1, 1),
        f"{rpn}.rpn_reg": (4 * anchors, 8, 1, 1),
    }
    for level, channels in enumerate(backbone.channels):
        filters[f"fpn_neck.lateral_convs_list.{level}"] = (8, channels, 1, 1)
        filters[f"fpn_neck.fpn_convs_list.{level}"] = (8, 8, 3, 3)
    dense = {"shared_fc_0": (32, 16), "shared_fc_1": (16, 16), "cls_scores": (16, 4), "reg_scores": (16, 12)}
    for layer, shape in (filters | {f"rcnn.{name}": shape for name, shape in dense.items()}).items():
        arrays[f"{layer}.weight"] = np.full(shape, 0.01, np.float32)
        arrays[f"{layer}.bias"] = np.zeros(shape[0 if layer in filters else 1], np.float32)
    return saved_by_mindspore(tmp_path / "zoo.ckpt", arrays)


@pytest.mark.parametrize("zoo_detector", [3, 5], indirect=True)
def test_the_model_zoos_detector_does_not_predict(zoo_detector):
    with pytest.raises(InputError, match="resnet_v1_50 strides in other layers"):
        stepcell.load(zoo_detector, classes=["a", "b", "c"])


def test_the_model_zoos_detector_starts_a_training(zoo_detector):
    config = stepcell.resolve(stepcell.DetectionConfig, {"weights": zoo_detector, "classes": ["a", "b", "c"]})
    trainer = stepcell.DetectionTrainer(config, quiet=True)
    network = trainer.build_network()
    weights = place(
        open_weights(str(zoo_detector)), network, whole=False, config=config, adapt=trainer.adapt_weights
    )
    np.testing.assert_array_equal(weights["rpn.logits.weight"], np.float32(0.01))
