"""A dynamic export frees the sizes that it can prove, and says which it cannot."""

import json

import mindspore as ms
import numpy as np
import onnx
import pytest
from mindspore import Tensor, nn, ops

from stepcell.runtime.errors import InputError
from stepcell.runtime.export.formats import export_model
from stepcell.runtime.export.nms import Nms
from stepcell.runtime.export.onnx_export import run_onnx
from stepcell.runtime.export.outputs import largest_difference, run_network

CONV, DENSE = nn.Conv2d(4, 4, 3, has_bias=True), nn.Dense(4 * 16 * 16, 3)


def image(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


class Net(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *inputs):
        return self.function(*inputs)


def export(function, out, example=None, dynamic=True, **options):
    example = example or [image(1, 4, 16, 16)]
    model, about = export_model(
        Net(function), example, "onnx", out, {}, None, dynamic=dynamic, **options
    ).files
    return model, json.loads(about.read_text())


def declared(model):
    graph = onnx.load(model).graph
    return [
        [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    ]


def assert_agrees(function, model, *shapes):
    for shape in shapes:
        expected, actual = run_network(function, [image(*shape)]), run_onnx(model, [image(*shape)])
        assert [y.shape for y in actual] == [y.shape for y in expected]
        assert largest_difference(expected, actual) < 1e-4


def enlarge(x):
    """Pads to a multiple only where it must, as NAFNet does."""
    h, w = x.shape[2:]
    if h % 8 or w % 8:
        x = ops.pad(x, (0, -w % 8, 0, -h % 8), "reflect")
    return ops.pixel_shuffle(CONV(x)[:, :, :h, :w], 2)


def test_batch_height_and_width_are_free(tmp_path, caplog):
    model, about = export(enlarge, tmp_path)
    assert declared(model) == [["batch", 4, "height", "width"], ["batch", 1, "2*height", "2*width"]]
    assert [tensor["shape"] for side in about["tensors"].values() for tensor in side] == declared(model)
    assert (about["input_shape"], about["size_multiple"], caplog.messages) == ([1, 4, 16, 16], 1, [])
    assert_agrees(enlarge, model, (5, 4, 9, 30), (1, 4, 64, 24), (2, 4, 8, 11))
    onnx.checker.check_model(model, full_check=True)


def test_without_the_flag_nothing_is_free(tmp_path):
    model, about = export(enlarge, tmp_path, dynamic=False)
    assert declared(model) == [[1, 4, 16, 16], [1, 1, 32, 32]]
    assert "size_multiple" not in about
    assert onnx.load(model).opset_import[0].version == 20


def test_a_network_that_needs_a_multiple_says_which(tmp_path):
    def unshuffle(x):
        return ops.pixel_unshuffle(x, 4)

    model, about = export(unshuffle, tmp_path)
    assert about["size_multiple"] == 4
    assert_agrees(unshuffle, model, (2, 4, 8, 20))


def test_a_loop_over_the_samples_frees_the_batch_too(tmp_path):
    def each(x):
        return ops.stack([CONV(x[i : i + 1])[0] - x[i].mean() for i in range(len(x))]), x.argmax(1)

    model, _ = export(each, tmp_path)
    assert_agrees(each, model, (5, 4, 9, 30), (1, 4, 3, 3))
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: DENSE(x.reshape(x.shape[0], -1)), "does not run at other sizes"),
        (lambda x: x + Tensor(np.arange(x.shape[3]), ms.float32), "in Python or NumPy"),
        (lambda x: x / int(x.shape[3]), "in Python or NumPy"),
        (lambda x: -x if x.shape[2] > x.shape[3] else x, "in Python or NumPy"),
        (lambda x: -x if x.shape[2] > 512 else x, "compares a size with a limit (" + __file__),
    ],
)
def test_a_size_that_cannot_be_freed_stays_fixed_with_a_warning(tmp_path, caplog, function, why):
    model, about = export(function, tmp_path)
    assert declared(model)[0] == ["batch", 4, 16, 16]
    assert "size_multiple" not in about
    [warning] = caplog.messages
    assert warning.startswith("The height and width stay 16 and 16")
    assert why in warning
    assert_agrees(function, model, (4, 4, 16, 16))


def test_a_predictor_may_keep_its_size(tmp_path, caplog):
    model, _ = export(enlarge, tmp_path, resizable=False)
    assert (declared(model), caplog.messages) == ([["batch", 4, 16, 16], ["batch", 1, 32, 32]], [])


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x.reshape(1, 4, 16, 16), "does not run on another batch size"),
        (lambda x: x - x.sum(0) / len(x), "gives other outputs"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x: ops.lgamma(x.abs()), "uses the operator Lgamma"),
    ],
)
def test_a_batch_that_cannot_be_freed_writes_nothing(tmp_path, function, why):
    with pytest.raises(InputError, match=why):
        export(function, tmp_path / "out", resizable=False)
    assert not (tmp_path / "out").exists()


def test_recording_leaves_mindspore_as_it_was(tmp_path):
    before = dict(vars(Tensor)), dict(vars(ops.Reshape))
    with pytest.raises(InputError):
        export(lambda x: x * float(x.sum()), tmp_path)
    assert (dict(vars(Tensor)), dict(vars(ops.Reshape))) == before


def test_only_onnx_has_free_sizes(tmp_path):
    with pytest.raises(InputError, match="mindir file cannot hold free sizes"):
        export_model(CONV, [image(1, 4, 8, 8)], "mindir", tmp_path, {}, None, dynamic=True)


def greedy(boxes, scores, settings):
    found = []
    for row, label in zip(*np.unravel_index(np.argsort(-scores, None), scores.shape), strict=True):
        box = boxes[row, label]
        rivals = np.array([other for other, _, kind in found if kind == label]).reshape(-1, 4)
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        union = (rivals[:, 2:] - rivals[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        if scores[row, label] > settings.min_score and not (shared > settings.iou * union).any():
            found.append((box, scores[row, label], label))
    found = (found + [(np.zeros(4), 0, -1)] * settings.max_detections)[: settings.max_detections]
    return [np.array(column) for column in zip(*found, strict=True)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("settings", [Nms(0.8, 0.3, 40), Nms(0.1, 0.5, 12)], ids=["few", "many"])
def test_the_exported_nms_is_the_greedy_one(tmp_path, settings, dynamic):
    def detect(x):
        low = x[..., :2].sigmoid() / 2
        return ops.concat((low, low + x[..., 2:4].sigmoid() / 2), -1), x[..., 4].sigmoid()

    model, about = export(detect, tmp_path, [image(1, 30, 3, 5)], dynamic, resizable=False, nms=settings)
    assert about["nms"]["max_detections"] == settings.max_detections
    x = -image(4 if dynamic else 1, 30, 3, 5)
    outputs = run_onnx(model, [x])
    for row, (boxes, scores) in enumerate(zip(*run_network(detect, [x]), strict=True)):
        for found, expected in zip(outputs, greedy(boxes, scores, settings), strict=True):
            np.testing.assert_allclose(found[row], expected, atol=1e-6)
