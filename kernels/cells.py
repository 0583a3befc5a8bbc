"""What the stock cells run on the fast path: for each kind, a `construct` and the plan that it follows.

A cell keeps its class, children and attributes, and gains these two. The plan is read afresh at each call or
compilation, from the same places as the stock `construct` reads, so both follow the same later changes.
Whatever no kernel covers goes to the stock `construct`, which runs it or says what is wrong with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.kernels.operators import Pair, Window, loaded
from stepcell.runtime.internals import is_wrapped

ATTRIBUTE = "_stepcell_fast_path"
_assign = ops.Assign()


class _Computed:
    """A property that the compiler leaves to Python. It would compile the body of a real one."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


@ms.jit_class
class FastPath:
    """One cell's way to the kernels. `plan` is what its `construct` needs, or () where it must stay stock."""

    def __init__(self, cell: nn.Cell) -> None:
        self.cell = cell
        self.pairs: list[tuple[nn.Cell, nn.Cell]] = []  # (neighbour, both as one): a call builds no cell

    @_Computed
    def stock(self) -> Any:
        return type(self.cell).construct.__get__(self.cell)

    @_Computed
    def plan(self) -> tuple[Any, ...]:
        return kind_of(self.cell).plan(self.cell)


@ops.constexpr(check=False)
def _is_static(shape: Any) -> bool:
    return shape is not None and None not in shape  # the compiler gives None for what it does not know


def _fits(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.dtype == ms.float32 and _is_static(x.shape)


def _is_image(x: Tensor, channels: int) -> bool:
    return _fits(x) and x.ndim == 4 and x.shape[1] == channels


def _is_float32(cell: nn.Cell, *weights: Tensor) -> bool:
    cast = vars(cell).get("fp16") or vars(cell).get("bf16")  # set by Cell.to_float
    return not cast and all(weight.dtype == ms.float32 for weight in weights)


@functools.lru_cache(maxsize=1024)
def _floats(*values: float) -> Tensor:
    return Tensor(values, ms.float32)


@functools.cache
def _filled(count: int, value: float) -> Tensor:
    return Tensor([value] * count, ms.float32)


def _pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[-2], value[-1])


def _is_same(operator: Any) -> bool:
    return operator.pad_mode.lower() == "same"


def _window(stock: Any, weight: Tensor) -> Window:
    padding = (stock.padding,) * 4 if isinstance(stock.padding, int) else tuple(stock.padding)
    sizes = _pair(stock.kernel_size), _pair(stock.stride), _pair(stock.dilation)
    depthwise = 1 < stock.group == weight.shape[0] and weight.shape[1] == 1
    return Window(*sizes, None if _is_same(stock) else padding, depthwise)


class Convolution:
    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The kernel, its settings, the bias of a cell without one, and the number of input channels."""
        transposed = type(cell) is nn.Conv2dTranspose
        stock = cell.conv2d_transpose if transposed else cell.conv2d
        if type(stock) is not (ops.Conv2DTranspose if transposed else ops.Conv2D):
            return ()
        first, second, *size = cell.weight.shape
        window = _window(stock, cell.weight)
        depthwise = window.depthwise
        cin, cout = (first, first) if depthwise else (first, second) if transposed else (second, first)
        bias = cell.bias if cell.has_bias else _filled(cout, 0)
        covered = (
            (depthwise or stock.group == 1)
            and (first, tuple(size), bias.shape) == (stock.out_channel, window.size, (cout,))
            and _is_float32(cell, cell.weight, bias)
            and not (transposed and _has_own_output_size(cell, window, cout))
        )
        if not covered:
            return ()
        settings = _floats(*window.stride, *window.dilation, *window.corner)
        return loaded().convolve(window, transposed), settings, _filled(cout, 0), cin

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _is_image(x, plan[3]):
            return self._stepcell_fast_path.stock(x)
        return plan[0](x, self.weight, self.bias if self.has_bias else plan[2], plan[1])


def _has_own_output_size(cell: nn.Conv2dTranspose, window: Window, channels: int) -> bool:
    """The stock cell works out its output's shape from its own attributes, and not from its operator's."""
    padding = cell.padding_top, cell.padding_bottom, cell.padding_left, cell.padding_right
    own = Window(
        cell.kernel_size, cell.stride, cell.dilation, None if cell.is_same else padding, window.depthwise
    )
    return own != window or cell.out_channels != channels or cell.is_valid or any(_pair(cell.output_padding))


class BatchNorm:
    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The kernel, its settings, whether it uses the batch's statistics, and the slope of no activation."""
        live = bool(cell.training if cell.use_batch_statistics is None else cell.use_batch_statistics)
        stock = cell.bn_train if live else cell.bn_infer
        weights = cell.gamma, cell.beta, cell.moving_mean, cell.moving_variance
        if type(stock) is not ops.BatchNorm or stock.is_training != live or not _is_float32(cell, *weights):
            return ()
        if any(weight.shape != (cell.gamma.size,) for weight in weights):
            return ()
        kernel = loaded().batch_norm if live else loaded().frozen_norm
        return kernel, _floats(stock.epsilon, stock.momentum), live, _floats(1)

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _is_image(x, self.gamma.shape[0]):
            return self._stepcell_fast_path.stock(x)
        return _normalize(plan, x, self.gamma, self.beta, plan[3], self.moving_mean, self.moving_variance)


