"""The settings of the face task."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import attrs
from attrs import field
from attrs.validators import and_, ge, gt, le, lt, optional

from stepcell.trainers.configs.base import (
    CODE,
    PATH,
    PREDICTING,
    RUN_ONLY,
    TRAINING,
    OptimizerConfig,
    ScheduleConfig,
    Settings,
    read_by,
)
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig, untiled

MARGINS = {"combined": (1.0, 0.3, 0.2), "arcface": (1.0, 0.5, 0.0), "cosface": (1.0, 0.0, 0.4)}


@attrs.frozen(kw_only=True)
class FaceNetConfig(NamedNetwork):
    """The network.

    Args:
        name: The model zoo's ResNet (r9, r18, r34, r50, r100, r152), InsightFace's IResNet (ir9 to ir152),
            mobilefacenet, or your `module:Class`, which gets the `size` and `embedding` that it names.
        width: Channels of the first stage. The published networks have 64.
        embedding: The embedding's length. By default 8 times the width, and 4 times in the beta stage.
        se: Squeeze-and-excitation in each block. By default only in a ResNet's base stage.
        pre_bn: A BatchNorm before each block and before the head. By default only in the base stage.
        prelu: PReLU in place of ReLU. By default only in IResNet.
        last_bn: A ResNet's embedding ends in a BatchNorm. The model zoo's `eval.py` and `export.py` leave it out.
        dropout: The share of features that a ResNet's head drops.
    """

    TASK: ClassVar[str] = "face"

    name: str = field(default="ir9", metadata=CODE)
    width: int = field(default=16, validator=ge(1))
    embedding: int | None = field(default=None, validator=optional(ge(2)))
    se: bool | None = None
    pre_bn: bool | None = None
    prelu: bool | None = None
    last_bn: bool | None = None
    dropout: float = field(default=0.2, validator=[ge(0), lt(1)])


@attrs.frozen(kw_only=True)
class MarginConfig:
    """The true identity's logit is scale * (cos(a * angle + m) - b).

    Args:
        name: Sets (a, m, b): `combined` (1, 0.3, 0.2), `arcface` (1, 0.5, 0) or `cosface` (1, 0, 0.4).
        a: The factor of the angle, in place of the named one.
        m: Radians added to the angle, in place of the named ones.
        b: What is taken off the cosine, in place of the named amount.
        scale: The factor from cosines to logits. Many thousands of identities want 32 to 64.
    """

    # An angular margin costs least at a cosine of -1, so a small network on hard data can collapse to there.
    name: Literal["combined", "arcface", "cosface"] = "cosface"
    a: float | None = field(default=None, validator=optional(and_(gt(0.0), le(4.0))))
    m: float | None = field(default=None, validator=optional(and_(ge(0.0), le(1.5))))
    b: float | None = field(default=None, validator=optional(and_(ge(0.0), le(2.0))))
    scale: float = field(default=16.0, validator=[gt(0), le(1000)])

    def terms(self) -> list[float]:
        """a, m and b."""
        given = (self.a, self.m, self.b)
        return [named if own is None else own for own, named in zip(given, MARGINS[self.name], strict=True)]


@attrs.frozen(kw_only=True)
class AugmentConfig:
    """Random changes to training faces.

    Args:
        mirror: Mirror half of them.
        shift: The largest shift, as a share of the side.
        zoom: The largest change in size, as a share.
        rotation: The largest turn, in degrees.
        light: The largest change in brightness, contrast and saturation, as a share.
        erase: The chance that a rectangle is covered.
    """

    mirror: bool = True
    shift: float = field(default=0.04, validator=[ge(0), lt(1)])
    zoom: float = field(default=0.06, validator=[ge(0), lt(1)])
    rotation: float = field(default=6.0, validator=[ge(0), le(180)])
    light: float = field(default=0.2, validator=[ge(0), le(1)])
    erase: float = field(default=0.2, validator=[ge(0), le(1)])


_MIRROR_ONLY: Settings = {"shift": 0.0, "zoom": 0.0, "rotation": 0.0, "light": 0.0, "erase": 0.0}
_PUBLISHED: Settings = {
    "input_size": [112, 112],
    "net.width": 64,
    "margin.scale": 64.0,
    "augment": _MIRROR_ONLY,
    "steps": None,
    "optimizer.name": "sgd",
    "amp": "O2",
}
_DEMO: Settings = {"input_size": [32, 32], "augment": _MIRROR_ONLY, "steps": 160, "val_every": 80}
# The published margins and optimizers on a small network. At full size, one validation takes a CPU many minutes.
_SCALED_DOWN: Settings = {**_DEMO, "net.width": 16, "margin.scale": 16.0, "batch_size": 64, "amp": "O0"}


@attrs.frozen(kw_only=True)
class FaceConfig(PictureConfig):
    """Face recognition: embeddings of faces, trained with a margin softmax.

    Args:
        stage: `beta` is the slim network for deployment. It starts from the `--weights` of a `base` run.
        beta_rate: The beta stage's peak learning rate, as a multiple of `--lr`.
        input_size: The height and width that faces are resized to, as `[112, 112]`.
        input_std: The network gets (x - 127.5) / this, of values from 0 to 255.
        detector: `yunet`, or a YuNet file: find and align the faces in whole photographs. It is the default for
            published models. With `null`, every image is one cropped and aligned face.
        frozen_statistics: Keep BatchNorm's statistics as `--weights` has them. Its scale and shift still train.
        model_parallel: Split the class weights and their optimizer state over the ranks.
        sample_rate: Partial FC: the share of the identities that each step compares with.
        per_identity: Draw every identity equally often, this many faces at a time. By default, shuffle faces.
        flip_test: Add each embedding to that of the mirrored face.
        gallery: For `predict`: known people, as a folder for each, as images named after them, or as the
            `gallery.npz` of an earlier `predict`.
        threshold: For `predict`: the cosine that a match must exceed. By default the validated one.
    """

    TASK: ClassVar[str | None] = "face"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "quick": {},
        "paper": {
            **_PUBLISHED,
            "net.name": "r100",
            "net.dropout": 0.6,
            "margin.name": "combined",
            "per_identity": 2,
            "epochs": 20,
            "batch_size": 192,
            "lr": 0.4,
            "beta_rate": 0.1,
            "optimizer.weight_decay": 2e-4,
            "schedule": {"name": "multistep", "warmup": 0.1, "milestones": [0.4, 0.7, 0.9]},
            "save_every": 1000,
        },
        "arcface": {
            **_PUBLISHED,
            "net.name": "ir50",
            "net.dropout": 0.0,
            "margin.name": "arcface",
            "epochs": 25,
            "batch_size": 128,
            "lr": 0.2,
            "optimizer.weight_decay": 5e-4,
            "optimizer.decay_all": True,
            "schedule": {"name": "polynomial", "warmup": 0.08},
            "clip_norm": 5.0,
        },
    }
    DEMO: ClassVar[Settings] = _DEMO
    DEMOS: ClassVar[Mapping[str, Settings]] = {
        "paper": {**_SCALED_DOWN, "net.name": "r9", "net.dropout": 0.2, "lr": 0.1},
        "arcface": {**_SCALED_DOWN, "net.name": "ir9"},
    }

    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {"mobilefacenet": {"net.name": "mobilefacenet"}}
    MINIATURES: ClassVar[Mapping[str, Settings]] = {
        "face": {"net.width": 4, "net.embedding": 8, "input_size": [16, 16], "batch_size": 4}
    }

    steps: int | None = 1200
    batch_size: int = 64
    lr: float = 0.01
    # In a run this short, SGD's first steps inflate the weights, and its later ones hardly move them.
    optimizer: OptimizerConfig = OptimizerConfig(name="adamw", weight_decay=0.2)
    schedule: ScheduleConfig = ScheduleConfig(warmup=0.1)

    net: FaceNetConfig = field(default=FaceNetConfig(), metadata=TRAINING)
    margin: MarginConfig = field(default=MarginConfig(), metadata=TRAINING)
    augment: AugmentConfig = field(default=AugmentConfig(), metadata=TRAINING)
    stage: Literal["base", "beta"] = field(default="base", metadata=TRAINING)
    beta_rate: float = field(default=1.0, validator=gt(0), metadata=TRAINING | RUN_ONLY)
    tile: int | None = field(default=None, validator=untiled, metadata=read_by(""))
    input_size: tuple[int, int] = field(default=(40, 40), converter=tuple)
    input_std: float = field(default=127.5, validator=gt(0))
    detector: str | None = field(default=None, metadata=PATH | {"stand_in": "yunet"})
    frozen_statistics: bool = field(default=False, metadata=TRAINING | RUN_ONLY)
    model_parallel: bool = field(default=False, metadata=TRAINING | RUN_ONLY)
    sample_rate: float = field(default=1.0, validator=[gt(0), le(1)], metadata=TRAINING | RUN_ONLY)
    per_identity: int | None = field(default=None, validator=optional(ge(1)), metadata=TRAINING | RUN_ONLY)
    flip_test: bool = True
    gallery: str | None = field(default=None, metadata=PREDICTING)
    threshold: float | None = field(
        default=None, validator=optional(and_(ge(-1.0), le(1.0))), metadata=PREDICTING
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if len(self.input_size) != 2 or min(self.input_size) < 8:
            raise ValueError(f"'input_size' must be a height and a width from 8 up: {list(self.input_size)}")
        if self.batch_size < 2:
            raise ValueError("'batch_size' must be at least 2, for the embedding's BatchNorm")

    @property
    def embedding(self) -> int:
        return self.net.embedding or self.net.width * (8 if self.stage == "base" else 4)
