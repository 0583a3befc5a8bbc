"""COCO JSON for boxes and keypoints, as COCO, CVAT, Label Studio, Roboflow and home-made scripts write it."""

import json
import mmap
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.annotations import Annotations, collect, measured
from stepcell.datasets.layouts import locate_images, split_in, split_of
from stepcell.runtime.errors import InputError

MAX_JSON_BYTES = 2 << 30  # four times COCO's largest file
Record = dict[str, Any]


def coco_splits(source: Path, *, keypoints: bool = False) -> dict[str, Path]:
    """The COCO files at or up to two folders below `source`, by split name. Empty if there are none."""
    if source.is_file():
        return {split_in(source.stem) or source.stem: source} if source.suffix.lower() == ".json" else {}
    files = [file for depth in range(3) for file in sorted(source.glob("*/" * depth + "*.[jJ][sS][oO][nN]"))]
    found = defaultdict(list)
    for file in files:
        if not file.name.startswith((".", "captions_", "panoptic_", "stuff_", "image_info_")) and _is_coco(
            file
        ):
            found[split_in(file.stem) or split_of(file.parent, source, file.stem)].append(file)
    splits = {}
    for name, rivals in found.items():
        fitting = [file for file in rivals if ("keypoint" in file.name.lower()) == keypoints] or rivals
        if len(fitting) == 1:
            splits[name] = fitting[0]
        else:  # named in full, so that the user can choose
            splits.update({file.relative_to(source).with_suffix("").as_posix(): file for file in fitting})
    return splits


def read_coco(path: Path, *, keypoints: bool = False, find_images: bool = True) -> Annotations:
    """Read one file. With `keypoints`, only the categories that have joints, and their objects, are kept."""
    document = _load(path)
    for key in ("images", "annotations", "categories"):
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise InputError(f"{path}: it has no {key!r} list, so it is not a COCO annotation file.")
    images, records = _Table(path, "images", document["images"]), document["annotations"]
    categories, objects = (
        _Table(path, "categories", document["categories"]),
        _Table(path, "annotations", records),
    )
    image_ids, names = images.column("id"), [str(name) for name in images.column("file_name")]
    if not names:
        raise InputError(f"{path}: its 'images' list is empty. Export the data again.")
    labels = objects.references("category_id", categories.index(), "categories")
    points = _keypoints(objects) if keypoints else None
    wanted = (
        _keypoint_categories(categories, labels, points)
        if points is not None
        else _leaves(categories, labels)
    )
    files = _locate(path, names) if find_images else names
    sizes = np.nan_to_num(np.stack([images.numbers("width"), images.numbers("height")], 1)).round()
    found = collect(
        path,
        files=files,
        image_ids=image_ids
        if all(type(i) is int and abs(i) < 2**63 for i in image_ids)
        else list(map(str, image_ids)),
        sizes=measured(files, sizes) if find_images else sizes,
        owners=objects.references("image_id", images.index(), "images"),
        boxes=_boxes(objects, points),
        labels=labels,
        crowd=[str(record.get("iscrowd")).lower() in ("1", "1.0", "true") for record in records],
        areas=objects.numbers("area"),
        keypoints=points,
        classes=[str(name).strip() for name in categories.column("name")],
        class_ids=categories.column("id"),
    )
    _check_convention(found)
    found = _only_classes(found, wanted)
    return _with_skeleton(found, [categories.records[i] for i in wanted]) if keypoints else found


def read_results(path: Path, images: Annotations) -> Annotations:
    """A detector's results file, as scored objects in `images`.

    Results are matched by `file_name` and `category_name` where they carry them, as ours do, else by id.
    Those of other images or classes are left out.
    """
    document = _load(path)
    if not isinstance(document, list):
        raise InputError(f"{path}: a results file is a list of {{image_id, category_id, bbox, score}}.")
    results = _Table(path, "results", document)
    names = [Path(file).name for file in images.files.tolist()]
    if len(set(names)) == len(names) and all("file_name" in record for record in document):
        owners = _positions([Path(str(name)).name for name in results.column("file_name")], names)
    else:
        owners = _positions(results.column("image_id"), images.image_ids.tolist())
    labels = _positions(results.column("category_id"), images.class_ids)
    if all("category_name" in record for record in document):
        labels = _positions(results.column("category_name"), images.classes)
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


