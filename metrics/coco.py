"""COCO's average precision for boxes and for keypoints, computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


@attrs.frozen(eq=False)
class Objects:
    """One image's M objects: the true ones, or those that a model found."""

    labels: NDArray[Any]  # (M,) class indices
    boxes: NDArray[Any] | None = None  # (M, 4) x1, y1, x2, y2; found keypoints need none
    scores: NDArray[Any] | None = None  # (M,) for found objects
    crowd: NDArray[Any] | None = None  # (M,) for true objects
    areas: NDArray[Any] | None = None  # (M,) for true objects; by default the box's
    keypoints: NDArray[Any] | None = None  # (M, K, 3) x, y, and visibility or confidence


@attrs.frozen
class CocoScores:
    """COCO's scores, from 0 to 1. A size range or class without true objects is left out."""

    overall: dict[str, float]  # ap, ap50, ap75, ap_small, ap_medium, ap_large, ar
    per_class: dict[str, dict[str, float]]  # name -> objects, ap, ap50


def coco_ap(
    truth: Sequence[Objects],
    found: Sequence[Objects],
    classes: Sequence[str],
    *,
    sigmas: ArrayLike | None = None,
    max_detections: int | None = None,
) -> CocoScores:
    """Score `found[i]` against `truth[i]`: by box overlap or, given a sigma for each joint, by OKS.

    `max_detections` counts per image and class. By default it is COCO's: 100 boxes or 20 people.
    """
    with contextlib.redirect_stdout(io.StringIO()):
        sets = [_as_coco(images, len(classes)) for images in (truth, found)]
        judge = COCOeval(*sets, "bbox" if sigmas is None else "keypoints")
        judge.params.maxDets = [max_detections or judge.params.maxDets[-1]]
        if sigmas is not None:
            judge.params.kpt_oks_sigmas = np.asarray(sigmas, np.float64)
        judge.evaluate()
        judge.accumulate()
    precision = judge.eval["precision"][..., 0]  # (threshold, recall, class, size range)
    of_any_size = precision[..., 0]
    overall = {"ap": _mean(of_any_size), "ap50": _mean(of_any_size[0]), "ap75": _mean(of_any_size[5])}
    for i, size in enumerate(judge.params.areaRngLbl):
        if i and (precision[..., i] >= 0).any():
            overall[f"ap_{size}"] = _mean(precision[..., i])
    overall["ar"] = _mean(judge.eval["recall"][:, :, 0])
    counted = [record["category_id"] for record in sets[0].anns.values() if not record["iscrowd"]]
    counts = np.bincount(np.array(counted, int), minlength=len(classes)).tolist()
    per_class = {
        name: {"objects": counts[i], "ap": _mean(of_any_size[..., i]), "ap50": _mean(of_any_size[0, :, i])}
        for i, name in enumerate(classes)
        if (of_any_size[..., i] >= 0).any()
    }
    return CocoScores(overall, per_class)


def _mean(values: NDArray[np.float64]) -> float:
    """The mean without the entries of -1, by which pycocotools marks what has no true objects."""
    return float(values[values >= 0].mean()) if (values >= 0).any() else 0.0


def _as_coco(images: Sequence[Objects], classes: int) -> COCO:
    """The objects as a `COCO` set. It is built directly, as `COCO.loadRes` fails on an empty list."""
    records = [{"image_id": i, **record} for i, objects in enumerate(images) for record in _records(objects)]
    for number, record in enumerate(records, 1):  # pycocotools reads id 0 as "not matched"
        record["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i} for i in range(len(images))],
        "categories": [{"id": i} for i in range(classes)],
        "annotations": records,
    }
    coco.createIndex()
    return coco


def _records(objects: Objects) -> list[dict[str, Any]]:
    count, points = len(objects.labels), objects.keypoints
    if not count:
        return []
    if objects.boxes is None and points is not None:
        corners = np.hstack([points[..., :2].min(1), points[..., :2].max(1)])
    else:
        corners = np.asarray(objects.boxes, np.float64)
    extents = corners[:, 2:] - corners[:, :2]
    columns = {
        "category_id": objects.labels,
        "bbox": np.hstack([corners[:, :2], extents]),
        "area": extents.prod(1) if objects.areas is None else objects.areas,
        "iscrowd": np.zeros(count, int) if objects.crowd is None else objects.crowd.astype(int),
        "score": np.ones(count) if objects.scores is None else objects.scores,
    }
    if points is not None:
        columns |= {"keypoints": points.reshape(count, -1), "num_keypoints": (points[..., 2] > 0).sum(1)}
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
