"""Files of MindSpore code that has a known network's names, and computes something else."""

import mindspore as ms
import numpy as np
import pytest

import stepcell
from stepcell.nets.architectures import architecture
from stepcell.nets.restoration.mimo import MIMOUNet
from stepcell.nets.restoration.rrdb import RRDB
from stepcell.nets.restoration.srvgg import SRVGG
from stepcell.nets.video.basicvsr import BasicVSR
from stepcell.runtime.state import snapshot, state_of
from stepcell.weights.formats.pytorch import write_pytorch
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
@pytest.mark.parametrize(("name", "option"), [("mimo", "bilinear"), ("basicvsr", "mindediting")])
def test_the_container_tells_a_port_and_the_suffix_does_not(tmp_path, name, option, kind):
    arrays = by_the_authors_names(name)
    assert stepcell.load(saved_by_mindspore(tmp_path / "port.pth", arrays, kind)).config.net.options[option]
    assert not stepcell.load(write_pytorch(tmp_path / "authors.ckpt", arrays)).config.net.options[option]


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
