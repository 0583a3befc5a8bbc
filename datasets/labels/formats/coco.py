"""COCO JSON for boxes and keypoints, as COCO, CVAT, Label Studio, Roboflow and home-made scripts write it."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import set_aside, used
from stepcell.datasets.labels.annotations import (
    Annotations,
    Reader,
    collect,
    measured,
    ordered_corners,
    turned,
)
from stepcell.datasets.labels.coco_tables import Record, Table, load_json, positions
from stepcell.datasets.labels.draft import MAX_NUMBER, flip_order, numbered_joints
from stepcell.datasets.labels.formats.label_studio import is_label_studio
from stepcell.datasets.labels.ignoring import CROWD_FLAGS, flagged, is_true
from stepcell.datasets.labels.layouts import Search, images_of_list, mentions
from stepcell.datasets.split_names import label_files, split_in, split_of
from stepcell.runtime.errors import InputError

_TABLES = ("images", "categories", "annotations")
_OTHER_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")


def find(search: Search) -> dict[str, Reader]:
    files = _splits(search)
    if search.source.is_file() and _is_another_format(search.source):
        return {}
    return {name: partial(read_coco, file, keypoints=search.keypoints) for name, file in files.items()}


def _splits(search: Search) -> dict[str, Path]:
    source, keypoints, files = search.source, search.keypoints, search.files(".json", depth=2)
    if source.is_file():
        return {split_in(file.stem) or file.stem: file for file in files}
    set_aside(file for file in files if file.name.startswith(_OTHER_TASKS))
    found = defaultdict(list)
    for file in label_files(files, _is_coco):
        found[split_in(file.stem) or split_of(file.parent, source, file.stem)].append(file)
    splits = {}
    for name, rivals in found.items():
        fitting = [file for file in rivals if ("keypoint" in file.name.lower()) == keypoints] or rivals
        set_aside(set(rivals) - set(fitting))
        if len(fitting) == 1:
            splits[name] = fitting[0]
        else:  # named in full, so that the user can choose
            splits.update({file.relative_to(source).with_suffix("").as_posix(): file for file in fitting})
    return splits


def read_coco(path: Path, *, keypoints: bool = False, find_images: bool = True) -> Annotations:
    """Read one file. With `keypoints`, only the categories that have joints, and their objects, are kept."""
    document = load_json(path)
    used([path])
    for key in _TABLES:
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise InputError(f"{path}: it has no {key!r} list, so it is not a COCO annotation file.")
    images, categories, objects = (Table(path, key, document[key]) for key in _TABLES)
    ids, names = images.column("id"), [str(name) for name in images.column("file_name")]
    if not names:
        raise InputError(f"{path}: its 'images' list is empty. Export the data again.")
    are_numbers = all(type(i) is int and abs(i) < 2**63 for i in ids)
    labels = objects.references("category_id", categories.index(), "categories")
    points = _keypoints(objects) if keypoints else None
    wanted = _leaf_categories(categories, labels) if points is None else _with_keypoints(path, labels, points)
    files = images_of_list(path, names) if find_images else names
    sizes = np.nan_to_num(np.stack([images.numbers("width"), images.numbers("height")], 1)).round()
    sizes[np.abs(sizes) > MAX_NUMBER] = 0  # as if none were declared
    owners = objects.references("image_id", images.index(), "images")
    boxes, remarks = ordered_corners(_boxes(objects, points), owners, files)
    crowd, crowd_remarks = _crowds(objects, labels, categories.column("name"))
    found = collect(
        path,
        files=files,
        image_ids=ids if are_numbers else list(map(str, ids)),
        sizes=measured(files, sizes) if find_images else sizes,
        owners=owners,
        boxes=boxes,
        labels=labels,
        crowd=crowd,
        areas=objects.numbers("area"),
        keypoints=points,
        classes=[str(name).strip() for name in categories.column("name")],
        class_ids=categories.column("id"),
    )
    _check_convention(found)
    found = _only_classes(attrs.evolve(found, remarks=(*remarks, *crowd_remarks)), wanted)
    return _with_skeleton(found, [categories.records[i] for i in wanted]) if keypoints else found


def read_results(path: Path, images: Annotations) -> Annotations:
    """A detector's results file, as scored objects in `images`.

    Results are matched by `file_name` and `category_name` where they carry them, as ours do, else by id.
    Those of other images or classes are left out.
    """
    document = load_json(path)
    if not isinstance(document, list):
        raise InputError(f"{path}: a results file is a list of {{image_id, category_id, bbox, score}}.")
    results = Table(path, "results", document)
    names = [Path(file).name for file in images.files.tolist()]
    if len(set(names)) == len(names) and all("file_name" in record for record in document):
        owners = positions([Path(str(name)).name for name in results.column("file_name")], names)
    else:
        owners = positions(results.column("image_id"), images.image_ids.tolist())
    labels = positions(results.column("category_id"), images.class_ids)
    if all("category_name" in record for record in document):
        labels = positions(results.column("category_name"), images.classes)
    known = (owners >= 0) & (labels >= 0)
    if document and not known.any():
        what = "images" if (owners < 0).all() else f"classes ({', '.join(images.classes[:5])})"
        raise InputError(f"{path}: none of its results is about the {what} of {images.source}.")
    points = _keypoints(results) if any(record.get("keypoints") for record in document) else None
    found = collect(
        path,
        files=images.files,
        image_ids=images.image_ids,
        sizes=images.sizes,
        owners=owners[known],
        boxes=_boxes(results, points)[known],
        labels=labels[known],
        keypoints=None if points is None else points[known],
        scores=np.nan_to_num(results.numbers("score"), nan=1.0)[known],
        classes=images.classes,
        class_ids=images.class_ids,
    )
    return attrs.evolve(found, joints=images.joints, skeleton=images.skeleton)


def _is_coco(file: Path) -> bool:
    """Tell annotations from other JSON, such as a run's results, without parsing them."""
    if file.name.startswith(_OTHER_TASKS):
        return False
    return mentions(file, rb'"(images|annotations)"\s*:\s*\[\s*\{') and not is_label_studio(file)


