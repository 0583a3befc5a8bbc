"""Labels and their images as a folder that other tools open: COCO JSON, YOLO text or Pascal VOC XML."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path

import attrs

from stepcell.datasets.imaging.images import Picture, is_image_name, write_picture
from stepcell.datasets.imaging.sharing import copier_without_position
from stepcell.datasets.labels.annotations import Annotations, measured, spelled
from stepcell.datasets.labels.documents import (
    Documents,
    NamedSplit,
    coco_documents,
    voc_documents,
    yolo_documents,
)
from stepcell.datasets.split_names import WHOLE, role
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import writing_alone
from stepcell.runtime.io.written import OutputFolder, folded

log = logging.getLogger(__name__)


@attrs.frozen
class Writer:
    documents: Callable[[Mapping[str, NamedSplit]], Documents]  # the text of each label file, by its path
    images: str  # the folder of a split's images
    folders: tuple[str, ...]  # all that it writes into
    keypoints: bool = True


WRITERS = {
    "coco": Writer(coco_documents, "images/{}", ("images", "annotations")),
    "yolo": Writer(yolo_documents, "images/{}", ("images", "labels")),
    "voc": Writer(voc_documents, "JPEGImages", ("JPEGImages", "Annotations", "ImageSets"), keypoints=False),
}


def writer_of(form: str, keypoints: bool) -> Writer:
    choices = [name for name, writer in WRITERS.items() if writer.keypoints or not keypoints]
    if form not in choices:
        raise InputError(f"--format: give {', '.join(choices[:-1])} or {choices[-1]}.")
    return WRITERS[form]


def write_labels(
    splits: Mapping[str, Annotations], out: Path, form: str, keep_gps: bool = True
) -> list[Path]:
    """Write the splits, with copies of their images. Returns the label files, the main one first.

    Nothing is written if that would replace a file that is not an earlier, unchanged output. Earlier outputs
    that are not written again are removed, or they would be read as part of this set.
    """
    writer = writer_of(form, any(found.joints for found in splits.values()))
    if len({found.joints for found in splits.values()}) > 1:
        raise ValueError("The splits must have the same joints, in the same order.")
    classes = list({spelled(name): name for found in splits.values() for name in found.classes}.values())
    images: dict[str, Callable[[Path], object]] = {}
    stems: dict[tuple[str, str], str] = {}
    named = {}
    for split, found in zip(_split_names(splits), splits.values(), strict=True):
        found, place = _measured(found.relabel(classes)), writer.images.format(split)
        names = []
        for index, file in enumerate(found.files.tolist()):
            suffix, copy = _copier(found, index, keep_gps)
            names.append(_stem(file, place, stems) + suffix)
            images[f"{place}/{names[-1]}"] = copy
        named[split] = NamedSplit(found, names)
    documents = writer.documents(named)
    inputs = [Path(file) for found in splits.values() if not found.packed for file in found.files.tolist()]
    with writing_alone(out):
        folder = OutputFolder(out)
        folder.reserve([*documents, *images], inputs)
        with folder.writing_set(form, (name.partition("/")[0] for name in (*documents, *images))):
            for name, copy in images.items():
                with folder.writing(name) as partial_file:
                    copy(partial_file)
            for name, text in reversed(documents.items()):  # last the main file, which other tools open
                with folder.writing(name) as partial_file:
                    partial_file.write_bytes(text.encode(errors="surrogateescape"))
            _remove_stale(folder, writer.folders, {*documents, *images}, inputs)
    return [out / name for name in documents]


def _split_names(splits: Mapping[str, Annotations]) -> list[str]:
    """The plain name of each split, by which other tools find it. A lone split is called "train"."""
    if len(splits) == 1 and role(next(iter(splits))) not in ("val", "test"):
        return ["train"]
    names = ["train" if name == WHOLE else role(name).replace("/", "_") for name in splits]
    return names if len(set(names)) == len(names) else [name.replace("/", "_") for name in splits]


def _measured(found: Annotations) -> Annotations:
    if found.sizes.all():
        return found
    contents = (found.packed(file) if found.packed else file for file in found.files.tolist())
    return attrs.evolve(found, sizes=measured(contents, found.sizes))


def _copier(found: Annotations, index: int, keep_gps: bool) -> tuple[str, Callable[[Path], object]]:
    """An image's suffix, and what writes it. Tools differ on EXIF rotation, so it goes where the labels ignore it."""
    file = str(found.files[index])
    content = Path(file) if found.packed is None else found.packed(file)
    if not (is_image_name(Path(file).name) and found.upright(index, content)):
        return ".png", lambda path: write_picture(path, Picture(found.pixels(index)))
    if (packed := found.packed) is not None:
        return Path(file).suffix, lambda path: path.write_bytes(packed(file))
    if not keep_gps and (copier := copier_without_position(Path(file))):
        return copier
    return Path(file).suffix, partial(shutil.copyfile, file)


def _stem(file: str, place: str, taken: dict[tuple[str, str], str]) -> str:
    """A name that no other image in `place` has: the file's own, else with its folder's, else with a number."""
    path = Path(file)
    stem = path.stem if is_image_name(path.name) else path.name.replace(".", "_").replace("#", "_")
    wishes = chain(
        [stem, f"{path.parent.name}_{stem}".lstrip(".")], (f"{stem}_{number}" for number in count(2))
    )
    return next(wish for wish in wishes if taken.setdefault((place, folded(wish)), file) == file)


def _remove_stale(folder: OutputFolder, tops: tuple[str, ...], fresh: set[str], inputs: list[Path]) -> None:
    fresh = set(map(folded, fresh))
    names = (
        file.relative_to(folder.path).as_posix() for top in tops for file in (folder.path / top).rglob("*")
    )
    stale = [folder.path / name for name in names if folded(name) not in fresh and folder.checksum(name)]
    read = set(map(os.path.realpath, inputs)) if stale else set()
    if stale := [file for file in stale if os.path.realpath(file) not in read]:
        log.info("Removing %d files that an earlier run wrote into %s.", len(stale), folder.path)
    for file in stale:
        file.unlink()
