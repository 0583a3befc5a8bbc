"""The abstract trainer. A task overrides hooks, which only return objects; the verbs below them are final."""

import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, final

import attrs
import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Busy, Listener, Listing, Result, Validated
from stepcell.runtime.export.formats import export_model
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.loader import Loader
from stepcell.runtime.locate import spec_of
from stepcell.runtime.metric import Metric, Scores
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Facts, Indexable, Sampler, Samples, Shuffled, Source, Split, as_samples
from stepcell.runtime.state import Weights, cells_of, load_state, snapshot, state_of
from stepcell.runtime.weights.model_file import ModelFile
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.layers import storable
from stepcell.trainers.diagnostics import blackbox, check
from stepcell.trainers.engine import assembly, loop, validation
from stepcell.trainers.engine.assembly import Assembly, Objective
from stepcell.trainers.engine.optimizers import make_optimizer
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.engine.run import Run, Validator, find_checkpoint
from stepcell.trainers.engine.schedules import rate_table
from stepcell.trainers.engine.session import Session, open_session
from stepcell.trainers.weights import starting

__all__ = ["Objective", "Trainer"]


class Trainer(ABC):
    """Subclass it with a data set, a network and a loss. Annotate `config` to add settings, and so flags.

    Args:
        config: By default, the defaults of the class that `config` is annotated with.
        listeners: Callables that get each event of `stepcell.runtime.events`, on rank 0.
        quiet: Print nothing.
    """

    name: ClassVar[str]
    """The task's name in run folders and files. By default, the class's."""
    config: TrainConfig
    total_steps: int
    """The run's length, from `build_lr` on."""

    def __init__(
        self, config: TrainConfig | None = None, listeners: Iterable[Listener] = (), quiet: bool = False
    ) -> None:
        self.config = self.config_class()() if config is None else config
        self._listeners, self._quiet = list(listeners), quiet
        self._splits: dict[Split, Samples | None] = {}
        self._facts: Facts | None = None
        self._verb = "predict"

    def __init_subclass__(cls) -> None:
        cls.name = getattr(cls, "name", cls.__name__.lower())

    # Required hooks

    @abstractmethod
    def build_dataset(self, split: Split) -> Samples | Indexable | None:
        """The "train" or "val" split: a tuple of arrays for each index. None for "val" means no validation."""

    @abstractmethod
    def build_network(self) -> nn.Cell:
        """The cell that is saved, evaluated and exported, from `config` and `facts` alone."""

    @abstractmethod
    def build_loss(self, network: nn.Cell) -> nn.Cell:
        """A cell that holds `network` and any training-only parts: `(*batch) -> {name: mean over samples}`."""

    # Optional hooks

    def build_lr(self, steps_per_epoch: int) -> NDArray[np.float32]:
        """A rate for each of the `total_steps` steps."""
        return rate_table(self.config.schedule, self.config.lr, self.total_steps)

    def build_optimizer(self, params: list[ms.Parameter], lr: float) -> nn.Optimizer:
        """Any `nn.Optimizer`. `lr` is the table's peak; the step moves the optimizer's rates along the table."""
        return make_optimizer(self.config.optimizer, params, lr, self.total_steps)

    def build_objectives(self, network: nn.Cell, loss: nn.Cell, lr: float) -> list[Objective]:
        """What is optimised, in order, on every batch. A GAN returns two."""
        return [Objective("main", loss, self.build_optimizer(loss.trainable_params(), lr))]

    def build_metric(self) -> Metric | None:
        """The score of the "val" split. Without one, the validation loss serves."""
        return None

    def build_predictor(self, network: nn.Cell) -> Predictor:
        """How inputs are prepared, and outputs decoded and drawn."""
        return Predictor(network, self.config.batch_size)

    def build_sampler(self, samples: Samples) -> Sampler:
        """The order of the training samples."""
        return Shuffled(len(samples))

    def initial_weights(self, network: nn.Cell) -> Mapping[str, NDArray[Any]]:
        """Tensors by attribute path, such as a pretrained backbone's, for a new run without `--weights`."""
        return {}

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

    @cached_property
    def origin(self) -> ModelFile | None:
        """What `--weights` says of itself, if it is one of our own files."""
        path = Path(self.config.weights or "").expanduser()
        gone = self.config.resume and not path.exists()  # A checkpoint does not need the run's first weights.
        return ModelFile.read(path) if self.config.weights and not gone else None

    @property
    def ranks(self) -> Ranks:
        return Ranks.current()

    @property
    def training(self) -> bool:
        """Whether the verb builds a model from the data, or only uses the one in `--weights`."""
        return self._verb in ("train", "check", "replay")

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
        """Train, validate and save."""
        began = time.monotonic()
        with self._session("train") as session:
            loader, val = self._loader(), self._split("val")
            checkpoint = find_checkpoint(session)
            progress = Progress(**checkpoint.notes["progress"]) if checkpoint else Progress()
            machine, loss = self._assemble(session, loader, progress, fresh=checkpoint is None)
            validator = None if val is None else self._validator(session, loss)
            model = ModelFile(self.name, spec_of(type(self)), storable(self.config), self.facts, 0)
            run = Run(session, machine, loader, validator, model, progress, self.total_steps)
            run.begin(checkpoint, val)
            return loop.train(run, began)

    @final
    def evaluate(self) -> Result:
        """Score `config.weights` on the validation split."""
        with self._session("eval") as session:
            network = self._trained()
            if not (self.data or self.val_data or self.origin):
                raise InputError("eval: the weights name no validation data. Give --val_data or --data.")
            validator = self._validator(session, network=network)
            session.emit(
                Listing(self.name, {"device": str(session.device), "val": self.samples("val").describe()})
            )
            session.emit(Busy("Evaluating"))
            scores = validator.score({})
            session.emit(Validated(0, scores, best=False))
            validation.warn_if_beaten(validator.metric, scores)
            return session.report(scores, self.origin.step if self.origin else 0)

    @final
    def predict(self) -> list[Path]:
        """Run `config.weights` on `config.input`, and return the files written."""
        with self._session("predict") as session:
            source = session.input()
            predictor = self.build_predictor(assembly.speed_up(self._trained(), self.config, session.device))
            session.emit(Busy("Predicting"))
            return session.deliver(predictor.predict(source, session.out))

    @final
    def export(self) -> list[Path]:
        """Write `config.weights` in `config.format`, if the file then agrees with the network."""
        with self._session("export") as session:
            network = self._trained()
            predictor = self.build_predictor(network)
            example = predictor.example(validation.validation_sample(self._example_split(), 0))
            about = {"task": self.name, **self.facts, **predictor.describe()}
            session.emit(Busy("Exporting"))
            arguments = (network, example, self.config.format, session.out, about, self._network)
            exported = export_model(*arguments, difference=predictor.difference)
            session.emit(
                Listing("export", {"largest difference from the network": f"{exported.difference:.2g}"})
            )
            return session.deliver(exported.files)

    @final
    def check(self) -> Result:
        """Read all data and test the gradients, without training. What would ruin a run raises `InputError`."""
        with self._session("check") as session:
            splits = {
                name: found for name in typing.get_args(Split) if (found := self._split(name)) is not None
            }
            session.emit(Busy("Reading the data"))
            check.refuse(check.audit(splits, session.emit))
            loader, metric = self._loader(), self.build_metric() if "val" in splits else None
            predictor = self.build_predictor(self._network())
            scores, errors = check.ideal_scores(predictor, metric, splits.get("val"))
            session.emit(Busy("Taking gradients"))
            machine, _ = self._assemble(session, loader, Progress(), fresh=True)
            errors += check.gradients(machine, loader.batch(0), session.emit)
            scores = attrs.evolve(scores, pictures=check.augmented(loader))
            return session.report(scores, 0, "training samples, as the network gets them", errors)

    @final
    def replay(self) -> Mapping[str, str]:
        """Repeat the step in the black box `config.input`, uncompiled, and say where it goes wrong."""
        with self._session("replay") as session:
            machine, _ = self._assemble(session, self._loader(), Progress(), fresh=False)
            findings = blackbox.replay(machine, session.input(), self.ranks)
            session.emit(Listing("replay", findings))
            return findings

    @final
    def predictor(self) -> Predictor:
        """`config.weights`, ready to be called on arrays."""
        with self._session("predict") as session:
            return self.build_predictor(assembly.speed_up(self._trained(), self.config, session.device))

    # From hooks to parts

    @contextmanager
    def _session(self, verb: str) -> Iterator[Session]:
        self._verb, self._facts = verb, None
        with open_session(self.name, verb, self.config, self._listeners, self._quiet) as session:
            yield session

    def _split(self, split: Split) -> Samples | None:
        if split not in self._splits:
            self._splits[split] = as_samples(self.build_dataset(split), split)
        return self._splits[split]

    def _example_split(self) -> Samples:
        return self._split("val") or self.samples("train")

    def _loader(self) -> Loader:
        samples = self.samples("train")
        return Loader(
            samples, self.build_sampler(samples), self.config.batch_size, self.config.seed, self.ranks
        )

    def _network(self) -> nn.Cell:
        return assembly.built("build_network", self.build_network())

    def _load(self, network: nn.Cell, whole: bool) -> None:
        path = Path(typing.cast(str, self.config.weights)).expanduser()
        starting.install(network, self.adapt_weights(starting.read(path), network), path, whole)

    def _trained(self) -> nn.Cell:
        if not self.config.weights:
            raise InputError(f"{self._verb} needs --weights, such as a run's best.safetensors.")
        if self.origin and self.origin.task != self.name:
            raise InputError(
                f"--weights {self.config.weights}: is a {self.origin.task} model. Run that task."
            )
        network = self._network()
        self._load(network, whole=True)
        return network

    def _assemble(
        self, session: Session, loader: Loader, progress: Progress, fresh: bool
    ) -> tuple[Assembly, nn.Cell]:
        config, per_step = self.config, loader.stride * self.config.accumulate
        self.total_steps = progress.total_steps(config, len(loader.sampler), per_step)
        ms.set_seed(config.seed)
        network = self._network()
        if fresh and config.weights:
            self._load(network, whole=False)
        elif fresh:
            load_state(network, self.initial_weights(network))
        loss = assembly.built("build_loss", self.build_loss(network))
        assembly.prepare(network, loss, config)
        rates = np.asarray(self.build_lr(max(1, len(loader.sampler) // per_step)), np.float32)
        if rates.ndim != 1 or len(rates) < self.total_steps or not rates.max() > 0:
            raise InputError(
                f"build_lr: return a rate for each of the {self.total_steps} steps, some above 0."
            )
        objectives = self.build_objectives(network, loss, float(rates.max()))
        return Assembly(network, objectives, rates, config, session.device), loss

    def _validator(
        self, session: Session, trained_loss: nn.Cell | None = None, network: nn.Cell | None = None
    ) -> Validator:
        """Validation runs on a copy of the network: in eval mode, in float32, and with the averaged weights."""
        copy = self._network() if network is None else network
        if trained_loss is not None and any(cell is copy for _, cell in cells_of(trained_loss)):
            raise InputError("build_network: returned the same cell twice. Build a new one at every call.")
        metric, samples = self.build_metric(), self.samples("val")
        predictor = self.build_predictor(copy) if metric else validation.LossPredictor(self.build_loss(copy))
        assembly.speed_up(predictor.network, self.config, session.device)

        def score(weights: Weights) -> Scores:
            if metric is None and trained_loss is not None:
                load_state(predictor.network, snapshot(state_of(trained_loss)))
            load_state(copy, weights)
            return validation.score(predictor, metric or validation.MeanLoss(), samples, self.ranks)

        return Validator(metric or validation.MeanLoss(), score)
