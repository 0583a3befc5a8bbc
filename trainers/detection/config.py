"""The settings of the detection task."""

from collections.abc import Mapping
from typing import ClassVar

import attrs
from attrs import field
from attrs.validators import deep_iterable, ge, gt, le, lt, min_len, optional

from stepcell.trainers.configs.backbone import SMALL_BACKBONE, BackboneConfig
from stepcell.trainers.configs.base import (
    CODE,
    LABELS,
    PATH,
    RUN_ONLY,
    TRAINING,
    OptimizerConfig,
    ScheduleConfig,
    Settings,
    read_by,
)
from stepcell.trainers.configs.network import NamedNetwork
from stepcell.trainers.configs.pictures import PictureConfig

_SHARE = attrs.validators.and_(ge(0.0), le(1.0))
_SCORING_FLOOR = 0.05  # AP gains from detections that no person would count
_WITHOUT_NMS = {"net.name": "detr", "nms_iou": 1.0, "min_score": 0.0}
_TRANSFER: Settings = {
    "weights": "detr-r50",
    "net.name": "detr",
    "cache": {"cut": "states", "views": 2},
    "targets": {"auxiliary": False, "idle_weight": 1.0},
    "augment.shrink": 0.0,  # Frozen, DETR sees the border of a shrunk picture as a part of its objects.
    "image_size": 720,
    "short_side": 720,
    "nms_iou": 0.7,
    "min_score": 0.0,
    "steps": 400,
    "batch_size": 8,
    "lr": 3e-3,
    "optimizer": {"weight_decay": 1e-4, "rates": {"head.norm": 0.005, "head.boxes": 0.005}},
    "schedule.warmup": 0.05,
    "clip_norm": None,
    "val_every": 100,
    "patience": 4,
}
_SMALL_DETR: Settings = {
    "backbone": {"depth": 18, "width": 16, "pretrained": "none", "options": {"stages": 3}},
    "net.options": {
        **{"width": 64, "heads": 2, "hidden": 128, "encoders": 1, "decoders": 2, "queries": 8},
        **{"dropout": 0.0, "temperature": 0.25},
    },
    "targets.class_weight": 6.0,
    "image_size": 64,
    "short_side": None,
    "augment": {"shrink": 0.7, "max_shrink": 1.25},
    "steps": 2000,
    "batch_size": 16,
    "lr": 2e-3,
    "optimizer": {"weight_decay": 0.01, "decay_all": False, "rates": {}},
    "schedule": {"name": "cosine", "warmup": 0.05},
    "clip_norm": 1.0,
}
_SMALL_TRANSFER: Settings = {**_SMALL_DETR, "weights": None, "cache.views": 1, "steps": 200}


@attrs.frozen(kw_only=True)
class DetectorConfig(NamedNetwork):
    """The detector. DETR's sizes are `options`; the other settings here are Faster R-CNN's.

    Args:
        name: fasterrcnn, detr, or your own `module:Class`. A backbone gets Faster R-CNN on top.
        pyramid: Channels of the feature pyramid and the RPN.
        head: Units in each of the box head's two hidden layers.
        anchor_scale: An anchor's side in strides of its level. The strides run from 4 to 64.
        anchor_ratios: The anchors' heights over their widths.
        bins: RoIAlign's bins along each side.
        bin_samples: Its samples along each side of a bin.
        candidates: At test time, how many of each level's best anchors become boxes.
        proposals: At test time, how many of those reach the box head.
        torchvision: Lay anchors, pool RoIs and resize images as torchvision does, so that weights carry over.
        zoo: Likewise, as the MindSpore model zoo does.
        softmax: For an ONNX file: its last logit is "no object", as DETR's is. Otherwise each class has a sigmoid.
    """

    TASK: ClassVar[str] = "detection"

    name: str = field(default="fasterrcnn", metadata=CODE)
    pyramid: int = field(default=64, validator=ge(1))
    head: int = field(default=256, validator=ge(1))
    anchor_scale: float = field(default=4.0, validator=gt(0))
    anchor_ratios: list[float] = field(
        factory=lambda: [0.5, 1.0, 2.0], validator=deep_iterable(gt(0), min_len(1))
    )
    bins: int = field(default=7, validator=ge(1))
    bin_samples: int = field(default=1, validator=ge(1))
    candidates: int = field(default=600, validator=ge(1), metadata=read_by("train eval predict export"))
    proposals: int = field(default=300, validator=ge(1), metadata=read_by("train eval predict export"))
    torchvision: bool = False
    zoo: bool = False
    softmax: bool | None = field(default=None, metadata=read_by("train check eval predict export"))


