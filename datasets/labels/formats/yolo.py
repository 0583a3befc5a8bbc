"""YOLO text labels with a `data.yaml`, as Ultralytics defines them, or with MindYOLO's settings."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import list_images
from stepcell.datasets.labels.annotations import Annotations, Reader, collect, measured, ordered_corners
from stepcell.datasets.labels.draft import MAX_JOINTS, flip_order, numbered_joints
from stepcell.datasets.labels.formats import yolo_rows
from stepcell.datasets.labels.formats.box_lists import MAX_CLASS_NUMBER
from stepcell.datasets.labels.formats.yolo_merging import renumbered
from stepcell.datasets.labels.formats.yolo_paths import LabelFiles, locate_entry, unescaped
from stepcell.datasets.labels.formats.yolo_settings import (
    classes_in,
    describes_data,
    has_key,
    is_mindyolo,
    read_settings,
)
from stepcell.datasets.labels.layouts import CLASS_FILES, Search, head, locate_images
from stepcell.datasets.split_names import role
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

_VAL_KEYS = ("dev", "eval")
_SIDED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_COCO_JOINTS = ("nose", *(f"{side}_{part}" for part in _SIDED for side in ("left", "right")))
_COCO_MIRROR = (0, *(i + (1 if i % 2 else -1) for i in range(1, 17)))


@attrs.frozen
class YoloSplit:
    """Where one split's images are, and what its label files mean."""

    source: Path
    entries: tuple[str, ...]  # folders, images and lists of images, as `source` gives them
    classes: tuple[str, ...]  # none if they go by their numbers
    base: str = ""  # data.yaml's `path`
    has_keypoints: bool = False
    others: tuple[str, ...] = ()  # the entries of the other splits
    settings: dict[str, Any] = attrs.field(factory=dict, eq=False)  # all of data.yaml


def find(search: Search) -> dict[str, Reader]:
    return readers(_splits(search), search)


def readers(splits: dict[str, YoloSplit], search: Search) -> dict[str, Reader]:
    """A reader for each split. `search.classes` names the classes of those that have only numbers."""
    if search.classes:
        splits = {
            name: split
            if any(not c.isdecimal() for c in split.classes)
            else attrs.evolve(split, classes=tuple(search.classes))
            for name, split in splits.items()
        }
    return {name: partial(read_yolo, split, search.keypoints) for name, split in splits.items()}


def _splits(search: Search) -> dict[str, YoloSplit]:
    files = search.files(".yaml", ".yml", depth=1)
    found = [file for file in files if file.parent == search.root and describes_data(file)]
    found = [file for file in found if has_key(file, "names")] or found
    found = found or [file for file in files if file.stem in ("data", "dataset") and describes_data(file)]
    found = found or list(filter(is_mindyolo, files))
    if len(found) > 1:
        raise InputError(f"{search.source}: holds {' and '.join(map(str, found))}. Give --data one of them.")
    if not found:
        return {}
    used(found)
    file, settings = found[0], read_settings(found[0])
    classes, base, entries = classes_in(file, settings), unescaped(str(settings.get("path", ""))), {}
    for name, given in settings.items():
        paths = tuple(
            unescaped(str(path)) for path in (given if isinstance(given, list) else [given]) if path
        )
        is_split = role(name) in ("train", "val", "test", *_VAL_KEYS)
        if is_split and paths and paths[0].lower() not in ("null", "~", "none"):
            entries["val" if name in _VAL_KEYS and "val" not in settings else name] = paths
    copies = (copy for copy in search.files(*CLASS_FILES) if tuple(head(copy).split("\n")) == classes)
    used(copies)  # labelImg leaves one among the labels
    if not entries:
        raise InputError(f"{file}: names no split. Add `train:` with a folder of images.")
    everywhere = tuple(path for paths in entries.values() for path in paths)
    return {
        name: YoloSplit(file, paths, classes, base, "kpt_shape" in settings, everywhere, settings)
        for name, paths in entries.items()
    }


