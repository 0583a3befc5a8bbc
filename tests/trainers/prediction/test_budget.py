"""Whole pictures within the memory budget, tiles beyond it, and refusing what cannot fit."""

import mindspore as ms
import numpy as np
import psutil
import pytest
from mindspore import nn, ops
from PIL import Image

import stepcell
from stepcell.nets.restoration.enlarge import Bicubic
from stepcell.nets.restoration.imdn import IMDN
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import snapshot, state_of
from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.editing.predictor import EditingPredictor
from stepcell.weights.model_file import ModelFile

RAMP = np.linspace(0, 1, 600, dtype=np.float32)[None].repeat(300, 0)


class Mean(nn.Cell):
    """Sees the whole picture, through an activation of `width` channels."""

    def __init__(self, width=1):
        super().__init__()
        self.width = width

    def construct(self, x):
        return x * 0 + ops.tile(x, (1, self.width, 1, 1))[:, :1].mean()


def restorers(network, **settings):
    editing = stepcell.EditingConfig(job="restore", channels=1, **settings)
    return EditingPredictor(network, editing), DenoisingPredictor(
        network, stepcell.DenoisingConfig(**settings)
    )


@pytest.fixture
def limit(monkeypatch):
    """A machine of so many bytes."""

    def set_to(size):
        memory, swap = (
            psutil.virtual_memory()._replace(total=int(size)),
            psutil.swap_memory()._replace(total=0),
        )
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(psutil, "swap_memory", lambda: swap)

    return set_to


def test_a_picture_is_run_whole_in_a_call_and_in_a_validation_unless_tiles_are_asked_for():
    for predictor in restorers(Mean()):
        np.testing.assert_allclose(predictor(RAMP), 0.5, atol=1e-3)
        np.testing.assert_allclose(predictor.run(RAMP[None, None])[0], 0.5, atol=1e-3)
    for predictor in restorers(Mean(), tile=256):
        assert np.ptp(predictor(RAMP)) > 0.4


def test_a_stored_tile_does_not_cut_a_picture(tmp_path):
    ms.set_seed(0)
    network = IMDN(scale=2, width=8, depth=1, residual=False)
    network.init_parameters_data()
    net = {"name": "imdn", "width": 8, "depth": 1, "residual": False}
    settings = {"net": net, "scale": 2, "tile": 256}
    model = ModelFile("editing", "stepcell.trainers.editing:EditingTrainer", settings, {}, 1)
    predictor = stepcell.load(model.write(tmp_path / "a.safetensors", snapshot(state_of(network))))
    image = np.dstack([RAMP[:20]] * 3)
    whole = network(ms.Tensor(image.transpose(2, 0, 1)[None].copy())).asnumpy()[0]
    np.testing.assert_allclose(predictor.run(image.transpose(2, 0, 1)[None])[0][0], whole, atol=1e-5)
    assert predictor.example((image.transpose(2, 0, 1),))[0].shape == (1, 3, 256, 256)


def test_beyond_the_budget_the_tiles_follow_from_the_network_alone(monkeypatch, limit, caplog):
    monkeypatch.setattr("stepcell.trainers.prediction.tiling.WHOLE_BUDGET", 40e6)
    monkeypatch.setattr("stepcell.trainers.prediction.tiling.TILE_BUDGET", 10e6)
    results = []
    for size in (2e9, 1e12):
        limit(size)
        results.append(restorers(Mean(64))[0](RAMP))
    np.testing.assert_array_equal(*results)
    assert caplog.text.count("tiles of 120") == 2
    np.testing.assert_allclose(restorers(Mean(8))[0](RAMP), 0.5, atol=1e-3)


def test_what_cannot_fit_is_refused_before_any_picture_is_written(tmp_path, limit):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "in/a.png")
    Image.new("RGB", (2400, 1600)).save(tmp_path / "in/b.jpg")
    predictor = EditingPredictor(Bicubic(3, 4), stepcell.EditingConfig(channels=3))
    limit(1.8e9)
    with pytest.raises(InputError, match=r"b.jpg: restoring 2400x1600 to 9600x6400 .* 1.8 GB. Cut or shrink"):
        predictor.predict(tmp_path / "in", tmp_path / "out")
    assert not list(tmp_path.glob("out/*.png"))
    with pytest.raises(InputError, match="Cut or shrink"):
        predictor(tmp_path / "in/b.jpg")


def test_the_tile_that_a_refusal_names_fits(limit):
    limit(0.75e9)
    with pytest.raises(InputError, match=r"Pass --tile 128,"):
        restorers(Mean(400))[0](RAMP)
    assert restorers(Mean(400), tile=128)[0](RAMP).shape == RAMP.shape


@pytest.mark.parametrize("shape", [(3, 8, 9), (2, 3, 8, 9)])
def test_editing_refuses_channels_first_as_every_task_does(shape):
    config = {"job": "video", "net": {"name": "basicvsr"}} if len(shape) == 4 else {"channels": 3}
    with pytest.raises(InputError, match=r"Give an array \(H, W\)"):
        EditingPredictor(nn.Identity(), stepcell.EditingConfig(**config))(np.zeros(shape, np.float32))
