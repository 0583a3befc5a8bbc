"""SGD, Adam and AdamW with PyTorch's arithmetic, and with a rate and a decay for each parameter.

MindSpore's `AdamWeightDecay` has no bias correction, and its `SGD` keeps a second tensor for each weight.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from stepcell.kernels.updates import UpdateKernel
from stepcell.runtime.internals import is_wrapped
from stepcell.trainers.configs.base import OptimizerConfig
from stepcell.trainers.engine.naming import holder

Tensors = tuple[Tensor, ...]


def make_optimizer(
    config: OptimizerConfig, params: Sequence[Parameter], lr: float, steps: int
) -> nn.Optimizer:
    """The optimizer that `config` names, for a run of `steps` updates."""
    return (SGD if config.name == "sgd" else Adam)(config, list(params), lr, steps)


class _Grouped(nn.Optimizer):
    """Parameters with the same multiple of the rate and the same first step share one rate."""

    def __init__(self, config: OptimizerConfig, params: list[Parameter], lr: float, steps: int) -> None:
        super().__init__(float(lr), params)
        kinds = [
            (
                _lookup(config.rates, p, getattr(p, "usual_rate", 1.0)),
                math.ceil(_lookup(config.thaw, p, 0.0) * steps),
            )
            for p in params
        ]
        groups = sorted(set(kinds))
        self.multiples = tuple(Tensor(multiple, ms.float32) for multiple, _ in groups)
        self.starts = tuple(Tensor(min(start, 2**31 - 1), ms.int32) for _, start in groups)
        self.groups = tuple(groups.index(kind) for kind in kinds)
        self.decays = tuple(float(config.weight_decay) * (config.decay_all or _is_matrix(p)) for p in params)
        self.each, self.scaled = ops.Map(), ops.Mul()
        self.fused: Any = None  # see `fuse`

    def group_rate(self, multiple: Tensor, start: Tensor) -> Tensor:
        return self.learning_rate * multiple * (self.global_step[0] >= start).astype(ms.float32)

    def advance(self) -> Tensors:
        """The rate of each group for this update."""
        rates = self.each(self.group_rate, self.multiples, self.starts)
        ops.assign_add(self.global_step, ops.ones_like(self.global_step))
        return rates


class SGD(_Grouped):
    def __init__(self, config: OptimizerConfig, params: list[Parameter], lr: float, steps: int) -> None:
        super().__init__(config, params, lr, steps)
        self.momentum = Tensor(config.momentum, ms.float32)
        self.velocity = self.parameters.clone("velocity", "zeros")
        self.kernel = ops.ApplyMomentum()

    def update(
        self, rates: Tensors, group: int, decay: float, weight: Parameter, velocity: Parameter, grad: Tensor
    ) -> Tensor:
        if decay:
            grad = grad + self.scaled(weight, decay)
        return self.kernel(weight, velocity, rates[group], grad, self.momentum)

    def construct(self, grads: Tensors) -> Tensors:
        update = ops.partial(self.update, self.advance())
        return self.each(update, self.groups, self.decays, self.parameters, self.velocity, grads)

    def update_all(self, grads: Tensors, factor: Tensor) -> Tensor:
        rates = ops.stack(self.advance())
        return self.fused.run(
            self.fused.table, factor, rates, self.momentum, *grads, *self.parameters, *self.velocity
        )


class Adam(_Grouped):
    def __init__(self, config: OptimizerConfig, params: list[Parameter], lr: float, steps: int) -> None:
        super().__init__(config, params, lr, steps)
        self.decoupled = config.name == "adamw"
        self.beta1, self.beta2 = Tensor(config.beta1, ms.float32), Tensor(config.beta2, ms.float32)
        self.eps = Tensor(config.eps, ms.float32)
        self.moment1 = self.parameters.clone("moment1", "zeros")
        self.moment2 = self.parameters.clone("moment2", "zeros")
        self.kernel, self.assign = ops.Adam(), ops.Assign()

    def update(
        self,
        shared: tuple[Tensors, Tensor, Tensor, Tensor],
        group: int,
        decay: float,
        weight: Parameter,
        moment1: Parameter,
        moment2: Parameter,
        grad: Tensor,
    ) -> Tensor:
        rates, power1, power2, eps = shared
        if decay and self.decoupled:
            self.assign(weight, self.scaled(weight, 1 - rates[group] * decay))
        elif decay:
            grad = grad + self.scaled(weight, decay)
        rate = rates[group]
        return self.kernel(weight, moment1, moment2, power1, power2, rate, self.beta1, self.beta2, eps, grad)

    def construct(self, grads: Tensors) -> Tensors:
        update = ops.partial(self.update, self.shared())
        return self.each(update, self.groups, self.decays, self.parameters, self.moment1, self.moment2, grads)

    def update_all(self, grads: Tensors, factor: Tensor) -> Tensor:
        rates, power1, power2, eps = self.shared()
        scalars = self.beta1, self.beta2, power1, power2, eps, Tensor(self.decoupled, ms.float32)
        tensors = grads + self.parameters + self.moment1 + self.moment2
        return self.fused.run(self.fused.table, factor, ops.stack(rates), *scalars, *tensors)

    def shared(self) -> tuple[Tensors, Tensor, Tensor, Tensor]:
        """Counts this update, and gives its rates, the betas' powers and epsilon."""
        rates = self.advance()
        count = self.global_step[0].astype(ms.float32)
        power1, power2 = self.beta1**count, self.beta2**count
        # The kernel adds epsilon before it corrects the second moment's bias; the paper adds it afterwards.
        return rates, power1, power2, self.eps * ops.sqrt(1 - power2)


def fuse(optimizer: nn.Optimizer) -> None:
    """Let `update_all(grads, factor)` stand in for a call, unless the optimizer is a user's own."""
    if type(optimizer) in (SGD, Adam) and not is_wrapped(optimizer):
        name = "Momentum" if type(optimizer) is SGD else "Adam"
        optimizer.fused = UpdateKernel(name, optimizer.groups, optimizer.decays)


def _is_matrix(parameter: Parameter) -> bool:
    """Norms, biases and per-channel scales have one real axis, even where they are stored as (1, C, 1, 1)."""
    return parameter.ndim > 1 and (parameter.name.endswith("weight") or max(parameter.shape) < parameter.size)


def _lookup(parts: Mapping[str, float], parameter: Parameter, default: float) -> float:
    part = holder(parts, parameter)
    return default if part is None else parts[part]
