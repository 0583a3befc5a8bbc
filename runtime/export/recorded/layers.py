"""MindSpore's convolutions, norms, pooling and resizing, in ONNX's. `arithmetic` says what a writer takes."""

from typing import Any

import numpy as np

from stepcell.runtime.export.recorded.arithmetic import Writer
from stepcell.runtime.export.recorded.graph import Value, cast, integers, op
from stepcell.runtime.export.recorded.shaping import arange, squeeze
from stepcell.runtime.export.recorded.sizes import shape_of

_SAME = 1  # `pad_mode`, where an operator takes it as a number
_CHANNELS_LAST = 1  # likewise the `data_format` NHWC


def _last(numbers: Any, count: int = 2) -> list[int]:
    """The last `count` of a sequence, or one number that many times."""
    return (
        [int(n) for n in np.broadcast_to(numbers, count)]
        if np.ndim(numbers) == 0
        else [*map(int, numbers[-count:])]
    )


def _onnx_pads(pad: Any, axes: int = 2) -> list[int]:
    """From MindSpore's top, bottom, left, right to ONNX's top, left, bottom, right; and likewise in 3D."""
    pairs = _last(pad, 2 * axes)
    return pairs[::2] + pairs[1::2]


def _same_pads(totals: Any) -> list[int]:
    """Each axis's total padding, split as "same" splits it: the larger half at the end."""
    return [int(total // 2) for total in totals] + [int(total - total // 2) for total in totals]


def _dilated_size(weight: Any, dilation: list[int]) -> Any:
    """How many pixels a filter spans along each axis."""
    return (np.array(weight.shape[2:]) - 1) * dilation + 1


def _convolve(
    x: Any, weight: Any, *, pad_mode: str, pad: Any, stride: Any, dilation: Any, group: int
) -> Value:
    axes = weight.ndim - 2
    stride, dilation = _last(stride, axes), _last(dilation, axes)
    padding: dict[str, Any] = {"pads": _onnx_pads(pad, axes)}
    if pad_mode.lower() == "same":  # onnxruntime has no automatic padding with dilation
        totals = _dilated_size(weight, dilation) - 1
        fixed = all(step == 1 or total == 0 for step, total in zip(stride, totals, strict=True))
        padding = {"pads": _same_pads(totals)} if fixed else {"auto_pad": "SAME_UPPER"}
    settings = {"kernel_shape": weight.shape[2:], "strides": stride, "dilations": dilation}
    return op("Conv", x, weight, group=group, **settings, **padding)


def _deconvolve(
    x: Any, weight: Any, *_: Any, pad_mode: str, pad: Any, stride: Any, dilation: Any, group: int, shape: Any
) -> Value:
    axes = weight.ndim - 2
    stride, dilation = _last(stride, axes), _last(dilation, axes)
    size = _dilated_size(weight, dilation)
    pads = _same_pads((size - stride).clip(0)) if pad_mode.lower() == "same" else _onnx_pads(pad, axes)
    extra = shape[2:] - ((np.array(x.shape[2:]) - 1) * stride + size - pads[:axes] - pads[axes:])
    settings = {"kernel_shape": weight.shape[2:], "strides": stride, "dilations": dilation}
    return op("ConvTranspose", x, weight, group=group, pads=pads, output_padding=extra.tolist(), **settings)


def _per_channel(x: Any, values: Any) -> Any:
    shape = [-1] + [1] * (x.ndim - 2)
    return op("Reshape", values, shape) if isinstance(values, Value) else values.reshape(shape)


def _add_bias(x: Any, bias: Any, layout: int) -> Any:
    if isinstance(x, Value) and x.node.kind in ("Conv", "ConvTranspose") and len(x.node.inputs) == 2:
        return op(x.node.kind, *x.node.inputs, bias, **x.node.attributes)
    return NotImplemented if layout == _CHANNELS_LAST else op("Add", x, _per_channel(x, bias))


def _batch_norm(
    x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, training: bool, eps: float, *_: Any
) -> Any:
    return (
        NotImplemented if training else op("BatchNormalization", x, gamma, beta, mean, variance, epsilon=eps)
    )


def _layer_norm(x: Any, gamma: Any, beta: Any, axis: int, _: int, eps: float) -> Value:
    return op("LayerNormalization", x, gamma, beta, axis=axis, epsilon=eps)


def _group_norm(x: Any, groups: int, gamma: Any, beta: Any, eps: float, *, dtype: Any) -> Value:
    """Through InstanceNormalization, since ONNX's GroupNormalization changes its meaning between opsets."""
    grouped = op("Reshape", x, [0, int(groups), -1])
    unit = op("InstanceNormalization", grouped, np.ones(groups, dtype), np.zeros(groups, dtype), epsilon=eps)
    scaled = op("Mul", op("Reshape", unit, op("Shape", x)), _per_channel(x, gamma))
    return op("Add", scaled, _per_channel(x, beta))


def _l2_normalize(x: Any, *, axis: Any, epsilon: float, dtype: Any) -> Value:
    return op("Div", x, op("Sqrt", op("Max", op("ReduceSumSquare", x, integers(axis)), cast(epsilon, dtype))))


def _pool(kind: str, x: Any, size: Any, strides: Any, **settings: Any) -> Any:
    """Pooling in 2D. MindSpore's padded pooling goes through its 3D operators, with a depth of 1."""
    if x.ndim == 5 and x.shape[2] != 1:
        return NotImplemented
    flat = squeeze(x, [2]) if x.ndim == 5 else x
    pooled = op(kind, flat, kernel_shape=_last(size), strides=_last(strides), **settings)
    return op("Unsqueeze", pooled, [2]) if x.ndim == 5 else pooled


def _max_pool(x: Any, *, kernel_size: Any, strides: Any, pad_mode: str) -> Any:
    return _pool("MaxPool", x, kernel_size, strides, auto_pad="SAME_UPPER" if pad_mode == "SAME" else "VALID")


def _padded_max_pool(x: Any, size: Any, strides: Any, pads: Any, dilation: Any, ceil_mode: bool) -> Any:
    settings = {"pads": _last(pads) * 2, "dilations": _last(dilation), "ceil_mode": int(ceil_mode)}
    return _pool("MaxPool", x, size, strides, **settings)


def _padded_average_pool(
    x: Any, *, kernel_size: Any, strides: Any, pad: Any, ceil_mode: bool, count_include_pad: bool
) -> Any:
    settings = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return _pool("AveragePool", x, kernel_size, strides, pads=_onnx_pads(pad), **settings)


def _adaptive_average(x: Value, *, output_size: Any, dtype: Any) -> Value:
    """Adaptive pooling: along each axis, a product with the matrix of each element's share in each output."""
    if tuple(output_size) == (1, 1):
        return op("ReduceMean", x, [x.ndim - 2, x.ndim - 1])
    swap = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    for length, size in zip(shape_of(x)[:-3:-1], output_size[::-1], strict=True):
        size = length if size is None or size < 0 else size
        source = op("Mul", op("Unsqueeze", arange(length), [1]), cast(size, np.int64))
        gap = op("Sub", source, op("Mul", arange(size), cast(length, np.int64)))
        taps = cast(
            op("And", op("Greater", gap, cast(-size, np.int64)), op("Less", gap, cast(length, np.int64))),
            dtype,
        )
        x = op("Transpose", op("MatMul", x, op("Div", taps, op("ReduceSum", taps, [0]))), perm=swap)
    return x


def _resize(x: Any, size: Any, corners: bool, centres: bool, **settings: Any) -> Value:
    target = op("Concat", op("Shape", x, end=2), integers(size), axis=0)
    transform = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    return op("Resize", x, None, None, target, coordinate_transformation_mode=transform, **settings)


def _nearest(x: Value, size: Any, corners: bool, centres: bool, *, shape: Any) -> Any:
    if corners or centres:
        return _resize(x, size, corners, centres, mode="nearest", nearest_mode="round_prefer_ceil")
    if not any(new % old for new, old in zip(shape[2:], x.shape[2:], strict=True)):
        return _resize(x, size, corners, centres, mode="nearest", nearest_mode="floor")
    # At other ratios, rounding decides between two pixels. These are MindSpore's own steps.
    for axis, length in enumerate(shape_of(x)[2:]):
        new = op("Gather", integers(size), axis)
        step = op("Div", cast(length, np.float32), cast(new, np.float32))
        x = op("Gather", x, cast(op("Mul", cast(arange(new), np.float32), step), np.int64), axis=2 + axis)
    return x


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Value:
    names = {"mode": ("linear", "nearest")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return op("GridSample", x, grid, align_corners=int(corners), **names)


def _roi_align(
    x: Any,
    rois: Any,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sample_num: int,
    roi_end_mode: int,
    dtype: Any,
) -> Any:
    """`rois` (R, 5) hold an image's number and a box. End mode 1 adds a pixel, and lets a box be under one cell."""
    if sample_num < 1:
        return NotImplemented
    images, boxes = cast(op("Gather", rois, 0, axis=1), np.int64), op("Slice", rois, [1], [5], [1])
    if roi_end_mode:  # Only ONNX's half_pixel allows such boxes, and its shift by half a cell is undone here.
        boxes = op("Add", boxes, cast(np.array([0, 0, 1, 1]) + 0.5 / spatial_scale, dtype))
    settings = {
        "output_height": pooled_height,
        "output_width": pooled_width,
        "spatial_scale": spatial_scale,
        "sampling_ratio": sample_num,
        "coordinate_transformation_mode": "half_pixel" if roi_end_mode else "output_half_pixel",
    }
    return op("RoiAlign", x, boxes, images, **settings)


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(["Conv2D", "Conv3D"], _convolve),
    **dict.fromkeys(["Conv2DTranspose", "Conv3DTranspose"], _deconvolve),
    "BiasAdd": _add_bias,
    "PReLU": lambda x, slope: op("PRelu", x, _per_channel(x, slope)),
    "BatchNorm": _batch_norm,
    "LayerNorm": _layer_norm,
    "GroupNorm": _group_norm,
    "L2Normalize": _l2_normalize,
    "MaxPool": _max_pool,
    "MaxPool3DWithArgmax": lambda x, *, ksize, strides, pads, dilation, ceil_mode: _padded_max_pool(
        x, ksize, strides, pads, dilation, ceil_mode
    ),
    "MaxPoolWithArgmaxV2": lambda x, *, kernel_size, strides, pads, dilation, ceil_mode: _padded_max_pool(
        x, kernel_size, strides, pads, dilation, ceil_mode
    ),
    "AvgPool": lambda x, size, strides, padding, _: _pool(
        "AveragePool", x, size, strides, auto_pad="SAME_UPPER" if padding == _SAME else "VALID"
    ),
    "AvgPool3D": _padded_average_pool,
    "AdaptiveAvgPool2D": _adaptive_average,
    "AdaptiveMaxPool2D": lambda x, size: op("GlobalMaxPool", x) if tuple(size) == (1, 1) else NotImplemented,
    "ResizeBilinearV2": lambda *arguments: _resize(*arguments, mode="linear"),
    "ResizeNearestNeighbor": _nearest,
    "ResizeNearestNeighborV2": _nearest,
    "GridSampler2D": _grid_sample,
    "ROIAlign": _roi_align,
}
