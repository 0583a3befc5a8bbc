"""One tiny Faster R-CNN with a feature pyramid (Ren et al. 2015, Lin et al. 2017), as cells and in NumPy."""

import numpy as np
from numpy_layers import nearest, relu, seeded, tents
from numpy_resnet import resnet

from stepcell.nets.backbones.resnet import ResNet
from stepcell.nets.detection.faster_rcnn import BoxHead, FasterRCNN
from stepcell.nets.detection.fpn import FeaturePyramid
from stepcell.nets.detection.roi_align import PyramidRoIAlign
from stepcell.nets.detection.rpn import Proposals, RpnHead

HEIGHT, WIDTH, CHANNELS, CLASSES = 32, 48, 8, 3
STRIDES, RATIOS, BINS, SAMPLES, FINEST = (4, 8, 16), (0.5, 2.0), 2, 2, 7
PER_LEVEL, PROPOSALS = 5, 9
CORNER = np.array([WIDTH, HEIGHT] * 2)
DELTA_STD = np.array([0.1, 0.1, 0.2, 0.2])


def level_anchors(stride):
    return np.array(
        [
            corners(stride * np.array([column + 0.5, row + 0.5]), 2.5 * stride * np.sqrt([1 / ratio, ratio]))
            for row, column in np.ndindex(HEIGHT // stride, WIDTH // stride)
            for ratio in RATIOS
        ]
    )


def corners(centre, size):
    return np.concatenate([centre - size / 2, centre + size / 2], -1)


ANCHORS = [level_anchors(stride) for stride in STRIDES]


def tiny_detector():
    backbone, shapes = ResNet(18, 4, stages=2), [(HEIGHT // stride, WIDTH // stride) for stride in STRIDES]
    return FasterRCNN(
        backbone,
        FeaturePyramid(backbone.channels, CHANNELS),
        RpnHead(CHANNELS, len(RATIOS)),
        Proposals([np.float32(level) for level in ANCHORS], (HEIGHT, WIDTH), PER_LEVEL, PROPOSALS),
        PyramidRoIAlign(shapes[:2], STRIDES[:2], FINEST, BINS, SAMPLES),
        BoxHead(BINS**2 * CHANNELS, 12, CLASSES),
    )


def seeded_detector(cell, seed=0):
    """Weights for a cell that holds a detector. Its proposals stay near their anchors, and are far from ties."""
    return seeded(cell, seed, gains={"rpn.deltas.": 0.1, "rpn.logits.weight": 8})


def pyramid(w, stages):
    merged = [w["laterals", i].conv(stage) for i, stage in enumerate(stages)]
    for i in reversed(range(len(stages) - 1)):
        merged[i] = merged[i] + nearest(merged[i + 1], merged[i].shape[2:])
    levels = [w["outputs", i].conv(level) for i, level in enumerate(merged)]
    return [*levels, levels[-1][..., ::2, ::2]]


def rpn(w, levels):
    """Logits (N, A) and deltas (N, A, 4), by level, row, column and ratio."""
    hidden = [relu(w["hidden.0"].conv(level)) for level in levels]
    logits, deltas = (
        np.hstack([np.moveaxis(w[name].conv(x), 1, -1).reshape(len(x), -1) for x in hidden])
        for name in ("logits", "deltas")
    )
    return logits, deltas.reshape(len(logits), -1, 4)


def first_stage(w, images):
    levels = pyramid(w["neck"], resnet(w["backbone"], images, stages=2))
    return levels, *rpn(w["rpn"], levels)


def centre_and_size(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes, references):
    (centre, size), (origin, unit) = centre_and_size(boxes), centre_and_size(references)
    return np.concatenate([(centre - origin) / unit, np.log(size / unit)], -1)


def decode(deltas, references):
    """Boxes, cut to the canvas."""
    origin, unit = centre_and_size(references)
    growth = np.minimum(np.exp(deltas[..., 2:]), 1000 / 16)
    return corners(origin + deltas[..., :2] * unit, unit * growth).clip(0, CORNER)


def area(boxes):
    return centre_and_size(boxes)[1].prod(-1)


def shared_area(rows, columns):
    low, high = np.maximum(rows[:, None, :2], columns[:, :2]), np.minimum(rows[:, None, 2:], columns[:, 2:])
    return relu(high - low).prod(-1)


def iou(rows, columns):
    shared = shared_area(rows, columns)
    return shared / (area(rows)[:, None] + area(columns) - shared)


def propose(logits, deltas):
    """One image's best boxes, after suppression at 0.7 within each level."""
    boxes, kept, start = decode(deltas, np.vstack(ANCHORS)), [], 0
    for level in ANCHORS:
        own = []
        for i in start + np.argsort(-logits[start : start + len(level)])[:PER_LEVEL]:
            if (iou(boxes[[i]], boxes[own]) <= 0.7).all():
                own.append(i)
        kept, start = kept + own, start + len(level)
    return boxes[sorted(kept, key=lambda i: -logits[i])[:PROPOSALS]]


def roi_align(levels, image, boxes):
    """(R, features) by row, column and channel, each from the level that suits the box's size."""
    rows = []
    for box in boxes:
        k = int(np.clip(np.floor(np.log2(np.sqrt(area(box)) / FINEST)), 0, 1))
        x1, y1, x2, y2 = box / STRIDES[k] - 0.5
        features, spots = levels[k][image], (np.arange(BINS * SAMPLES) + 0.5) / (BINS * SAMPLES)
        down, across = map(tents, (y1 + spots * (y2 - y1), x1 + spots * (x2 - x1)), features.shape[1:])
        samples = (down @ features @ across.T).reshape(-1, BINS, SAMPLES, BINS, SAMPLES)
        rows.append(samples.mean((2, 4)).transpose(1, 2, 0).ravel())
    return np.array(rows)


def box_head(w, pooled):
    """Logits (R, 1 + classes) with the background first, and deltas (R, classes, 4)."""
    hidden = relu(w["hidden.2"].dense(relu(w["hidden.0"].dense(pooled))))
    return w["logits"].dense(hidden), w["deltas"].dense(hidden).reshape(len(pooled), -1, 4)
