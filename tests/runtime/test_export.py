"""Exported files give what the network gives, or are not written."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.export.formats import export_model
from stepcell.runtime.export.onnx_export import run_onnx
from stepcell.runtime.export.outputs import run_network

IMAGE = np.random.default_rng(0).normal(size=(1, 4, 7, 10)).astype(np.float32)


class Classifier(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3, moving_mean_init="normal"))

    def construct(self, x):
        scores = self.body(x)
        return scores, scores.argmax(1)


class Layers(nn.Cell):
    """Each of its layers on the input, side by side."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x):
        return [layer(x) for layer in self.layers]


class Recurrent(nn.Cell):
    """The recorder lacks its LSTM, which MindSpore's exporter has."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(10, 3)

    def construct(self, x):
        return self.lstm(x[0])[0]


class Branching(nn.Cell):
    def construct(self, x):
        if x.sum() > 0:
            return x * 2
        return x - 1


class Sampling(nn.Cell):
    def construct(self, x):
        grid = x[:, :2].transpose(0, 2, 3, 1)[:, :5]  # normal numbers: a third lie outside the image
        return (
            ops.grid_sample(x, grid),
            ops.grid_sample(x, grid, align_corners=True),
            ops.grid_sample(x, grid, padding_mode="border"),
            ops.grid_sample(x, grid, "bilinear", "border", True),
            ops.interpolate(x, (5, 23), mode="bilinear"),
            ops.interpolate(x, scale_factor=2.0, recompute_scale_factor=True),
        )


class Gamma(nn.Cell):
    def construct(self, x):
        return ops.lgamma(x)


@pytest.mark.parametrize("fmt", ["mindir", "onnx", "ckpt"])
def test_each_format_is_written_with_its_description(tmp_path, fmt):
    network, out = Classifier(), tmp_path / "é (1)"
    nn.WithLossCell(network, nn.MSELoss()).update_parameters_name("wrapped.")
    exported = export_model(network, (IMAGE,), fmt, out, {"classes": ["é"]}, Classifier)
    assert exported.files == (out / f"model.{fmt}", out / "model.json")
    assert set(out.iterdir()) == set(exported.files)
    assert exported.difference < 1e-5
    facts = json.loads(exported.files[1].read_text("utf-8"))
    assert (facts["classes"], facts["input_shape"]) == (["é"], [1, 4, 7, 10])
    assert [tensor["shape"] for tensor in facts["tensors"]["outputs"]] == [[1, 3, 7, 10], [1, 7, 10]]


def assert_exports(network, out):
    """The file agrees with the network on inputs that the export has not seen."""
    model, _ = export_model(network, (IMAGE,), "onnx", out, {}, None).files
    for unseen in (
        -np.abs(IMAGE[..., ::-1]),
        np.abs(IMAGE),
    ):  # Zero padding would win a pooling of the first.
        for theirs, ours in zip(run_onnx(model, [unseen]), run_network(network, [unseen]), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_the_layers_that_mindspores_exporter_refuses_are_recorded(tmp_path, caplog):
    network = Layers(
        nn.GroupNorm(2, 4, gamma_init="normal", beta_init="normal"),
        nn.MaxPool2d(3, 2, "pad", 1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 4)),
        nn.ZeroPad2d((1, 2, 0, 3)),
        nn.ZeroPad2d(2),
        nn.Upsample(size=(14, 25)),
        nn.Upsample(size=(14, 25), mode="bilinear"),
        nn.Upsample(size=(14, 25), mode="bilinear", align_corners=True),
        Sampling(),
    )
    assert_exports(network, tmp_path)
    assert caplog.messages == []


def test_what_cannot_be_recorded_goes_to_mindspores_exporter(tmp_path, caplog):
    assert_exports(Recurrent(), tmp_path)
    [warning] = caplog.messages
    assert "MindSpore's own ONNX exporter, at opset 11: Recurrent uses the operator LSTM" in warning


def test_the_convolutions_of_mindspores_exporter_are_mended(tmp_path, caplog):
    network = Layers(
        Recurrent(),
        nn.Conv2dTranspose(4, 2, 4, 2, "pad", 1),
        nn.Conv2dTranspose(4, 2, 3, 2, "pad", (1, 0, 1, 0), has_bias=True),
        nn.Conv2dTranspose(4, 2, 3, 2),
        nn.Conv2d(4, 2, 3, 2, "pad", (2, 0, 1, 0)),
        nn.Conv2d(4, 2, 3, 2),
    )
    assert_exports(network, tmp_path)
    assert "MindSpore's own ONNX exporter" in caplog.text


@pytest.mark.parametrize(
    ("make", "causes"),
    [
        (Gamma, "Gamma uses the operator Lgamma, and MindSpore's own exporter lacks the operator Lgamma"),
        (Branching, "Branching reads a tensor's values in Python, and MindSpore's own exporter fails"),
        (
            lambda: Layers(Recurrent(), nn.GroupNorm(2, 4)),
            "operator LSTM, and .* lacks the operator GroupNorm",
        ),
        (
            lambda: Layers(Recurrent(), nn.Upsample((14, 25), mode="bilinear")),
            "operator LSTM, and MindSpore's",
        ),
    ],
)
def test_what_neither_exporter_can_write_is_refused_with_both_causes(tmp_path, make, causes):
    with pytest.raises(InputError, match=f"{causes}.*Export it as mindir or ckpt"):
        export_model(make(), (np.abs(IMAGE),), "onnx", tmp_path / "out", {}, None)
    assert not (tmp_path / "out").exists()
    assert export_model(make(), (np.abs(IMAGE),), "mindir", tmp_path / "out", {}, None).difference < 1e-5


def test_large_outputs_may_differ_by_their_rounding(tmp_path):
    network = nn.Conv2d(4, 8, 5)
    exported = export_model(network, (1e5 * IMAGE,), "onnx", tmp_path, {}, lambda: network)
    assert exported.difference < 1e-5 * np.abs(network(ms.Tensor(1e5 * IMAGE)).asnumpy()).max()


def test_a_mismatch_fails_and_spares_the_earlier_export(tmp_path):
    (tmp_path / "model.ckpt").write_text("earlier")
    with pytest.raises(RunError, match="differs from the trained one"):
        export_model(
            nn.Conv2d(4, 1, 3), (IMAGE,), "ckpt", tmp_path, {}, lambda: nn.Conv2d(4, 1, 3, dilation=2)
        )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.ckpt", "earlier")]


def test_nan_never_passes_for_agreement(tmp_path):
    with pytest.raises(RunError, match="by nan"):
        export_model(nn.Tanh(), (IMAGE * np.nan,), "mindir", tmp_path, {}, nn.Tanh)
