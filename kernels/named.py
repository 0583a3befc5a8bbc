"""The cells that name a kernel of their own: see `Fusable` in runtime/blocks.py."""

import functools
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from stepcell.kernels.cells import STOCK, Plan
from stepcell.kernels.operators import Operator, Survey, custom, floats
from stepcell.kernels.stages import Product, Stage
from stepcell.runtime.blocks import Kernel


class Named:
    """Their kind. `builder()` gives what reads a kernel's layers."""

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
            if not chain.call(*cells) or len(chain.stages) != 1 or not (row := _row(chain.stages[0])):
                return STOCK
            settings, weights = settings + row, weights + chain.weights
        survey, operator = _guarded(kernel._replace(settings=settings, layers=()))
        return _NamedPlan(survey, operator, tuple(weights), floats(*settings))

    @staticmethod
    def construct(self: Any, *inputs: Any, **named: Any) -> Any:
        plan = self._stepcell_fast_path.plan
        if not named and plan.survey(*inputs):
            return self.fused(plan.run, *inputs)
        return self._stepcell_fast_path.stock(*inputs, **named)


def _row(stage: Stage) -> tuple[float, ...]:
    """Empty unless the stage is a product that keeps the size, with or without an activation."""
    sides = () if stage.product == Product.DENSE else (99, 99)
    given, due = ((1, channels, *sides) for channels in stage.channels)
    plain = stage.product in (Product.CONVOLUTION, Product.DENSE) and not stage.norm and stage.skip is None
    return stage._replace(bfloat16=False).row(due) if plain and stage.output([given]) == due else ()


@functools.cache
def _guarded(kernel: Kernel) -> tuple[Survey, Operator]:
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
    survey = Survey(functools.partial(kernel.fits, kernel.settings), predicts=kernel.gradients is None)
    return survey, custom(kernel.name, lambda *shapes: kernel.shape(kernel.settings, *shapes[:-1]), bprop)


@ms.jit_class
class _NamedPlan(Plan):
    """Its state is the kernel's settings."""

    def run(self, first: Tensor, *rest: Tensor) -> Tensor:
        return self.kernel(first, rest + self.weights + (self.state,))
