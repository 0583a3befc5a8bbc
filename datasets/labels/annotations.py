"""Labelled objects in images, held as arrays: what every label format is read into."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepcell.datasets.imaging.images import image_size, read_image
from stepcell.runtime.errors import InputError

_PER_OBJECT = ("owners", "boxes", "labels", "crowd", "areas", "keypoints", "scores")
_PER_IMAGE = ("files", "image_ids", "sizes")


@attrs.frozen(eq=False)
class Annotations:
    """N images and their M objects, which are sorted by image. Make one with `collect`."""

    source: Path
    files: NDArray[np.str_]  # (N,) paths
    image_ids: NDArray[Any]  # (N,) the source's own ids: integers or text
    sizes: NDArray[np.int64]  # (N, 2) width and height, as declared or else as measured; 0 if unknown
    owners: NDArray[np.int64]  # (M,) each object's image, as an index
    boxes: NDArray[np.float64]  # (M, 4) x1, y1, x2, y2 in pixels, not clipped
    labels: NDArray[np.int64]  # (M,) indices into `classes`
    crowd: NDArray[np.bool_]  # (M,) regions that count neither for nor against a model
    areas: NDArray[np.float64]  # (M,)
    keypoints: NDArray[np.float64]  # (M, K, 3) x, y, visibility; K is 0 for boxes alone
    scores: NDArray[np.float64]  # (M,) a detector's confidence; 1 for true objects
    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # the source's own id of each class
    joints: tuple[str, ...] = ()
    skeleton: tuple[tuple[int, int], ...] = ()  # pairs of joint indices, from 0
    dropped: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)  # why -> the image of each dropped label
    packed: Callable[[str], bytes] | None = None  # a file's bytes by its name, where it is not on the disk
    mirror: tuple[int, ...] | None = None  # what each joint becomes in a mirror, where the source says
    remarks: tuple[str, ...] = ()  # what the reader corrected or had to guess
    bit_depth: int | None = None  # the bits in use in 16-bit images

    def __len__(self) -> int:
        return len(self.files)

    def objects(self, image: int) -> slice:
        """The rows of one image's objects."""
        start, stop = np.searchsorted(self.owners, [image, image + 1])
        return slice(int(start), int(stop))

    def size(self, image: int) -> tuple[int, int] | None:
        """An image's declared (width, height), if it has one."""
        width, height = self.sizes[image].tolist()
        return (width, height) if width and height else None

    def pixels(self, image: int) -> NDArray[np.uint8]:
        """An image as (H, W, 3) RGB, turned as it was when it was labelled."""
        name = str(self.files[image])
        content = Path(name) if self.packed is None else self.packed(name)
        return read_image(content, exif=self.upright(image, content), name=name, bit_depth=self.bit_depth)

    def upright(self, image: int, content: Path | bytes) -> bool:
        """Whether the labelling tool obeyed the image's EXIF rotation, judged by the declared size."""
        name, declared = str(self.files[image]), self.size(image)
        if declared is None:
            return True
        for exif in (True, False):
            height, width = image_size(content, exif=exif, name=name)
            if (width, height) == declared:
                return exif
        raise InputError(
            f"{self.source}: declares {declared[0]}x{declared[1]} for {name}, which is {width}x{height}, so "
            "its labels may not fit. Correct the size."
        )

    def keep(self, wanted: NDArray[np.bool_], why: str | None = None) -> "Annotations":
        """The annotations with only the wanted objects. With a reason, the others are recorded in `dropped`."""
        dropped = dict(self.dropped)
        if why and not wanted.all():
            dropped[why] = (*dropped.get(why, ()), *self.files[self.owners[~wanted]].tolist())
        return attrs.evolve(self.take(np.flatnonzero(wanted)), dropped=dropped)

    def take(self, rows: NDArray[np.int64]) -> "Annotations":
        """The objects in these rows, which are in ascending order and may repeat."""
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in _PER_OBJECT}
        return attrs.evolve(self, **columns)

    def subset(self, images: ArrayLike) -> "Annotations":
        """The annotations of only the images with these indices, in their present order."""
        chosen = np.zeros(len(self), bool)
        chosen[np.asarray(images, np.int64)] = True
        kept = self.keep(chosen[self.owners])
        rows: dict[str, Any] = {name: getattr(self, name)[chosen] for name in _PER_IMAGE}
        files = set(rows["files"].tolist())
        dropped = {why: tuple(f for f in where if f in files) for why, where in self.dropped.items()}
        dropped = {why: where for why, where in dropped.items() if where}
        return attrs.evolve(kept, owners=(np.cumsum(chosen) - 1)[kept.owners], dropped=dropped, **rows)

    def relabel(self, classes: Sequence[str]) -> "Annotations":
        """The annotations relabelled for another list of classes, matched by name. Other classes are dropped."""
        index = {spelled(name): i for i, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
        table = np.array([index.get(name, index.get(spelled(name), -1)) for name in self.classes], np.int64)
        kept = self
        for label in np.flatnonzero(table < 0):
            kept = kept.keep(kept.labels != label, f"the model has no class {self.classes[label]!r}")
        own = dict(zip(self.classes, self.class_ids, strict=True))
        ids = tuple(own.get(name, name) for name in classes)
        return attrs.evolve(kept, labels=table[kept.labels], classes=tuple(classes), class_ids=ids)

    def notes(self) -> list[str]:
        """A sentence for each reason that labels were dropped, and for each remark."""
        lines = [
            f"dropped {len(where)} of its labels: {why} (in {some(where)})"
            for why, where in self.dropped.items()
        ]
        odd = (name for name in self.classes if not name or any(letter < " " for letter in name))
        lines += [f"the class {name!r} has no name, or a control character in it" for name in odd]
        if len(self.crowd) and self.crowd.all():
            lines.append(
                "all its labels are marked iscrowd, ignore or difficult, so none counts as an object"
            )
        return [f"{self.source}: {line}" for line in (*lines, *self.remarks)]


Reader = Callable[[], Annotations]


def spelled(name: str) -> str:
    """A class's or joint's name, the same however its accents were stored."""
    return unicodedata.normalize("NFC", name.strip())


def some(files: Iterable[str | Path]) -> str:
    """The names of the first few files, for a message."""
    names = list(dict.fromkeys(Path(file).name for file in files))
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def ordered_corners(
    boxes: NDArray[np.float64], owners: ArrayLike, files: Sequence[str]
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """(M, 4) boxes with the smaller corner first, and a remark if some were dragged the other way."""
    backwards = (boxes[:, 2:] < boxes[:, :2]).any(1)
    if not backwards.any():
        return boxes, ()
    where = some(files[image] for image in np.asarray(owners)[backwards])
    remark = f"{backwards.sum()} of its {len(boxes)} boxes have reversed corners, and were turned round (in {where})"
    if backwards.mean() > 0.5:
        remark += (
            ". So many suggest another order of numbers, such as x, y, width, height: look at the pictures"
        )
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4), (remark,)


def turned(box: Sequence[float], degrees: float) -> list[float]:
    """The extent of x1, y1, x2, y2 after a rotation about its centre."""
    cos, sin = np.abs([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    centre, half = np.add(box[2:], box[:2]) / 2, np.abs(np.subtract(box[2:], box[:2])) / 2
    half_extent = half * cos + half[::-1] * sin
    return [*(centre - half_extent), *(centre + half_extent)]


def measured(images: Iterable[str | bytes], declared: ArrayLike | None = None) -> NDArray[np.int64]:
    """(N, 2) the width and height of each image, from its header where none is `declared`.

    An unreadable image gets 0. It is reported later with all others, where `--skip_bad` applies.
    """
    given = None if declared is None else np.asarray(declared, np.int64).tolist()
    sizes = []
    for index, image in enumerate(images):
        sizes.append(given[index] if given else (0, 0))
        if min(sizes[-1]) <= 0:
            with suppress(InputError):
                sizes[-1] = image_size(image if isinstance(image, bytes) else Path(image))[::-1]
    return np.array(sizes, np.int64).reshape(-1, 2)


def collect(
    source: Path,
    *,
    files: ArrayLike,
    sizes: ArrayLike,
    owners: ArrayLike,
    boxes: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    crowd: ArrayLike | None = None,
    areas: ArrayLike | None = None,
    keypoints: NDArray[np.float64] | None = None,
    scores: ArrayLike | None = None,
    image_ids: ArrayLike | None = None,
    class_ids: Sequence[int | str] | None = None,
) -> Annotations:
    """Sort objects by image, fill in what a format lacks, and drop and record useless boxes."""
    paths, corners = np.asarray(files, np.str_), np.asarray(boxes, np.float64).reshape(-1, 4)
    count, extent = len(corners), corners[:, 2:] - corners[:, :2]
    given = np.zeros(count) if areas is None else np.asarray(areas, np.float64)
    rows: dict[str, Any] = {
        "owners": np.asarray(owners, np.int64),
        "boxes": corners,
        "labels": np.asarray(labels, np.int64),
        "crowd": np.zeros(count, bool) if crowd is None else np.asarray(crowd, bool),
        "areas": np.where(given > 0, given, extent.prod(1)),
        "keypoints": np.zeros((count, 0, 3)) if keypoints is None else keypoints,
        "scores": np.ones(count) if scores is None else np.asarray(scores, np.float64),
    }
    order = np.argsort(rows["owners"], kind="stable")
    found = Annotations(
        source=source,
        files=paths,
        image_ids=np.arange(1, len(paths) + 1) if image_ids is None else np.asarray(image_ids),
        sizes=np.asarray(sizes, np.int64).reshape(-1, 2),
        classes=tuple(classes),
        class_ids=tuple(range(1, len(classes) + 1) if class_ids is None else class_ids),
        **{name: values[order] for name, values in rows.items()},
    )
    found = found.keep(np.isfinite(found.boxes).all(1), "no box, or one that is not finite")
    found = found.keep((found.boxes[:, 2:] > found.boxes[:, :2]).all(1), "a box of zero area")
    limits = np.where(found.sizes > 0, found.sizes, np.inf)[found.owners]
    inside = (found.boxes[:, :2] < limits).all(1) & (found.boxes[:, 2:] > 0).all(1)
    return found.keep(inside, "a box wholly outside its image")
