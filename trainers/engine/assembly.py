"""From the hooks' cells to train steps, and the one dictionary of state that a checkpoint holds."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.kernels.fastpath import (
    accelerate,
    available,
    decelerate,
    multiply_in_bfloat16,
    plan_ahead,
    report_fallback,
)
from stepcell.kernels.operators import has_bfloat16
from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Listener
from stepcell.runtime.internals import failed_to_compile
from stepcell.runtime.process.collector import uncollected
from stepcell.runtime.process.device import Device
from stepcell.runtime.state import BATCH_NORMS, State, Weights, cells_of, snapshot, state_of
from stepcell.runtime.state import running_statistics as statistics_of
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.cache import FeatureCache
from stepcell.trainers.engine.naming import assign_parts, holder
from stepcell.trainers.engine.optimizers import fuse
from stepcell.trainers.step import TrainStep

log = logging.getLogger(__name__)
T = TypeVar("T")

_NORMS = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)
_STOCK_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, ms.mint.nn.Dropout)


@attrs.frozen(eq=False)
class Objective:
    """A loss and the optimizer that lowers it. Objectives run in order on every batch."""

    name: str
    loss: nn.Cell
    optimizer: nn.Optimizer


def built(hook: str, cell: Any) -> nn.Cell:
    """A hook's cell, with its weights drawn now: MindSpore would draw them on first use, in any order."""
    if not isinstance(cell, nn.Cell):
        raise InputError(f"{hook}: returned a {type(cell).__name__}. Return an instance of nn.Cell.")
    cell.init_parameters_data()
    return cell.set_train(False)


def prepare(network: nn.Cell, loss: nn.Cell, config: TrainConfig) -> None:
    """Before the optimizers are built: name each parameter by its path, and freeze what the config freezes."""
    state = _joined({"network": network, "loss": loss})
    _rename(state)
    assign_parts(state, config.optimizer)
    for parameter in state.values():
        if holder(config.optimizer.frozen, parameter):
            parameter.requires_grad = False
    for _, cell in cells_of(loss):
        if isinstance(cell, BATCH_NORMS) and holder(config.optimizer.frozen, cell.gamma):
            cell.use_batch_statistics = False
    if not loss.trainable_params():
        raise InputError(
            "build_loss: the loss cell holds no trainable parameter. Keep the network as its attribute, "
            "and leave a part of it out of --optimizer.frozen."
        )


def uses_fast_path(config: TrainConfig, device: Device) -> bool:
    return config.fast_kernels and device.target == "CPU" and not casts(config, device.target)


def casts(config: TrainConfig, target: str) -> bool:
    """Whether `--amp` narrows the tensors. MindSpore has no bfloat16 on a CPU, where only our products do."""
    return config.amp != "O0" and (target, config.amp_dtype) != ("CPU", "bfloat16")


def speed_up(cell: nn.Cell, config: TrainConfig, device: Device) -> nn.Cell:
    if uses_fast_path(config, device):
        accelerate(cell, device.threads)
    return cell


def speed_up_prediction(network: nn.Cell, config: TrainConfig, device: Device, half: bool = False) -> nn.Cell:
    """With `half`, `--amp_dtype bfloat16` applies, unless it belongs to a training's `--amp`."""
    bfloat16 = half and (config.amp, config.amp_dtype) == ("O0", "bfloat16")
    is_fast = uses_fast_path(config, device) and available()
    if bfloat16 and not (is_fast and has_bfloat16()):
        lack = "a CPU with AVX-512 BF16" if is_fast else "the CPU's fast kernels"
        log.warning("--amp_dtype bfloat16: needs %s. Predicting in float32.", lack)
    if is_fast:
        plan_ahead(speed_up(network, config, device), device.threads, bfloat16 and has_bfloat16())
    return network


