"""The text of the label files that `writing` writes, for each format."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.sax.saxutils import escape

import attrs
import numpy as np
import yaml

from stepcell.datasets.labels.annotations import Annotations
from stepcell.runtime.errors import InputError, printable

log = logging.getLogger(__name__)

Documents = dict[str, str]


@attrs.frozen
class NamedSplit:
    """A split, and the file name that each of its images gets."""

    found: Annotations
    names: Sequence[str]

    @property
    def stems(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]


def coco_documents(splits: Mapping[str, NamedSplit]) -> Documents:
    """A COCO file for each split. The source's ids are kept if they are whole numbers, and for classes above 0."""
    first = next(iter(splits.values())).found
    class_ids = _ids(first.class_ids, 1)
    skeleton: dict[str, Any] = {
        "keypoints": first.joints,
        "skeleton": [[a + 1, b + 1] for a, b in first.skeleton],
    }
    skeleton |= {"flip_idx": first.mirror} if first.mirror else {}
    categories = [
        {"id": i, "name": name, "supercategory": "", **(skeleton if first.joints else {})}
        for i, name in zip(class_ids, first.classes, strict=True)
    ]
    documents = {}
    for split, named in splits.items():
        image_ids = _ids(named.found.image_ids.tolist(), 0)
        images = [
            {"id": i, "file_name": name, "width": width, "height": height}
            for i, name, (width, height) in zip(
                image_ids, named.names, named.found.sizes.tolist(), strict=True
            )
        ]
        objects = _coco_objects(named.found, image_ids, class_ids)
        document = {
            "info": {},
            "licenses": [],
            "categories": categories,
            "images": images,
            "annotations": objects,
        }
        documents[f"annotations/{'person_keypoints' if first.joints else 'instances'}_{split}.json"] = (
            json.dumps(document)
        )
    return documents


def _ids(own: Sequence[Any], least: int) -> list[int]:
    usable = all(type(i) is int and i >= least for i in own) and len(set(own)) == len(own)
    return list(own if usable else range(1, len(own) + 1))


def _coco_objects(
    found: Annotations, image_ids: Sequence[int], class_ids: Sequence[int]
) -> list[dict[str, Any]]:
    boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).round(4).tolist()
    objects, scored = [], (found.scores != 1).any()
    for row, box in enumerate(boxes):
        record = {
            "id": row + 1,
            "image_id": image_ids[found.owners[row]],
            "category_id": class_ids[found.labels[row]],
            "bbox": box,
            "area": round(float(found.areas[row]), 4),
            "iscrowd": int(found.crowd[row]),
            "segmentation": [],
        }
        if found.joints:
            points = found.keypoints[row].round(4).tolist()
            record["keypoints"] = [value for x, y, flag in points for value in (x, y, math.ceil(flag))]
            record["num_keypoints"] = sum(flag > 0 for _, _, flag in points)
        objects.append(record | ({"score": round(float(found.scores[row]), 5)} if scored else {}))
    return objects


def yolo_documents(splits: Mapping[str, NamedSplit]) -> Documents:
    """`data.yaml` and a text file for each image. Boxes are clipped to the image, as Ultralytics demands."""
    first = next(iter(splits.values())).found
    settings: dict[str, Any] = {split: f"images/{split}" for split in splits}
    if "val" not in settings:  # Ultralytics needs the key
        settings["val"] = settings.pop("test", None)
    settings |= {"nc": len(first.classes), "names": dict(enumerate(first.classes))}
    if first.joints:
        settings["kpt_shape"] = [len(first.joints), 3]
        settings |= {"flip_idx": list(first.mirror)} if first.mirror else {}
        settings["kpt_names"] = {label: list(first.joints) for label in range(len(first.classes))}
    documents = {
        "data.yaml": yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    }
    for split, named in splits.items():
        found = named.found.keep(~named.found.crowd)
        if crowds := len(named.found.boxes) - len(found.boxes):
            log.warning(
                "%s: %d crowd or difficult objects are left out: YOLO cannot mark them.", split, crowds
            )
        rows = _yolo_rows(found, split)
        documents |= {
            f"labels/{split}/{stem}.txt": "".join(rows[found.objects(i)])
            for i, stem in enumerate(named.stems)
        }
    return documents


def _yolo_rows(found: Annotations, split: str) -> list[str]:
    sizes = found.sizes[found.owners]
    boxes, points = (found.boxes / np.tile(sizes, 2)).clip(0, 1), found.keypoints.copy()
    points[..., :2] /= sizes[:, None]
    outside = ((points[..., :2] < 0) | (points[..., :2] > 1)).any(2) & (points[..., 2] > 0)
    if outside.any():
        log.warning(
            "%s: %d joints outside their image are left unlabelled, as YOLO asks.", split, outside.sum()
        )
    points[outside | (points[..., 2] <= 0)] = 0
    table = np.hstack(
        [
            found.labels[:, None],
            (boxes[:, :2] + boxes[:, 2:]) / 2,
            boxes[:, 2:] - boxes[:, :2],
            points.reshape(len(points), 3 * points.shape[1]),
        ]
    )
    return [" ".join(_decimal(value, 8) for value in row) + "\n" for row in table.tolist()]


def voc_documents(splits: Mapping[str, NamedSplit]) -> Documents:
    """VOC's lists and XML files. Crowds become difficult objects, and corners are not shifted by a pixel."""
    documents = {
        f"ImageSets/Main/{split}.txt": "".join(f"{stem}\n" for stem in named.stems)
        for split, named in splits.items()
    }
    for named in splits.values():
        for image, stem in enumerate(named.stems):
            text = _voc_image(named.found, image, named.names[image])
            if documents.setdefault(f"Annotations/{stem}.xml", text) != text:
                raise InputError(
                    f"{named.found.files[image]}: has other labels in each of two splits, which VOC cannot hold. "
                    "Choose another format."
                )
    return documents


def _voc_image(found: Annotations, image: int, name: str) -> str:
    width, height = found.sizes[image].tolist()
    lines = [
        "<folder>JPEGImages</folder>",
        f"<filename>{escape(printable(name))}</filename>",
        f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>",
        "<segmented>0</segmented>",
    ]
    rows = found.objects(image)
    for label, box, crowd in zip(found.labels[rows], found.boxes[rows], found.crowd[rows], strict=True):
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        lines += [
            "<object>",
            f"  <name>{escape(printable(found.classes[label]))}</name>",
            f"  <pose>Unspecified</pose><truncated>0</truncated><difficult>{int(crowd)}</difficult>",
            f"  <bndbox>{''.join(f'<{tag}>{_decimal(value, 3)}</{tag}>' for tag, value in corners)}</bndbox>",
            "</object>",
        ]
    return "<annotation>\n" + "".join(f"  {line}\n" for line in lines) + "</annotation>\n"


def _decimal(value: float, places: int) -> str:
    """The number as text. A whole one has no point, as tools that read integers need."""
    return f"{round(value, places) + 0.0:.{places}f}".rstrip("0").rstrip(".")