def _normalize(
    plan: Any, x: Tensor, gamma: Tensor, beta: Tensor, slope: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    """BatchNorm, then an activation with this slope on its negative side."""
    out = plan[0](x, gamma, beta, slope, mean, variance, plan[1])
    if not plan[2]:
        return out
    _assign(mean, ops.stop_gradient(out[1]))
    _assign(variance, ops.stop_gradient(out[2]))
    return out[0]


class Activation:
    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The kernel, whether the slope is the cell's `w`, and else the slope."""
        if type(cell) is nn.PReLU:
            covered = type(cell.prelu) is ops.PReLU and cell.w.ndim == 1 and _is_float32(cell, cell.w)
            return (loaded().activate, True, None) if covered else ()
        if type(cell) is nn.ReLU and type(cell.relu) is not ops.ReLU:
            return ()
        alpha = 0 if type(cell) is nn.ReLU else cell.alpha
        covered = isinstance(alpha, int | float) and alpha <= 1 and _is_float32(cell)
        return (loaded().activate, False, _floats(alpha)) if covered else ()

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _fits(x):
            return self._stepcell_fast_path.stock(x)
        return plan[0](x, self.w if plan[1] else plan[2])


class MaxPool:
    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The kernel and its settings."""
        stock = cell.max_pool
        if type(stock) is not (ops.MaxPool3DWithArgmax if cell.use_pad else ops.MaxPool) or not _is_float32(
            cell
        ):
            return ()
        size, (top, left) = _pair(stock.ksize if cell.use_pad else stock.kernel_size), (0, 0)
        if cell.use_pad:
            top, left = _pair(stock.pads)
            unusual = cell.return_indices or stock.ceil_mode or _pair(stock.dilation) != (1, 1)
            if unusual or top >= size[0] or left >= size[1]:
                return ()
        padding = None if not cell.use_pad and _is_same(stock) else (top, top, left, left)
        window = Window(size, _pair(stock.strides), (1, 1), padding)
        return loaded().max_pool(window), _floats(*size, *window.stride, *window.corner)

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _fits(x) or x.ndim != 4:
            return self._stepcell_fast_path.stock(x)
        return plan[0](x, plan[1])


class Sequence:
    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The cells of `cell_list`, with neighbours that share a kernel as one."""
        steps: list[Any] = []
        for child in reversed(cell.cell_list):
            if steps and (kind := _fusion(child, steps[-1])):
                steps[-1] = _fused(kind, child, steps[-1])
            else:
                steps.append(child)
        return tuple(reversed(steps))

    def construct(self: Any, input_data: Any) -> Any:
        for step in self._stepcell_fast_path.plan:
            input_data = step(input_data)
        return input_data


class NormActivation(nn.Cell):
    """Runs two neighbours of a SequentialCell as one. It is no part of the network's tree."""

    def __init__(self, norm: nn.BatchNorm2d, activation: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.norm, self.activation = norm, activation
        self.norm_path, self.activation_path = FastPath(norm), FastPath(activation)

    def construct(self, x: Tensor) -> Tensor:
        norm, plan, slope = self.norm, self.norm_path.plan, self.activation_path.plan
        if not plan or not slope or not _is_image(x, norm.gamma.shape[0]):
            return self.activation(norm(x))
        slope = self.activation.w if slope[1] else slope[2]
        return _normalize(plan, x, norm.gamma, norm.beta, slope, norm.moving_mean, norm.moving_variance)


class FoldedConvolution(nn.Cell):
    """Likewise, out of training: a convolution, and the BatchNorm, activation or both that `rest` is."""

    def __init__(self, conv: nn.Conv2d, rest: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.conv, self.rest = conv, rest
        alone: tuple[Any, Any] = (rest, None) if type(rest) is nn.BatchNorm2d else (None, rest)
        self.norm, self.activation = (rest.norm, rest.activation) if type(rest) is NormActivation else alone
        self.path = _FoldedPath(conv, self.norm, self.activation)

    def construct(self, x: Tensor) -> Tensor:
        conv, norm, plan = self.conv, self.norm, self.path.plan
        if not plan or not _is_image(x, plan[3]):
            return self.rest(conv(x))
        kernel, settings, zeros, _, ones, norm_settings, own_slope, slope = plan
        given = x, conv.weight, conv.bias if conv.has_bias else zeros, settings
        slope = self.activation.w if own_slope else slope
        if norm is None:
            return kernel(*given, ones, zeros, slope, zeros, ones, norm_settings)
        return kernel(
            *given, norm.gamma, norm.beta, slope, norm.moving_mean, norm.moving_variance, norm_settings
        )


@ms.jit_class
class _FoldedPath:
    def __init__(self, conv: Any, norm: Any, activation: Any) -> None:
        self.conv, self.norm, self.activation = conv, norm, activation

    @_Computed
    def plan(self) -> tuple[Any, ...]:
        """The convolution's plan, then ones, the norm's settings and the activation's slope."""
        first, count = Convolution.plan(self.conv), self.conv.weight.shape[0]
        norm = (None, _floats(0, 0), False) if self.norm is None else BatchNorm.plan(self.norm)
        slope = (None, False, _floats(1)) if self.activation is None else Activation.plan(self.activation)
        if (
            not (first and norm and slope)
            or norm[2]
            or (self.norm is not None and self.norm.gamma.size != count)
        ):
            return ()
        kernel = loaded().convolve_norm(_window(self.conv.conv2d, self.conv.weight))
        return kernel, *first[1:], _filled(count, 1), norm[1], *slope[1:]


def _fusion(first: Any, second: Any) -> type[nn.Cell] | None:
    """What runs the two as one, if nothing could tell that they were not called."""
    if not is_fast(first) or is_wrapped(first):
        return None
    own = type(second) is NormActivation
    if not own and (kind_of(second) not in (Activation, BatchNorm) or is_wrapped(second)):
        return None
    if not own and not is_fast(second) and "construct" in vars(second):
        return None
    if type(first) is nn.BatchNorm2d and kind_of(second) is Activation:
        return NormActivation
    return FoldedConvolution if type(first) is nn.Conv2d and not first.training else None


def _fused(kind: type[nn.Cell], first: nn.Cell, second: nn.Cell) -> nn.Cell:
    pairs = getattr(first, ATTRIBUTE).pairs
    for other, pair in pairs:
        if other is second:
            return pair
    pairs.append((second, kind(first, second)))
    return pairs[-1][1]


_KINDS = {
    nn.Conv2d: Convolution,
    nn.Conv2dTranspose: Convolution,
    nn.BatchNorm2d: BatchNorm,
    nn.ReLU: Activation,
    nn.PReLU: Activation,
    nn.LeakyReLU: Activation,
    nn.MaxPool2d: MaxPool,
}


def kind_of(cell: Any) -> Any:
    """The class above that serves a cell, or None. A subclass may compute anything, so none serves it."""
    if getattr(type(cell), "construct", None) is nn.SequentialCell.construct:
        return Sequence
    return _KINDS.get(type(cell))


def is_fast(cell: nn.Cell) -> bool:
    """Whether the cell runs a `construct` of this module."""
    kind = kind_of(cell)
    return kind is not None and getattr(cell.construct, "__func__", None) is kind.construct
