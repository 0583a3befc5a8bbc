"""Which format a detection data set is in, and which of its images train and which validate."""

import logging
from collections.abc import Sequence
from functools import partial

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.detection.demo import drawn_shapes
from stepcell.datasets.labels.annotations import Annotations, Reader
from stepcell.datasets.labels.layouts import Search
from stepcell.datasets.labels.reading import FORMATS, Format, LabelSplits
from stepcell.runtime.samples import Source, Split

log = logging.getLogger(__name__)


def _find_packs(search: Search) -> dict[str, Reader]:
    files = [file for file in search.files("", depth=1) if ".mindrecord" in file.name]
    if not files:
        return {}
    from stepcell.trainers.detection.records import read_records, record_splits  # imports MindSpore

    set_aside(files)
    return {
        name: partial(read_records, shard, search.classes)
        for name, shard in record_splits(search.source).items()
    }


# Last, as a pack may lie inside its source.
_FORMATS = FORMATS | {"mindrecord": Format("MindRecord", _find_packs, (".mindrecord", ".db"))}


class DetectionSplits(LabelSplits):
    """Labelled images in any of the formats. `classes` names the class numbers of those without names."""

    demo_origin = "synthetic shapes, held out"
    formats = _FORMATS

    def __init__(self, source: Source, classes: Sequence[str] | None = None) -> None:
        super().__init__(source)
        self.classes = classes

    def read(self, part: Reader, split: Split) -> Annotations:
        found = super().read(part, split)
        given = list(self.classes or ())  # The first may be the background.
        if given and split == "train" and list(found.classes) not in (given, given[1:]):
            log.warning(
                "--classes: %s names its %d classes itself, and they all stay as they are. To choose or rename "
                "classes, edit its labels.",
                self.source.data,
                len(found.classes),
            )
        return found

    def demo(self, split: Split) -> Annotations:
        return drawn_shapes(1000, seed=1) if split == "train" else drawn_shapes(100, seed=2)
