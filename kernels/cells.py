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
from stepcell.runtime.channelwise import Channelwise

ATTRIBUTE = "_stepcell_fast_path"
_assign, _reshape = ops.Assign(), ops.Reshape()


class Computed:
    """A property that the compiler leaves to Python. It would compile the body of a real one."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


@ms.jit_class
class FastPath:
    """One cell's way to the kernels. `plan` is what its `construct` needs, or () where it must stay stock."""

    def __init__(self, cell: nn.Cell, kind: Any) -> None:
        self.cell, self.kind = cell, kind
        self.pairs: list[tuple[nn.Cell, nn.Cell]] = []  # (neighbour, both as one): a call builds no cell

    @Computed
    def stock(self) -> Any:
        return type(self.cell).construct.__get__(self.cell)

    @Computed
    def plan(self) -> tuple[Any, ...]:
        return self.kind.plan(self.cell)


@ops.constexpr(check=False)
def _is_static(shape: Any) -> bool:
    return shape is not None and None not in shape  # the compiler gives None for what it does not know


def _fits(x: Tensor) -> bool:
    return isinstance(x, Tensor) and x.dtype == ms.float32 and _is_static(x.shape)


def is_image(x: Tensor, channels: int) -> bool:
    return _fits(x) and x.ndim == 4 and x.shape[1] == channels


def _is_float32(cell: nn.Cell, *weights: Tensor) -> bool:
    cast = vars(cell).get("fp16") or vars(cell).get("bf16")  # set by Cell.to_float
    return not cast and all(weight.dtype == ms.float32 for weight in weights)


@functools.lru_cache(maxsize=1024)
def floats(*values: float) -> Tensor:
    return Tensor(values, ms.float32)


@functools.cache
def filled(count: int, value: float) -> Tensor:
    return Tensor([value] * count, ms.float32)


def _pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[-2], value[-1])


def _is_same(operator: Any) -> bool:
    return operator.pad_mode.lower() == "same"


def window_of(stock: Any, weight: Tensor) -> Window:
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
        window = window_of(stock, cell.weight)
        depthwise = window.depthwise
        cin, cout = (first, first) if depthwise else (first, second) if transposed else (second, first)
        bias = cell.bias if cell.has_bias else filled(cout, 0)
        covered = (
            (depthwise or stock.group == 1)
            and (first, tuple(size), bias.shape) == (stock.out_channel, window.size, (cout,))
            and _is_float32(cell, cell.weight, bias)
            and not (transposed and _has_own_output_size(cell, window, cout))
        )
        if not covered:
            return ()
        settings = floats(*window.stride, *window.dilation, *window.corner)
        return loaded().convolve(window, transposed), settings, filled(cout, 0), cin

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not is_image(x, plan[3]):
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
        return kernel, floats(stock.epsilon, stock.momentum), live, floats(1)

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not is_image(x, self.gamma.shape[0]):
            return self._stepcell_fast_path.stock(x)
        return normalize(plan, x, self.gamma, self.beta, plan[3], self.moving_mean, self.moving_variance)


def normalize(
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
        return (loaded().activate, False, floats(alpha)) if covered else ()

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _fits(x):
            return self._stepcell_fast_path.stock(x)
        return plan[0](x, self.w if plan[1] else plan[2])


class Affine:
    """A frozen BatchNorm without statistics, over the channels of one image or of all."""

    @staticmethod
    def plan(cell: Any) -> tuple[Any, ...]:
        """The kernel, the slope of no activation, and no epsilon."""
        return (loaded().frozen_norm, floats(1), floats(0, 0)) if _is_float32(cell) else ()

    def construct(self: Any, x: Tensor, scale: Any = None, shift: Any = None) -> Tensor:
        plan, either = self._stepcell_fast_path.plan, shift if scale is None else scale
        other = either if shift is None else shift
        if not plan or not (_fits(x) and _fits(either) and _fits(other)):
            return self._stepcell_fast_path.stock(x, scale, shift)
        if not _is_channelwise(x.shape, either.shape, other.shape):
            return self._stepcell_fast_path.stock(x, scale, shift)
        count = either.shape[0] * either.shape[1]
        zeros, ones = _constants(count)
        gamma = ones if scale is None else _reshape(scale, (count,))
        beta = zeros if shift is None else _reshape(shift, (count,))
        planes = _reshape(x, (-1, count, x.shape[2], x.shape[3]))
        return _reshape(plan[0](planes, gamma, beta, plan[1], zeros, ones, plan[2]), x.shape)


@ops.constexpr(check=False)
def _is_channelwise(x: Any, first: Any, second: Any) -> bool:
    return len(x) == 4 and first == second and first in ((1, x[1], 1, 1), (x[0], x[1], 1, 1))


@ops.constexpr(check=False)
def _constants(count: int) -> tuple[Tensor, Tensor]:
    return filled(count, 0), filled(count, 1)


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
        return loaded().max_pool(window), floats(*size, *window.stride, *window.corner)

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if not plan or not _fits(x) or x.ndim != 4:
            return self._stepcell_fast_path.stock(x)
        return plan[0](x, plan[1])


KINDS = {
    nn.Conv2d: Convolution,
    nn.Conv2dTranspose: Convolution,
    nn.BatchNorm2d: BatchNorm,
    nn.ReLU: Activation,
    nn.PReLU: Activation,
    nn.LeakyReLU: Activation,
    nn.MaxPool2d: MaxPool,
    Channelwise: Affine,
}
"""The class above that serves each. A subclass may compute anything, so none serves it."""
