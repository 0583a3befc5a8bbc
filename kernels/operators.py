"""The C++ kernels as differentiable MindSpore operators.

All tensors are float32, and a kernel's settings travel as one more. Each gradient is an operator of its own,
so that a compiled graph drops those that nobody needs.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import ops

from stepcell.kernels.build import build_library

Shape = Sequence[int]
Pair = tuple[int, int]
Function = Callable[..., Any]

NO_SECOND_DERIVATIVES = "The fast kernels have no second derivatives: turn them off."


@dataclass(frozen=True)
class Window:
    """How a convolution or a pooling slides. `padding` is (top, bottom, left, right), or None for "same"."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[int, int, int, int] | None
    depthwise: bool = False

    @property
    def corner(self) -> Pair:
        """The top and left padding as the kernels take it."""
        return (-1, -1) if self.padding is None else (self.padding[0], self.padding[2])

    def output_size(self, shape: Shape, transposed: bool = False) -> list[int]:
        """Height and width for an input of `shape`."""
        return [self._length(shape, axis, transposed) for axis in (0, 1)]

    def _length(self, shape: Shape, axis: int, transposed: bool) -> int:
        length, stride = shape[2 + axis], self.stride[axis]
        if self.padding is None:
            return length * stride if transposed else -(-length // stride)
        reach = (self.size[axis] - 1) * self.dilation[axis] + 1 - sum(self.padding[2 * axis : 2 * axis + 2])
        result = (length - 1) * stride + reach if transposed else (length - reach) // stride + 1
        if result < 1:
            raise ValueError(f"An input of shape {tuple(shape)} is too small for {self}.")
        return result


class Operator(ops.Custom):
    """A kernel's operator."""

    def get_bprop(self) -> Function:
        if self.bprop is None:
            raise ValueError(NO_SECOND_DERIVATIVES)
        return self.bprop


class Operators:
    """The operators of one compiled library."""

    def __init__(self, library: Path) -> None:
        self._library = library
        self.set_threads = ctypes.CDLL(str(library)).set_threads
        self.convolve, self.max_pool = functools.cache(self._convolve), functools.cache(self._max_pool)
        self.convolve_norm = functools.cache(self._convolve_norm)
        self.activate = self._activate()
        self.batch_norm = self._batch_norm()
        self.frozen_norm = self._frozen_norm()

    def _convolve(self, window: Window, transposed: bool) -> Operator:
        """(x, weight, bias, settings) -> y"""
        name = "Deconvolve" if transposed else "Convolve"
        input_grad, weight_grad = self._like(f"{name}Grad", 2), self._like("WeightGrad", 1)
        bias_grad = self._like("BiasGrad", 1)

        def shape(x: Shape, weight: Shape, *_: Shape) -> Shape:
            channels = weight[1 if transposed and not window.depthwise else 0]
            return [x[0], channels, *window.output_size(x, transposed)]

        def bprop(x: Any, weight: Any, bias: Any, settings: Any, y: Any, dy: Any) -> Any:
            dw = weight_grad(dy, weight, x, settings) if transposed else weight_grad(x, weight, dy, settings)
            return input_grad(dy, weight, x, settings), dw, bias_grad(dy, bias), settings

        return self._slide(name, window, shape, bprop)

    def _convolve_norm(self, window: Window) -> Operator:
        """(the inputs of `convolve`, those of `frozen_norm` after x) -> y. Its gradient convolves again."""
        convolve, zeros = self.convolve(window, False), ops.ZerosLike()
        input_grad, weight_grad = self._like("ConvolveGrad", 2), self._like("WeightGrad", 1)
        bias_grad, norm_grad = self._like("BiasGrad", 1), self._like("FrozenNormGrad", 0, 1, 2, 3)

        def shape(x: Shape, weight: Shape, bias: Shape, settings: Shape, *norm: Shape) -> Shape:
            return _normalized_shape([x[0], weight[0], *window.output_size(x)], *norm)

        def bprop(
            x: Any, w: Any, b: Any, how: Any, gamma: Any, beta: Any, slope: Any, m: Any, v: Any, s: Any, y: Any, dy: Any
        ) -> Any:  # fmt: skip
            dz, dgamma, dbeta, dslope = norm_grad(convolve(x, w, b, how), gamma, beta, slope, m, v, s, dy)
            dx, dw, db = input_grad(dz, w, x, how), weight_grad(x, w, dz, how), bias_grad(dz, b)
            return dx, dw, db, how, dgamma, dbeta, dslope, zeros(m), zeros(v), s

        return self._slide("ConvolveNorm", window, shape, bprop)

    def _max_pool(self, window: Window) -> Operator:
        """(x, settings) -> y"""
        grad = self._like("MaxPoolGrad", 0)

        def bprop(x: Any, settings: Any, y: Any, dy: Any) -> Any:
            return grad(x, settings, dy), settings

        return self._slide("MaxPool", window, lambda x, _: [*x[:2], *window.output_size(x)], bprop)

    def _activate(self) -> Operator:
        """(x, slope) -> y"""
        grad = self._like("ActivateGrad", 0, 1)

        def bprop(x: Any, slope: Any, y: Any, dy: Any) -> Any:
            return grad(x, slope, dy)

        return self._custom("Activate", _activated_shape, bprop)

    def _batch_norm(self) -> Operator:
        """(x, gamma, beta, slope, mean, variance, settings) -> y, their new values, the batch's own"""
        grad = self._like("BatchNormGrad", 0, 1, 2, 3)

        def bprop(x: Any, gamma: Any, beta: Any, slope: Any, m: Any, v: Any, s: Any, out: Any, d: Any) -> Any:
            dx, dgamma, dbeta, dslope = grad(x, gamma, beta, slope, out[3], out[4], s, d[0])
            return dx, dgamma, dbeta, dslope, d[1], d[2], s

        def shapes(x: Shape, gamma: Shape, *rest: Shape) -> tuple[Shape, ...]:
            return _normalized_shape(x, gamma, *rest), gamma, gamma, gamma, gamma

        return self._custom("BatchNorm", shapes, bprop, outputs=5)

    def _frozen_norm(self) -> Operator:
        """(x, gamma, beta, slope, mean, variance, settings) -> y"""
        grad, zeros = self._like("FrozenNormGrad", 0, 1, 2, 3), ops.ZerosLike()

        def bprop(x: Any, gamma: Any, beta: Any, slope: Any, m: Any, v: Any, s: Any, y: Any, dy: Any) -> Any:
            dx, dgamma, dbeta, dslope = grad(x, gamma, beta, slope, m, v, s, dy)
            return dx, dgamma, dbeta, dslope, zeros(m), zeros(v), s

        return self._custom("FrozenNorm", _normalized_shape, bprop)

    def _like(self, name: str, *inputs: int) -> Operator:
        """A gradient, whose outputs have the shapes of the inputs at these positions."""

        def shape(*shapes: Shape) -> Any:
            return shapes[inputs[0]] if len(inputs) == 1 else tuple(shapes[i] for i in inputs)

        return self._custom(name, shape, None, len(inputs))

    def _slide(self, name: str, window: Window, shape: Function, bprop: Function) -> Operator:
        # MindSpore caches output shapes by attributes, and would take one window's for another's.
        return self._custom(name, shape, bprop).add_prim_attr("window", str(window))

    def _custom(self, name: str, shape: Function, bprop: Function | None, outputs: int = 1) -> Operator:
        types = ms.float32 if outputs == 1 else (ms.float32,) * outputs
        return Operator(f"{self._library}:{name}", shape, types, "aot", bprop)


@functools.cache
def loaded() -> Operators:
    """This process's operators, built on first use. Raises `BuildError` or `OSError`."""
    return Operators(build_library())


def _activated_shape(x: Shape, slope: Shape) -> Shape:
    if slope[0] != 1 and tuple(x[1:2]) != (slope[0],):
        raise ValueError(f"A PReLU of {slope[0]} channels got a tensor of shape {tuple(x)}.")
    return x


def _normalized_shape(x: Shape, gamma: Shape, beta: Shape, slope: Shape, *_: Shape) -> Shape:
    return _activated_shape(x, slope)
