"""Faster R-CNN (Ren et al. 2015) from replaceable parts, with static shapes."""

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import Normal

from stepcell.nets.architectures import Architecture
from stepcell.nets.backbones.resnet import ResNet
from stepcell.nets.detection.boxes import clip, decode
from stepcell.nets.detection.faster_rcnn_names import MODEL_ZOO, TORCHVISION
from stepcell.nets.detection.fpn import FeaturePyramid
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import TIE_BREAK, Anchors, Proposals, RpnHead
from stepcell.nets.detection.zoo import ZooAnchors, ZooProposals, ZooRoIAlign, inclusive
from stepcell.runtime.errors import InputError

DELTA_STD = (0.1, 0.1, 0.2, 0.2)  # the box head's deltas are in these units


class BoxHead(nn.Cell):
    """Pooled features (M, F) -> logits (M, 1 + classes), background first, and deltas (M, classes, 4)."""

    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.features, self.width = features, width
        self.hidden = nn.SequentialCell(
            nn.Dense(features, width, "xavier_uniform", "zeros"),
            nn.ReLU(),
            nn.Dense(width, width, "xavier_uniform", "zeros"),
            nn.ReLU(),
        )
        self.logits = nn.Dense(width, 1 + classes, Normal(0.01), "zeros")
        self.deltas = nn.Dense(width, 4 * classes, Normal(0.001), "zeros")

    def construct(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(pooled)
        deltas = self.deltas(hidden).reshape(pooled.shape[0], -1, 4)
        return self.logits(hidden).astype(ms.float32), deltas.astype(ms.float32)


class FasterRCNN(nn.Cell):
    """Images (N, 3, H, W) -> boxes (N, R, classes, 4) and scores (N, R, classes), before the final NMS.

    Boxes are corners as fractions of the canvas. A slot without a proposal has scores of 0. With `sizes`
    (N, 2), each image's width and height in the canvas's top left corner, no box reaches into the padding.

    Args:
        backbone: Images -> stages.
        neck: Stages -> pyramid levels.
        rpn: Levels -> a logit and four deltas for each anchor.
        proposals: Those -> boxes worth a closer look.
        pool: Levels and boxes -> a feature vector for each box.
        head: Those -> class logits, and deltas for each class.
        anchors: With these, it also runs, uncompiled, on other canvases than that of `proposals`.
    """

    def __init__(
        self,
        backbone: nn.Cell,
        neck: nn.Cell,
        rpn: nn.Cell,
        proposals: Proposals,
        pool: nn.Cell,
        head: nn.Cell,
        anchors: Anchors | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.rpn = backbone, neck, rpn
        self.proposals, self.pool, self.head = proposals, pool, head
        self.anchors, self.takes_sizes = anchors, anchors is not None and anchors.torchvision
        self.is_zoos = isinstance(anchors, ZooAnchors)
        self.delta_std = Tensor(DELTA_STD, ms.float32)

    def construct(self, images: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        levels = self.neck(self.backbone(images))
        proposals = self.proposals
        if images.shape[2:] != proposals.canvas:
            proposals = self.proposals_for(images, levels)
        if sizes is None:
            limits, (rois, filled) = proposals.limits, proposals(*self.rpn(levels))
        else:
            limits = ops.concat((sizes, sizes), 1).astype(ms.float32).reshape(-1, 1, 1, 4)
            rois, filled = proposals(*self.rpn(levels), limits.reshape(-1, 1, 4))
        logits, deltas = self.head(self.pool(levels, rois))
        batch, count = filled.shape
        scores = ops.softmax(logits, -1)[:, 1:].reshape(batch, count, -1) * filled.reshape(batch, count, 1)
        boxes = decode(deltas.reshape(batch, count, -1, 4) * self.delta_std, rois.reshape(batch, count, 1, 4))
        return (inclusive(boxes, limits) if self.is_zoos else clip(boxes, limits)) / proposals.limits, scores

    def proposals_for(self, images: Tensor, levels: tuple[Tensor, ...]) -> Proposals:
        canvas = images.shape[2:]
        if self.anchors is None:
            raise InputError(f"This FasterRCNN has anchors for {self.proposals.canvas} pixels, not {canvas}.")
        return self.proposals.with_anchors(self.anchors.on(canvas, [x.shape[2:] for x in levels]), canvas)


def build(
    backbone: nn.Cell,
    classes: int,
    canvas: tuple[int, int],
    *,
    pyramid: int,
    head: int,
    anchor_scale: float,
    anchor_ratios: Sequence[float],
    bins: int,
    bin_samples: int,
    candidates: int,
    proposals: int,
    torchvision: bool,
    zoo: bool = False,
) -> FasterRCNN:
    """A pyramid level for each of the backbone's stages, and one above them. `canvas` is height and width."""
    strides, shapes = tuple(backbone.strides), _stage_shapes(backbone, canvas)
    anchors = (ZooAnchors if zoo else Anchors)(
        (*strides, 2 * strides[-1]), anchor_scale, anchor_ratios, torchvision
    )
    laid = anchors.on(canvas, [*shapes, (-(-shapes[-1][0] // 2), -(-shapes[-1][1] // 2))])
    # A box with the side of a level's anchors pools from that level or the one below.
    finest = 1.75 * strides[0] * anchor_scale
    return FasterRCNN(
        backbone,
        FeaturePyramid(backbone.channels, pyramid),
        RpnHead(pyramid, len(anchor_ratios)),
        (ZooProposals if zoo else Proposals)(
            laid, canvas, candidates, proposals, tie_break=0.0 if torchvision or zoo else TIE_BREAK
        ),
        (ZooRoIAlign if zoo else PyramidRoIAlign)(
            shapes, strides, finest, bins, bin_samples, not torchvision
        ),
        BoxHead(bins**2 * pyramid, head, classes),
        anchors,
    )


def _stage_shapes(backbone: nn.Cell, canvas: tuple[int, int]) -> list[tuple[int, int]]:
    """Any backbone but ResNet is run once, as it may round its maps' sides in its own way."""
    strides, name = list(backbone.strides), type(backbone).__name__
    due = [(-(-canvas[0] // stride), -(-canvas[1] // stride)) for stride in strides]
    if strides != [strides[0] << i for i in range(len(strides))]:
        raise InputError(
            f"{name} has the strides {strides}. A feature pyramid needs each to be twice the last."
        )
    if type(backbone) is ResNet:
        return due
    maps = backbone(ops.zeros((1, 3, *canvas), ms.float32))
    found = [x.shape[1:] for x in maps] if isinstance(maps, tuple | list) else []
    stated = [(channels, *shape) for channels, shape in zip(backbone.channels, due, strict=False)]
    if np.shape(found) != np.shape(stated) or (np.abs(np.subtract(found, stated)) > (0, 1, 1)).any():
        raise InputError(
            f"{name} must return a tuple of maps of about {stated}, by its `channels` and `strides`, for a "
            f"{canvas[1]}x{canvas[0]} image. It returns {found or 'no tuple'}."
        )
    return [shape[1:] for shape in found]


ARCHITECTURE = Architecture(
    cell=FasterRCNN,
    build=build,
    published=[TORCHVISION],
    ports=[MODEL_ZOO],
    fine_tuning={
        "steps": 800,
        "batch_size": 2,
        "lr": 0.0025,  # torchvision's for COCO, scaled from its batches of 16
        "optimizer.name": "sgd",
        "optimizer.weight_decay": 1e-4,
        "targets.proposals": 1000,
        "targets.positive_rois": 0.25,
    },
)
