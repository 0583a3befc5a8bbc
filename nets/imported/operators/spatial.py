"""Convolutions that are no stock cell, pooling, resizing and sampling. Most act on one axis after another."""

from collections.abc import Callable
from typing import Any, Literal

import attrs
import numpy as np
from mindspore import ops

from stepcell.nets.imported.operators.products import along
from stepcell.nets.imported.operators.reducing import largest
from stepcell.nets.imported.operators.shaping import padded
from stepcell.nets.imported.values import Known, Operand, Shape, call, ints, require, reshape, take


@attrs.frozen
class Window:
    """The attributes that convolutions and poolings share. Arrays have an entry for each spatial axis."""

    size: Any
    strides: Any
    dilations: Any
    pads: Any
    """(axes, 2)."""
    auto_pad: str

    @classmethod
    def of(
        cls, kernel_shape: Any, strides: Any = 1, dilations: Any = 1, pads: Any = 0, auto_pad: str = "NOTSET"
    ) -> "Window":
        size, strides, dilations = np.broadcast_arrays(kernel_shape, strides, dilations)
        return cls(size, strides, dilations, np.broadcast_to(pads, 2 * len(size)).reshape(2, -1).T, auto_pad)

    @property
    def extent(self) -> Any:
        return (self.size - 1) * self.dilations + 1

    def padding(self, large: Shape, small: Shape) -> Any:
        """Between these two tensors."""
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        return self.halves((self.covered(small) - large[2:]).clip(0))

    def covered(self, small: Shape) -> Any:
        return (np.array(small[2:]) - 1) * self.strides + self.extent

    def halves(self, totals: Any) -> Any:
        halves = np.stack([totals // 2, totals - totals // 2], 1)
        return halves if self.auto_pad == "SAME_UPPER" else halves[:, ::-1]

    def taps(self, large: Shape, small: Shape, axis: int) -> Any:
        """(outputs, size): the inputs under each place of the window."""
        starts = np.arange(small[2 + axis]) * self.strides[axis] - self.padding(large, small)[axis, 0]
        return starts[:, None] + np.arange(self.size[axis]) * self.dilations[axis]


def _as_images(x: Operand) -> Operand:
    return reshape(x, (*x.shape[:2], 1, x.shape[2])) if x.ndim == 3 else x


def _at_least_two(numbers: Any, filling: Any = 1) -> Shape:
    return ints([filling, *numbers] if len(numbers) == 1 else numbers)


def _biased(y: Operand, bias: Operand, rank: int) -> Operand:
    return y if bias is None else y + reshape(bias, (-1, *[1] * (rank - 2)))


def _convolve(
    x: Operand, weight: Operand, bias: Operand = None, *, out: Shape, group: int = 1, **named: Any
) -> Any:
    require(x.ndim < 5 or (x.ndim == 5 and group == 1), "a grouped convolution in 3D, or any in more,")
    window = Window.of(**named | {"kernel_shape": weight.shape[2:]})
    size, stride, dilation = map(_at_least_two, (window.size, window.strides, window.dilations))
    pads = _at_least_two(window.padding(x.shape, out), (0, 0))
    kind = ops.Conv3D if x.ndim == 5 else ops.Conv2D
    operator = kind(out[1], size, pad_mode="pad", pad=pads, stride=stride, dilation=dilation, group=group)
    y = call(operator, _as_images(x), _as_images(weight))
    return _biased(reshape(y, out) if x.ndim == 3 else y, bias, x.ndim)


def _deconvolve(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    out: Shape,
    group: int = 1,
    output_padding: Any = 0,
    output_shape: Any = None,
    **named: Any,
) -> Operand:
    require(x.ndim < 5, "a transposed convolution in 3D")
    window = Window.of(**named | {"kernel_shape": weight.shape[2:]})
    full, before = window.covered(x.shape), window.pads[:, 0]
    if output_shape or window.auto_pad.startswith("SAME"):
        before = window.halves((full + output_padding - out[2:]).clip(0))[:, 0]
    size, stride, dilation = map(_at_least_two, (window.size, window.strides, window.dilations))
    operator = ops.Conv2DTranspose(x.shape[1], size, "pad", 0, stride=stride, dilation=dilation, group=group)
    y = call(operator, _as_images(x), _as_images(weight), (*out[:2], *_at_least_two(full)))
    pairs = [(0, 0), (0, 0), *zip(-before, out[2:] - full + before, strict=True)]
    return _biased(padded(reshape(y, (*out[:2], *full)), pairs), bias, x.ndim)


def _max_pool(x: Operand, *, out: Shape, ceil_mode: int = 0, **named: Any) -> Operand:
    window, y = Window.of(**named), x
    for axis, length in enumerate(x.shape[2:]):
        taps = window.taps(x.shape, out, axis)
        inside = (taps >= 0) & (taps < length)
        taps = np.where(
            inside, taps, np.where(inside, taps, 0).max(1, keepdims=True)
        )  # Repeats change no maximum.
        y = largest(take(y, taps, 2 + axis), (3 + axis,), False)
    return y


def _average_pool(
    x: Operand, *, out: Shape, ceil_mode: int = 0, count_include_pad: int = 0, **named: Any
) -> Any:
    window = Window.of(**named)
    pads = window.padding(x.shape, out)
    if x.ndim == 4 and not (ceil_mode or pads.any()) and (window.dilations == 1).all():
        return call(ops.AvgPool(ints(window.size), ints(window.strides)), x)
    y, shape = x, x.shape
    for axis, length in enumerate(x.shape[2:]):
        taps = window.taps(x.shape, out, axis)
        matrix = (taps[..., None] == np.arange(length)).sum(1)
        counts = (taps < length + pads[axis, 1]).sum(1) if count_include_pad else matrix.sum(1)
        y = along(y, shape, 2 + axis, matrix / counts[:, None].clip(1))
        shape = y.shape
    return y


Placing = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def _sources(old: int, new: int, scale: float, mode: str) -> Any:
    """Where each output pixel lies among the input's, in float32 as onnxruntime has it."""
    places, scale = np.arange(new, dtype=np.float32), np.float32(scale)  # type: ignore[assignment]
    centres = (places + 0.5) / scale - 0.5
    found = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centres * (new > 1),
        "align_corners": places * (old - 1) / max(new - 1, 1),
        "asymmetric": places / scale,
    }
    return found[mode]


def _interpolation(sources: Any, old: int, cubic: float | None, shrink: float, only_inside: int) -> Any:
    """(new, old): each input pixel's share in each output. `shrink` below 1 widens the filter against aliasing."""
    radius = int(np.ceil((1 if cubic is None else 2) / shrink))
    taps = np.floor(sources).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    gaps = np.abs(taps - sources[:, None]) * shrink
    if cubic is None:
        shares = (1 - gaps).clip(0)
    else:
        near, far = np.polyval([cubic + 2, -cubic - 3, 0, 1], gaps), cubic * np.polyval([1, -5, 8, -4], gaps)
        shares = np.where(gaps < 1, near, far * (gaps < 2))
    shares = shares * ((taps >= 0) & (taps < old)) if only_inside else shares
    matrix = np.zeros((len(sources), old))
    np.add.at(matrix, (np.arange(len(sources))[:, None], taps.clip(0, old - 1)), shares)
    return matrix / matrix.sum(1, keepdims=True)


_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _resize(
    x: Operand,
    region: Operand = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    out: Shape,
    mode: str = "nearest",
    coordinate_transformation_mode: Placing = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Operand:
    placing, factors = coordinate_transformation_mode, np.divide(out, x.shape)
    axes = np.s_[:] if axes is None else axes
    if scales is not None and scales.size:
        factors[axes] = scales
    elif keep_aspect_ratio_policy != "stretch":
        factors[axes] = (min if keep_aspect_ratio_policy == "not_larger" else max)(
            sizes / np.array(x.shape)[axes]
        )
    is_plain = (
        x.ndim == 4 and out[:2] == x.shape[:2] and min(out[2:]) > 1 and np.allclose(factors * x.shape, out)
    )
    if (
        is_plain
        and mode == "linear"
        and not antialias
        and placing in ("half_pixel", "pytorch_half_pixel", "align_corners")
    ):
        corners = placing == "align_corners"
        return call(ops.ResizeBilinearV2(corners, not corners), x, out[2:])
    y, shape = x, x.shape
    for axis in np.flatnonzero(factors != 1).tolist():
        sources = _sources(old := shape[axis], out[axis], factors[axis], placing)
        if mode == "nearest":
            y = take(y, _ROUNDINGS[nearest_mode](sources).clip(0, old - 1), axis)
        else:
            cubic, shrink = (
                cubic_coeff_a if mode == "cubic" else None,
                min(factors[axis], 1) if antialias else 1,
            )
            y = along(y, shape, axis, _interpolation(sources, old, cubic, shrink, exclude_outside))
        shape = (*shape[:axis], out[axis], *shape[axis + 1 :])
    return y


def _grid_sample(
    x: Operand,
    grid: Operand,
    *,
    mode: Literal["linear", "bilinear", "nearest"] = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Operand:
    require(x.ndim == 4, "sampling in 3D")
    if mode == "nearest":  # The sampler would round a half away from 0, and ONNX rounds it to the even side.
        sides = np.array(x.shape[:1:-1], np.float32)
        half, middle = np.maximum(sides - align_corners, 1) / 2, (sides - 1) / 2
        grid = (call(ops.Round(), grid * half + middle) - middle) / half
    sampler = ops.GridSampler2D(
        "nearest" if mode == "nearest" else "bilinear", padding_mode, bool(align_corners)
    )
    return call(sampler, x, grid)


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "Conv": _convolve,
    "ConvTranspose": _deconvolve,
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
    "Resize": _resize,
}
