"""The settings that every task has."""

import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs
from attrs import field
from attrs.validators import ge, gt, le, lt, optional

Settings = Mapping[str, Any]

Format = Literal["mindir", "onnx", "ckpt", "pth", "coco", "yolo", "voc", "png", "jpg", "webp", "tif", "same"]

SOURCES = ("data", "data_url", "val_data")
RUN_ONLY = {"run_only": True}
"""Metadata for a task's field that belongs to one command, so that a model file does not bring it along."""
PATH: dict[str, Any] = {"path": True}
"""Metadata for a field that may name a file or a folder, which is then stored as an absolute path.

A model file holds and brings such a value only if it is one of the metadata's `words`, and else its `stand_in`.
"""
CODE = {"code": True}
"""Metadata for a field that may name a class, as `module:Class` or `file.py:Class`."""


def read_by(verbs: str) -> dict[str, Any]:
    """Metadata for a field that only these verbs read, and list in their help."""
    return {"verbs": verbs.split()}


TRAINING, LABELS, PREDICTING = (
    read_by("train check"),
    read_by("train check eval"),
    read_by("predict") | RUN_ONLY,
)
_DATA, _DEVICE = (
    read_by("train eval check find_lr convert"),
    read_by("train eval predict check find_lr replay"),
)
_STEP = read_by("train find_lr")


class Fetched(str):
    """The path of a local copy. It is stored as the URL that it stands for."""

    url: str

    @classmethod
    def of(cls, url: str, path: str) -> "Fetched":
        copy = cls(path)
        copy.url = url
        return copy


@attrs.frozen(kw_only=True)
class OptimizerConfig:
    """The optimizer.

    Args:
        name: SGD with momentum, Adam, or AdamW with decoupled decay.
        momentum: SGD's momentum.
        beta1: Adam's first-moment decay.
        beta2: Adam's second-moment decay.
        eps: Adam's epsilon.
        weight_decay: Decay of weights with two or more axes.
        decay_all: Decay norms and biases too.
        frozen: Parts that are not trained, by attribute path, such as `[backbone.stem]`.
        rates: Parts with their own multiple of the rate, such as `{backbone: 0.1}`.
        thaw: Parts that stay still for a first share of the run, such as `{flow: 0.25}`.
    """

    name: Literal["sgd", "adam", "adamw"] = "adam"
    momentum: float = field(default=0.9, validator=[ge(0), lt(1)])
    beta1: float = field(default=0.9, validator=[ge(0), lt(1)])
    beta2: float = field(default=0.999, validator=[ge(0), lt(1)])
    eps: float = field(default=1e-8, validator=gt(0))
    weight_decay: float = field(default=0.0, validator=ge(0))
    decay_all: bool = False
    frozen: list[str] = field(factory=list)
    rates: dict[str, float] = field(factory=dict)
    thaw: dict[str, float] = field(factory=dict)


@attrs.frozen(kw_only=True)
class ScheduleConfig:
    """The learning rate over the run. Times are shares of the run, so they scale with its length.

    Args:
        name: The shape after the warm-up. `plateau` is constant until the validation stops improving.
        warmup: The share of the run in which the rate climbs to `--lr`; from 1 up, a number of steps.
        warmup_from: The share of `--lr` that the climb starts from.
        milestones: Where `multistep` drops the rate.
        gamma: The factor of each `multistep` and `plateau` drop, and of the whole `exponential` decay.
        power: The exponent of `polynomial`.
        floor: The share of `--lr` at which `cosine` and `polynomial` end, and below which `plateau` does not go.
        patience: `plateau` drops after this many validations without a new best score.
        counting: Count steps as this model-zoo script does, so that the rates are its own, step for step.
    """

    name: Literal["constant", "multistep", "cosine", "polynomial", "exponential", "plateau"] = "cosine"
    warmup: float = field(default=0.0, validator=ge(0))
    warmup_from: float = field(default=0.0, validator=[ge(0), le(1)])
    milestones: list[float] = field(
        factory=lambda: [0.6, 0.85], validator=attrs.validators.deep_iterable([gt(0), le(1)])
    )
    gamma: float = field(default=0.1, validator=[gt(0), le(1)])
    power: float = field(default=2.0, validator=gt(0))
    floor: float = field(default=0.0, validator=[ge(0), le(1)])
    patience: int = field(default=2, validator=ge(1))
    counting: Literal["dncnn", "dncnn_gpu", "face", "faster_rcnn", "omnipose", "mindediting"] | None = None


@attrs.frozen(kw_only=True)
class LossScaleConfig:
    """Loss scaling.

    Args:
        name: `auto` is `dynamic` with `--amp O2` or `O3`, and `none` in full precision.
        value: The static scale, or the first dynamic one.
        factor: An overflow divides the dynamic scale by this; a window without one multiplies it.
        window: Steps without an overflow before the dynamic scale grows.
        floor: The lowest dynamic scale.
    """

    name: Literal["auto", "none", "static", "dynamic"] = "auto"
    value: float = field(default=65536.0, validator=gt(0))
    factor: float = field(default=2.0, validator=gt(1))
    window: int = field(default=2000, validator=ge(1))
    floor: float = field(default=1.0, validator=gt(0))


