"""LabelMe's JSON file for each image, which AnyLabeling and X-AnyLabeling write too."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import natural_key
from stepcell.datasets.labels.annotations import Annotations, Reader, some, spelled
from stepcell.datasets.labels.coco_tables import Record, Table, load_json
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.ignoring import (
    CROWD_FLAGS,
    HIDDEN_FLAGS,
    IGNORE_FLAGS,
    flagged,
    is_ignored_class,
)
from stepcell.datasets.labels.layouts import Search, mentions
from stepcell.datasets.labels.shapes import Shape, add_boxes, add_poses, extent
from stepcell.runtime.errors import InputError

_AREAS = ("rectangle", "polygon", "rotation", "oriented_rectangle", "mask")


def find(search: Search) -> dict[str, Reader]:
    groups = search.groups(search.files(".json"), lambda file: mentions(file, rb'"imagePath"\s*:'))
    # One split may lack a joint that another has.
    joints = cache(partial(_joints, [file for files in groups.values() for file in files]))
    return {
        name: partial(_read, files, search.root, joints if search.keypoints else None)
        for name, files in groups.items()
    }


def _read(files: Sequence[Path], root: Path, joints: Callable[[], list[str]] | None) -> Annotations:
    draft, read, ignored = Draft(files[0].parent), [], []
    for file in files:
        if (document := _document(file)) is None:
            continue
        if flagged(document.get("flags"), IGNORE_FLAGS):
            ignored.append(file)
            continue
        read.append(file)
        size = [number(document.get(key) or 0, f"{file}: {key}") for key in ("imageWidth", "imageHeight")]
        name = str(document.get("imagePath") or file.stem).replace("\\", "/")
        image = draft.image(str(file.absolute().parent / name), *size)
        if joints:
            add_poses(draft, image, _shapes(file, document), str(file))
        else:
            add_boxes(draft, image, _shapes(file, document))
    used([*read, *ignored])
    if ignored and not read:
        raise InputError(f"{draft.source}: every image has the flag `ignore`. Clear it on those that count.")
    if ignored:
        draft.remarks.append(
            f"{len(ignored)} of its images have the flag `ignore`, and are left out ({some(ignored)})"
        )
    if not read:
        raise InputError(f"{files[0]}: it has no 'shapes' list, so it is not a LabelMe file.")
    return draft.finish_files(read, root, joints() if joints else None)


def _document(file: Path) -> Record | None:
    """A LabelMe file's content. None for other JSON, which is then reported as unused."""
    document = load_json(file)
    if not isinstance(document, dict) or not {"shapes", "imagePath"} & document.keys():
        return None
    if not isinstance(document.get("shapes"), list):
        raise InputError(f"{file}: it has no 'shapes' list. Save it again with LabelMe.")
    return document


def _joints(files: Sequence[Path]) -> list[str]:
    shapes = (shape for file in files if (document := _document(file)) for shape in _shapes(file, document))
    return sorted({name for shape in shapes for name in shape.joints}, key=natural_key)


def _shapes(file: Path, document: Record) -> list[Shape]:
    table, shapes = Table(file, "shapes", document["shapes"]), []
    for row, (record, given) in enumerate(zip(table.records, table.column("label"), strict=True)):
        label, points = spelled(str(given)), _points(table, row, record.get("points"))
        kind = str(record.get("shape_type") or "polygon")
        group = None if record.get("group_id") in (None, "") else str(record["group_id"])
        if kind == "point" and not is_ignored_class(label):
            visibility = 1 if _flagged(record, HIDDEN_FLAGS) else 2
            shapes.append(Shape(label, joints={label: (*points[0], visibility)}, group=group))
        else:
            shapes.append(Shape(label, _box(kind, points), group=group, crowd=_flagged(record, CROWD_FLAGS)))
    return shapes


def _flagged(shape: Record, names: Collection[str]) -> bool:
    """Whether one of `names` is set: in LabelMe's `flags`, or in X-AnyLabeling's `attributes` or shape itself."""
    return any(flagged(flags, names) for flags in (shape, shape.get("flags"), shape.get("attributes")))


def _box(kind: str, points: Sequence[Sequence[float]]) -> list[float] | None:
    if kind == "circle":
        (x, y), radius = points[0], math.dist(points[0], points[-1])
        return [x - radius, y - radius, x + radius, y + radius]
    return extent(points) if kind in _AREAS else None


def _points(table: Table, row: int, given: Any) -> list[list[float]]:
    if not given or not isinstance(given, list) or any(not isinstance(p, list) or len(p) != 2 for p in given):
        raise table.error(row, f"has the points {given!r:.60}, where pairs of x and y should be.")
    return [[number(value, f"{table.path}: a point of shapes[{row}]") for value in point] for point in given]
