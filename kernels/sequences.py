"""A SequentialCell on the fast path: neighbours that share a kernel run as one, and its list stays as it is."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from stepcell.kernels.cells import (
    ATTRIBUTE,
    KINDS,
    Activation,
    BatchNorm,
    Computed,
    Convolution,
    FastPath,
    filled,
    floats,
    is_image,
    normalize,
    window_of,
)
from stepcell.kernels.operators import loaded
from stepcell.runtime.internals import is_wrapped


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
        self.norm_path, self.activation_path = FastPath(norm, BatchNorm), FastPath(activation, Activation)

    def construct(self, x: Tensor) -> Tensor:
        norm, plan, slope = self.norm, self.norm_path.plan, self.activation_path.plan
        if not plan or not slope or not is_image(x, norm.gamma.shape[0]):
            return self.activation(norm(x))
        slope = self.activation.w if slope[1] else slope[2]
        return normalize(plan, x, norm.gamma, norm.beta, slope, norm.moving_mean, norm.moving_variance)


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
        if not plan or not is_image(x, plan[3]):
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

    @Computed
    def plan(self) -> tuple[Any, ...]:
        """The convolution's plan, then ones, the norm's settings and the activation's slope."""
        first, count = Convolution.plan(self.conv), self.conv.weight.shape[0]
        norm = (None, floats(0, 0), False) if self.norm is None else BatchNorm.plan(self.norm)
        slope = (None, False, floats(1)) if self.activation is None else Activation.plan(self.activation)
        if (
            not (first and norm and slope)
            or norm[2]
            or (self.norm is not None and self.norm.gamma.size != count)
        ):
            return ()
        kernel = loaded().convolve_norm(window_of(self.conv.conv2d, self.conv.weight))
        return kernel, *first[1:], filled(count, 1), norm[1], *slope[1:]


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


def kind_of(cell: Any) -> Any:
    """The class that serves a cell, or None."""
    if getattr(type(cell), "construct", None) is nn.SequentialCell.construct:
        return Sequence
    return KINDS.get(type(cell))


def is_fast(cell: nn.Cell) -> bool:
    """Whether the cell runs a `construct` of the fast path."""
    kind = kind_of(cell)
    return kind is not None and getattr(cell.construct, "__func__", None) is kind.construct