class Assembly:
    """A network with one `TrainStep` for each objective."""

    def __init__(
        self,
        network: nn.Cell,
        objectives: Sequence[Objective],
        rates: NDArray[np.float32],
        config: TrainConfig,
        device: Device,
        stride: int = 1,
        cache: FeatureCache | None = None,
    ) -> None:
        if len({objective.name for objective in objectives} - {"network"}) != max(1, len(objectives)):
            raise InputError("build_objectives: return at least one Objective, each under a name of its own.")
        _refuse_unavailable(config, device)
        self.network, self.cache, self._stride = network, cache, stride
        self.model = _joined({"network": network, **{o.name: o.loss for o in objectives}})
        """The tensors of the network and the losses."""
        _rename(self.model)
        for objective in objectives:
            speed_up(objective.loss, config, device)
            _warn_of_stock_dropout(objective.loss)
        self._fast = uses_fast_path(config, device) and available()
        if casts(config, device.target):
            _mix_precision(network, [objective.loss for objective in objectives], config)
        elif config.amp != "O0" and self._fast and has_bfloat16():
            multiply_in_bfloat16(network)
        elif config.amp != "O0":
            lack = "a CPU with AVX-512 BF16" if self._fast else "the fast kernels"
            log.warning("--amp_dtype bfloat16: needs %s. Training in float32.", lack)
        self.steps = {o.name: self._step(o, rates, config, number) for number, o in enumerate(objectives)}
        self.state = dict(self.model)
        """Everything that changes in training."""
        for name, step in self.steps.items():
            self.state |= {f"{name}/{key}": value for key, value in _state_of_step(step).items()}
        _rename(self.state)

    def __call__(self, batch: Sequence[ms.Tensor]) -> list[tuple[Any, ...]]:
        """Run each objective on a batch."""
        with self.using_cache():
            return [self.with_fallback(partial(step.__call__, *batch)) for step in self.steps.values()]

    def using_cache(self) -> AbstractContextManager[None]:
        """Within the block, a step takes the cut's features from its batch."""
        return self.cache.standing_in() if self.cache else nullcontext()

    def with_fallback(self, call: Callable[[], T]) -> T:
        """Make a compiled call. If it compiles only without the fast path, the steps go on without that."""
        try:
            with uncollected():  # It may compile.
                return call()
        except Exception as error:
            if not (self._fast and failed_to_compile(error)):
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
        self._fast = False
        for step in self.steps.values():
            decelerate(step.network)
            step.kernels, step.fused = None, False
        result = call()  # A fault of the user's own is raised here, without a word of the kernels.
        report_fallback(f"the train step does not compile with the fast kernels ({cause}).")
        return result

    def fill_cache(self, emit: Listener, indices: Sequence[int] | None = None) -> None:
        """Before the loader's first batch, and after the weights are loaded. By default for all samples."""
        if self.cache:
            self.cache.fill(emit, indices)

    def scale_rates(self, factor: float) -> None:
        """From the next step on. `set_data` would not reach a compiled graph."""
        for step in self.steps.values():
            ms.ops.assign(step.rate_factor, ms.Tensor(factor, ms.float32))

    def weights(self) -> Weights:
        """The network as it is evaluated and saved: the average, where there is one."""
        averages = {
            id(source): value
            for step in self.steps.values()
            if step.average is not None
            for source, value in zip(step.average.sources, step.average.values, strict=True)
        }
        return snapshot({path: averages.get(id(p), p) for path, p in state_of(self.network).items()})

    def _step(
        self, objective: Objective, rates: NDArray[np.float32], config: TrainConfig, number: int
    ) -> TrainStep:
        own = {id(parameter) for parameter in state_of(self.network).values()}
        averaged = [weight for weight in objective.optimizer.parameters if id(weight) in own]
        scaling = config.loss_scale
        if scaling.name == "auto":
            narrow = config.amp != "O0" and config.amp_dtype == "float16"
            scaling = attrs.evolve(scaling, name="dynamic" if narrow else "none")
        tensors = [*objective.optimizer.parameters, *statistics_of(objective.loss)]
        if fast := self._fast and all(tensor.dtype == ms.float32 for tensor in tensors):
            fuse(objective.optimizer)
        return TrainStep(
            self.cache.wrap(objective.loss) if self.cache else objective.loss,
            objective.optimizer,
            rates,
            scaling=scaling,
            clip_norm=config.clip_norm,
            accumulate=config.accumulate,
            ema=config.ema if averaged else None,
            averaged=averaged + statistics_of(self.network),
            seed=(config.seed, number),
            stride=self._stride,
            jit_level=config.jit_level,
            fast_kernels=fast,
        ).set_train()


def _joined(cells: dict[str, nn.Cell]) -> State:
    """The cells' tensors as `<cell>.<path>`, each under the first cell that holds it."""
    found: dict[int, tuple[str, ms.Parameter]] = {}
    for name, cell in cells.items():
        for path, parameter in state_of(cell).items():
            found.setdefault(id(parameter), (f"{name}.{path}", parameter))
    return dict(found.values())


def _rename(state: State) -> None:
    """The compiler takes parameters of one name for the same parameter."""
    for name, parameter in state.items():
        parameter.name = name


def _state_of_step(step: TrainStep) -> State:
    """Counters, scale, average and the state of any optimizer. Rates and gradient sums are derived, or zero."""
    state = {"steps": step.steps, "skipped": step.skipped, "streak": step.streak}
    state |= {"scale": step.scale.value, "steps_since_overflow": step.scale.good_steps}
    if step.average is not None:
        state |= {f"ema/{s.name}": v for s, v in zip(step.average.sources, step.average.values, strict=True)}
    seen = {id(parameter) for parameter in (*step.weights, *step.rate_holders)}
    for slot, values in vars(step.optimizer).items():
        if (
            isinstance(values, ms.ParameterTuple)
            and len(values) == len(step.weights)
            and id(values[0]) not in seen
        ):
            for weight, value in zip(step.weights, values, strict=True):
                value.layerwise_parallel = weight.layerwise_parallel
                state[f"{slot}/{weight.name}"] = value
                seen.add(id(value))
    return state | {f"optimizer/{k}": p for k, p in state_of(step.optimizer).items() if id(p) not in seen}


def _refuse_unavailable(config: TrainConfig, device: Device) -> None:
    if device.target == "CPU" and config.sink:
        raise InputError("--sink true: needs a GPU or an Ascend. Pass --sink false.")
    if config.amp == "O0" and config.amp_dtype == "bfloat16":
        raise InputError("--amp_dtype bfloat16: needs --amp O2 or O3.")


def _mix_precision(network: nn.Cell, losses: Sequence[nn.Cell], config: TrainConfig) -> None:
    """The weights stay float32, and so does a cell that has asked for it with `to_float`."""
    cells = [cell for _, cell in cells_of(network)]
    exact = [c for c in cells if c.get_flags().get("fp32") or (config.amp == "O2" and isinstance(c, _NORMS))]
    for loss in losses:
        loss.to_float(ms.float32)
    network.to_float(getattr(ms, config.amp_dtype))
    for cell in exact:
        cell.to_float(ms.float32)


def _warn_of_stock_dropout(loss: nn.Cell) -> None:
    if any(isinstance(cell, _STOCK_DROPOUTS) for _, cell in cells_of(loss)):
        log.warning(
            "nn.Dropout keeps state that no checkpoint holds, so resuming will not be bit-exact. "
            "With stepcell.Dropout it is."
        )
