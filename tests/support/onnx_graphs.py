"""Small ONNX files with seeded weights, laid out as exporters write them: one for each kind that a task takes."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """`g.Relu(x)` adds a node. Arrays and lists among its inputs become constants."""

    def __init__(self, seed=0):
        self.nodes, self.tensors, self.inputs, self.rng = [], [], [], np.random.default_rng(seed)

    def __getattr__(self, kind):
        def add(*inputs, name=None, **attributes):
            names = [x if isinstance(x, str) else self.tensor(f"c{len(self.tensors)}", x) for x in inputs]
            name = name or f"{kind.lower()}{len(self.nodes)}"
            self.nodes.append(helper.make_node(kind, names, [name], **attributes))
            return name

        return add

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def tensor(self, name, values):
        array = np.asarray(values)
        self.tensors.append(
            numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8"), name)
        )
        return name

    def weight(self, name, *shape, mean=0.0, gain=1.0):
        deviation = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        return self.tensor(name, self.rng.normal(mean, gain * deviation, shape))

    def conv(self, x, path, cin, cout, kernel=3, stride=1, gain=1.0, name=None):
        tensors = (
            self.weight(f"{path}.weight", cout, cin, kernel, kernel, gain=gain),
            self.weight(f"{path}.bias", cout),
        )
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return self.Conv(x, *tensors, name=name, **window)

    def norm(self, x, path, channels):
        leaves = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        return self.BatchNormalization(
            x, *(self.weight(f"{path}.{n}", channels, mean=m) for n, m in leaves.items())
        )

    def dense(self, x, path, cin, cout, name=None):
        product = self.MatMul(
            x, self.weight(f"onnx::MatMul_{len(self.nodes)}", cin, cout, gain=(cout / cin) ** 0.5)
        )
        return self.Add(self.weight(f"{path}.bias", cout), product, name=name)

    def model(self, *outputs, opset=17, **metadata):
        graph = helper.make_graph(self.nodes, "g", self.inputs, map(_port, outputs), self.tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return model

    def save(self, path, *outputs, **more):
        onnx.save(self.model(*outputs, **more), path)
        return str(path)


def _port(name):
    return onnx.ValueInfoProto(name=name)


def in_onnxruntime(path, *inputs):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def _stages(g, x, count):
    """Strides 2, 4 and so on, of 8 channels. Each but the first ends in a residual block."""
    x = g.Relu(g.norm(g.conv(x, "stem", 3, 8, stride=2), "stem_norm", 8))
    for n in range(1, count):
        x = g.Relu(g.conv(x, f"layer{n}.down", 8, 8, stride=2, gain=1.4))
        x = g.Relu(g.Add(x, g.norm(g.conv(x, f"layer{n}.conv", 8, 8), f"layer{n}.norm", 8)), name=f"stage{n}")
    return x


def classifier(path, side=64, classes=10, shape=None, **metadata):
    g = Builder()
    x = g.Flatten(g.GlobalAveragePool(_stages(g, g.input("image", shape or (1, 3, side, side)), 5)))
    tensors = g.weight("fc.weight", classes, 8), g.weight("fc.bias", classes)
    return g.save(path, g.Gemm(x, *tensors, transB=1, name="logits"), **metadata)


def embedder(path, own_normalisation=False):
    g = Builder()
    x = g.input("data", ("None", 3, 112, 112))
    x = _stages(g, g.Mul(g.Sub(x, 127.5), 1 / 128) if own_normalisation else x, 4)
    return g.save(path, g.norm(g.dense(g.Flatten(x), "fc", 8 * 49, 16), "features", 16))


def restorer(path, scale=2, side=None, channels_last=False, **metadata):
    """A U-Net of one level, so it takes even sides. With a `side`, a Reshape fixes that."""
    g, sides = Builder(), (side or "height", side or "width")
    x = g.input("input", (1, *sides, 3) if channels_last else (1, 3, *sides))
    x = g.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x
    fine = g.LeakyRelu(g.conv(x, "first", 3, 8), alpha=0.1)
    coarse = g.Relu(g.conv(g.Reshape(fine, [1, 8, side, side]) if side else fine, "down", 8, 8, stride=2))
    y = g.conv(g.Add(fine, g.Resize(coarse, "", [1.0, 1.0, 2.0, 2.0])), "last", 8, 3 * scale**2, gain=0.05)
    y = g.Add(
        g.DepthToSpace(y, blocksize=scale, mode="CRD"),
        g.Resize(x, "", [1.0, 1.0, float(scale), float(scale)]),
    )
    return g.save(path, g.Transpose(y, perm=[0, 2, 3, 1]) if channels_last else y, **metadata)


def heat_maps(path, joints=17, size=(64, 48), squashed=False):
    g = Builder()
    maps = g.conv(_stages(g, g.input("data", (1, 3, *size)), 2), "final_layer", 8, joints, 1, gain=0.3)
    return g.save(path, g.Sigmoid(maps) if squashed else maps)


def detector(path, logits=80, masked=False, deployed=False):
    """Sixteen queries, one for each square of a picture of 64 pixels."""
    g = Builder()
    x = _stages(g, g.input("images", (1, 3, 64, 64)), 4)
    if masked:
        mask = g.Cast(g.input("pixel_mask", (1, 4, 4), TensorProto.INT64), to=TensorProto.FLOAT)
        x = g.Mul(x, g.Unsqueeze(mask, [1]))
    x = g.Add(g.Transpose(g.Reshape(x, [1, 8, 16]), perm=[0, 2, 1]), g.weight("query_embed", 16, 8))
    x = g.LayerNormalization(x, g.weight("norm.weight", 8, mean=1), g.weight("norm.bias", 8))
    boxes, scores = (
        g.Sigmoid(g.dense(x, "box", 8, 4), name="pred_boxes"),
        g.dense(x, "class", 8, logits, "logits"),
    )
    if not deployed:
        return g.save(path, scores, boxes)
    centres, sides = g.Slice(boxes, [0], [2], [2]), g.Mul(g.Slice(boxes, [2], [4], [2]), 0.5)
    sizes = g.Cast(
        g.Tile(g.input("orig_target_sizes", (1, 2), TensorProto.INT64), [1, 2]), to=TensorProto.FLOAT
    )
    corners = g.Mul(g.Concat(g.Sub(centres, sides), g.Add(centres, sides), axis=2), g.Unsqueeze(sizes, [1]))
    g.TopK(g.Flatten(g.Sigmoid(scores)), [16], name="scores")
    g.nodes[-1].output.append("best")
    rows = g.Tile(g.Unsqueeze(g.Div("best", logits), [2]), [1, 1, 4])
    return g.save(
        path, g.Mod("best", logits, name="labels"), g.GatherElements(corners, rows, axis=1), "scores"
    )


BY_ROW = {
    "onnx_restorer": restorer,
    "onnx_heatmaps": heat_maps,
    "onnx_embedder": embedder,
    "onnx_detector": detector,
    "onnx_backbone": classifier,
}
