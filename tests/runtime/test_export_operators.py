"""Each recorded operator, in onnxruntime against MindSpore, at shapes that the recording has not seen."""

import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from stepcell.runtime.export.onnx_export import run_onnx, tensor_names
from stepcell.runtime.export.outputs import run_network
from stepcell.runtime.export.recorded import graph
from stepcell.runtime.export.recorded.recorder import record
from stepcell.runtime.gather import take

TABLE = Parameter(np.random.default_rng(1).normal(size=(30, 4)).astype(np.float32), "table")
NORMAL = {"gamma_init": "normal", "beta_init": "normal"}


def image(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def cells(*layers):
    return lambda x: [layer(x) for layer in layers]


def last(x):
    return x.transpose(0, 2, 3, 1)


def in_place(x):
    out = x * 2
    out += x
    out *= x
    out[:, 1:3, ::2] = x[:, :2, ::2]
    canvas = ops.zeros((x.shape[0], 2, x.shape[3]))
    canvas[:, 1] = x[:, 0, 0]
    canvas[0, 0, 1] = 5.0
    return out, canvas


def sizes(x):
    n, c, h, w = x.shape
    spots = ops.arange(h * w, dtype=ms.float32).reshape(h, w) / (h * w)
    return (
        [x * h, x + w, h - x, x / (h * w) ** 0.5, x * (w / h), x > 1 / h, x.sum() / x.size, spots],
        [
            x[:, :, : h - h % 4, -(w // 3) :],
            x[..., : math.ceil(w / 3)],
            x[:, :, h // 2],
            x[:, :, : -(-h // 3)],
        ],
        [ops.ones((n, h)), ops.full((w,), 2.0), x.new_zeros((n, 2)), x.new_ones((h,)), ops.linspace(0, 1, w)],
        [TABLE[:h], TABLE.broadcast_to((n, 30, 4)), ops.tile(TABLE, (n, 1, 1)), TABLE * h, Tensor([h, w])],
        [x.view(n, c * h, w), x.reshape((n, -1)), ops.reshape(x, (n * c, h, w)), ops.scalar_to_tensor(h)],
    )


def padding(x):
    h, w = x.shape[2:]
    pairs = ((0, 0), (0, 0), (1, 2), (3, 0))
    return (
        [ops.pad(x, (1, -w % 8 // 2, 0, -h % 4), mode) for mode in ("constant", "reflect", "replicate")],
        [ops.pad(x, (1, 2), value=3.0), ops.pad(x, (1, 2, 0, 1), "circular"), nn.ZeroPad2d((1, 2, 0, 3))(x)],
        [nn.Pad(pairs, mode)(x) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
        [nn.ReflectionPad2d(2)(x), ops.Pad(((0, 0), (0, 0), (0, -h % 8), (0, -w % 8)))(x)],
    )


def resizing(x):
    h, w = x.shape[2:]
    grid = last(x[:, :2])  # normal numbers: a third lie outside the image
    return (
        [
            ops.interpolate(x, size, mode=mode)
            for size in [(2 * h, 3 * w), (14, 6)]
            for mode in ("nearest", "area")
        ],
        [ops.interpolate(x, (h + 3, 25), None, "bilinear", corners) for corners in (False, True)],
        [
            ops.interpolate(x, scale_factor=2.0, recompute_scale_factor=True),
            ops.ResizeNearestNeighbor((h, 5))(x),
        ],
        [ops.grid_sample(x, grid, "bilinear", *rest) for rest in [("zeros", False), ("border", True)]],
        [ops.pixel_shuffle(x, 2), ops.pixel_unshuffle(x[:, :, : h // 2 * 2, : w // 2 * 2], 2)],
    )


VOLUMES = (
    nn.Conv3d(1, 2, 3, 2, has_bias=True, bias_init="normal"),
    nn.Conv3d(1, 2, (2, 3, 4)),
    nn.Conv3d(1, 2, 3, (1, 2, 3), "pad", (1, 0, 2, 1, 0, 1)),
    nn.Conv3dTranspose(1, 2, 3, 2, has_bias=True, bias_init="normal"),
    nn.Conv3dTranspose(1, 2, (2, 3, 4), (1, 2, 3), "valid"),
    nn.Conv3dTranspose(1, 2, 3, 2, "pad", (1, 0, 2, 1, 0, 1)),
    nn.Conv3dTranspose(1, 2, 3, 2, "pad", 1, output_padding=1),
)


def volumes(x):
    return [layer(x[:, None]) for layer in VOLUMES]


def regions(x):
    """The second box is under one cell wide, and the third ends outside the image."""
    rois = Tensor([[0, 1, 2, 11, 9], [0, 3, 3, 3.5, 8], [0, 5, 4, 60, 40]], ms.float32)
    moved = rois + x[0, 0, 0, :5].abs() * Tensor([0, 0.1, 0.1, 0.2, 0.2], ms.float32)
    return [ops.ROIAlign(2, 3, 0.5, 2, end)(x, boxes) for end in (0, 1) for boxes in (rois, moved)]


def scattering(x):
    classes = x.argmax(1) - 1
    return (
        [
            ops.one_hot(classes, 3),
            ops.OneHot(1)(classes, 4, Tensor(2.0), Tensor(-1.0)),
            ops.DepthToSpace(2)(x),
        ],
        [ops.scatter_nd(Tensor([[1], [0], [1], [4]]), x[0], (5, *x.shape[2:]))],
    )


def moving(x):
    order = x[:, 0, 0].argsort()[:, :3]
    return (
        [
            x[0],
            x[..., None],
            x[:, -1, ::-1],
            x[:, [2, 0]],
            x[:, Tensor([[1], [3]])],
            x[None, :, 1:3, ..., 1::2],
        ],
        [x.flatten(), x.flatten(start_dim=2), nn.Flatten()(x), x.swapaxes(1, -1), x.permute(1, 0, 3, 2)],
        [x.unsqueeze(-1).squeeze(-1), x[:, :1].expand_as(x), ops.broadcast_to(x[:, :1], (-1, 3, -1, -1))],
        [
            *x.chunk(2, 1),
            *ops.split(x, [1, 3], 1),
            *x.unbind(1),
            ops.stack((x, x), -1),
            ops.concat((x, x), -2),
        ],
        [ops.flip(x, (2, 3)), x.narrow(1, 1, 2), ops.repeat_interleave(x, 2, 2), x.tile((2, 1)), x.copy()],
        [
            take(x[:, 0].swapaxes(1, 2), order),
            ops.gather_elements(x[:, 1, 0], 1, order),
            ops.stop_gradient(x),
        ],
        [
            ops.gather_nd(x, Tensor([[0, 1]])),
            ops.zeros_like(x),
            ops.ones_like(x),
            x.astype(ms.int32),
            Tensor(x),
        ],
    )


def elementwise(x):
    positive, mask, whole = x.abs() + 0.1, x > 0, (x * 5).astype(ms.int32)
    unary = (
        "neg floor ceil round exp sin cos tanh sinh cosh atan erf sigmoid sign square relu relu6 silu mish"
    )
    return (
        [
            getattr(ops, name)(x)
            for name in f"{unary} hardswish hardsigmoid gelu elu selu softplus softsign".split()
        ],
        [positive.sqrt(), positive.rsqrt(), positive.log(), 2 / positive, positive**x, 2**x, nn.GELU()(x)],
        [
            ops.acos(x.tanh() / 2),
            ops.asin(x.tanh() / 2),
            ops.tan(x.tanh()),
            ops.leaky_relu(x),
            ops.addn([x, x]),
            ops.atan2(x, x.flip((3,))),
            ops.atan2(whole.float(), whole.flip((3,)).float()),
        ],
        [
            x - 1,
            1 - x,
            x / 3,
            x % 0.7,
            x // 0.7,
            whole % 3,
            whole // 3,
            whole * 2,
            whole + x,
            whole / 2,
            x * mask,
        ],
        [x.clamp(0, 1), ops.clamp(x, max=0.5), ops.clip_by_value(x, -1, 0), ops.where(mask, x, -x)],
        [
            x.masked_fill(mask, 2.0),
            ~mask,
            mask & (x < 1),
            mask | (x <= -1),
            whole == 1,
            whole != 1,
            whole >= 0.5,
        ],
    )


def reductions(x):
    mask, tokens = x > 1, last(x).reshape(x.shape[0], -1, 4)
    return (
        [
            x.mean(),
            x.mean((2, 3), True),
            ops.mean(x, 1),
            x.sum(-1),
            mask.sum(1),
            x.prod(1),
            mask.any(1),
            mask.all(),
        ],
        [x.max(), *x.max(1), *ops.min(x, 1), ops.amax(x, (2, 3)), x.argmax(1), x.argmin(1), *ops.topk(x, 2)],
        [
            x.std((2, 3), 1, True),
            ops.std(x, (2, 3), 1),
            x.var(2),
            ops.norm(x, dim=1),
            ops.L2Normalize(1)(x / 200),
        ],
        [x.cumsum(2), ops.softmax(x, 1), ops.log_softmax(x, -1), *ops.sort(x, 2, True)],
        [x @ x.swapaxes(2, 3), ops.BatchMatMul(True)(x, x), ops.dense(tokens, TABLE, TABLE[:, 0])],
    )


ATTENTION, DENSE, NORM = (
    nn.MultiheadAttention(4, 2, batch_first=True),
    nn.Dense(4, 3),
    nn.LayerNorm((4,), **NORMAL),
)


def transformer(x):
    tokens = NORM(last(x)).reshape(x.shape[0], -1, 4)
    return DENSE(ATTENTION(tokens, tokens, tokens, key_padding_mask=tokens[..., 0] > 9)[0])


CASES = {
    "convolutions": cells(
        nn.Conv2d(4, 2, 3, 2, "pad", (2, 0, 1, 0), has_bias=True),
        nn.Conv2d(4, 2, (3, 4), 2),
        nn.Conv2d(4, 2, 1, 2),
        nn.Conv2d(4, 4, (2, 3), dilation=3, group=2),
        nn.Conv2d(4, 4, 3, pad_mode="valid", group=4),
        nn.Conv2dTranspose(4, 2, 3, 2, "pad", (1, 0, 1, 0), has_bias=True),
        nn.Conv2dTranspose(4, 2, 3, 2, "pad", 1, output_padding=1),
        nn.Conv2dTranspose(4, 2, (3, 1), 2),
        nn.Conv2dTranspose(4, 2, (3, 2), 3, "valid"),
    ),
    "norms": cells(
        nn.BatchNorm2d(4, 0.1, moving_mean_init="normal", **NORMAL),
        nn.GroupNorm(2, 4, **NORMAL),
        nn.PReLU(4, [0.1, 0.2, 0.3, 2.0]),
    ),
    "pooling": cells(
        nn.MaxPool2d(3, 2, "pad", 1),
        nn.MaxPool2d(3, 2, "pad", ceil_mode=True),
        nn.MaxPool2d((3, 2), 2, "same"),
        nn.MaxPool2d(1, 2),
        lambda x: ops.max_pool2d(x, 3, 2, 1),
        nn.AvgPool2d(2, 2),
        nn.AvgPool2d(3, 2, "same"),
        nn.AvgPool2d(3, 2, "pad", 1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveMaxPool2d(1),
    ),
    **{
        f.__name__: f
        for f in (in_place, sizes, padding, resizing, moving, elementwise, reductions, transformer)
    },
    **{f.__name__: f for f in (volumes, regions, scattering)},
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_agrees(case, symbolic):
    recording = record(CASES[case], [image(2, 4, 7, 9)[::-1].copy()], symbolic)
    names = tensor_names("output", len(recording.outputs))
    outputs = {name: (value, value.dtype, None) for name, value in zip(names, recording.outputs, strict=True)}
    model = graph.model({"input": (recording.inputs[0], np.float32, None)}, outputs).SerializeToString()
    for x in [image(3, 4, 12, 10), image(1, 4, 8, 21)] if symbolic else [image(2, 4, 7, 9)]:
        pairs = zip(run_network(CASES[case], [x]), run_onnx(model, [x]), strict=True)
        wrong = [
            position
            for position, (ours, theirs) in enumerate(pairs)
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype)
            or not np.allclose(ours, theirs, 1e-4, 1e-5)
        ]
        assert wrong == []
