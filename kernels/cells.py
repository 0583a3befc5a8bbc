"""What a cell runs on the fast path: for each kind, a `construct` and the plan that it follows.

A cell keeps its class, children and attributes, and gains these two. The plan is read afresh at each call or
compilation, from the same places as the stock `construct` reads, so both follow the same later changes.
Whatever no kernel covers goes to the stock `construct`, which runs it or says what is wrong with it.
The kinds here have a kernel each; those in `layers.py` share one.
"""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.kernels.operators import (
    Operator,
    ShapeGuard,
    custom,
    floats,
    shaped_like,
)
from stepcell.kernels.stages import Pair, Window

ATTRIBUTE = "_stepcell_fast_path"
BFLOAT16 = "_stepcell_bfloat16"
_IMAGE = ShapeGuard(lambda x: len(x) == 4)


@ms.jit_class
class Plan:
    """A `guard` of the inputs, which is False unless the `kernel` can take them, and the kernel's other inputs.

    Not a tuple: one that holds parameters may stay in the graph, and its operators then cannot be differentiated.
    """

    def __init__(self, guard: ShapeGuard, kernel: Any = None, weights: Any = (), state: Any = ()) -> None:
        self.guard, self.kernel, self.weights, self.state = guard, kernel, weights, state


STOCK = Plan(ShapeGuard(lambda *_: False))


class PythonProperty:
    """A property that the compiler leaves to Python. It would compile the body of a real one."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


@ms.jit_class
class FastPath:
    """What an accelerated cell holds: its plan, and its stock `construct`."""

    def __init__(self, cell: nn.Cell, kind: Any) -> None:
        self.cell, self.kind = cell, kind
        self.subsequences: list[Any] = []  # kept so that calling a sequence builds no cell

    @PythonProperty
    def stock(self) -> Any:
        return type(self.cell).construct.__get__(self.cell)

    @PythonProperty
    def plan(self) -> Plan:
        return self.kind.plan(self.cell) if is_float32(self.cell) else STOCK

    @PythonProperty
    def steps(self) -> tuple[Any, ...]:
        return self.kind.steps(self.cell, self.subsequences)


def is_float32(cell: nn.Cell, *weights: Tensor) -> bool:
    cast = vars(cell).get("fp16") or vars(cell).get("bf16")  # set by Cell.to_float
    return not cast and all(weight.dtype == ms.float32 for weight in weights)


def pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[-2], value[-1])


def pads_same(operator: Any) -> bool:
    return operator.pad_mode.lower() == "same"


class MaxPool:
    @staticmethod
    def window(cell: Any) -> Window | None:
        """None where no kernel covers the cell."""
        stock = cell.max_pool
        if type(stock) is not (ops.MaxPool3DWithArgmax if cell.use_pad else ops.MaxPool):
            return None
        size, (top, left) = pair(stock.ksize if cell.use_pad else stock.kernel_size), (0, 0)
        if cell.use_pad:
            top, left = pair(stock.pads)
            unusual = cell.return_indices or stock.ceil_mode or pair(stock.dilation) != (1, 1)
            if unusual or top >= size[0] or left >= size[1]:
                return None
        padding = None if not cell.use_pad and pads_same(stock) else (top, top, left, left)
        return Window(size, pair(stock.strides), (1, 1), padding)

    @staticmethod
    def plan(cell: Any) -> Plan:
        window = MaxPool.window(cell)
        return Plan(_IMAGE, MaxPool.kernel(window), state=floats(*window.pool_settings)) if window else STOCK

    @staticmethod
    @functools.cache
    def kernel(window: Window) -> Operator:
        grad = shaped_like("MaxPoolGrad", 0)

        def bprop(x: Any, settings: Any, y: Any, dy: Any) -> Any:
            return grad(x, settings, dy), settings

        return custom("MaxPool", lambda x, _: [*x[:2], *window.output_size(x)], bprop)

    def construct(self: Any, x: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        return plan.kernel(x, plan.state) if plan.guard(x) else self._stepcell_fast_path.stock(x)


class PixelShuffle:
    @staticmethod
    def plan(cell: Any) -> Plan:
        side = cell.upscale_factor
        return PixelShuffle.of(side) if type(side) is int and side > 0 else STOCK

    @staticmethod
    @functools.cache
    def of(side: int) -> Plan:
        grad = shaped_like("PixelShuffleGrad", 1)

        def bprop(x: Any, y: Any, dy: Any) -> Any:
            return (grad(dy, x),)

        kernel = custom("PixelShuffle", lambda x: [x[0], x[1] // side**2, x[2] * side, x[3] * side], bprop)
        return Plan(ShapeGuard(lambda x: len(x) == 4 and x[1] % side**2 == 0), kernel)

    def construct(self: Any, input: Tensor) -> Tensor:
        plan = self._stepcell_fast_path.plan
        return plan.kernel(input) if plan.guard(input) else self._stepcell_fast_path.stock(input)


class Uniform:
    @staticmethod
    def plan(cell: Any) -> Plan:
        return Uniform.shared()

    @staticmethod
    @functools.cache
    def shared() -> Plan:
        def bprop(key: Any, blank: Any, y: Any, dy: Any) -> Any:
            return key, blank

        return Plan(ShapeGuard(lambda _: True), custom("Uniform", lambda _, blank: blank, bprop))

    def construct(self: Any, shape: tuple[int, ...]) -> Tensor:
        plan, blank = self._stepcell_fast_path.plan, ops.zeros(shape, ms.float32)
        if not plan.guard(blank):
            return self._stepcell_fast_path.stock(shape)
        key = self.key + self.one
        ops.assign(self.key, key)
        return ops.stop_gradient(plan.kernel(key, blank))