def _is_another_format(file: Path) -> bool:
    return is_label_studio(file) or (mentions(file, rb'"shapes"\s*:') and not _is_coco(file))


def _crowds(
    objects: Table, labels: NDArray[np.int64], classes: list[Any]
) -> tuple[NDArray[np.bool_], list[str]]:
    """Which objects are regions that do not count, and remarks where `iscrowd` may only mean "a mask".

    CVAT sets it on whatever was painted with its brush. It also gives every shape an `occluded` attribute.
    """
    crowd, masks, painted = np.zeros(len(labels), bool), [], 0
    for row, record in enumerate(objects.records):
        flags = {key for key in CROWD_FLAGS if key in record and is_true(record[key])}
        attributes = record.get("attributes")
        crowd[row] = bool(flags) or (attributes is not None and flagged(attributes))
        if flags == {"iscrowd"} and "segmentation" in record and not flagged(attributes):
            if isinstance(attributes, dict) and "occluded" in attributes:
                crowd[row], painted = False, painted + 1
            else:
                masks.append(row)
    remarks = [
        f"every {classes[label]!r} is a mask with iscrowd 1, which does not train. "
        "If they are single objects, set it to 0"
        for label in np.setdiff1d(labels[masks], labels[~crowd])
    ]
    if painted:
        remarks.append(
            f"{painted} masks were read as objects, as CVAT gives every mask iscrowd 1. "
            "To mark a real crowd there, give it an attribute `ignore`"
        )
    return crowd, remarks


