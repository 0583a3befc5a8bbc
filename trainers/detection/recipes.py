"""Which preset suits a set of boxes: new heads on COCO's DETR if that sees the objects, and else Faster R-CNN."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.labels.annotations import Annotations
from stepcell.metrics.overlap import iou
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.recipes import Recipe, first_of
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.loading import load
from stepcell.trainers.pipelines.objects import SHARED

_NETWORK = (
    *("net", "backbone", "targets", "optimizer.frozen", "optimizer.rates", "optimizer.thaw"),
    *("weights", "cache.cut", "two_view", "two_view_weight", "tile"),
)
_MODEL = DetectionConfig.PRESETS["transfer"]["weights"]
_CROWDED = 10  # objects in the average image
_SMALL = 0.06  # the median object's side, over its image's longer one
_TRIED, _TRIAL_SIZE = 8, 480
_SEEN = 0.7  # the share of the objects that DETR must find
_FEW = 60  # images, whose mirror images are worth their time
_MANY = 1600  # images. Of more, the run sees that many once, so that its time has a limit.


def choose(images: Annotations, given: Settings, ranks: Ranks) -> Recipe:
    """`images` are those that train, and `given` the user's settings."""
    if own := first_of(given, _NETWORK):
        return Recipe("quick", f"--{own} is given")
    objects = images.keep(~images.crowd, "a crowd")
    if not len(objects.owners):
        return Recipe("quick", "no image has a box")
    if (crowding := len(objects.owners) / len(np.unique(objects.owners))) > _CROWDED:
        return Recipe(
            "quick", f"an image has {crowding:.0f} objects on average, and Faster R-CNN suits crowds"
        )
    sides = np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(1))
    if (side := np.median(sides / np.maximum(objects.sizes[objects.owners].max(1), 1))) < _SMALL:
        return Recipe("quick", f"objects span {side:.0%} of their image, and Faster R-CNN suits small ones")
    with ranks.together():
        seen = _trial(objects, _detector(given))
    found, tried = ranks.share(seen)
    trial = f"COCO's DETR finds {found} of {counted(tried, 'object')} in a trial"
    if found < _SEEN * tried:
        return Recipe("quick", f"{trial}, so Faster R-CNN learns them afresh")
    count = len(images)
    steps = max(int(round(3 * count, -2)), 200) if count <= _MANY else _MANY // 8
    settings = {"cache.views": 2 if count <= _FEW else 1, "steps": steps, "val_every": max(steps // 10, 100)}
    return Recipe("transfer", f"{trial}, so only its heads need to learn", settings)


def _detector(given: Settings) -> Callable[[NDArray[np.uint8]], Any]:
    shared = {name: given[name] for name in (*SHARED, "threads", "deterministic") if name in given}
    try:
        return load(_MODEL, **shared, image_size=_TRIAL_SIZE, short_side=_TRIAL_SIZE, min_score=0.3)
    except InputError as error:
        raise InputError(
            f"The default recipe tries {_MODEL}, and {str(error).removeprefix('--weights ')} "
            "`--preset quick --backbone.pretrained none` needs no file."
        ) from None


def _trial(objects: Annotations, detector: Callable[[NDArray[np.uint8]], Any]) -> tuple[int, int]:
    """How many objects of a few images the detector finds, whatever it calls them, and how many there are."""
    labelled, found = np.unique(objects.owners), []
    for index in np.unique(labelled[np.linspace(0, len(labelled) - 1, _TRIED).astype(int)]).tolist():
        boxes, truth = detector(objects.pixels(index)).boxes, objects.boxes[objects.objects(index)]
        found += (iou(truth, boxes).max(axis=1, initial=0) >= 0.5).tolist()
    return sum(found), len(found)
