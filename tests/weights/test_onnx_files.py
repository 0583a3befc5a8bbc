"""`import_onnx`: what a file becomes, against onnxruntime, and the files that are refused."""

import mindspore as ms
import numpy as np
import onnx
import onnx_graphs as graphs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mindspore import nn
from onnx import TensorProto, helper, numpy_helper
from onnx_graphs import Builder, in_onnxruntime

import stepcell
from stepcell.kernels.fastpath import accelerate
from stepcell.runtime.errors import InputError
from stepcell.runtime.export.outputs import flatten
from stepcell.runtime.state import state_of
from stepcell.weights.catalog import MODELS


def pictures(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def by_sample(path, x):
    runs = [in_onnxruntime(path, sample[None]) for sample in x]
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def assert_agrees(outputs, expected, tolerance=1e-4):
    for ours, theirs in zip(flatten(outputs), expected, strict=True):
        np.testing.assert_allclose(ours.asnumpy(), theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", graphs.BY_ROW)
def test_outputs_and_gradients_compiled_on_the_fast_path(tmp_path, name):
    """The gradient along itself is onnxruntime's central difference, for the input and for the first layer."""
    path = graphs.BY_ROW[name](tmp_path / "m.onnx")
    sides = {"onnx_embedder": (112, 112), "onnx_heatmaps": (64, 48)}.get(name, (64, 64))
    accelerate(cell := stepcell.import_onnx(path), 1)
    x, first = pictures(3, 3, *sides), "first.weight" if name == "onnx_restorer" else "stem.weight"

    def loss(x):
        outputs = cell(x)
        return (outputs[0] if isinstance(outputs, tuple) else outputs).square().mean(), outputs

    step = ms.jit(ms.value_and_grad(loss, 0, [state_of(cell)[first]], has_aux=True))
    (_, outputs), (x_grad, [grad]) = [step(ms.Tensor(x)) for _ in range(2)][1]
    assert_agrees(outputs, by_sample(path, x))

    def moved(x_by, weight_by):
        model = onnx.load(path)
        [tensor] = [tensor for tensor in model.graph.initializer if tensor.name == first]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + np.float32(weight_by), first))
        onnx.save(model, tmp_path / "moved.onnx")
        return np.square(by_sample(tmp_path / "moved.onnx", x + np.float32(x_by))[0], dtype=float).mean()

    for slope, length, along in (x_grad.asnumpy(), 0.05, (1, 0)), (grad.asnumpy(), 0.002, (0, 1)):
        shift = slope / np.linalg.norm(slope) * length
        ends = [moved(*(sign * shift if on else 0 for on in along)) for sign in (1, -1)]
        assert (ends[0] - ends[1]) / (2 * length) == pytest.approx(np.linalg.norm(slope), rel=0.05)


def test_layers_are_stock_cells_under_their_names_and_settings_are_no_weights(tmp_path):
    cell = stepcell.import_onnx(graphs.detector(tmp_path / "m.onnx", deployed=True))
    kinds = [type(part) for part in (cell.stem, cell.stem_norm, cell.layer1.conv, cell.norm, cell.box)]
    assert kinds == [nn.Conv2d, nn.BatchNorm2d, nn.Conv2d, nn.LayerNorm, nn.Dense]
    assert {path for path in state_of(cell) if "." not in path} == {"query_embed"}
    assert not cell.training and not cell.stem_norm.moving_mean.requires_grad

    before = cell.stem_norm.moving_mean.asnumpy().copy()
    cell.set_train()(ms.Tensor(pictures(2, 3, 64, 64)), ms.Tensor([[64, 64]] * 2))
    assert not np.array_equal(cell.stem_norm.moving_mean.asnumpy(), before)


