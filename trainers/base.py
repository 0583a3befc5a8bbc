"""The abstract trainer. A task overrides hooks, which only return objects; the verbs below them are final."""

import logging
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, final

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Busy, Listener, Result
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.metric import Metric
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Facts, Indexable, Sampler, Samples, Shuffled, Source, Split
from stepcell.runtime.sources.adopting import adopt
from stepcell.runtime.sources.batching import Arguments, Collate
from stepcell.runtime.sources.inputs import ManyInputs
from stepcell.runtime.state import Weights
from stepcell.trainers import verbs
from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.trainers.configs.layers import with_recipe
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.recipes import AUTO, Recipe, given_settings
from stepcell.trainers.engine.assembly import Objective
from stepcell.trainers.engine.callbacks import Callback
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.engine.parts import Fitted, Parts
from stepcell.trainers.engine.schedules import rate_table
from stepcell.trainers.engine.session import Session, open_session
from stepcell.weights.file import WeightsFile, close_weights, open_weights
from stepcell.weights.model_file import ModelFile
from stepcell.weights.placing import pretrained_parts

log = logging.getLogger(__name__)

__all__ = ["Objective", "Trainer"]


class Trainer(ABC):
    """Subclass it with a data set, a network and a loss. Annotate `config` to add settings, and so flags.

    Args:
        config: By default, the defaults of the class that `config` is annotated with.
        listeners: Callables that get each event of `stepcell.runtime.events`, on rank 0.
        quiet: Print nothing.
        callbacks: They come after those of `build_callbacks`.
    """

    name: ClassVar[str]
    """The task's name in run folders and files. By default, the class's."""
    config: TrainConfig
    total_steps: int
    """The run's length, from `build_lr` on."""
    training: bool = False
    """Whether the hooks build a model from the data (`fit`, `check`, `replay`), or for the one in `--weights`."""

    def __init__(
        self,
        config: TrainConfig | None = None,
        listeners: Iterable[Listener] = (),
        quiet: bool = False,
        callbacks: Iterable[Callback | ms.train.Callback] = (),
    ) -> None:
        self.config = self.config_class()() if config is None else config
        self._listeners, self._quiet, self._callbacks = list(listeners), quiet, list(callbacks)
        self._splits: dict[Split, Samples | None] = {}
        self._facts: Facts | None = None
        self._fitted: Fitted | None = None
        self._chosen_recipe: Recipe | None = None

    def __init_subclass__(cls, is_task: bool = True) -> None:
        if is_task:  # A mere base of tasks must not hand its name down to them.
            cls.name = getattr(cls, "name", cls.__name__.lower())

    # Required hooks

    @abstractmethod
    def build_dataset(self, split: Split) -> Samples | Indexable | Iterable[Any] | None:
        """The "train" or "val" split: tuples or dicts of arrays, by index, from a pipeline or from any iterable.

        None for "val" means no validation.
        """

    @abstractmethod
    def build_network(self) -> nn.Cell:
        """The cell that is saved, evaluated and exported, from `config` and `facts` alone."""

    @abstractmethod
    def build_loss(self, network: nn.Cell) -> nn.Cell:
        """A cell that holds `network` and any training-only parts: `(*batch) -> {name: mean over samples}`."""

    # Optional hooks

    collate: Collate | None = None
    """Define `collate(self, samples)` to make a batch, a tuple or a dict, of samples that differ in size."""

    def choose_recipe(self, given: Settings) -> Recipe:
        """What the preset `auto` stands for on this data. `given` holds the user's own settings, by dotted name.

        A subclass that inherits this hook trains with `quick`, unless `--preset auto` is given.
        """
        return Recipe("quick", "the task chooses no other")

    def build_lr(self, steps_per_epoch: int) -> NDArray[np.float32]:
        """A rate for each of the `total_steps` steps."""
        return rate_table(self.config.schedule, self.config.lr, self.total_steps, steps_per_epoch)

    def build_optimizer(self, params: list[ms.Parameter], lr: float) -> nn.Optimizer:
        """Any `nn.Optimizer`. `lr` is the table's peak; the step moves the optimizer's rates along the table."""
        return make_optimizer(self.config.optimizer, params, lr, self.total_steps)

    def build_objectives(self, network: nn.Cell, loss: nn.Cell, lr: float) -> list[Objective]:
        """What is optimised, in order, on every batch. A GAN returns two."""
        return [Objective("main", loss, self.build_optimizer(loss.trainable_params(), lr))]

    def build_metric(self) -> Metric | ms.train.Metric | Mapping[str, ms.train.Metric] | None:
        """The score of the "val" split; in a dict, the first picks the best model. Without one, the loss does."""
        return None

    def build_callbacks(self) -> Sequence[Callback | ms.train.Callback]:
        """Code that runs between the steps, on every rank, and may stop, save or validate."""
        return []

    def build_predictor(self, network: nn.Cell) -> Predictor:
        """How inputs are prepared, and outputs decoded and drawn."""
        kind = ManyInputs if len(Arguments.of(network).required) > 1 else Predictor
        return kind(network, self.config.batch_size)

    def build_sampler(self, samples: Samples) -> Sampler:
        """The order of the training samples."""
        return Shuffled(len(samples))

    def initial_weights(self, network: nn.Cell) -> Mapping[str, NDArray[Any]]:
        """Tensors by attribute path, for a new run without `--weights`. By default, pretrained backbones'."""
        return pretrained_parts(network)

    def adapt_weights(self, weights: Weights, network: nn.Cell) -> Mapping[str, NDArray[Any]]:
        """Rename or drop the tensors of `--weights` before they are matched to `network`."""
        return weights

    # What hooks may read

    @classmethod
    def config_class(cls) -> type[TrainConfig]:
        return typing.get_type_hints(cls)["config"]

    @cached_property
    def data(self) -> Path | None:
        """`--data` or `--data_url`, fetched and unpacked. None asks for demo data."""
        source = self.config.data or self.config.data_url
        return fetch(source) if source else None

    @cached_property
    def val_data(self) -> Path | None:
        return fetch(self.config.val_data) if self.config.val_data else None

    @property
    def source(self) -> Source:
        """All the data flags together."""
        names = ("train_split", "val_split", "skip_bad", "seed", "data_format", "bit_depth")
        return Source(data=self.data, val_data=self.val_data, **{n: getattr(self.config, n) for n in names})

    @property
    def origin(self) -> ModelFile | None:
        """What `--weights` says of itself; after `fit`, what the trained model does."""
        if self._fitted and not self.training:
            return self._fitted.model
        file = self._weights_file  # Published architectures mean nothing to a task that builds none.
        return file.model if file and (self.config.TASK or not file.recognised) else None

    @property
    def ranks(self) -> Ranks:
        return Ranks.current()

    @property
    def facts(self) -> Facts:
        """What is known of the data, such as class names: from the training split, or from the model file."""
        if self._facts is None:
            if self.origin and not self.training:
                self._facts = self.origin.facts
            else:
                self._facts = self.samples("train").facts()
        return self._facts

    def samples(self, split: Split) -> Samples:
        """The split, built once."""
        if (samples := self._split(split)) is None:
            raise InputError(f'build_dataset: returned None for the "{split}" split, which is needed here.')
        return samples

    # Verbs

    @final
    def fit(self) -> Result:
        """Train, validate and save. From then on, this trainer's other verbs use the weights that it ended with."""
        with self._open("train", training=True) as (parts, session):
            result, self._fitted = verbs.fit(parts, session, self._callbacks)
            return result

    @final
    def evaluate(self) -> Result:
        """Score `config.weights` on the validation split."""
        with self._open("eval") as (parts, session):
            return verbs.evaluate(parts, session)

    @final
    def predict(self) -> list[Path]:
        """Run `config.weights` on `config.input`, and return the files written."""
        with self._open("predict") as (parts, session):
            source, predictor = session.input(), parts.predictor()
            predictor.listener = session.emit
            session.emit(Busy("Predicting"))
            return session.output.deliver(predictor.predict(source, session.output.path))

    @final
    def export(self) -> list[Path]:
        """Write `config.weights` in `config.format`, if the file then agrees with the network."""
        with self._open("export") as (parts, session):
            return verbs.export(parts, session)

    @final
    def check(self) -> Result:
        """Read all data and test the gradients, without training. What would ruin a run raises `InputError`."""
        with self._open("check", training=True) as (parts, session):
            return verbs.check(parts, session)

    @final
    def find_lr(self) -> Result:
        """Plot the loss under a rising learning rate. `metrics["lr"]` is the suggestion. No weights are kept."""
        with self._open("find_lr", training=True) as (parts, session):
            return verbs.find_lr(parts, session)

    @final
    def replay(self) -> Mapping[str, str]:
        """Repeat the step in the black box `config.input`, uncompiled, and say where it goes wrong."""
        with self._open("replay", training=True) as (parts, session):
            return verbs.replay(parts, session)

    @final
    def predictor(self) -> Predictor:
        """`config.weights`, ready to be called on arrays."""
        with self._open("predict") as (parts, _):
            return parts.predictor()

    @contextmanager
    def _open(self, verb: str, training: bool = False) -> Iterator[tuple[Parts, Session]]:
        self.training, self._facts = training, None
        if self.config.preset == AUTO and self._chosen_recipe and not training:
            self.config = with_recipe(self.config, self._chosen_recipe)
        if self._fitted and self._fitted.config.weights != self.config.weights:
            self._fitted = None
        config, fitted = self.config, self._fitted
        if (
            fitted and verb == "eval" and config.out == fitted.config.out
        ):  # The run keeps its own result.json.
            config = attrs.evolve(config, out=str(fitted.folder / verb), train_url=None)
        vars(self).pop("_weights_file", None)  # The flag or the file may have changed since the last verb.
        with open_session(self.name, verb, config, self._listeners, self._quiet) as session:
            try:
                if config.preset == AUTO and training:
                    self._take_recipe()
                file = None if fitted and not training else self._weights_file
                yield Parts(self.name, self, self._split, session.device, file, fitted), session
            finally:
                close_weights()

    def _take_recipe(self) -> None:
        """A subclass's hooks may count on the network of `quick`, so it has to ask for an inherited choice."""
        given, own = given_settings(self.config), type(self)
        if "preset" in given or ("choose_recipe" in vars(own) and type(self.config) is own.config_class()):
            self._chosen_recipe = self.choose_recipe(given)
            log.info("Preset %s, since %s.", self._chosen_recipe.preset, self._chosen_recipe.reason)
        else:
            self._chosen_recipe = Recipe("quick", "")
        self.config = with_recipe(self.config, self._chosen_recipe)
        self._splits, self._facts = {}, None
        vars(self).pop("_weights_file", None)

    @cached_property
    def _weights_file(self) -> WeightsFile | None:
        config = self.config
        try:
            outputs = (
                net.onnx.outputs if isinstance(net := getattr(config, "net", None), NamedNetwork) else None
            )
            return open_weights(config.weights).for_task(config.TASK, outputs) if config.weights else None
        except InputError:
            if config.resume and self.training:
                return None  # A checkpoint does not need the run's first weights.
            raise

    def _split(self, split: Split) -> Samples | None:
        if split not in self._splits:
            config, build = self.config, partial(self.build_dataset, split)
            self._splits[split] = adopt(build, split, config.seed, config.batch_size, self.ranks.size)
        return self._splits[split]