@attrs.frozen(kw_only=True)
class TargetConfig:
    """What the detector trains on, in each image. All but the last three are Faster R-CNN's.

    Args:
        anchors: Anchors drawn, of which up to half are positive.
        rescue: The IoU above which an object's best anchors are positive, even if below 0.7.
        inside_only: Draw no anchor that crosses the canvas's edge.
        proposals: Proposals taken from each level, and kept in all after NMS.
        rois: RoIs drawn from those and the true boxes.
        positive_rois: The share of the RoIs that may be positive.
        beta: Where the box head's smooth L1 loss turns from square to linear.
        auxiliary: Train every decoder layer of DETR to detect, and not only the last.
        class_weight: The weight of DETR's class term.
        idle_weight: In that term, the weight of a query without an object.
    """

    anchors: int = field(default=256, validator=ge(2))
    rescue: float = field(default=0.0, validator=_SHARE)
    inside_only: bool = False
    proposals: int = field(default=400, validator=ge(1))
    rois: int = field(default=128, validator=ge(2))
    positive_rois: float = field(default=0.4, validator=[gt(0), le(1)])
    beta: float = field(default=0.1, validator=gt(0))
    auxiliary: bool = True
    class_weight: float = field(default=1.0, validator=gt(0))
    idle_weight: float = field(default=0.1, validator=gt(0))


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
class DetectionConfig(PictureConfig):
    """Faster R-CNN or DETR, on boxes in any of the formats of docs/data-formats.md.

    Args:
        image_size: The longer side of the canvas that images are scaled to fit.
        aspect: The canvas's width over its height. By default it suits the training images.
        short_side: Score and predict each image at its own shape, with this shorter side and a longer one of at
            most `--image_size`, as published detectors do.
        stretch: Stretch each image over the whole canvas, as RT-DETR and D-FINE do.
        tile: Cut images into overlapping tiles of this side, in their own pixels. For small objects in large images.
        classes: Names for the class numbers of a text list (from 0 or 1), MindRecord files or foreign weights.
        mindrecord_dir: Pack the data into MindRecord files here, once, and read it from them.
        two_view: Train on a perturbed copy of each image too, against heads that tell the two apart.
        two_view_weight: The weight of the domain, reconstruction, diversity and consistency terms.
        min_score: Detections need a higher score, even in AP and COCO's results. Any but the usual 0.05 and 0
            also replaces `--draw_score` in the Python call, a video's lines and an exported model.
        draw_score: The model's threshold: detections with a higher score are drawn, listed and labelled. A
            trained model brings the one with its best F1.
        nms_iou: Of two detections of one class that overlap by more, only the better stays.
        max_detections: The most detections in an image, or in a tile.
        export_nms: For `export`: write the final NMS into the model.
    """

    TASK: ClassVar[str | None] = "detection"
    PRESETS: ClassVar[Mapping[str, Settings]] = {
        "auto": {},
        "quick": {},
        "transfer": _TRANSFER,
        "thaw": {
            **_TRANSFER,
            "cache.cut": "encoded",
            "steps": 150,
            "batch_size": 4,
            "lr": 2e-5,
            "optimizer": {"weight_decay": 1e-4, "rates": {"head.logits": 20.0}},
            "clip_norm": 0.1,
        },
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
        "detr": {
            **_WITHOUT_NMS,
            "backbone.depth": 50,
            "image_size": 1333,
            "short_side": 800,
            "augment": {"shrink": 0.9, "max_shrink": 800 / 480},
            "steps": None,
            "epochs": 300,
            "batch_size": 4,
            "lr": 1e-4,
            "optimizer": {"weight_decay": 1e-4, "decay_all": True, "rates": {"backbone": 0.1}},
            "schedule": {"name": "multistep", "milestones": [2 / 3], "warmup": 0.0},
            "clip_norm": 0.1,
        },
    }
    DEFAULT_MODELS: ClassVar[Mapping[str, Settings]] = {"detr-r50": {"net.name": "detr"}}
    MINIATURES: ClassVar[Mapping[str, Settings]] = {
        "detection": {
            **SMALL_BACKBONE,
            "net": {"pyramid": 8, "head": 16, "bins": 2, "candidates": 20, "proposals": 10},
            "targets": {"anchors": 16, "proposals": 20, "rois": 8},
            "image_size": 64,
            "batch_size": 1,
        }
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
    DEMOS: ClassVar[Mapping[str, Settings]] = {
        "published": {"short_side": 192},
        "paper": {
            "backbone.pretrained": "none",
            "net": {"candidates": 100, "proposals": 50},
            "targets": {"anchors": 64, "proposals": 64, "rois": 32},
            "image_size": 96,
            "aspect": None,
            "steps": 20,
        },
        "detr": _SMALL_DETR,
        "transfer": _SMALL_TRANSFER,
        "thaw": _SMALL_TRANSFER,
    }

    steps: int | None = 800
    batch_size: int = 2
    lr: float = 5e-4
    optimizer: OptimizerConfig = OptimizerConfig(name="adamw", weight_decay=0.01)
    schedule: ScheduleConfig = ScheduleConfig(warmup=0.07)
    clip_norm: float | None = 10.0

    backbone: BackboneConfig = field(
        default=BackboneConfig(frozen_norm=True, frozen_stages=2), metadata=TRAINING
    )
    net: DetectorConfig = field(default=DetectorConfig(), metadata=TRAINING)
    targets: TargetConfig = field(default=TargetConfig(), metadata=TRAINING)
    augment: BoxAugmentConfig = field(default=BoxAugmentConfig(), metadata=TRAINING)
    image_size: int = field(default=320, validator=ge(32))
    aspect: float | None = field(default=None, validator=optional(gt(0)))
    short_side: int | None = field(default=None, validator=optional(ge(32)))
    stretch: bool = False
    tile: int | None = field(default=None, validator=optional(ge(32)), metadata={"run_only": False})
    classes: list[str] | None = field(default=None, metadata=read_by("train check eval convert") | RUN_ONLY)
    mindrecord_dir: str | None = field(default=None, metadata=LABELS | RUN_ONLY | PATH)
    two_view: bool = field(default=False, metadata=TRAINING)
    two_view_weight: float = field(default=0.1, validator=ge(0), metadata=TRAINING)
    min_score: float = field(default=_SCORING_FLOOR, validator=[ge(0), lt(1)])
    draw_score: float = field(default=0.5, validator=[ge(0), lt(1)], metadata=read_by("train eval predict"))
    nms_iou: float = field(default=0.5, validator=[gt(0), le(1)])
    max_detections: int = field(default=100, validator=ge(1))
    export_nms: bool = field(default=False, metadata=RUN_ONLY | read_by("export"))

    @property
    def listed_score(self) -> float:
        """The score above which a detection is listed for a person: the one asked for, else the model's own."""
        is_usual = self.min_score in (_SCORING_FLOOR, _WITHOUT_NMS["min_score"])
        return max(self.min_score, self.draw_score) if is_usual else self.min_score

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError(f"'classes' must all differ: {self.classes}")