def test_a_layer_that_runs_twice_has_one_set_of_weights(tmp_path):
    g = Builder()
    x, bias, matrix = g.input("x", (1, 8)), g.weight("head.bias", 8), g.rng.normal(size=(8, 8))
    for name in ("val_1", "val_2"):
        x = g.Add(g.MatMul(g.Relu(x), g.tensor(name, matrix)), bias)
    cell = stepcell.import_onnx(path := g.save(tmp_path / "m.onnx", x))
    assert list(state_of(cell)) == ["head.weight", "head.bias"]
    assert_agrees(cell(ms.Tensor(pictures(1, 8))), in_onnxruntime(path, pictures(1, 8)))


@given(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12))
def test_free_sizes_stay_free(free_restorer, batch, height, width):
    (path, cell), x = free_restorer, pictures(batch, 3, 2 * height, 2 * width)
    assert_agrees(cell(ms.Tensor(x)), by_sample(path, x))


@pytest.fixture(scope="module")
def free_restorer(tmp_path_factory):
    path = graphs.restorer(tmp_path_factory.mktemp("free") / "m.onnx")
    return path, stepcell.import_onnx(path)


def test_a_size_that_the_graph_cannot_take_is_named(tmp_path, free_restorer):
    with pytest.raises(InputError, match="cannot run on 1x3x9x8: Add"):
        free_restorer[1](ms.Tensor(pictures(1, 3, 9, 8)))
    with pytest.raises(InputError, match="takes only samples of 3x32x32"):
        stepcell.import_onnx(graphs.restorer(tmp_path / "m.onnx", side=32))(ms.Tensor(pictures(1, 3, 16, 64)))


def test_a_graph_for_one_sample_that_reduces_over_its_batch_does_not_mix_samples(tmp_path):
    g = Builder()
    x = g.input("x", (1, 3, 4, 4))
    path = g.save(tmp_path / "m.onnx", g.Sub(x, g.ReduceMean(x)), g.Softmax(x, axis=0))
    x = pictures(3, 3, 4, 4)
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), by_sample(path, x))


def test_outputs_cut_the_graph(tmp_path):
    path, x = graphs.classifier(tmp_path / "m.onnx"), pictures(1, 3, 64, 64)
    cell, model = stepcell.import_onnx(path, outputs=["stage2", "stage1"]), onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("stage2", "stage1"))
    onnx.save(model, path)
    assert_agrees(cell(ms.Tensor(x)), in_onnxruntime(path, x)[1:])
    assert not any(name.startswith(("layer3", "fc")) for name in state_of(cell))
    with pytest.raises(InputError, match=r"has no tensor stage9\. Its last ones are .*logits"):
        stepcell.import_onnx(path, outputs=["stage9"])


@pytest.mark.parametrize("opset", [8, 9, 10, 11, 12, 13])
def test_operators_that_old_opsets_define_otherwise(tmp_path, opset):
    g = Builder()
    x = g.norm(g.conv(g.input("x", (1, 3, 6, 6)), "conv", 3, 4), "norm", 4)
    scales = [1.0, 1.0, 2.0, 2.0]
    if opset < 10:
        x = (
            g.Upsample(x, mode="linear", scales=scales)
            if opset == 8
            else g.Upsample(x, scales, mode="linear")
        )
    else:
        x = g.Resize(x, *([np.zeros(0)] * (opset > 10)), scales, mode="linear")
    x = g.Clip(x, min=-0.5, max=0.5) if opset < 11 else g.Clip(x, -0.5, 0.5)
    g.Split(g.Softmax(x, axis=1), axis=1, name="first")
    g.nodes[-1].output.append("second")
    path, x = (
        g.save(tmp_path / "m.onnx", g.ReduceMean("first", axes=[2]), "second", opset=opset),
        pictures(1, 3, 6, 6),
    )
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), in_onnxruntime(path, x))


def test_a_float16_file_computes_in_float32(tmp_path):
    path, x = graphs.classifier(tmp_path / "m.onnx"), pictures(1, 3, 64, 64)
    model, expected = onnx.load(path), in_onnxruntime(path, x)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
        )
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    onnx.save(model, path)
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), expected, 3e-3)


