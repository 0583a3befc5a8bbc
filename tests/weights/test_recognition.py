"""What is done with any recognised file, on an architecture made for the purpose."""

import logging

import attrs
import numpy as np
import pytest
from mindspore import Tensor, nn
from stored_models import altered_model

import stepcell
from stepcell import EditingConfig, EditingTrainer, InputError, resolve
from stepcell.nets import architectures
from stepcell.nets.architectures import Architecture, Entry, Published, by_rules, count
from stepcell.weights import published
from stepcell.weights.formats.pytorch import write_pytorch


class Chain(nn.Cell):
    def __init__(self, width=2, depth=1, residual=True, gain=1.0):
        super().__init__()
        self.layers = nn.SequentialCell([nn.Conv2d(width, width, 1) for _ in range(depth)])
        self.norm, self.gain = nn.BatchNorm2d(width), gain

    def construct(self, x):
        return self.gain * self.norm(self.layers(x))


def detect(shapes):
    sizes = {"net.width": shapes["link1.weight"][0], "net.depth": count(shapes, r"link(\d+)\.")}
    return sizes | {"net.residual": False, "net.options": {"gain": 2.0}, "job": "restore"}


NAMES = by_rules({r"layers\.(\d+)": lambda number: f"link{number + 1}", "norm": "closing"})
ARCHITECTURE = Architecture(
    cell=Chain,
    published=[
        Published(title="Chain", landmarks=("link1.weight", "closing.weight"), detect=detect, name=NAMES)
    ],
    fine_tuning={"lr": 1e-6},
)
RNG = np.random.default_rng(0)
TENSORS = {f"link{number}.weight": RNG.normal(size=(3, 3, 1, 1)).astype("f") for number in range(1, 12)}
TENSORS |= {
    f"closing.{n}": RNG.uniform(1, 2, 3).astype("f")
    for n in ("weight", "bias", "running_mean", "running_var")
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setitem(architectures.ARCHITECTURES, "chain", Entry("editing", "chain"))
    real = architectures.locate
    monkeypatch.setattr(architectures, "locate", lambda spec: ARCHITECTURE if "chain" in spec else real(spec))

    def save(tensors=TENSORS, prefix=""):
        write_pytorch(tmp_path / "chain.pth", {prefix + name: array for name, array in tensors.items()})
        return str(tmp_path / "chain.pth")

    return save


@pytest.mark.parametrize("prefix", ["", "generator.net."])
def test_a_file_alone_builds_its_network_and_is_written_back(saved, prefix):
    predictor = stepcell.load(saved(prefix=prefix), fast_kernels=False)
    x = expected = RNG.normal(size=3).astype("f")
    for number in range(1, 12):
        expected = TENSORS[f"link{number}.weight"][..., 0, 0] @ expected
    scale, shift, mean, variance = list(TENSORS.values())[-4:]
    expected = 2 * ((expected - mean) / np.sqrt(variance + 1e-5) * scale + shift)
    np.testing.assert_allclose(
        predictor.network(Tensor(x.reshape(1, 3, 1, 1))).asnumpy().ravel(), expected, rtol=1e-4
    )
    _, arrays = published.state_dict(predictor.network, predictor.config)
    np.testing.assert_equal(arrays, TENSORS | {"closing.num_batches_tracked": 0})


def test_a_network_that_the_authors_code_would_misread_is_not_written(saved):
    config = resolve(EditingConfig, {"net.name": "chain", "net.residual": False, "job": "restore"})
    with pytest.raises(InputError, match=r"Chain has --net.options gain 2.0, not 1.0"):
        published.state_dict(EditingTrainer(config).build_network(), config)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (TENSORS, {"net.residual": True}, r"is Chain, which needs --net.residual False, not True"),
        (TENSORS, {"net.options": {}}, "needs --net.options gain 2.0"),
        (TENSORS | {"gate.weight": np.ones(3, "f")}, {}, "also has gate.weight"),
        ({k: v for k, v in TENSORS.items() if k != "closing.bias"}, {}, "lacks closing.bias"),
        (
            {k.replace("closing", "closer"): v for k, v in TENSORS.items()},
            {"trainer": EditingTrainer},
            r"nearest known architecture is Chain, but the file lacks closing.weight \(it has closer.weight\)",
        ),
        (TENSORS | {"closing.bias": np.float32([1, np.nan, 1])}, {}, "norm.beta holds NaN or infinity"),
        (TENSORS | {"closing.bias": np.float32([1, 1, np.inf])}, {}, "norm.beta holds NaN or infinity"),
        (TENSORS, {"trainer": stepcell.FaceTrainer}, "is Chain, a model of the task editing"),
    ],
)
def test_what_would_compute_something_else_is_refused(saved, tensors, settings, message):
    with pytest.raises(InputError, match=message):
        stepcell.load(saved(tensors), **settings)


BRIEF = {"data": None, "steps": 1, "batch_size": 1, "patch": 8, "mode": "pynative"}


def test_the_fine_tuning_recipe_yields_to_a_preset_and_to_flags(saved, caplog, tmp_path):
    given = {"weights": saved(), "data": "photos"}
    assert resolve(EditingConfig, given).lr == 1e-6
    assert resolve(EditingConfig, given | {"lr": 0.5}).lr == 0.5
    config = resolve(EditingConfig, given | {"preset": "quick"})
    assert config.lr == EditingConfig().lr
    with caplog.at_level(logging.WARNING):
        EditingTrainer(attrs.evolve(config, **BRIEF, out=tmp_path / "run"), quiet=True).fit()
    assert "Its fine-tuning rate is 1e-06" in caplog.text


def test_what_stands_beside_the_network_is_named(saved, caplog):
    tensors = {f"inner.{name}": array for name, array in TENSORS.items()} | {
        "cleaner.weight": np.ones(3, "f")
    }
    config = resolve(EditingConfig, {"weights": saved(tensors)}, "predict")
    with caplog.at_level(logging.WARNING):
        EditingTrainer(config, quiet=True).predictor()
    assert "Left out of chain.pth: cleaner.weight" in caplog.text


@pytest.mark.parametrize("verb", ["evaluate", "predictor", "export"])
def test_a_network_that_is_filled_only_in_part_is_not_used(tmp_path, verb):
    def without_a_bias(weights):
        del weights[max(name for name in weights if name.endswith("bias"))]
        return weights

    path = altered_model("editing", tmp_path / "part.safetensors", without_a_bias)
    config = resolve(EditingConfig, {"weights": str(path), "out": str(tmp_path / "out")}, "eval")
    with pytest.raises(InputError, match=r"part.safetensors: has nothing for \S*bias"):
        getattr(EditingTrainer(config, quiet=True), verb)()


def test_eval_holds_nothing_out_of_data_that_a_published_model_never_saw(saved):
    config = resolve(EditingConfig, {"weights": saved(), "data": "photos"}, "eval")
    assert (config.data, config.val_data) == (None, "photos")


def test_the_face_detector_is_not_taken_for_weights():
    with pytest.raises(InputError, match="--detector yunet"):
        resolve(EditingConfig, {"weights": "yunet"})
