"""The settings of the detection task."""

from collections.abc import Mapping
from typing import ClassVar

import attrs
from attrs import field
from attrs.validators import deep_iterable, ge, gt, le, lt, min_len, optional

from stepcell.trainers.configs.backbone import BackboneConfig, WithBackbone
from stepcell.trainers.configs.base import (
    PATH,
    RUN_ONLY,
    OptimizerConfig,
    ScheduleConfig,
    Settings,
)

_SHARE = attrs.validators.and_(ge(0.0), le(1.0))


@attrs.frozen(kw_only=True)
class DetectorConfig:
    """The parts after the backbone.

    Args:
        pyramid: Channels of the feature pyramid and the RPN.
        head: Units in each of the box head's two hidden layers.
        anchor_scale: An anchor's side in strides of its level. The strides run from 4 to 64.
        anchor_ratios: The anchors' heights over their widths.
        bins: RoIAlign's bins along each side.
        bin_samples: Its samples along each side of a bin.
        candidates: At test time, how many of each level's best anchors become boxes.
        proposals: At test time, how many of those reach the box head.
    """

    pyramid: int = field(default=64, validator=ge(1))
    head: int = field(default=256, validator=ge(1))
    anchor_scale: float = field(default=4.0, validator=gt(0))
    anchor_ratios: list[float] = field(
        factory=lambda: [0.5, 1.0, 2.0], validator=deep_iterable(gt(0), min_len(1))
    )
    bins: int = field(default=7, validator=ge(1))
    bin_samples: int = field(default=1, validator=ge(1))
    candidates: int = field(default=600, validator=ge(1))
    proposals: int = field(default=300, validator=ge(1))


@attrs.frozen(kw_only=True)
class TargetConfig:
    """What the RPN and the box head train on, in each image.

    Args:
        anchors: Anchors drawn, of which up to half are positive.
        rescue: The IoU above which an object's best anchors are positive, even if below 0.7.
        inside_only: Draw no anchor that crosses the canvas's edge.
        proposals: Proposals taken from each level, and kept in all after NMS.
        rois: RoIs drawn from those and the true boxes.
        positive_rois: The share of the RoIs that may be positive.
        beta: Where the box head's smooth L1 loss turns from square to linear.
    """

    anchors: int = field(default=256, validator=ge(2))
    rescue: float = field(default=0.0, validator=_SHARE)
    inside_only: bool = False
    proposals: int = field(default=400, validator=ge(1))
    rois: int = field(default=128, validator=ge(2))
    positive_rois: float = field(default=0.4, validator=[gt(0), le(1)])
    beta: float = field(default=0.1, validator=gt(0))


@attrs.frozen(kw_only=True)
class BoxAugmentConfig:
    """Random changes to training images.

    Args:
        flip: The chance of a left-right mirror.
        flip_vertical: The chance of an up-down mirror, for microscopes and aerial views.
        shrink: The chance of shrinking the image and moving it about the canvas.
        max_shrink: The largest factor by which it shrinks.
    """

    flip: float = field(default=0.5, validator=_SHARE)
    flip_vertical: float = field(default=0.0, validator=_SHARE)
    shrink: float = field(default=0.3, validator=_SHARE)
    max_shrink: float = field(default=1.3, validator=ge(1))


@attrs.frozen(kw_only=True)
class DetectionConfig(WithBackbone):
    """Faster R-CNN with a feature pyramid, on COCO, Pascal VOC, YOLO, text-list or MindRecord data.

    Args:
        image_size: The longer side of the canvas that images are scaled to fit.
        aspect: The canvas's width over its height. By default it suits the training images.
        classes: Names for the class numbers 1, 2, ... of a text list, MindRecord files or foreign weights.
        mindrecord_dir: Pack the data into MindRecord files here, once, and read it from them.
        two_view: Train on a perturbed copy of each image too, against heads that tell the two apart.
        two_view_weight: The weight of the domain, reconstruction, diversity and consistency terms.
        min_score: Detections need a higher score.
        draw_score: Pictures show the detections with a higher score.
        nms_iou: Of two detections of one class that overlap by more, only the better stays.
        max_detections: The most detections in an image.
    """

    TASK: ClassVar[str | None] = "detection"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "quick": {},
        "paper": {
            "backbone.depth": 50,
            "net": {"pyramid": 256, "head": 1024, "anchor_scale": 8.0, "bin_samples": 2},
            "net.candidates": 1000,
            "net.proposals": 1000,
            "targets": {"rescue": 0.3, "inside_only": True, "proposals": 2000, "rois": 512},
            "targets.positive_rois": 0.25,
            "targets.beta": 1.0,
            "augment": {"shrink": 0.5, "max_shrink": 4.0},
            "image_size": 1280,
            "aspect": 1280 / 768,
            "steps": None,
            "epochs": 20,
            "lr": 0.005,
            "optimizer": {"name": "sgd", "momentum": 0.91, "weight_decay": 1e-5, "decay_all": True},
            "schedule": {"warmup": 500.0, "warmup_from": 1 / 16},
            "loss_scale": {"name": "static", "value": 256.0},
            "clip_norm": None,
        },
    }
    DEMO: ClassVar[Settings] = {
        "backbone": {"width": 16, "pretrained": "none", "frozen_norm": False, "frozen_stages": 0},
        "net": {"pyramid": 32, "head": 128, "candidates": 100, "proposals": 50},
        "targets": {"anchors": 64, "proposals": 64, "rois": 32},
        "image_size": 96,
        "batch_size": 8,
        "steps": 400,
        "lr": 2e-3,
    }

    steps: int | None = 800
    batch_size: int = 2
    lr: float = 5e-4
    optimizer: OptimizerConfig = OptimizerConfig(name="adamw", weight_decay=0.01)
    schedule: ScheduleConfig = ScheduleConfig(warmup=0.07)
    clip_norm: float | None = 10.0

    backbone: BackboneConfig = BackboneConfig(frozen_norm=True, frozen_stages=2)
    net: DetectorConfig = DetectorConfig()
    targets: TargetConfig = TargetConfig()
    augment: BoxAugmentConfig = BoxAugmentConfig()
    image_size: int = field(default=320, validator=ge(32))
    aspect: float | None = field(default=None, validator=optional(gt(0)))
    classes: list[str] | None = field(default=None, metadata=RUN_ONLY)
    mindrecord_dir: str | None = field(default=None, metadata=RUN_ONLY | PATH)
    two_view: bool = False
    two_view_weight: float = field(default=0.1, validator=ge(0))
    min_score: float = field(default=0.05, validator=[ge(0), lt(1)])
    draw_score: float = field(default=0.5, validator=[ge(0), lt(1)])
    nms_iou: float = field(default=0.5, validator=[gt(0), le(1)])
    max_detections: int = field(default=100, validator=ge(1))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError(f"'classes' must all differ: {self.classes}")
