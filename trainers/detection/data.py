"""Which format a detection data set is in, and which of its images train and which validate."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stepcell.datasets.detection.demo import drawn_shapes
from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.labels.formats.box_lists import list_splits, read_list
from stepcell.datasets.labels.formats.coco import coco_splits, read_coco
from stepcell.datasets.labels.formats.voc import read_voc, voc_splits
from stepcell.datasets.labels.formats.yolo import bare_yolo_splits, read_yolo, yolo_splits
from stepcell.datasets.labels.inspection import verified
from stepcell.datasets.splits import Indices, Splits
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source, Split
from stepcell.trainers.detection.records import read_records, record_splits

Reader = Callable[[], Annotations]


def find_splits(
    source: Path, classes: Sequence[str] | None = None, flag: str = "--data"
) -> dict[str, Reader]:
    """A reader for each split of the first format that `source` is found to hold. Add a format here."""
    if not source.exists():
        raise InputError(f"{flag} {source}: no such file or folder. Check the path.")
    formats: list[tuple[Callable[[Path], Mapping[str, Any]], Callable[[Any], Annotations]]] = [
        (coco_splits, read_coco),
        (yolo_splits, read_yolo),
        (voc_splits, partial(read_voc, root=source)),
        (list_splits, partial(read_list, classes=classes)),
        (bare_yolo_splits, read_yolo),
        (record_splits, partial(read_records, classes=classes)),  # last, as a pack may lie inside its source
    ]
    for find, read in formats:
        if splits := find(source):
            return {name: partial(read, split) for name, split in splits.items()}
    raise InputError(
        f"{flag} {source}: holds no box labels. Give COCO JSON, Pascal VOC XML, YOLO text with its "
        "data.yaml, or a text list, in UTF-8; or MindRecord files. docs/data-formats.md shows each."
    )


class DetectionSplits(Splits[Reader, Annotations]):
    """Labelled images in any of the formats. `classes` names the class numbers of those without names."""

    demo_origin = "synthetic shapes, held out"

    def __init__(self, source: Source, classes: Sequence[str] | None = None) -> None:
        super().__init__(source)
        self.classes = classes

    def find(self, path: Path, flag: str) -> dict[str, Reader]:
        return find_splits(path, self.classes, flag)

    def read(self, part: Reader, split: Split) -> Annotations:
        return verified(part(), self.source.skip_bad)

    def subset(self, items: Annotations, indices: Indices) -> Annotations:
        return items.subset(indices)

    def files(self, items: Annotations) -> list[str]:
        return list(items.files.tolist())

    def demo(self, split: Split) -> Annotations:
        return drawn_shapes(1000, seed=1) if split == "train" else drawn_shapes(100, seed=2)