def read_yolo(split: YoloSplit, keypoints: bool = False) -> Annotations:
    """Read a split. An image without a label file has no objects; a polygon gives its extent."""
    files = list(dict.fromkeys(file for entry in split.entries for file in _images(split, entry)))
    label_files = list(map(LabelFiles(), files))
    if not any(label_files):
        raise InputError(
            f"{split.source}: no image in {split.entries[0]} has a label file. The labels of images/x.jpg "
            "belong in labels/x.txt, or in images/x.txt."
        )
    used(filter(None, label_files))
    rows = [row for image, file in enumerate(label_files) if file for row in yolo_rows.read_rows(image, file)]
    rows, clashes = renumbered(split.source, split.classes, rows, files)
    shape = _shape(split) if split.has_keypoints else yolo_rows.guess_shape(rows)
    if keypoints and not shape:
        raise InputError(
            f"{split.source}: its rows have no keypoints with flags. If they have others, give "
            "`kpt_shape: [joints, 2]` in data.yaml."
        )
    classes, sizes, owners = _named(split, rows), measured(files), [row.image for row in rows]
    scale = np.maximum(sizes[owners], 1)
    fractions = np.array([yolo_rows.corners(row, shape) for row in rows]).reshape(-1, 4)
    boxes, remarks = ordered_corners(fractions * np.tile(scale, 2), owners, files)
    points = yolo_rows.keypoints(rows, shape) if keypoints and shape else np.zeros((len(rows), 0, 3))
    points[..., :2] *= scale[:, None]
    stems = [Path(file).stem for file in files]
    firsts: dict[object, int] = {}
    for place, row in enumerate(rows):
        firsts.setdefault((row.image, row.label, row.values), place)
    once = list(firsts.values())
    found = collect(
        split.source,
        files=files,
        image_ids=stems if len(set(stems)) == len(stems) else None,
        sizes=sizes,
        owners=np.array(owners, np.int64)[once],
        boxes=boxes[once],
        labels=[rows[place].label for place in once],
        keypoints=points[once],
        classes=classes,
        class_ids=range(len(classes)),
    )
    repeats = tuple(files[owner] for owner in np.delete(np.array(owners, np.int64), once))
    found = attrs.evolve(
        found,
        dropped={**found.dropped, **({"a repeat of another row": repeats} if repeats else {})},
        remarks=(
            *remarks,
            *clashes,
            *yolo_rows.overruns(fractions),
            *(() if shape else yolo_rows.remarks(rows)),
        ),
    )
    return _with_joints(found, split.settings) if keypoints else found


def _named(split: YoloSplit, rows: Sequence[yolo_rows.YoloLabel]) -> tuple[str, ...]:
    """The split's classes, once every row is known to have one of them."""
    count = len(split.classes) or MAX_CLASS_NUMBER
    for row in rows:
        if not row.label.is_integer() or not 0 <= row.label < count:
            raise row.error(f"class {row.label:g} is not from 0 to {count - 1}, as in {split.source}.")
    return split.classes or tuple(map(str, range(1 + int(max((row.label for row in rows), default=0)))))


def _images(split: YoloSplit, entry: str) -> list[str]:
    home, path = split.source.absolute().parent, locate_entry(split.source, entry, split.base, split.others)
    if path.suffix.lower() != ".txt":
        return [os.path.normpath(image) for image in list_images(path)]
    used([path])
    if not (names := [line.strip('"') for _, line in read_lines(path)]):
        raise InputError(f"{path}: lists no images. Fill it, or remove it.")
    return locate_images(path, names, [path.parent, home], home)


def _shape(split: YoloSplit) -> tuple[int, int]:
    match split.settings.get("kpt_shape", ["1", "3"]):
        case [str(count), "2" | "3" as depth] if count.isdecimal() and 0 < int(count[:9]) <= MAX_JOINTS:
            return int(count), int(depth)
    raise InputError(
        f"{split.source}: `kpt_shape` should be [joints, 2] or [joints, 3], with up to {MAX_JOINTS} joints."
    )


def _with_joints(found: Annotations, settings: dict[str, Any]) -> Annotations:
    count, given = found.keypoints.shape[1], settings.get("kpt_names") or []
    mirror = flip_order(found.source, settings.get("flip_idx"), count)
    lists = list(given.values()) if isinstance(given, dict) else [given]  # by class, or one for all
    if not given:
        joints = _COCO_JOINTS if mirror == _COCO_MIRROR else numbered_joints(count)
    elif (
        all(isinstance(names, list) and names == lists[0] for names in lists)
        and len({*map(str, lists[0])}) == len(lists[0]) == count
    ):
        joints = tuple(map(str, lists[0]))
    else:
        raise InputError(
            f"{found.source}: `kpt_names` should give every class the same {count} different names."
        )
    return attrs.evolve(found, joints=joints, mirror=mirror)
