"""Detection data in the model zoo's MindRecord layout: read from its files, and packed from any source."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.labels.annotations import Annotations, collect, measured
from stepcell.datasets.labels.formats.box_lists import from_rows
from stepcell.datasets.labels.layouts import class_names
from stepcell.datasets.split_names import split_in, split_of
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.mindrecord import Records, find_records, pack_once

SCHEMA = {
    "image": {"type": "bytes"},
    "annotation": {"type": "int32", "shape": [-1, 6]},  # x1, y1, x2, y2, class from 1, iscrowd
    "details": {"type": "string"},  # JSON with what those integers lose; the zoo's files lack it
}
_NO_OBJECTS = [[0, 0, 0, 0, 0, 1]]


class PackedImages:
    """The bytes of the images in a set of records, by name."""

    def __init__(self, records: Records, names: Sequence[str]) -> None:
        self.records, self.rows, self.names = records, np.argsort(names), np.sort(names)

    def __call__(self, name: str) -> bytes:
        return bytes(self.records.read(int(self.rows[np.searchsorted(self.names, name)]), "image"))


def record_splits(source: Path) -> dict[str, Path]:
    """The first shard of each split. The zoo calls them FasterRcnn and FasterRcnn_eval."""
    shards, root = find_records(source), source if source.is_dir() else source.parent
    names = [
        split_in(shard.stem.lower().replace("eval", "val")) or split_of(shard.parent, root, "train")
        for shard in shards
    ]
    if len(set(names)) < len(names):
        names = [shard.relative_to(source).with_suffix("").as_posix() for shard in shards]
    return dict(zip(names, shards, strict=True))


def read_records(shard: Path, classes: Sequence[str] | None = None) -> Annotations:
    """Read the labels. The images stay in the files until they are needed."""
    records = Records(shard)
    if "image" not in records.schema or records.schema.get("annotation", {}).get("shape") != [-1, 6]:
        raise InputError(
            f"{shard}: has the fields {', '.join(records.schema)}. Detection needs `image`, and `annotation` "
            "with rows of x1, y1, x2, y2, class, iscrowd."
        )
    if not len(records):
        raise InputError(f"{shard}: holds no images. Pack it again.")
    if "details" in records.schema:
        found = _from_details(shard, [json.loads(records.read(i, "details")) for i in range(len(records))])
    else:
        rows = [records.read(i, "annotation") for i in range(len(records))]
        names = [f"{shard}#{i}" for i in range(len(rows))]
        owners = np.repeat(np.arange(len(rows)), [len(objects) for objects in rows]).tolist()
        sizes = measured(records.read(i, "image") for i in range(len(rows)))
        found = from_rows(
            shard, names, sizes, owners, np.concatenate(rows), classes or class_names(shard.parent)
        )
    return attrs.evolve(found, packed=PackedImages(records, found.files.tolist()))


def pack(found: Annotations, folder: Path, split: str, rank: int) -> Annotations:
    """`found`, with its images read from a pack in `folder`, made anew whenever the source changes."""
    if found.packed and found.source.resolve().is_relative_to(folder.resolve()):
        return found  # packing would replace its own source
    shard = pack_once(folder, split, _digest(found), SCHEMA, _rows(found), rank)
    return attrs.evolve(found, packed=PackedImages(Records(shard), found.files.tolist()))


def _digest(found: Annotations) -> str:
    digest = hashlib.sha256(repr((found.classes, found.class_ids, found.image_ids.tolist())).encode())
    for array in (found.sizes, found.owners, found.boxes, found.labels, found.crowd, found.areas):
        digest.update(array.tobytes())
    for name in found.files.tolist():
        if found.packed:
            digest.update(found.packed(name))
        else:
            status = Path(name).stat()
            digest.update(repr((Path(name).name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _rows(found: Annotations) -> Iterator[dict[str, Any]]:
    for index, (name, image_id) in enumerate(
        zip(found.files.tolist(), found.image_ids.tolist(), strict=True)
    ):
        rows = found.objects(index)
        objects = np.column_stack(
            [found.boxes[rows], found.labels[rows] + 1, found.crowd[rows], found.areas[rows]]
        )
        details = {
            "file": name,
            "id": image_id,
            "size": found.sizes[index].tolist(),
            "objects": objects.tolist(),
        }
        if index == 0:
            details |= {"classes": found.classes, "class_ids": found.class_ids}
        yield {
            "image": found.packed(name) if found.packed else Path(name).read_bytes(),
            "annotation": np.array(objects[:, :6].round() if len(objects) else _NO_OBJECTS, np.int32),
            "details": json.dumps(details),
        }


def _from_details(shard: Path, details: list[dict[str, Any]]) -> Annotations:
    objects = np.array([row for image in details for row in image["objects"]]).reshape(-1, 7)
    return collect(
        shard,
        files=[image["file"] for image in details],
        image_ids=[image["id"] for image in details],
        sizes=[image["size"] for image in details],
        owners=np.repeat(np.arange(len(details)), [len(image["objects"]) for image in details]),
        boxes=objects[:, :4],
        labels=objects[:, 4] - 1,
        crowd=objects[:, 5],
        areas=objects[:, 6],
        classes=details[0]["classes"],
        class_ids=details[0]["class_ids"],
    )
