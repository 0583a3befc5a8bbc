"""Which format a detection data set is in, and which of its images train and which validate."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.annotations import Annotations
from stepcell.datasets.box_lists import list_splits, read_list
from stepcell.datasets.coco import coco_splits, read_coco
from stepcell.datasets.inspection import verified
from stepcell.datasets.layouts import choose_splits, role
from stepcell.datasets.shapes import drawn_shapes
from stepcell.datasets.splits import hold_out
from stepcell.datasets.voc import read_voc, voc_splits
from stepcell.datasets.yolo import bare_yolo_splits, read_yolo, yolo_splits
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.detection import DetectionConfig
from stepcell.trainers.detection_records import read_records, record_splits

log = logging.getLogger(__name__)

Readers = dict[str, Callable[[], Annotations]]
DEMO_TRAIN, DEMO_VAL = 1000, 100


def find_splits(source: Path, classes: Sequence[str] | None = None, flag: str = "--data") -> Readers:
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
        "data.yaml, a text list or MindRecord files; docs/data-formats.md shows each."
    )


@attrs.define(slots=False)
class DetectionData:
    """The two splits, each read when it is first needed. Without `data` or `val_data`, the demo's."""

    config: DetectionConfig
    data: Path | None
    val_data: Path | None

    @cached_property
    def train(self) -> Annotations:
        if self.data is None:
            return drawn_shapes(DEMO_TRAIN, seed=1)
        if self.val_data is None and self._chosen[1] is None:
            return self._whole.subset(self._hold_out[0])
        return self._whole

    @cached_property
    def val(self) -> tuple[Annotations, str]:
        """The images, and what to call them in a protocol."""
        if self.val_data is not None:
            splits = find_splits(self.val_data, self.config.classes, "--val_data")
            name = next(
                filter(None, choose_splits(self.val_data, splits, None, self.config.val_split)[::-1]), ""
            )
            return verified(splits[name](), self.config.skip_bad), f"images of {self.val_data.name} ({name})"
        if self.data is None:
            return drawn_shapes(DEMO_VAL, seed=2), "held-out synthetic images"
        if (chosen := self._chosen[1]) is None:
            return self._whole.subset(self._hold_out[1]), f"images held out with seed {self.config.seed}"
        caveat = ", on which a run also picks its best model" if role(chosen) == "test" else ""
        return verified(self._splits[chosen](), self.config.skip_bad), f"images of the {chosen} split{caveat}"

    @cached_property
    def _splits(self) -> Readers:
        return find_splits(self.data, self.config.classes) if self.data else {}

    @cached_property
    def _chosen(self) -> tuple[str | None, str | None]:
        val_split = None if self.val_data else self.config.val_split
        return choose_splits(self.data or Path(), self._splits, self.config.train_split, val_split)

    @cached_property
    def _whole(self) -> Annotations:
        if (name := self._chosen[0]) is None:
            raise InputError(
                f"--data {self.data}: has only {', '.join(self._splits)}. Pick one with --train_split."
            )
        return verified(self._splits[name](), self.config.skip_bad)

    @cached_property
    def _hold_out(self) -> tuple[np.ndarray, np.ndarray]:
        return hold_out(len(self._whole), self.config.seed)
