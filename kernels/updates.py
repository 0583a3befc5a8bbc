"""The parts of a train step that touch every tensor, each as one operator.

With an operator for each tensor, they take as long to compile as the network.
"""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor

from stepcell.kernels.layouts import WeightSettings
from stepcell.kernels.operators import custom


@ms.jit_class
class StepKernels:
    """The kernels of a step with `weights` tensors, and `statistics` values of running statistics in all."""

    def __init__(self, weights: int, statistics: int) -> None:
        self.squares = custom("Squares", lambda *_: (weights,))
        # Reading in order with the writes spares the compiler a copy of each parameter.
        self.pack = custom("Pack", lambda *_: (statistics,), writes=True)
        self.unpack = custom("Unpack", lambda *_: (1,), writes=True)


@ms.jit_class
class UpdateKernel:
    """An optimizer's kernel: `run(table, factor, rates, scalars, gradients, weights, state)` in native/update.cc."""

    def __init__(self, name: str, groups: Sequence[int], decays: Sequence[float]) -> None:
        self.run = custom(name, lambda *_: (1,), writes=True)
        rows = [WeightSettings(group=group, decay=decay) for group, decay in zip(groups, decays, strict=True)]
        self.table = Tensor([list(map(float, row)) for row in rows], ms.float32)
