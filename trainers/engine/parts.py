"""From a trainer's hooks to the parts that the verbs work with."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.loader import Loader
from stepcell.runtime.locate import spec_of
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.process.device import Device
from stepcell.runtime.samples import Facts, Sampler, Samples, Shuffled, Split
from stepcell.runtime.sources.adopting import warn_if_inexact
from stepcell.runtime.sources.batching import Arguments, Batcher, Collate, SingleSamples
from stepcell.runtime.sources.stock_metrics import as_metric
from stepcell.runtime.sources.streams import Stream
from stepcell.runtime.state import Weights, cells_of, load_state
from stepcell.runtime.stream_loader import StreamLoader
from stepcell.runtime.turns import in_turn
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine import assembly, memory
from stepcell.trainers.engine.assembly import Assembly, Objective
from stepcell.trainers.engine.cache import FeatureCache, KeptFeatures
from stepcell.trainers.engine.cut import Cut
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.engine.schedules import table_steps
from stepcell.trainers.engine.validation import LossPredictor, MeanLoss, Validator
from stepcell.trainers.step import rate_stride
from stepcell.trainers.tasks import TASKS, trainer_spec
from stepcell.weights.file import WeightsFile, open_weights
from stepcell.weights.model_file import ModelFile
from stepcell.weights.placing import place

log = logging.getLogger(__name__)


class Hooks(Protocol):
    """What the engine asks of a `Trainer`, where each is documented."""

    config: TrainConfig
    total_steps: int
    collate: Collate | None

    @property
    def facts(self) -> Facts: ...
    @property
    def origin(self) -> ModelFile | None: ...
    def samples(self, split: Split) -> Samples: ...
    def build_network(self) -> nn.Cell: ...
    def build_loss(self, network: nn.Cell) -> nn.Cell: ...
    def build_lr(self, steps_per_epoch: int) -> Any: ...
    def build_objectives(self, network: nn.Cell, loss: nn.Cell, lr: float) -> list[Objective]: ...
    def build_metric(self) -> Any: ...
    def build_callbacks(self) -> Sequence[Any]: ...
    def build_predictor(self, network: nn.Cell) -> Predictor: ...
    def build_sampler(self, samples: Samples) -> Sampler: ...
    def initial_weights(self, network: nn.Cell) -> Mapping[str, Any]: ...
    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Mapping[str, Any]: ...


@attrs.frozen(eq=False)
class Fitted:
    """What `fit` ended with."""

    config: TrainConfig
    model: ModelFile
    weights: Weights
    folder: Path


@attrs.frozen
class Parts:
    task: str
    hooks: Hooks
    split: Callable[[Split], Samples | None]
    """As `hooks.samples`, but None for a split that the task does not have."""
    device: Device
    file: WeightsFile | None
    """The file that `--weights` names."""
    fitted: Fitted | None

    def loader(self) -> Loader:
        samples, config = self.hooks.samples("train"), self.hooks.config
        batcher, ranks = self._batcher(scoring=False), self.device.ranks
        warn_if_inexact(samples)
        if isinstance(samples, Stream) and config.epochs and samples.length is None:
            samples.measure()
        sampler = self.hooks.build_sampler(samples)
        if not isinstance(samples, Stream):
            return Loader(samples, sampler, config.batch_size, config.seed, ranks, batcher)
        if not isinstance(sampler, Shuffled):
            raise InputError("build_sampler: cannot order a stream. Sample in the stream, or return a list.")
        return StreamLoader(samples, config.batch_size, config.seed, ranks, batcher)

    def singly(self, samples: Samples, scoring: bool = True) -> Samples:
        """A split for the predictor and the metric or, unless `scoring`, for the loss."""
        return SingleSamples(samples, self._batcher(scoring))

    @in_turn
    def network(self) -> nn.Cell:
        return assembly.built("build_network", self.hooks.build_network())

    def metric(self) -> Metric | None:
        return as_metric(self.hooks.build_metric(), self.hooks.config.batch_size)

    def trained(self, verb: str) -> nn.Cell:
        """The network with the weights of `fit`, or else with `--weights`."""
        config, origin = self.hooks.config, self.hooks.origin
        if not (config.weights or self.fitted):
            raise InputError(f"{verb} needs --weights, such as a run's best.safetensors.")
        if origin and self.task not in (origin.task, origin.provenance.opens_as):
            raise InputError(
                f"--weights {config.weights}: is a model of the task {origin.task}. Run that task."
            )
        if origin and origin.needs_its_trainer and spec_of(type(self.hooks)) in map(trainer_spec, TASKS):
            raise InputError(
                f"--weights {config.weights}: was trained by {origin.trainer}, which changes more than "
                f"training. Name that class in place of {self.task}."
            )
        network = self.network()
        if self.fitted:
            load_state(network, self.fitted.weights)
        else:
            self._load_weights(network, whole=True)
        return network

    def predictor(self) -> Predictor:
        network = assembly.speed_up_prediction(
            self.trained("predict"), self.hooks.config, self.device, half=True
        )
        return self.hooks.build_predictor(network)

    @in_turn
    def assemble(
        self, loader: Loader, progress: Progress, fresh: bool, rates: NDArray[np.float32] | None = None
    ) -> tuple[Assembly, nn.Cell]:
        """The train steps and the main loss. Unless `fresh`, a checkpoint will bring the weights.

        `rates` replace the run's length and its schedule.
        """
        hooks, config = self.hooks, self.hooks.config
        per_step = loader.stride * config.accumulate
        if config.sink and loader.samples.sequential:
            raise InputError(
                "--sink true: needs a data set that can be indexed, not a stream. Pass --sink false."
            )
        loader.sink = config.sink
        hooks.total_steps = total = (
            progress.total_steps(config, len(loader.sampler), per_step) if rates is None else len(rates)
        )
        ms.set_seed(config.seed)
        network = self.network()
        if fresh and config.weights:
            self._load_weights(network, whole=False)
        elif fresh:
            load_state(network, hooks.initial_weights(network))
        loss = assembly.built("build_loss", hooks.build_loss(network))
        assembly.prepare(network, loss, config)
        cache = None
        if config.cache.cut:
            fast = assembly.speed_up(loss, config, self.device)
            assembly.speed_up_prediction(Cut.of(network, config.cache.cut).cell, config, self.device)
            cache = FeatureCache(config.cache, network, fast, loader)
        if rates is None:
            rates = np.asarray(hooks.build_lr(loader.steps_per_epoch(config.accumulate, total)), np.float32)
        if (
            rates.ndim != 1
            or (len(rates) < total and len(rates) != len(table_steps(total)))
            or not rates.max() > 0
        ):
            raise InputError(f"build_lr: return a rate for each of the {total} steps, some above 0.")
        objectives = hooks.build_objectives(network, loss, float(rates.max()))
        _require_one_order(objectives, loss, loader.batcher.names)
        if cache:
            cache.switch_on([objective.loss for objective in objectives], total * per_step)
        stride = rate_stride(total) if len(rates) < total else 1
        assembled = Assembly(network, objectives, rates, config, self.device, stride, cache)
        memory.require_fit(list(assembled.steps.values()), loader.first, config.batch_size, self.device)
        return assembled, loss

    def validator(
        self,
        network: nn.Cell,
        trained_loss: nn.Cell | None = None,
        cache: FeatureCache | None = None,
        half: bool = False,
    ) -> Validator:
        """`network` is not the one in training: it stays in eval mode, and gets the averaged weights.

        It runs in float32, unless `half` lets `--amp_dtype` choose.
        """
        hooks, config = self.hooks, self.hooks.config
        if trained_loss is not None and any(cell is network for _, cell in cells_of(trained_loss)):
            raise InputError("build_network: returned the same cell twice. Build a new one at every call.")
        metric = self.metric()
        samples = self.singly(hooks.samples("val"), scoring=bool(metric))
        if metric:
            predictor, trained_loss = hooks.build_predictor(network), None
        else:
            predictor = LossPredictor(hooks.build_loss(network), config.batch_size)
        assembly.speed_up_prediction(predictor.network, config, self.device, half)
        kept = KeptFeatures(network, cache) if cache else None
        return Validator(
            network, predictor, metric or MeanLoss(), samples, self.device.ranks, trained_loss, kept
        )

    def _load_weights(self, network: nn.Cell, whole: bool) -> None:
        config = self.hooks.config
        file = self.file or open_weights(str(config.weights))  # which says why it could not be opened
        settings = config if config.TASK else None
        load_state(
            network, place(file, network, whole=whole, config=settings, adapt=self.hooks.adapt_weights)
        )
        if not (whole or config.cache.cut) and config.lr > 2 * (
            safe := file.fine_tuning.get("lr", config.lr)
        ):
            message = "--lr %g may ruin what %s has learnt. Its fine-tuning rate is %g."
            log.warning(message, config.lr, file.label, safe)

    def _batcher(self, scoring: bool) -> Batcher:
        def arguments() -> tuple[Arguments, Arguments]:
            network = self.network()
            loss = assembly.built("build_loss", self.hooks.build_loss(network))
            return Arguments.of(network), Arguments.of(loss)

        return Batcher(self.hooks.collate, arguments, scoring)


def _require_one_order(objectives: Sequence[Objective], loss: nn.Cell, keys: Sequence[str]) -> None:
    """Every objective gets the batch as `loss` takes it."""
    for objective in objectives if keys else ():
        own = Arguments.of(objective.loss)
        if own.required and own != Arguments.of(loss) and not own.fits_in_order(keys):
            raise InputError(f"build_objectives: the loss of {objective.name} must take {', '.join(keys)}.")