@attrs.frozen
class _Table:
    """One of a file's lists of records, read by column, with errors that name the record."""

    path: Path
    name: str
    records: list[Record] = attrs.field()

    @records.validator
    def _are_objects(self, _: object, records: list[Record]) -> None:
        for i, record in enumerate(records):
            if not isinstance(record, dict):
                raise InputError(f"{self.path}: {self.name}[{i}] is {record!r:.40}, not a JSON object.")

    def error(self, row: int, cause: str) -> InputError:
        known_as = f" (id {self.records[row]['id']!r})" if "id" in self.records[row] else ""
        return InputError(f"{self.path}: {self.name}[{row}]{known_as} {cause}")

    def column(self, key: str) -> list[Any]:
        values = [record.get(key) for record in self.records]
        for row, value in enumerate(values):
            if not isinstance(value, int | float | str):
                raise self.error(row, f"has no {key!r} that is a number or text. Add it.")
        return values

    def numbers(self, key: str, *shape: int) -> NDArray[np.float64]:
        """(records, *shape), with NaN where a record lacks the key. NumPy reads numbers in text too."""
        table = np.full((len(self.records), int(np.prod(shape))), np.nan)
        for row, record in enumerate(self.records):
            if (value := record.get(key)) in (None, "", []):
                continue
            try:
                table[row] = np.array(value, np.float64).reshape(table.shape[1])
            except (TypeError, ValueError):
                needed = f"{table.shape[1]} numbers" if shape else "a number"
                raise self.error(row, f"has {key} {value!r:.60}, where {needed} should be.") from None
        return table.reshape(len(table), *shape)

    def index(self) -> dict[int | str, int]:
        rows: dict[int | str, int] = {}
        for row, value in enumerate(self.column("id")):
            if rows.setdefault(_key(value), row) != row:
                raise self.error(row, "repeats an earlier id. Give each record its own.")
        return rows

    def references(self, key: str, index: dict[int | str, int], target: str) -> NDArray[np.int64]:
        rows = np.array([index.get(_key(value), -1) for value in self.column(key)], np.int64)
        if (rows < 0).any():
            row = int(rows.argmin())
            raise self.error(
                row, f"has {key} {self.records[row][key]!r}, which is not in {target!r}. Add it there."
            )
        return rows


def _key(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(match[1]) if (match := re.fullmatch(r"(-?\d{1,100})(\.0*)?", text)) else text


def _positions(values: Iterable[Any], known: Sequence[Any]) -> NDArray[np.int64]:
    index = {_key(value): i for i, value in enumerate(known)}
    return np.array([index.get(_key(value), -1) for value in values], np.int64)


def _load(path: Path) -> Any:
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise InputError(
                f"{path}: {size:,} bytes is over the limit of {MAX_JSON_BYTES:,}. Split the file."
            )
        return json.loads(path.read_bytes(), object_hook=_without_outline)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON in UTF-8: {error}. Export it again.") from None


def _without_outline(record: Record) -> Record:
    """Outlines are most of a large file, so they go while it is parsed. They stand in for a missing box."""
    outline = record.pop("segmentation", None)
    if outline and isinstance(outline, list) and not record.get("bbox"):
        try:
            points = np.hstack(outline).astype(np.float64).reshape(-1, 2)
            record["bbox"] = [*points.min(0), *np.ptp(points, axis=0)]
        except (TypeError, ValueError):
            pass  # the object is then dropped and counted, as one with no box
    return record


def _is_coco(file: Path) -> bool:
    """Tell annotations from other JSON, such as a run's results, without parsing them."""
    if not file.is_file() or not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return re.search(rb'"(images|annotations)"\s*:\s*\[\s*\{', text) is not None


def _locate(path: Path, names: list[str]) -> list[str]:
    here = path.absolute().parent
    root = here.parent if re.search("annot|label|json", here.name, re.I) else here
    splits = dict.fromkeys([split_in(path.stem) or "", path.stem.rpartition("_")[2], here.name, ""])
    folders = [
        base / inner / split for split in splits for base in (here, here.parent) for inner in ("", "images")
    ]
    return locate_images(path, names, folders, root)


def _keypoints(objects: _Table) -> NDArray[np.float64]:
    """(M, K, 3); zeros for objects and joints without labels."""
    given = next((record["keypoints"] for record in objects.records if record.get("keypoints")), None)
    if not isinstance(given, list):
        raise InputError(
            f"{objects.path}: none of its objects has 'keypoints'. Use a keypoint annotation file."
        )
    count = len(given) if isinstance(given[0], list) else -(-len(given) // 3)
    points = objects.numbers("keypoints", count, 3)
    points[~np.isfinite(points).all(2)] = 0
    return points


def _boxes(objects: _Table, points: NDArray[np.float64] | None) -> NDArray[np.float64]:
    """(M, 4) corners. An object with joints and no box gets the extent of its joints."""
    boxes = objects.numbers("bbox", 4)
    if points is not None:
        for row in np.flatnonzero(~(boxes[:, 2:] > 0).all(1) & (points[..., 2] > 0).any(1)):
            seen = points[row, points[row, :, 2] > 0, :2]
            boxes[row] = [*seen.min(0), *np.maximum(np.ptp(seen, axis=0), 1)]
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _check_convention(found: Annotations) -> None:
    """Home-made files often hold corners or fractions in 'bbox'. Either would train without a word."""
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


def _leaves(categories: _Table, labels: NDArray[np.int64]) -> list[int]:
    """Every category but the parents without objects that Roboflow adds."""
    names, used = categories.column("name"), set(np.unique(labels).tolist())
    children = defaultdict(set)
    for row, record in enumerate(categories.records):
        children[str(record.get("supercategory"))].add(row)
    return [row for row, name in enumerate(names) if row in used or not children[str(name)] - {row}]


def _keypoint_categories(
    categories: _Table, labels: NDArray[np.int64], points: NDArray[np.float64]
) -> list[int]:
    used = np.unique(labels[(points[..., 2] > 0).any(1)]).tolist()
    if not used:
        raise InputError(
            f"{categories.path}: no keypoint has a visibility above 0. Give labelled ones 1 or 2."
        )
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
    joints = named.pop() if named else tuple(f"joint_{i + 1}" for i in range(count))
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
    return attrs.evolve(found, joints=joints, skeleton=skeleton)