def test_external_data_comes_only_from_the_files_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, x = graphs.classifier(folder / "m.onnx"), pictures(1, 3, 64, 64)
    expected = in_onnxruntime(path, x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), expected)

    (folder / "m.data").rename(tmp_path / "m.data")
    with pytest.raises(InputError, match=r"m\.data, which is missing"):
        stepcell.import_onnx(path)
    (folder / "link.data").symlink_to(tmp_path / "m.data")
    for place in ("../m.data", str(tmp_path / "m.data"), "link.data"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = place
        (folder / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="lies outside its folder"):
            stepcell.import_onnx(folder / "other.onnx")


def test_all_that_is_missing_is_listed_at_once(tmp_path):
    g = Builder()
    x = g.input("x", (1, 3, 4, 4))
    outputs = [
        g.Det(x),
        g.Fancy(x, domain="theirs"),
        g.GridSample(x, x, mode="cubic"),
        g.Reshape(x, g.ArgMax(x)),
    ]
    with pytest.raises(InputError) as refusal:
        stepcell.import_onnx(g.save(tmp_path / "m.onnx", *outputs, opset=20))
    assert all(
        part in str(refusal.value) for part in ("Det;", "theirs.Fancy", "mode cubic", "Reshape with a shape")
    )


def test_quantised_files_and_other_opsets_are_refused_by_name(tmp_path):
    g = Builder()
    y = g.DequantizeLinear(g.QuantizeLinear(g.input("x", (1, 4)), 0.1), 0.1)
    for opset, cause in (
        (17, r"is quantised \(DequantizeLinear, QuantizeLinear\)"),
        (7, "has opset 7"),
        (99, "upgrade"),
    ):
        with pytest.raises(InputError, match=cause):
            stepcell.import_onnx(g.save(tmp_path / "m.onnx", y, opset=opset))


def test_a_small_file_cannot_ask_for_endless_work(tmp_path):
    g = Builder()
    y = g.Add(g.input("x", (1, 1)), g.ReduceSum(g.ConstantOfShape([2**15, 2**15])))
    with pytest.raises(InputError, match="more than 268,435,456 elements"):
        stepcell.import_onnx(g.save(tmp_path / "m.onnx", y))(ms.Tensor(pictures(1, 1)))

    g, opsets = Builder(), [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    model = g.model(g.F30(g.input("x", (1, 1)), domain="own"))
    for level in range(31):
        kind, domain = (f"F{level - 1}", "own") if level else ("Relu", "")
        twice = [helper.make_node(kind, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"F{level}", ["a"], ["c"], twice, opsets))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="more than 50,000 nodes"):
        stepcell.import_onnx(tmp_path / "m.onnx")


def test_names_in_a_file_stay_text(tmp_path):
    g, name = Builder(), "__class__.x'); import os #\n.construct.weight"
    y = g.Mul(g.input("a\nb = 1", (1, 8)), g.weight(name, 8), name="print(1)")
    path, x = g.save(tmp_path / "m.onnx", y), pictures(1, 8)
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), in_onnxruntime(path, x))


@given(st.floats(0, 0.999))
def test_a_file_that_is_cut_short_is_refused(free_restorer, tmp_path_factory, share):
    content, path = onnx.load(free_restorer[0]).SerializeToString(), tmp_path_factory.mktemp("cut") / "m.onnx"
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"m\.onnx"):
        stepcell.import_onnx(path)


@pytest.mark.parametrize(
    ("file", "shape", "white"),
    [
        (MODELS["simplepose-lite"].file, (256, 192), 1),
        (MODELS["yunet"].file, (640, 640), 255),
        ("FastestDet.onnx", (352, 352), 1),
    ],
)
def test_published_files(data, file, shape, white):
    path, x = data / "published" / file, pictures(1, 3, *shape) * white
    assert_agrees(stepcell.import_onnx(path)(ms.Tensor(x)), in_onnxruntime(path, x))
