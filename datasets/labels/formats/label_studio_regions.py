"""The regions of a Label Studio annotation, whose numbers are percentages of the image, as shapes in pixels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stepcell.datasets.labels.annotations import spelled
from stepcell.datasets.labels.coco_tables import Record
from stepcell.datasets.labels.draft import number
from stepcell.datasets.labels.ignoring import CROWD_FLAGS, HIDDEN_FLAGS
from stepcell.datasets.labels.shapes import UNNAMED, Shape, ellipse_extent, extent
from stepcell.runtime.errors import InputError

SIZE_KEYS = ("original_width", "original_height")
_PLACE_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "points")
_UNREAD_KEYS = ("rle", "imageDataURL", "vertices")  # brushes, bit masks and vectors


def records(given: Any, where: str) -> list[Record]:
    if not isinstance(given, list) or not all(isinstance(record, dict) for record in given):
        raise InputError(f"{where} is {given!r:.60}, where a list of objects should be. Export it again.")
    return given


def joined(results: Sequence[Record], where: str) -> list[Record]:
    """A record for each region, with the ids of those that it is `linked` to.

    A region's outline, its class and its choices may each be a result of their own, with one id.
    """
    regions: list[Record] = []
    by_id: dict[str, Record] = {}
    for result in results:
        if result.get("type") == "relation":
            continue
        if not isinstance(value := result.get("value"), dict):
            raise InputError(f"{where}: a result has no `value`. Export it again.")
        own_id = str(result.get("id") or "")
        region = by_id.get(own_id) if own_id else None
        if region is None or (_place(value) and _place(region) not in ("", _place(value))):
            region = by_id[own_id] = {}
            regions.append(region)
        region |= value | {key: result[key] for key in SIZE_KEYS if key in result}
        region["id"] = own_id
        region["linked"] = [*_texts(region.get("linked")), *_texts([result.get("parentID")])]
    for result in results:
        ends = str(result.get("from_id")), str(result.get("to_id"))
        for one, other in (ends, ends[::-1]):
            if one in by_id:
                by_id[one]["linked"].append(other)
    # JSON-MIN has no ids, and lists an outline once bare and once with its class.
    named = {_place(region) for region in regions if _classes(region)}
    return [region for region in regions if _classes(region) or _place(region) not in named - {""}]


def shapes(
    regions: Sequence[Record], size: ArrayLike, where: str, drop: Callable[[str], None] = lambda _: None
) -> list[Shape]:
    """The shapes in an image of this width and height. `drop` is told why a region gives none."""
    found = []
    areas = {region["id"]: place for place, region in enumerate(regions) if not _is_point(region)}
    for place, region in enumerate(regions):
        if not _place(region):  # such as a choice about the whole image
            if any(key in region for key in _UNREAD_KEYS):
                drop("a brush mask or a vector, which is not read")
            continue
        words = [*_classes(region), *_texts(region.get("choices"))]
        flags = HIDDEN_FLAGS if _is_point(region) else CROWD_FLAGS
        names = [name for name in _classes(region) or words if name.lower() not in flags] or _classes(region)
        if not names and any(key.endswith("labels") for key in region):
            drop("a region without a class")
            continue
        if len(names) > 1:
            drop("a further class of a region, after its first")
        label = spelled(names[0]) if names else UNNAMED
        is_flagged = any(word.lower() in flags and spelled(word) != label for word in words)
        if _is_point(region):
            point = _pixels(region, ("x", "y"), size, where)
            group = next((areas[other] for other in region["linked"] if other in areas), None)
            found.append(Shape(label, joints={label: (*point, 1 if is_flagged else 2)}, group=group))
        else:
            found.append(Shape(label, _box(region, size, where), group=place, crowd=is_flagged))
    return found


def _texts(given: Any) -> list[str]:
    return [str(text) for text in given if text not in (None, "")] if isinstance(given, list) else []


def _classes(region: Record) -> list[str]:
    """The region's classes, under `rectanglelabels`, `polygonlabels`, plain `labels` and their like."""
    names = (name for key, given in region.items() if key.endswith("labels") for name in _texts(given))
    return list(dict.fromkeys(names))


def _place(region: Record) -> str:
    """Text that is equal for equal outlines, and empty without one."""
    return "".join(f"{key}={region[key]!r};" for key in _PLACE_KEYS if key in region)


def _is_point(region: Record) -> bool:
    """Whether the region is a keypoint. That has a `width` too, which is its dot's."""
    return not region.keys() & {"height", "radiusX", "points", "rectanglelabels"}


def _pixels(region: Record, keys: tuple[str, str], size: ArrayLike, where: str) -> list[float]:
    percentages = [number(region.get(key), f"{where}: a region's {key}") for key in keys]
    return list(np.multiply(percentages, size) / 100)


def _box(region: Record, size: ArrayLike, where: str) -> list[float]:
    if "points" in region:
        points = region["points"]
        if (
            not points
            or not isinstance(points, list)
            or any(not isinstance(p, list) or len(p) != 2 for p in points)
        ):
            raise InputError(f"{where}: has the points {points!r:.60}, where pairs of x and y should be.")
        return extent([_pixels({"x": x, "y": y}, ("x", "y"), size, where) for x, y in points])
    x, y = _pixels(region, ("x", "y"), size, where)
    degrees = number(region.get("rotation") or 0, f"{where}: a region's rotation")
    if "radiusX" in region:
        return ellipse_extent((x, y), _pixels(region, ("radiusX", "radiusY"), size, where), degrees)
    width, height = _pixels(region, ("width", "height"), size, where)
    # A rectangle turns clockwise about its corner at x, y.
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return extent([(x + a * cos - b * sin, y + a * sin + b * cos) for a in (0, width) for b in (0, height)])
