"""The cells that name a kernel of their own: see `Fusable` in runtime/blocks.py."""

import functools
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from stepcell.kernels.cells import STOCK, Plan
from stepcell.kernels.layouts import Product
from stepcell.kernels.operators import Operator, ShapeGuard, custom, floats
from stepcell.kernels.stages import Stage
from stepcell.runtime.blocks import Kernel


class FusableKind:
    """The fast path of a `Fusable` cell. `builder` is the `ChainBuilder` class, which reads a kernel's layers."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def plan(self, cell: Any) -> Plan:
        kernel = cell.kernel()
        if kernel is None or (kernel.gradients is None and cell.training):
            return STOCK
        settings = kernel.settings
        weights: list[Tensor] = []
        for cells in kernel.layers:
            chain = self.builder()
            is_one_stage = chain.call(*cells) and len(chain.stages) == 1
            if not is_one_stage or not (layer := _layer_settings(chain.stages[0])):
                return STOCK
            settings, weights = settings + layer, weights + chain.weights
        guard, operator = _guarded(kernel._replace(settings=settings, layers=()))
        return _FusablePlan(guard, operator, tuple(weights), floats(*settings))

    @staticmethod
    def construct(self: Any, *inputs: Any, **named: Any) -> Any:
        plan = self._stepcell_fast_path.plan
        if not named and plan.guard(*inputs):
            return self.fused(plan.run, *inputs)
        return self._stepcell_fast_path.stock(*inputs, **named)


def _layer_settings(stage: Stage) -> tuple[float, ...]:
    """A layer's settings. Empty unless it is a product that keeps the size, with or without an activation."""
    sides = () if stage.product == Product.DENSE else (99, 99)
    given, expected = ((1, channels, *sides) for channels in stage.channels)
    plain = stage.product in (Product.CONVOLUTION, Product.DENSE) and not stage.norm and stage.skip is None
    if not plain or stage.output([given]) != expected:
        return ()
    return stage._replace(bfloat16=False).settings(expected)


@functools.cache
def _guarded(kernel: Kernel) -> tuple[ShapeGuard, Operator]:
    """A kernel's guard, and its operator with a gradient."""
    count, zeros, each = kernel.gradients or 0, ops.ZerosLike(), ops.Map()
    grad = custom(
        f"{kernel.name}Grad", lambda *shapes: shapes[:count] if count > 1 else shapes[0], None, max(count, 1)
    )

    # Conditions within one function would take longer to compile.
    def none(first: Any, rest: Any, y: Any, dy: Any) -> Any:
        return zeros(first), each(zeros, rest)

    def one(first: Any, rest: Any, y: Any, dy: Any) -> Any:
        return grad(first, rest, dy), each(zeros, rest)

    def several(first: Any, rest: Any, y: Any, dy: Any) -> Any:
        grads = grad(first, rest, dy)
        return grads[0], grads[1:] + each(zeros, rest[others:])

    bprop, others = (none, one, several)[min(count, 2)], count - 1
    guard = ShapeGuard(functools.partial(kernel.fits, kernel.settings), forward_only=kernel.gradients is None)
    return guard, custom(kernel.name, lambda *shapes: kernel.shape(kernel.settings, *shapes[:-1]), bprop)


@ms.jit_class
class _FusablePlan(Plan):
    """A plan whose `state` is the kernel's settings."""

    def run(self, first: Tensor, *rest: Tensor) -> Tensor:
        return self.kernel(first, rest + self.weights + (self.state,))
