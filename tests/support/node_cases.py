"""ONNX's own tests of its operators, as files that can be imported."""

import functools
import warnings

import mindspore as ms
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import stepcell
from stepcell.kernels.fastpath import accelerate, plan_ahead
from stepcell.nets.imported.graph import known_inputs
from stepcell.nets.imported.operators import OF_SIZES, ONLY_FOLDED, OPERATORS
from stepcell.nets.imported.values import narrowed
from stepcell.runtime.export.outputs import flatten
from stepcell.runtime.predictor import by_plans
from stepcell.weights.onnx_import.reading import OLDEST_OPSET

LISTED = sorted(name for name in (*OPERATORS, *OF_SIZES, *ONLY_FOLDED) if "." not in name)
TYPES = [np.float32, np.int64, np.int32, np.bool_]


@functools.cache
def cases():
    """By operator, those of one node that are in float32, or in the types of shapes and masks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    found = {name: [] for name in LISTED}
    for case in every:
        [node, *more], [(inputs, outputs), *_] = case.model.graph.node, case.data_sets
        types = TYPES + [np.float64] * (
            node.op_type in ("Cast", "CastLike", "Einsum")
        )  # They have no others.
        plain = all(getattr(_array(x), "dtype", None) in types for x in (*inputs, *outputs))
        if node.op_type in found and not (more or node.domain or "expanded" in case.name) and plain:
            found[node.op_type].append(case)
    return found


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def run(case, path, mode="uncompiled"):
    """Shapes and axes are inputs in these tests, and become constants here, as they are in a network."""
    (model := onnx.ModelProto()).CopyFrom(case.model)
    [node], [(inputs, expected), *_] = model.graph.node, case.data_sets
    given = {port.name: np.asarray(_array(x)) for port, x in zip(model.graph.input, inputs, strict=True)}
    for name in known_inputs(node):
        if name in given:
            model.graph.initializer.append(numpy_helper.from_array(given.pop(name), name))
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
    onnx.save(model, path)
    cell = stepcell.import_onnx(path)

    if mode == "planned":
        accelerate(cell, 2)
        plan_ahead(cell, 2)

    def call(*tensors):
        return cell(*tensors)

    def by_plan(*tensors):
        with by_plans(cell):
            return cell(*tensors)

    tensors = [ms.Tensor(x.astype(narrowed(x.dtype))) for x in given.values()]
    outputs = flatten(({"uncompiled": call, "planned": by_plan, "compiled": ms.jit(call)}[mode])(*tensors))
    assert len(outputs) == len(expected)
    for ours, theirs in zip(outputs, map(_array, expected), strict=True):
        ours = ours.asnumpy()
        assert (ours.shape, ours.dtype) == (theirs.shape, narrowed(theirs.dtype))
        np.testing.assert_allclose(ours, theirs, case.rtol, max(case.atol, 1e-6))
