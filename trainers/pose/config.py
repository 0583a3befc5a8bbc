"""The settings of the pose task."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import attrs
from attrs import field
from attrs.validators import deep_iterable, ge, gt, le, lt, min_len

from stepcell.trainers.configs.backbone import SMALL_BACKBONE, BackboneConfig
from stepcell.trainers.configs.base import (
    CODE,
    LABELS,
    PATH,
    RUN_ONLY,
    TRAINING,
    ScheduleConfig,
    Settings,
    read_by,
)
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig, untiled
from stepcell.trainers.configs.recipes import AUTO


@attrs.frozen(kw_only=True)
class PoseNetConfig(NamedNetwork):
    """The network. The backbone of PoseResNet and the light head is set under `--backbone`.

    Args:
        name: poseresnet (Simple Baselines), light_head, hrnet, omnipose, or your own network or backbone as
            `module:Class` or `file.py:Class`.
        width: Channels of the transposed convolutions after a backbone (by default 128), of the light head (96),
            or of the finest branch of HRNet (32) or OmniPose (48).
        stages: PoseResNet and the light head: how many of the backbone's stages it uses.
        stem_width: HRNet and OmniPose: channels of the stem.
        modules: HRNet and OmniPose: modules in each stage. Each stage adds a branch.
        blocks: HRNet and OmniPose: residual blocks in the stem, and on each branch of a module.
        separable: OmniPose: separable convolutions in the backbone too, which is OmniPose-Lite.
    """

    TASK: ClassVar[str] = "pose"

    name: str = field(default="poseresnet", metadata=CODE)
    width: int | None = field(default=None, validator=attrs.validators.optional(ge(1)))
    stages: int = field(default=4, validator=[ge(2), le(4)])
    stem_width: int = field(default=64, validator=ge(1))
    modules: list[int] = field(factory=lambda: [1, 4, 3], validator=deep_iterable(ge(1), min_len(1)))
    blocks: int = field(default=4, validator=ge(1))
    separable: bool = False


@attrs.frozen(kw_only=True)
class AugmentConfig:
    """Random changes to training crops.

    Args:
        half_body: The chance of a close-up of the upper or the lower joints.
        scale: The deviation, and the limit, of the change in size.
        rotation: The deviation of the angle in degrees. Twice this is the limit.
        rotation_chance: The chance of a rotation.
        flip: Mirror half of the crops, if the flip pairs are known.
    """

    half_body: float = field(default=0.0, validator=[ge(0), le(1)])
    scale: float = field(default=0.15, validator=[ge(0), lt(1)])
    rotation: float = field(default=20.0, validator=ge(0))
    rotation_chance: float = field(default=0.6, validator=[ge(0), le(1)])
    flip: bool = True


_PUBLISHED: Settings = {
    "input_size": [256, 192],
    "padding": 1.25,
    "batch_size": 32,
    "lr": 1e-3,
    "steps": None,
    "schedule.name": "multistep",
    "schedule.warmup": 0.0,
}
_BRANCHED: Settings = {
    **_PUBLISHED,
    "augment": {"half_body": 0.3, "scale": 0.35, "rotation": 45.0},
    "epochs": 210,
    "schedule.milestones": [170 / 210, 200 / 210],
}
_TRANSFER: Settings = {
    "net": {"name": "light_head", "stages": 3},
    "backbone.name": "dinov2",
    "cache.cut": "features",
    "input_size": [280, 196],
    "padding": 1.15,
    "sigma": 2.5,
    "augment": {"scale": 0.12, "rotation": 15.0, "rotation_chance": 0.8},
    "steps": 400,
    "batch_size": 8,
    "lr": 5e-3,
    "optimizer": {"name": "adamw", "weight_decay": 0.05},
    "schedule.warmup": 0.1,
    "val_every": 200,
    "patience": 4,
}
_SMALL_TRANSFER: Settings = {
    "backbone": {"pretrained": "none", "options": {"dim": 64, "blocks": 4, "patch": 8, "grid": 8}},
    "net.width": 32,
    "cache.views": 1,
    "input_size": [64, 64],
    "sigma": 1.0,
    "steps": 200,
    "batch_size": 16,
    "lr": 4e-3,
}
_SMALL: Settings = {"input_size": [64, 64], "sigma": 1.0, "batch_size": 16, "steps": 200, "lr": 4e-3}
_SMALL_BRANCHED: Settings = {**_SMALL, "net": {"width": 16, "stem_width": 8, "modules": [1, 1], "blocks": 1}}
_FINDING = RUN_ONLY | read_by("train eval predict")
_SQUARE = (128, 128)


@attrs.frozen(kw_only=True)
class PoseConfig(PictureConfig):
    """Top-down pose estimation with heat maps, for any skeleton.

    Args:
        input_size: The crop's height and width, as `[256, 192]`.
        padding: How much larger than its box a crop is.
        sigma: The width of the target Gaussians, in heat-map pixels.
        bgr: The network takes blue first, as the published Simple Baselines do.
        convention: How heat maps lie on the crop and are read. `unbiased`: edge to edge, with DARK. `classic`:
            as in the published models, with map pixel x at input pixel 4x and peaks moved by a quarter pixel.
        flip_test: Average each prediction with that of the mirrored crop, if the flip pairs are known.
        flip_shift: With `classic` heat maps, move the mirrored ones by a pixel first, as their authors do.
        flip_pairs: The joints that swap in a mirror, by name or by number from 0: pairs, as
            `[[1, 2], [3, 4]]`, or a partner for every joint; `[]` if none swap. By default from left and
            right in the names.
        oks_sigmas: The tolerance of each joint in AP, or one for all. By default COCO's for its skeleton,
            else 0.067.
        upper_joints: The upper half, for `--augment.half_body`. By default all but hips, legs and feet.
        detector: A detection model, such as detr-r50 or a file, that finds the objects to predict for or to
            measure AP on. Without it or `--boxes`, validation takes the true boxes and `predict` the whole image.
            simplepose-lite predicts with detr-r50, unless this is `null`.
        detector_classes: Which of its classes to take, as `[dog, cat]`. By default, those named as the model's.
        boxes: In place of `--detector`: a detector's COCO results, or a COCO annotation file.
        box_threshold: Leave out boxes with a lower score. At 0, `predict` takes the threshold of `--detector`, and
            of `--boxes` it draws and labels those above 0.5.
        joint_threshold: The confidence above which a joint counts in its pose's score, and is drawn. A
            trained model brings the one with its best F1.
        nms_threshold: Of two poses with a higher similarity (OKS), only the better stays.
    """

    TASK: ClassVar[str | None] = "pose"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "auto": {},
        "quick": {},
        "transfer": _TRANSFER,
        "thaw": {**_TRANSFER, "cache.cut": "backbone.early", "steps": 150, "lr": 5e-4},
        "paper": {**_BRANCHED, "net.name": "omnipose", "sigma": 3.0},
        "hrnet": {**_BRANCHED, "net.name": "hrnet", "sigma": 2.0},
        "simple_baseline": {
            **_PUBLISHED,
            "net.width": 256,
            "backbone.depth": 50,
            "sigma": 2.0,
            "augment": {"scale": 0.3, "rotation": 40.0},
            "epochs": 140,
            "schedule.milestones": [90 / 140, 120 / 140],
        },
    }
    DEMO: ClassVar[Settings] = {
        "backbone": {"width": 16, "pretrained": "none"},
        "net": {"width": 32, "stages": 3},
        "input_size": [64, 64],
        "sigma": 1.0,
        "steps": 200,
        "lr": 4e-3,
    }
    DEMOS: ClassVar[Mapping[str, Settings]] = {
        "transfer": _SMALL_TRANSFER,
        "thaw": _SMALL_TRANSFER,
        "paper": _SMALL_BRANCHED,
        "hrnet": _SMALL_BRANCHED,
        "simple_baseline": {**DEMO, **_SMALL, "backbone": {"width": 8, "pretrained": "none"}},
    }

    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {"simplepose-lite": {"net.name": "onnx_heatmaps"}}
    MINIATURES: ClassVar[Mapping[str, Settings]] = {
        "pose": {**SMALL_BACKBONE, "net.width": 8, "net.stages": 2, "input_size": [32, 32], "batch_size": 2}
    }

    steps: int | None = 750
    lr: float = 1.5e-3
    schedule: ScheduleConfig = field(default=ScheduleConfig(warmup=0.05))

    net: PoseNetConfig = field(default=PoseNetConfig(), metadata=TRAINING)
    backbone: BackboneConfig = field(default=BackboneConfig(), metadata=TRAINING)
    augment: AugmentConfig = field(default=AugmentConfig(), metadata=TRAINING)
    tile: int | None = field(default=None, validator=untiled, metadata=read_by(""))
    input_size: tuple[int, int] = field(default=_SQUARE, converter=tuple)
    padding: float = field(default=1.25, validator=gt(0))
    sigma: float = field(default=1.5, validator=ge(0.75))
    bgr: bool = False
    convention: Literal["unbiased", "classic"] = "unbiased"
    flip_test: bool = True
    flip_shift: bool = True
    flip_pairs: list[list[int | str] | int | str] | None = field(
        default=None, metadata=read_by("train check eval convert")
    )
    oks_sigmas: list[float] | float | None = field(default=None, metadata=LABELS)
    upper_joints: list[int | str] | None = field(default=None, metadata=TRAINING)
    detector: str | None = field(default=None, metadata=_FINDING | PATH)
    detector_classes: list[str] | None = field(default=None, metadata=_FINDING)
    boxes: str | None = field(default=None, metadata=_FINDING | PATH)
    box_threshold: float = field(default=0.0, metadata=_FINDING)
    joint_threshold: float = field(
        default=0.2, validator=[ge(0), lt(1)], metadata=read_by("train eval predict")
    )
    nms_threshold: float = field(
        default=0.9, validator=[gt(0), le(1)], metadata=read_by("train eval predict")
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.detector and self.boxes:
            raise ValueError("'detector' and 'boxes' both say where the objects are. Leave one out")
        if self.detector_classes and not self.detector:
            raise ValueError("'detector_classes' needs --detector")
        # `auto` has no network yet. The defaults agree, and spare `convert` the import of one.
        unchecked = self.preset == AUTO or (self.input_size == _SQUARE and self.net == PoseNetConfig())
        stride = 1 if unchecked else self.net.architecture.stride(self.net)
        if len(self.input_size) != 2 or any(side < 16 or side % stride for side in self.input_size):
            raise ValueError(
                f"'input_size' must be a height and a width from 16 up that are multiples of {stride}: "
                f"{list(self.input_size)}"
            )
