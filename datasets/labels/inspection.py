"""Looking over labelled images: quickly before training, and in full for `check`."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.imaging.images import VERIFY_FILES, find_faults, verify_images
from stepcell.datasets.labels.annotations import Annotations
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.samples import Audit

log = logging.getLogger(__name__)


def verified(found: Annotations, skip_bad: bool, bit_depth: int | None = None) -> Annotations:
    """Tell what was dropped, and refuse or skip images that are unreadable, of another size, or labelled twice."""
    conflicts, repeats = _repeated_files(found)
    found = attrs.evolve(found, bit_depth=bit_depth, remarks=(*found.remarks, *repeats))
    for note in found.notes():
        log.warning("%s", note)
    if found.packed is None:
        keep = verify_images([Path(file) for file in found.files.tolist()], skip_bad, bit_depth=bit_depth)
        faults = _size_faults(
            found, np.flatnonzero(keep)[:: 1 if skip_bad else 1 + len(found) // VERIFY_FILES]
        )
    else:
        keep = np.ones(len(found), bool)
        faults = _faults(found.pixels, np.flatnonzero(skip_bad | ~found.sizes.all(1)).tolist())
    faults |= {index: fault for index, fault in conflicts.items() if keep[index]}
    if faults and (not skip_bad or len(faults) == keep.sum()):
        others = len(set(faults.values())) - 1
        more = f" {others} more are like it." if others else ""
        advice = "" if skip_bad else " To go on without them, pass --skip_bad true."
        raise InputError(f"{faults[min(faults)]}{more}{advice}")
    for fault in dict.fromkeys(faults.values()):
        log.warning("Skipping an image: %s", fault)
    keep[list(faults)] = False
    return found if keep.all() else found.subset(np.flatnonzero(keep))


def audit_annotations(found: Annotations) -> Audit:
    """Counts and sizes, the labels that were dropped, and every image that cannot be used."""
    files = [Path(file) for file in found.files.tolist()] if found.packed is None else []
    faults = find_faults(files, found.bit_depth) if files else _faults(found.pixels, range(len(found)))
    faults |= _size_faults(found, (i for i in range(len(files)) if i not in faults))
    objects = np.bincount(found.owners[~found.crowd], minlength=len(found))
    counts: dict[str, int | str] = {
        "images": len(found),
        "images without objects": int((objects == 0).sum()),
        "objects": int(objects.sum()),
        "most objects in an image": int(objects.max(initial=0)),
        "crowd regions": len(np.unique(np.column_stack([found.owners, found.boxes])[found.crowd], axis=0)),
        "dropped labels": sum(map(len, found.dropped.values())),
    }
    sizes = Counter(f"{width}x{height}" for width, height in found.sizes.tolist() if width and height)
    if sizes:
        counts["image sizes"] = listed([size for size, _ in sizes.most_common()], 3)
    if len(found.boxes):
        sides = np.sqrt((found.boxes[:, 2:] - found.boxes[:, :2]).prod(1))
        counts["box sides"] = "{:.0f} to {:.0f}, median {:.0f}".format(*np.percentile(sides, [0, 100, 50]))
    per_class = np.bincount(found.labels[~found.crowd], minlength=len(found.classes)).tolist()
    counts |= {f"class {name}": count for name, count in zip(found.classes, per_class, strict=True)}
    return Audit(counts, found.notes(), [faults[index] for index in sorted(faults)], files)


def _repeated_files(found: Annotations) -> tuple[dict[int, str], list[str]]:
    """Where several images are one file: the fault of each whose labels disagree, and a remark on the rest.

    A pose is a sample of its own, so a file may well be listed once for each.
    """
    by_file = defaultdict(list)
    for index, file in enumerate(found.files.tolist()):
        by_file[os.path.normpath(file)].append(index)
    faults: dict[int, str] = {}
    repeats = []
    for file, images in by_file.items():
        if len(images) == 1:
            continue
        first, second = found.image_ids[images[:2]].tolist()
        clash = f"the images {first} and {second} both name {Path(file).name}"
        if found.joints or len({_labels_of(found, index) for index in images}) == 1:
            repeats.append(clash)
        else:
            fix = "Give each picture a name of its own, or put all labels of one under one id."
            faults |= dict.fromkeys(images, f"{found.source}: {clash}, and their labels differ. {fix}")
    more = f", and {len(repeats) - 1} more files are listed twice" if len(repeats) > 1 else ""
    return faults, [f"{clash}{more}" for clash in repeats[:1]]


def _labels_of(found: Annotations, image: int) -> frozenset[tuple[float, ...]]:
    rows = found.objects(image)
    return frozenset(map(tuple, np.column_stack([found.labels[rows], found.boxes[rows]]).tolist()))


def _size_faults(found: Annotations, images: Iterable[int]) -> dict[int, str]:
    """The message for each of the images that has another size than its labels declare."""
    return _faults(lambda index: found.upright(index, Path(found.files[index])), images)


def _faults(check: Callable[[int], object], images: Iterable[int]) -> dict[int, str]:
    faults = {}
    for index in images:
        try:
            check(index)
        except InputError as error:
            faults[int(index)] = str(error)
    return faults
