"""Labels as a reader meets them, one by one and by name, on their way into `Annotations`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import natural_key
from stepcell.datasets.labels.annotations import (
    Annotations,
    collect,
    measured,
    ordered_corners,
    some,
    spelled,
)
from stepcell.datasets.labels.ignoring import is_ignored_class
from stepcell.datasets.labels.layouts import images_of_files
from stepcell.runtime.errors import InputError

MAX_NUMBER = 1e9
MAX_JOINTS = 1000
MARGIN = 0.1  # of its longer side, around the joints of an object without a box

Joints = Mapping[str, Sequence[float]]  # x, y, and visibility: 1 if hidden, 2 if seen


@attrs.frozen
class _Object:
    image: int
    label: str
    box: Sequence[float] | None
    joints: Joints
    crowd: bool


class Draft:
    """A builder of `Annotations`: add images and their objects, then `finish` with the images' files."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.names: list[str] = []
        self.remarks: list[str] = []
        self._sizes: list[tuple[int, int]] = []
        self._objects: list[_Object] = []
        self._dropped: dict[str, list[int]] = defaultdict(list)

    def image(self, name: str, width: float = 0, height: float = 0) -> int:
        """Add an image by the name that the source gives it. Returns its index."""
        self.names.append(name)
        self._sizes.append((round(width), round(height)))
        return len(self.names) - 1

    def add(
        self,
        image: int,
        label: str,
        box: Sequence[float] | None = None,
        joints: Joints | None = None,
        crowd: bool = False,
    ) -> None:
        """Add an object with x1, y1, x2, y2 in pixels, with its labelled joints, or with both."""
        named = {spelled(name): point for name, point in (joints or {}).items()}
        self._objects.append(_Object(image, spelled(label), box, named, crowd))

    def drop(self, image: int, why: str) -> None:
        """Count a label that cannot be used."""
        self._dropped[why].append(image)

    def finish_files(
        self,
        labels: Sequence[Path],
        root: Path,
        joints: Sequence[str] | None = None,
        classes: Sequence[str] = (),
    ) -> Annotations:
        """`finish`, where each image came from one of these label files below `root`."""
        files = images_of_files(self.source, labels, self.names, root)
        if lost := [label for label, file in zip(labels, files, strict=True) if not file]:
            count = "1 label file has" if len(lost) == 1 else f"{len(lost):,} label files have"
            self.remarks.append(f"{count} no image ({some(lost)})")
        found = self.finish(files, classes, joints)
        if len(set(stems := [label.stem for label in labels])) == len(stems):
            found = attrs.evolve(found, image_ids=np.array(stems))
        return found.subset(np.flatnonzero(found.files != "")) if lost else found

    def finish(
        self,
        files: Sequence[str],
        classes: Sequence[str] = (),
        joints: Sequence[str] | None = None,
        limbs: Sequence[Sequence[str]] = (),
    ) -> Annotations:
        """The annotations. Classes beyond the given ones follow in natural order. For keypoints, name all `joints`."""
        objects, sizes = self._objects, measured(files, self._sizes)
        names = [*map(spelled, classes), *sorted({item.label for item in objects}, key=natural_key)]
        names.sort(key=is_ignored_class)  # last, so that no gap is left in the ids when they go
        labels = {name: i for i, name in enumerate(dict.fromkeys(names))}
        places = {name: i for i, name in enumerate(dict.fromkeys(map(spelled, joints or ())))}
        owners = np.array([item.image for item in objects], np.int64)
        keypoints = None if joints is None else self._keypoints(places)
        given = [
            _around(item.joints, sizes[item.image]) if item.box is None else item.box for item in objects
        ]
        boxes, turned = ordered_corners(np.array(given, np.float64).reshape(-1, 4), owners, files)
        stems = [Path(file).stem for file in files]
        found = collect(
            self.source,
            files=files,
            image_ids=stems if len(set(stems)) == len(stems) else None,
            sizes=sizes,
            owners=owners,
            boxes=boxes,
            labels=[labels[item.label] for item in objects],
            crowd=[item.crowd for item in objects],
            keypoints=keypoints,
            classes=tuple(labels),
        )
        dropped = {why: tuple(files[image] for image in images) for why, images in self._dropped.items()}
        return attrs.evolve(
            found,
            joints=tuple(places),
            skeleton=tuple((places[a], places[b]) for a, b in limbs if a in places and b in places),
            dropped={**found.dropped, **dropped},
            remarks=(
                *self.remarks,
                *turned,
                *_alike(list(labels), "classes"),
                *_alike(list(places), "joints"),
            ),
        )

    def _keypoints(self, places: Mapping[str, int]) -> NDArray[np.float64]:
        if not any(item.joints for item in self._objects):
            raise InputError(
                f"{self.source}: none of its objects has keypoints. Label some, or use detection."
            )
        if len(places) > MAX_JOINTS:
            raise InputError(f"{self.source}: has {len(places):,} joints, over the limit of {MAX_JOINTS:,}.")
        points = np.zeros((len(self._objects), len(places), 3))
        for row, item in enumerate(self._objects):
            for name, point in item.joints.items():
                points[row, places[name]] = point
        return points


def number(text: Any, where: str) -> float:
    """`text` as a finite number. `where` says, up to its verb, whose it is: "a.xml: <xmin> of object 2"."""
    with suppress(TypeError, ValueError, OverflowError):
        if abs(value := float(text)) < MAX_NUMBER:
            return value
    raise InputError(f"{where} is {text!r:.60}, where a number such as 12.5 should be.")


def cell_number(text: str, where: str) -> float:
    """A spreadsheet's `number`, which may have a decimal comma. 1,234 could be either, so it is refused."""
    is_decimal = re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", text)
    return number(text.replace(",", ".") if is_decimal else text, where)


def numbered_joints(count: int) -> tuple[str, ...]:
    """The names of joints that the source does not name."""
    return tuple(f"joint_{i + 1}" for i in range(count))


def flip_order(source: Path, given: Any, count: int) -> tuple[int, ...] | None:
    """A source's `flip_idx`: the joint that each becomes in a mirror."""
    if not given:
        return None
    order = [int(i) if str(i).isdecimal() else count for i in (given if isinstance(given, list) else ())]
    if sorted(order) != list(range(count)) or any(order[other] != i for i, other in enumerate(order)):
        raise InputError(
            f"{source}: `flip_idx` should give each of the {count} joints its partner, counted from 0, "
            "and partners name each other, as in [0, 2, 1]."
        )
    return tuple(order)


def _around(joints: Joints, size: NDArray[np.int64]) -> list[float]:
    """The joints' extent with a margin. One point has no extent, so it gets the whole image."""
    points = np.array([point[:2] for point in joints.values()], np.float64).reshape(-1, 2)
    if not len(points) or not (margin := MARGIN * np.ptp(points, axis=0).max()):
        return [0, 0, *size]
    limit = np.where(size > 0, size, np.inf)
    return [*np.clip(points.min(0) - margin, 0, limit), *np.clip(points.max(0) + margin, 0, limit)]


def _alike(names: Sequence[str], what: str) -> list[str]:
    """A remark on names that are nearly equal. Where each is typed by hand, `Cat` beside `cat` is a likely typo."""
    keys = [
        "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name for name in names
    ]
    counts = Counter(keys)
    alike = [repr(name) for name, key in zip(names, keys, strict=True) if counts[key] > 1]
    return [f"the {what} {', '.join(alike[:6])} are spelled almost alike, and kept apart"] if alike else []
