"""The cells that name a kernel of their own (see `Fusable` in runtime/blocks.py), and `nn.LayerNorm`."""

import functools
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from stepcell.kernels.cells import STOCK, Plan, is_float32
from stepcell.kernels.operators import Operator, ShapeGuard, custom, floats
from stepcell.runtime.blocks import Kernel, layer_norm_kernel


class FusableKind:
    """The fast path of a `Fusable` cell."""

    @staticmethod
    def extend(chain: Any, cell: Any) -> bool:
        return bool(chain.put_kernel(cell.kernel(), *cell.kernel_weights()))

    @staticmethod
    def plan(cell: Any) -> Plan:
        kernel = cell.kernel()
        return STOCK if kernel is None else _FusablePlan(*_guarded(kernel), state=floats(*kernel.settings))

    @staticmethod
    def construct(self: Any, *inputs: Any, **named: Any) -> Any:
        plan = self._stepcell_fast_path.plan
        if not named and plan.guard(*inputs):
            return self.fused(plan.run, *inputs)
        return self._stepcell_fast_path.stock(*inputs, **named)


class LayerNorm:
    """The fast path of `nn.LayerNorm` over the last axis."""

    @staticmethod
    def kernel(cell: Any) -> Kernel | None:
        stock, gamma, beta = cell.layer_norm, cell.gamma, cell.beta
        usual = type(stock) is ops.LayerNorm and stock.begin_norm_axis == stock.begin_params_axis == -1
        covered = usual and is_float32(cell, gamma, beta) and gamma.shape == beta.shape == (gamma.size,)
        return layer_norm_kernel(gamma.size, stock.epsilon, channels_last=True) if covered else None

    @staticmethod
    def extend(chain: Any, cell: Any) -> bool:
        return bool(chain.put_kernel(LayerNorm.kernel(cell), cell.gamma, cell.beta))

    @staticmethod
    def plan(cell: Any) -> Plan:
        kernel = LayerNorm.kernel(cell)
        return Plan(*_guarded(kernel), state=floats(*kernel.settings)) if kernel else STOCK

    def construct(self: Any, input_x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        if plan.guard(input_x):
            return plan.kernel(input_x, (self.gamma, self.beta, plan.state))
        return self._stepcell_fast_path.stock(input_x)


@functools.cache
def _guarded(kernel: Kernel) -> tuple[ShapeGuard, Operator]:
    """A kernel's guard, and its operator with a gradient."""
    count, zeros, each = kernel.gradients, ops.ZerosLike(), ops.Map()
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
    guard = ShapeGuard(functools.partial(kernel.fits, kernel.settings))
    return guard, custom(kernel.name, lambda *shapes: kernel.shape(kernel.settings, *shapes[:-1]), bprop)


@ms.jit_class
class _FusablePlan(Plan):
    """A plan whose `state` is the kernel's settings."""

    def run(self, first: Tensor, *rest: Tensor) -> Tensor:
        return self.kernel(first, rest + (self.state,))