def _keypoints(objects: Table) -> NDArray[np.float64]:
    """The keypoints (M, K, 3), with zeros for objects and joints without labels."""
    given = next((record["keypoints"] for record in objects.records if record.get("keypoints")), None)
    if not isinstance(given, list):
        raise InputError(
            f"{objects.path}: none of its objects has 'keypoints'. Use a keypoint annotation file."
        )
    count = len(given) if isinstance(given[0], list) else -(-len(given) // 3)
    points = objects.numbers("keypoints", count, 3)
    points[~np.isfinite(points).all(2)] = 0
    return points


def _boxes(objects: Table, points: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """The boxes (M, 4), as corners. An object with joints and no box gets the extent of its joints."""
    try:
        boxes = objects.numbers("bbox", 4)
    except InputError:
        _refuse_rotated(objects)
        raise
    if points is not None:
        for row in np.flatnonzero(~(boxes[:, 2:] > 0).all(1) & (points[..., 2] > 0).any(1)):
            seen = points[row, points[row, :, 2] > 0, :2]
            boxes[row] = [*seen.min(0), *np.maximum(np.ptp(seen, axis=0), 1)]
    boxes[:, 2:] += boxes[:, :2]
    for row, record in enumerate(objects.records):  # CVAT keeps the upright box, and its angle beside it
        more = record.get("attributes")
        if isinstance(more, dict) and isinstance(angle := more.get("rotation"), int | float) and angle:
            boxes[row] = turned(boxes[row], angle)
    return boxes


def _refuse_rotated(objects: Table) -> None:
    for row, record in enumerate(objects.records):
        if isinstance(box := record.get("bbox"), list) and len(box) == 5:
            raise objects.error(
                row,
                f"has bbox {box!r:.60}. A fifth number is the angle of a rotated box, and tools differ on its unit "
                "and on where x and y lie. Export upright boxes, or polygons without a bbox.",
            ) from None


def _check_convention(found: Annotations) -> None:
    """Refuse corners or fractions in 'bbox', which home-made files often hold. Either would train unnoticed."""
    sizes, starts, ends = found.sizes[found.owners], found.boxes[:, :2], found.boxes[:, 2:]
    extents, fix = ends - starts, "COCO's bbox is [x, y, width, height] in pixels: convert them."
    if len(extents) and extents.max() <= 1 and starts.max() <= 1:
        raise InputError(
            f"{found.source}: every bbox lies within 0 to 1, like a fraction of the image. {fix}"
        )
    if len(extents) and sizes.all():
        fit_as_corners = ((extents > starts) & (extents <= sizes + 1)).all()
        if fit_as_corners and (ends > 1.05 * sizes).any(1).mean() > 0.2:
            raise InputError(
                f"{found.source}: many boxes overrun their image, and all fit as x1, y1, x2, y2. {fix}"
            )


def _leaf_categories(categories: Table, labels: NDArray[np.int64]) -> list[int]:
    """Every category but the parents without objects that Roboflow adds."""
    names, used = categories.column("name"), set(np.unique(labels).tolist())
    children = defaultdict(set)
    for row, record in enumerate(categories.records):
        children[str(record.get("supercategory"))].add(row)
    return [row for row, name in enumerate(names) if row in used or not children[str(name)] - {row}]


def _with_keypoints(path: Path, labels: NDArray[np.int64], points: NDArray[np.float64]) -> list[int]:
    """The categories with a labelled keypoint."""
    used: list[int] = np.unique(labels[(points[..., 2] > 0).any(1)]).tolist()
    if not used:
        raise InputError(f"{path}: no keypoint has a visibility above 0. Give labelled ones 1 or 2.")
    return used


def _only_classes(found: Annotations, wanted: list[int]) -> Annotations:
    names = tuple(found.classes[i] for i in wanted)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{found.source}: two categories are named {twice!r}. Rename or merge them.")
    kept = found.keep(np.isin(found.labels, wanted), "its category has no keypoints")
    ids = tuple(found.class_ids[i] for i in wanted)
    return attrs.evolve(kept, labels=np.searchsorted(wanted, kept.labels), classes=names, class_ids=ids)


def _with_skeleton(found: Annotations, categories: list[Record]) -> Annotations:
    count = found.keypoints.shape[1]
    named = {tuple(map(str, record["keypoints"])) for record in categories if record.get("keypoints")}
    if len(named) > 1:
        raise InputError(
            f"{found.source}: its categories have different joints. Keep one skeleton to a file."
        )
    joints = named.pop() if named else numbered_joints(count)
    if len(joints) != count:
        raise InputError(
            f"{found.source}: its category names {len(joints)} keypoints, but its objects have {count} "
            "triples of x, y and visibility. Make them agree."
        )
    try:
        limbs = np.array(categories[0].get("skeleton") or [], np.float64).astype(int).reshape(-1, 2)
    except (TypeError, ValueError):
        raise InputError(f"{found.source}: 'skeleton' should be a list of pairs of joint numbers.") from None
    limbs -= int(limbs.size > 0 and limbs.min() > 0)  # COCO counts joints from 1, some tools from 0
    skeleton = tuple((a, b) for a, b in limbs.tolist() if min(a, b) >= 0 and max(a, b) < count)
    mirror = flip_order(found.source, categories[0].get("flip_idx"), count)
    return attrs.evolve(found, joints=joints, skeleton=skeleton, mirror=mirror)
