"""The settings of the pose task."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import attrs
from attrs import field
from attrs.validators import deep_iterable, ge, gt, le, lt, min_len

from stepcell.trainers.configs.backbone import WithBackbone
from stepcell.trainers.configs.base import PATH, RUN_ONLY, ScheduleConfig, Settings


@attrs.frozen(kw_only=True)
class PoseNetConfig:
    """The network. PoseResNet's backbone is set under `--backbone`.

    Args:
        name: SimpleBaseline's PoseResNet, or OmniPose.
        width: Channels of PoseResNet's transposed convolutions (by default 128), or of OmniPose's finest
            branch (by default 48).
        stages: PoseResNet: how many of the backbone's stages it uses.
        stem_width: OmniPose: channels of the stem.
        modules: OmniPose: modules in each stage. Each stage adds a branch.
        blocks: OmniPose: residual blocks in the stem, and on each branch of a module.
        separable: OmniPose: separable convolutions in the backbone too, which is OmniPose-Lite.
    """

    name: Literal["poseresnet", "omnipose"] = "poseresnet"
    width: int | None = field(default=None, validator=attrs.validators.optional(ge(1)))
    stages: int = field(default=4, validator=[ge(2), le(4)])
    stem_width: int = field(default=64, validator=ge(1))
    modules: list[int] = field(factory=lambda: [1, 4, 3], validator=deep_iterable(ge(1), min_len(1)))
    blocks: int = field(default=4, validator=ge(1))
    separable: bool = False

    @property
    def stride(self) -> int:
        """Input pixels for each pixel of the coarsest features."""
        return int(4 * 2 ** (len(self.modules) if self.name == "omnipose" else self.stages - 1))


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


@attrs.frozen(kw_only=True)
class PoseConfig(WithBackbone):
    """Top-down pose estimation with heat maps, for any skeleton in COCO's keypoint format.

    Args:
        input_size: The crop's height and width, as `[256, 192]`.
        padding: How much larger than its box a crop is.
        sigma: The width of the target Gaussians, in heat-map pixels.
        flip_test: Average each prediction with that of the mirrored crop, if the flip pairs are known.
        flip_pairs: The joints that swap in a mirror, by name or by number from 0: pairs, as
            `[[1, 2], [3, 4]]`, or a partner for every joint; `[]` if none swap. By default from left and
            right in the names.
        oks_sigmas: The tolerance of each joint in AP, or one for all. By default COCO's for its skeleton,
            else 0.067.
        upper_joints: The upper half, for `--augment.half_body`. By default all but hips, legs and feet.
        boxes: A detector's COCO results, or a COCO annotation file: the boxes to measure AP on or to
            predict for. Without it, validation takes the true boxes and `predict` the whole image.
        box_threshold: Leave out `--boxes` with a lower score.
        joint_threshold: The confidence above which a joint counts in its pose's score, and is drawn.
        nms_threshold: Of two poses with a higher similarity (OKS), only the better stays.
    """

    TASK: ClassVar[str | None] = "pose"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "quick": {},
        "paper": {
            **_PUBLISHED,
            "net.name": "omnipose",
            "sigma": 3.0,
            "augment": {"half_body": 0.3, "scale": 0.35, "rotation": 45.0},
            "epochs": 210,
            "schedule.milestones": [170 / 210, 200 / 210],
        },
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

    steps: int | None = 750
    lr: float = 1.5e-3
    schedule: ScheduleConfig = field(default=ScheduleConfig(warmup=0.05))

    net: PoseNetConfig = PoseNetConfig()
    augment: AugmentConfig = AugmentConfig()
    input_size: tuple[int, int] = field(default=(128, 128), converter=tuple)
    padding: float = field(default=1.25, validator=gt(0))
    sigma: float = field(default=1.5, validator=ge(0.75))
    flip_test: bool = True
    flip_pairs: list[list[int | str] | int | str] | None = None
    oks_sigmas: list[float] | float | None = None
    upper_joints: list[int | str] | None = None
    boxes: str | None = field(default=None, metadata=RUN_ONLY | PATH)
    box_threshold: float = field(default=0.0, metadata=RUN_ONLY)
    joint_threshold: float = field(default=0.2, validator=[ge(0), lt(1)])
    nms_threshold: float = field(default=0.9, validator=[gt(0), le(1)])

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        stride = self.net.stride
        if len(self.input_size) != 2 or any(side < 16 or side % stride for side in self.input_size):
            raise ValueError(
                f"'input_size' must be a height and a width from 16 up that are multiples of {stride}: "
                f"{list(self.input_size)}"
            )