@attrs.frozen(kw_only=True)
class CacheConfig:
    """Frozen features, computed once.

    Args:
        cut: The part of the network whose results are cached, by attribute path: a cell, such as `backbone`, or a
            method. The weights that it reads are frozen.
        views: How many augmented versions of each training sample are kept. The epochs take them in turn.
        memory: The gigabytes that each rank keeps in memory. The rest goes to a temporary file in STEPCELL_CACHE.
    """

    cut: str | None = None
    views: int = field(default=4, validator=ge(1))
    memory: float = field(default=2.0, validator=ge(0))


@attrs.frozen(kw_only=True)
class TrainConfig:
    """Settings of every task.

    Args:
        data: A folder, archive, annotation file or split list. Without it: demo data and a shorter run.
        val_data: Validation data. Without it: the layout's own split, else a seeded hold-out.
        train_split: The layout's split to train on.
        val_split: The layout's split to validate on.
        data_format: How to read data that can be read in several ways. `check` names the choices.
        bit_depth: The bits in use in 16-bit images, such as a scientific camera's 12.
        skip_bad: Go on without files that cannot be read.
        out: The folder to write to. By default runs/<task>/<time>.
        weights: The model to start from, evaluate, predict with or export: a name that `models` lists, a file
            of ours or of PyTorch's, a URL, or hf://owner/repository/file.
        input: For `predict`: a file or folder.
        format: For `export`: mindir, onnx, ckpt or pth. For labels from `predict` and `convert`: coco, yolo or voc.
            For the pictures of `predict`: png, jpg, webp, tif, or the same as the input.
        dynamic: For `export` as ONNX: leave the batch size free, and the image's size where the network allows.
        zoo_names: For `export` as ckpt: name and lay out the tensors as the network's model-zoo script does.
        preset: `quick` takes minutes on a CPU; `paper` is the published recipe. Where a task has `auto`, that picks
            one from the data, and is the default with `--data`.
        steps: The run's length in updates.
        epochs: The run's length in passes over the data, in place of `--steps`.
        batch_size: Samples in a batch, on each rank.
        accumulate: Batches in an update.
        lr: The peak learning rate.
        clip_norm: The largest global norm of the gradient.
        ema: The decay of an average of the weights, which is then what is evaluated and saved.
        amp: O0 is float32; O2 is float16 but for norms and the loss; O3 is float16 but for the loss.
        amp_dtype: The half precision of `--amp`. bfloat16 needs no loss scale, and an Ascend 910B or a CPU
            with AVX-512 BF16. `eval` and `predict` run in float32, unless this is bfloat16 on such a CPU.
        seed: The seed of the weights, the order of the samples and all other randomness.
        deterministic: Be reproducible to the bit, on one compute thread.
        mode: `pynative` runs the step uncompiled, for debugging.
        jit_level: O1 lets MindSpore fuse the step's operators.
        resume: Go on from the newest sound checkpoint in `--out`, or start afresh if there is none.
        save_every: Steps between checkpoints. By default one at each validation, and every ten minutes.
        keep: How many checkpoints stay.
        val_every: Steps between validations. By default a quarter of the run, a twentieth with `plateau`,
            or every epoch with `--epochs`.
        log_every: Steps between log lines.
        logger: Also send the settings and the numbers to this experiment tracker.
        patience: Stop after this many validations without a new best score.
        max_time: Save and leave after this many seconds.
        max_skips: Stop and explain after this many non-finite steps in a row.
        ranks: Data-parallel ranks to start on this host.
        workers: Loaders of data for each rank. One is a background thread; more are processes.
        threads: Compute threads of each rank. By default OMP_NUM_THREADS, else its share of the cores.
        fast_kernels: Use the CPU fast path.
        profile: Time the data and the operators of a few steps.
        device_target: The backend.
        device_id: The card; with `--ranks` or msrun, the first one. By default DEVICE_ID, else 0.
        sink: Data sinking: queue batches in the card's memory.
        data_url: As `--data`, for a local path or an fsspec URL such as s3://bucket/data.zip.
        train_url: A local path or an fsspec URL that the run folder is copied to as it is written.
    """

    TASK: ClassVar[str | None] = None
    """The built-in task whose published models these settings can describe."""
    PRESETS: ClassVar[Mapping[str, Settings]] = {"quick": {}}
    """Settings by preset, nested or with dotted keys. `quick` is the class's own defaults."""
    DEMO: ClassVar[Settings] = {}
    """Settings laid over the `quick` preset when there is no `--data`."""
    DEMOS: ClassVar[Mapping[str, Settings]] = {}
    """The same for other presets, and for "published" models. A full-length run is cut to a few small steps."""
    BORROWED_PRESET: ClassVar[str | None] = None
    """The default preset for a network of another task."""
    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {}
    """What `predict` takes without `--weights`: the first published model that serves the user's settings."""
    WITH_DEFAULT_MODEL: ClassVar[Settings] = {}
    """Settings that hold only then, unless the user sets them: a model that was named is used as named."""
    DEFAULT_MODEL_NOTE: ClassVar[str] = "`models` lists the others."
    MINIATURES: ClassVar[Mapping[str, Settings]] = {}
    """For `doctor`, by title: the task's real data path, network and loss at the smallest size."""

    data: str | None = field(default=None, metadata=read_by("train eval export check find_lr convert"))
    val_data: str | None = field(default=None, metadata=read_by("train eval export check find_lr convert"))
    train_split: str | None = field(default=None, metadata=_DATA)
    val_split: str | None = field(default=None, metadata=_DATA)
    data_format: str | None = field(default=None, metadata=_DATA)
    bit_depth: int | None = field(
        default=None,
        validator=optional([ge(8), le(16)]),
        metadata=read_by("train eval predict check find_lr convert"),
    )
    skip_bad: bool = field(default=False, metadata=read_by("train eval predict check find_lr convert"))
    out: str | None = field(default=None, metadata=read_by("train eval predict export check find_lr convert"))
    weights: str | None = field(default=None, metadata=read_by("train eval predict export check find_lr"))
    input: str | None = field(default=None, metadata=read_by("predict replay"))
    format: Format = field(default="mindir", metadata=read_by("export convert"))
    dynamic: bool = field(default=False, metadata=read_by("export"))
    zoo_names: bool = field(default=False, metadata=read_by("export"))
    preset: str = field(default="quick", metadata=read_by("train check find_lr"))

    steps: int | None = 1000
    epochs: int | None = None
    batch_size: int = field(default=16, metadata=read_by("train eval predict check find_lr"))
    accumulate: int = field(default=1, metadata=_STEP)
    lr: float = 1e-3
    optimizer: OptimizerConfig = field(default=OptimizerConfig(), metadata=_STEP)
    schedule: ScheduleConfig = ScheduleConfig()
    cache: CacheConfig = field(default=CacheConfig(), metadata=read_by("train check find_lr"))
    clip_norm: float | None = field(default=None, metadata=_STEP)
    ema: float | None = field(default=None, validator=optional([gt(0), lt(1)]))
    amp: Literal["O0", "O2", "O3"] = field(default="O0", metadata=read_by("train check find_lr"))
    amp_dtype: Literal["float16", "bfloat16"] = field(
        default="float16", metadata=read_by("train eval predict")
    )
    loss_scale: LossScaleConfig = LossScaleConfig()
    seed: int = field(default=0, metadata=_DATA)
    deterministic: bool = False
    mode: Literal["graph", "pynative"] = field(default="graph", metadata=read_by("train find_lr replay"))
    jit_level: Literal["O0", "O1"] = "O0"

    resume: bool = field(default=False, metadata=read_by("train predict"))
    save_every: int | None = None
    keep: int = 3
    val_every: int | None = None
    log_every: int = 10
    patience: int | None = None
    max_time: float | None = None
    max_skips: int = 30

    ranks: int = field(default=1, metadata=read_by("train eval find_lr replay"))
    workers: int = field(default=1, metadata=_STEP)
    threads: int | None = field(default=None, metadata=_DEVICE)
    fast_kernels: bool = field(default=True, metadata=_DEVICE)
    profile: bool = False
    device_target: Literal["CPU", "GPU", "Ascend"] = field(default="CPU", metadata=_DEVICE)
    device_id: int | None = field(default=None, metadata=_DEVICE)
    sink: bool = False
    data_url: str | None = field(default=None, metadata=_DATA)
    train_url: str | None = None
    logger: Literal["mlflow", "wandb"] | None = None

    def __attrs_post_init__(self) -> None:
        _normalise(self)
        # Bounds are checked here, not by validators, which a task would lose by restating a field's default.
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"'{name}' must be > 0: {value}")
        for name in ("seed", "workers", "device_id"):
            if (value := getattr(self, name)) is not None and value < 0:
                raise ValueError(f"'{name}' must be >= 0: {value}")
        if self.steps is None and self.epochs is None:
            raise ValueError("'steps' or --epochs must give the run's length")


def _normalise(config: Any) -> None:
    """What Python programs hand to a constructor: a `Path` for text, and a dict for a group."""
    for own in attrs.fields(type(config)):
        value, group = getattr(config, own.name), attrs.has(type(own.default))
        if isinstance(value, os.PathLike) and "str" in str(own.type):
            value = os.fspath(value)
        elif group and isinstance(value, Mapping):
            value = attrs.evolve(own.default, **value)
        elif group and value is not None and not attrs.has(type(value)):
            raise TypeError(f"'{own.name}' must be a {type(own.default).__name__} or a dict: {value!r}")
        if attrs.has(type(value)):
            _normalise(value)
        object.__setattr__(config, own.name, value)


_POSITIVE = (
    *("steps", "epochs", "batch_size", "accumulate", "lr", "clip_norm", "save_every", "keep", "val_every"),
    *("log_every", "patience", "max_time", "max_skips", "ranks", "threads"),
)
