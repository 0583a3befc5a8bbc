"""Exported files give what the network gives, or are not written."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from stepcell.runtime.errors import InputError, RunError
from stepcell.runtime.export.formats import export_model
from stepcell.runtime.export.onnx_export import run_onnx, write_onnx
from stepcell.runtime.export.outputs import largest_difference, run_network

IMAGE = np.random.default_rng(0).normal(size=(1, 4, 7, 10)).astype(np.float32)


class Classifier(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3, moving_mean_init="normal"))

    def construct(self, x):
        scores = self.body(x)
        return scores, scores.argmax(1)


class Awkward(nn.Cell):
    """Every stock cell that MindSpore's exporter refuses or gets wrong, side by side."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4, gamma_init="normal", beta_init="normal")
        self.branches = nn.CellList(
            [
                nn.Conv2dTranspose(4, 2, 4, 2, "pad", 1),
                nn.Conv2dTranspose(4, 2, 3, 2, "pad", (1, 0, 1, 0), has_bias=True),
                nn.Conv2dTranspose(4, 2, 3, 2),
                nn.Conv2d(4, 2, 3, 2, "pad", (2, 0, 1, 0)),
                nn.Conv2d(4, 2, 3, 2),
                nn.SequentialCell(nn.MaxPool2d(3, 2, "pad", 1)),
                nn.AdaptiveAvgPool2d(1),
                nn.AdaptiveAvgPool2d((3, 4)),
                nn.ZeroPad2d((1, 2, 0, 3)),
                nn.Upsample(size=(14, 25)),
                nn.Upsample(size=(14, 25), mode="bilinear"),
                nn.Upsample(size=(14, 25), mode="bilinear", align_corners=True),
            ]
        )

    def construct(self, x):
        return [self.norm(x)] + [branch(x) for branch in self.branches]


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


def test_awkward_stock_cells_pass_mindspores_exporter_and_are_put_back(tmp_path):
    import onnxruntime

    network = Awkward()
    before = [(name, type(cell)) for name, cell in network.cells_and_names()]
    write_onnx(network, [IMAGE], run_network(network, [IMAGE]), model := tmp_path / "model.onnx")
    assert [(name, type(cell)) for name, cell in network.cells_and_names()] == before
    unseen = -np.abs(IMAGE[..., ::-1])  # all negative, so that zero padding would win the pooling
    outputs = onnxruntime.InferenceSession(model).run(None, {"input": unseen})
    for theirs, ours in zip(outputs, network(ms.Tensor(unseen)), strict=True):
        np.testing.assert_allclose(theirs, ours.asnumpy(), atol=1e-5)


def test_sampling_functions_pass_mindspores_exporter_and_are_put_back(tmp_path):
    before = ops.grid_sample, ops.interpolate
    batch = np.concatenate([IMAGE, -IMAGE[..., ::-1]])
    expected = run_network(Sampling(), [batch])
    write_onnx(Sampling(), [batch], expected, tmp_path / "model.onnx")
    assert largest_difference(expected, run_onnx(tmp_path / "model.onnx", [batch])) < 1e-5
    assert (ops.grid_sample, ops.interpolate) == before


def test_an_operator_that_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(InputError, match="Gamma uses the operator Lgamma"):
        export_model(Gamma(), (np.abs(IMAGE),), "onnx", tmp_path / "out", {}, Gamma)
    assert not (tmp_path / "out").exists()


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
