"""Label Studio's own exports, JSON and JSON-MIN: which image each task shows, and which of its annotations counts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import is_image_name, natural_key
from stepcell.datasets.labels.annotations import Annotations, Reader, measured, some
from stepcell.datasets.labels.coco_tables import Record, Table, load_json
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.formats import label_studio_regions as regions
from stepcell.datasets.labels.ignoring import flagged, is_true
from stepcell.datasets.labels.layouts import Search, base_name, head, images_of_list, mentions
from stepcell.datasets.labels.shapes import add_boxes, add_poses
from stepcell.runtime.errors import InputError

_OWN_KEY = r'"(original_width|from_name|was_cancelled|lead_time|(rectangle|polygon|keypoint)labels)"\s*:'


@attrs.frozen
class _Task:
    """An image, and what each of those who labelled it submitted."""

    where: str
    id: str
    image: str
    annotations: list[Record]  # each with a `result`

    @property
    def regions(self) -> list[Record]:
        """The regions of the annotation that is marked as the ground truth, else of the latest."""

        def rank(annotation: Record) -> tuple[bool, str]:
            changed = annotation.get("updated_at") or annotation.get("created_at") or ""
            return is_true(annotation.get("ground_truth")), str(changed)

        return regions.joined(max(reversed(self.annotations), key=rank)["result"], self.where)


def find(search: Search) -> dict[str, Reader]:
    files = search.files(".json", depth=2)
    groups = {name: [file] for name, file in search.splits(files, _is_task_list).items()}
    groups = groups or search.groups(filter(_is_one_task, files), _is_one_task)
    # One split may lack a joint that another has.
    joints = cache(partial(_joints, list(groups.values())))
    return {name: partial(_read, own, joints if search.keypoints else None) for name, own in groups.items()}


def is_label_studio(file: Path) -> bool:
    return _is_task_list(file) or _is_one_task(file)


def _is_task_list(file: Path) -> bool:
    return head(file, 256).startswith("[") and mentions(file, _OWN_KEY.encode())


def _is_one_task(file: Path) -> bool:
    """Whether the file holds a single task, as Label Studio's target storage writes it."""
    text = head(file)
    return text.startswith("{") and bool(re.search(r'"result"\s*:\s*\[', text) and re.search(_OWN_KEY, text))


def _read(files: Sequence[Path], joints: Callable[[], list[str]] | None) -> Annotations:
    used(files)
    draft, everything = Draft(files[0] if len(files) == 1 else files[0].parent), _tasks(files)
    if not (tasks := [task for task in everything if task.annotations]):
        raise InputError(
            f"{draft.source}: none of its tasks has a submitted annotation, and predictions are no labels. "
            "Submit them in Label Studio, and export again."
        )
    if left := [task.image for task in everything if not task.annotations]:
        draft.remarks.append(
            f"{len(left)} of its tasks were skipped or not labelled, and are left out ({some(left)})"
        )
    if repeated := [task.image for task in tasks if len(task.annotations) > 1]:
        draft.remarks.append(
            f"{len(repeated)} of its tasks have several annotations. The ground truth was read, or else the "
            f"latest ({some(repeated)})"
        )
    images = images_of_list(files[0], [task.image for task in tasks])
    for task, actual in zip(tasks, measured(images).tolist(), strict=True):
        drawn = task.regions
        size = _size(drawn, actual, task.where)
        image = draft.image(task.image, *size)
        # An unreadable image has no size. It is reported later, with all others.
        shapes = regions.shapes(drawn, np.maximum(size, 1), task.where, partial(draft.drop, image))
        if joints:
            add_poses(draft, image, shapes, task.where)
        else:
            add_boxes(draft, image, shapes)
    found = draft.finish(images, joints=joints() if joints else None)
    ids = [task.id for task in tasks]
    return attrs.evolve(found, image_ids=np.array(ids)) if all(ids) and len(set(ids)) == len(ids) else found


def _size(drawn: Sequence[Record], actual: Sequence[float], where: str) -> Sequence[float]:
    """The size that the percentages refer to: the file's, unless the regions were drawn on another shape."""
    for region in drawn:
        width, height = (number(region.get(key) or 0, f"{where}: {key}") for key in regions.SIZE_KEYS)
        if min(width, height) > 1:  # 1 is written for an image that had not loaded yet
            is_scaled = min(actual) > 0 and abs(width / height * actual[1] / actual[0] - 1) < 0.02
            return actual if is_scaled else (width, height)
    return actual


def _joints(splits: Sequence[Sequence[Path]]) -> list[str]:
    tasks = (task for files in splits for task in _tasks(files) if task.annotations)
    shapes = (shape for task in tasks for shape in regions.shapes(task.regions, (1, 1), task.where))
    return sorted({name for shape in shapes for name in shape.joints}, key=natural_key)


def _tasks(files: Sequence[Path]) -> list[_Task]:
    """The tasks in the files. JSON-MIN and target storages have a record for each annotation, which are joined."""
    records = defaultdict(list)
    for file in files:
        for task in _records(file):
            records[task.id or task.where, task.image].append(task)
    return [
        attrs.evolve(same[0], annotations=[annotation for task in same for annotation in task.annotations])
        for same in records.values()
    ]


def _records(file: Path) -> Iterator[_Task]:
    document = load_json(file, outlines=True)
    for row, record in enumerate(
        Table(file, "tasks", document if isinstance(document, list) else [document]).records
    ):
        if isinstance(record.get("task"), dict):  # an annotation that carries its task
            record = record["task"] | {"annotations": [record]}
        task_id = "" if record.get("id") is None else str(record["id"])
        where = f"{file}, task {task_id:.40}" if task_id else f"{file}, tasks[{row}]"
        if isinstance(data := record.get("data"), dict):
            given = record.get("annotations") or record.get("completions") or []
        else:
            data, given = record, _of_short_form(record)
        annotations = regions.records(given, f"{where}: annotations")
        submitted = [one for one in annotations if not flagged(one, ("was_cancelled", "skipped"))]
        results = [
            one | {"result": regions.records(one.get("result"), f"{where}: result")} for one in submitted
        ]
        yield _Task(where, task_id, _image(data, where), results)


def _of_short_form(record: Record) -> list[Record]:
    """A JSON-MIN record as its annotation, or as none. Its regions lie in lists that the project has named."""
    values = (value for given in record.values() if isinstance(given, list) for value in given)
    result = [{**value, "value": value} for value in values if isinstance(value, dict)]
    is_labelled = result or record.get("annotation_id", True) not in (None, "")
    return [record | {"result": result}] if is_labelled else []


def _image(data: dict[str, Any], where: str) -> str:
    """The task's image, from a field whose name the project has chosen."""
    texts = {key: value for key, value in data.items() if isinstance(value, str) and value.strip()}
    images = {key: text for key, text in texts.items() if is_image_name(base_name(text))}
    if len(images) == 1 and "image" not in texts:
        return next(iter(images.values()))
    if usual := texts.get("image") or images.get("img"):
        return usual
    cause = f"has several images ({', '.join(images)})" if images else "names no image file"
    raise InputError(f"{where}: {cause}. Give each task one, in a field called `image`.")
