"""The table of label formats, and the choice among those that a folder holds."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import attrs

from stepcell.datasets.accounting import Account, choose_format, set_aside, used
from stepcell.datasets.labels.annotations import Annotations, Reader, some
from stepcell.datasets.labels.formats import (
    box_csv,
    box_lists,
    coco,
    cvat,
    darknet,
    deeplabcut,
    label_studio,
    labelme,
    lsp,
    mpii,
    visdrone,
    voc,
    wider,
    yolo,
)  # fmt: skip
from stepcell.datasets.labels.ignoring import without_ignored_classes
from stepcell.datasets.labels.inspection import verified
from stepcell.datasets.labels.layouts import Search, head
from stepcell.datasets.split_names import role
from stepcell.datasets.splits import Indices, Splits
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.written import refuse_unfinished
from stepcell.runtime.samples import Split

log = logging.getLogger(__name__)


@attrs.frozen
class Format:
    """A label format: how to find it, and what it can hold."""

    title: str
    find: Callable[[Search], dict[str, Reader]]  # a reader for each split; none if the format is not there
    suffixes: tuple[str, ...]  # of its label files
    boxes: bool = True
    keypoints: bool = False
    kind_of: str | None = None  # a format with the same label files, for which this one stands in


# Where a folder holds several, the first is read, unless only a later one is split.
FORMATS = {
    "coco": Format("COCO JSON", coco.find, (".json",), keypoints=True),
    "yolo": Format("YOLO text", yolo.find, (".txt", ".yaml", ".yml", ".names"), keypoints=True),
    "voc": Format("Pascal VOC XML", voc.find, (".xml",)),
    "list": Format("text lists", box_lists.find, (".txt",)),
    "darknet": Format("Darknet", darknet.find, (".txt", ".data", ".names"), keypoints=True, kind_of="yolo"),
    "labelme": Format("LabelMe JSON", labelme.find, (".json",), keypoints=True),
    "cvat": Format("CVAT XML", cvat.find, (".xml",), keypoints=True),
    "labelstudio": Format("Label Studio JSON", label_studio.find, (".json",), keypoints=True),
    "csv": Format("CSV", box_csv.find, (".csv", ".tsv")),
    "wider": Format("WIDER FACE", wider.find, (".txt", ".mat")),
    "visdrone": Format("VisDrone", visdrone.find, (".txt",)),
    "deeplabcut": Format("DeepLabCut", deeplabcut.find, (".csv", ".h5"), boxes=False, keypoints=True),
    "mpii": Format("MPII", mpii.find, (".mat",), boxes=False, keypoints=True),
    "lsp": Format("LSP", lsp.find, (".mat",), boxes=False, keypoints=True),
}


def find_labels(
    search: Search, flag: str, wanted: str | None = None, formats: Mapping[str, Format] = FORMATS
) -> dict[str, Reader]:
    """A reader for each split of the `wanted` format, or else of the first that is split best."""
    if not search.source.exists():
        raise InputError(f"{flag} {search.source}: no such file or folder. Check the path.")
    with about(flag):
        refuse_unfinished(search.source)
    formats = {
        name: row for name, row in formats.items() if (row.keypoints if search.keypoints else row.boxes)
    }
    if wanted and (wanted := wanted.lower()) not in formats:
        raise InputError(f"--data_format {wanted}: is not one of {', '.join(formats)}.")
    found: dict[str, _Finding] = {}
    for name, row in formats.items():
        if (row.kind_of not in found or name == wanted) and (finding := _look(row, search)):
            found[name] = finding
            wanted = name if wanted and wanted == row.kind_of else wanted
    if not found:
        raise InputError(f"{flag} {search.source}: {_why_none(search, formats.values())}")
    if flag != "--data" and wanted not in found:  # validation data may come from another tool
        wanted = None
    ranked = sorted(found, key=lambda name: flag == "--data" and found[name].only_scores)
    if found[ranked[0]].lacks_validation:  # Read so, the author's test pictures would train.
        ranked.sort(key=lambda name: not found[name].is_split)
    chosen = choose_format(search.source, ranked, wanted)
    others = {suffix for name in found for suffix in formats[name].suffixes} - set(formats[chosen].suffixes)
    set_aside(search.files(*others))
    return {name: partial(_read, reader) for name, reader in found[chosen].take().items()}


def _read(reader: Reader) -> Annotations:
    return without_ignored_classes(reader())


def _why_none(search: Search, formats: Collection[Format]) -> str:
    what, page = ("keypoint", "keypoint-formats") if search.keypoints else ("box", "data-formats")
    files = search.files(*{suffix for row in formats for suffix in row.suffixes})
    empty = [file for file in files[:100] if not head(file)]
    seen = f" Empty: {some(empty)}." if empty else f" Not recognised: {some(files)}." if files else ""
    titles = ", ".join(row.title for row in formats)
    return f"holds no {what} labels in a format that is read: {titles}.{seen} docs/{page}.md shows each."


@attrs.frozen
class _Finding:
    """What a format's search gave. Its faults, and the files that it read, count only if it is chosen."""

    splits: dict[str, Reader]
    account: Account
    error: InputError | None = None

    @property
    def only_scores(self) -> bool:
        """Whether all its splits are for scoring, like the COCO file that is kept beside YOLO labels."""
        return bool(self.splits) and all(role(name) in ("val", "test") for name in self.splits)

    @property
    def lacks_validation(self) -> bool:
        return bool(self.splits) and not any(role(name) in ("val", "test") for name in self.splits)

    @property
    def is_split(self) -> bool:
        """Whether the format has both something to train on and something to score."""
        return bool(self.splits) and not self.lacks_validation and not self.only_scores

    def take(self) -> dict[str, Reader]:
        if self.error:
            raise self.error
        set_aside(self.account.aside)
        for files in self.account.read:
            used(files)
        return self.splits


