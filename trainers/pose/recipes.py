"""Which preset suits a set of poses, and its sizes for them."""

import numpy as np

from stepcell.datasets.labels.annotations import Annotations
from stepcell.runtime.errors import InputError, counted
from stepcell.trainers.configs.backbone import BackboneConfig
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.recipes import Recipe, first_of
from stepcell.trainers.vision.backbones import pretrained_file

TRANSFORMERS = ("dinov2", "vit")
_NETWORK = (
    "net",
    "backbone",
    "optimizer.frozen",
    "optimizer.rates",
    "optimizer.thaw",
    "weights",
    "cache.cut",
)
_SIDE_STEP = 28  # whole patches, and whole pixels of the heat maps
_VIEWS = 400  # of all objects together. More gain less than a larger crop does.
_MOST_VIEWS = 16
_FEW = 300  # objects, which get a larger crop
_MANY = 4800  # objects. Of more, the run sees that many once, so that its time has a limit.


def choose(objects: Annotations, given: Settings) -> Recipe:
    """`objects` are those that train, and `given` the user's settings."""
    on_transformer = given.get("backbone.name") in TRANSFORMERS and "net.name" not in given
    if (own := first_of(given, _NETWORK)) and not on_transformer:
        return Recipe("quick", f"--{own} is given")
    if not (count := len(objects.owners)):
        return Recipe("quick", "no object has a labelled joint")
    if not on_transformer:
        _require_backbone()
    size = list(given.get("input_size") or _crop_size(objects, 280 * 196 if count <= _FEW else 252 * 196))
    steps = max(int(round(count * 1.2, -2)), 400) if count <= _MANY else _MANY // 8
    settings = {
        "input_size": size,
        "padding": _padding(objects, size),
        "cache.views": int(np.clip(round(_VIEWS / count), 1, _MOST_VIEWS)),
        "steps": steps,
        "val_every": max(steps // 10, 200),
    }
    reason = f"a head on a frozen {given.get('backbone.name', 'dinov2')} learns most from {counted(count, 'object')}"
    return Recipe("transfer", reason, settings)


def _crop_size(objects: Annotations, pixels: int) -> list[int]:
    """The height and width, of about this area, in which the boxes come out largest."""
    sides = np.maximum(objects.boxes[:, 2:] - objects.boxes[:, :2], 1)
    widths = np.sqrt([0.7, 0.85, 1, 1 / 0.85, 1 / 0.7])  # of crops of area 1
    width = min(widths, key=lambda width: np.log((sides / (width, 1 / width)).max(axis=1)).mean())
    return [_SIDE_STEP * round(side * np.sqrt(pixels) / _SIDE_STEP) for side in (1 / width, width)]


def _padding(objects: Annotations, size: list[int]) -> float:
    """The crop's size over the box's that leaves some room round nearly all joints."""
    boxes, shape = objects.boxes[:, None], np.array(size[::-1])
    scale = np.maximum((boxes[..., 2:] - boxes[..., :2]) / shape, 1e-6).max(axis=2, keepdims=True)
    offsets = np.abs(objects.keypoints[..., :2] - (boxes[..., :2] + boxes[..., 2:]) / 2)
    reach = (2 * offsets / (scale * shape)).max(axis=2)[objects.keypoints[..., 2] > 0]
    return float(np.clip(np.quantile(reach, 0.99) * 1.15, 1, 1.5).round(2))


def _require_backbone() -> None:
    try:
        pretrained_file(BackboneConfig(name="dinov2"))
    except InputError as error:
        raise InputError(
            f"The default recipe needs DINOv2, and {error} Or give that file as --backbone.pretrained. "
            "`--preset quick --backbone.pretrained none` needs no file."
        ) from None