def _look(row: Format, search: Search) -> _Finding | None:
    account = Account()
    try:
        with account.recording():
            return _Finding(splits, account) if (splits := row.find(search)) else None
    except InputError as error:
        return _Finding({}, account, error)


class LabelSplits(Splits[Reader, Annotations]):
    """Labelled images in any of the formats: what detection and pose have in common."""

    accounted = True
    formats: ClassVar[Mapping[str, Format]] = FORMATS
    keypoints = False
    classes: Sequence[str] | None = None

    def find(self, path: Path, flag: str) -> dict[str, Reader]:
        search = Search(path, self.keypoints, self.classes)
        return find_labels(search, flag, self.source.data_format, self.formats)

    def read(self, part: Reader, split: Split) -> Annotations:
        found = part()
        used(found.files if self.source.skip_bad else ())  # those that are skipped have been named
        return verified(found, self.source.skip_bad, self.source.bit_depth)

    def subset(self, items: Annotations, indices: Indices) -> Annotations:
        return items.subset(indices)

    def files(self, items: Annotations) -> list[str]:
        return list(items.files.tolist())

    def files_of(self, part: Reader) -> list[str]:
        return self.files(part())

    def everything(self) -> dict[str, Annotations]:
        """Every split as its source has it. `--val_data` takes the place of the layout's own validation."""
        name, found = self._chosen[0], {}
        if name is not None:
            found[name] = self._training_part
        if self._given_name is not None:
            found["val" if self.source.val_data else self._given_name] = self._given_val
        if self.source.data:
            self._report(self.source.data, "--data")
        for name, part in self._parts.items():
            is_union = role(name) == "trainval" and {"train", "val"} <= set(map(role, found))
            if name not in found and not is_union and not (self.source.val_data and role(name) == "val"):
                try:
                    found[name] = self.read(part, "val")
                except InputError as error:  # test sets often come without labels or images
                    log.warning("The split %s is left out. %s", name, error)
        return found
