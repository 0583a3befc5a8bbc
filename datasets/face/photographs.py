"""Training and validation images as aligned crops. Each photograph is searched once, and its crop is kept."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from stepcell.datasets.face.alignment import ALIGNED_SIZES, Pixels, Size, aligned, template
from stepcell.datasets.face.index import Images, Indices
from stepcell.datasets.face.yunet import YuNet
from stepcell.datasets.imaging.images import Picture, read_image, write_picture
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.io import files

log = logging.getLogger(__name__)

SPOT_CHECKS = 50


class Subjects:
    """Aligns the one person that each photograph is of, and keeps count of what had to be guessed."""

    def __init__(self, detector: YuNet, size: Size) -> None:
        self.detector, self.size = detector, size
        self.crowded: list[str] = []

    def crop(self, image: Pixels, name: str) -> Pixels | None:
        found = self.detector(image)
        if len(found) > 1:
            self.crowded.append(name)
        return aligned(image, found.main(image.shape), self.size) if len(found) else None

    def report(self) -> None:
        if self.crowded:
            log.warning("Of several faces, taking the largest near the middle: %s.", listed(self.crowded, 2))


def warn_of_faceless(names: Sequence[str], total: int) -> None:
    if names:
        log.warning(
            "Leaving out %d of %d images, in which no face is found: %s.", len(names), total, listed(names, 2)
        )


def some_shapes(images: Images, rows: Indices) -> Iterator[tuple[int, ...]]:
    """The heights and widths of a few images from all over a set."""
    for row in rows[:: 1 + len(rows) // SPOT_CHECKS]:
        with suppress(InputError):  # A damaged one is named where it is needed.
            yield images.read(row).shape[:2]


def is_aligned(images: Images, rows: Indices) -> bool:
    """Whether the images are aligned crops already: records, packs, and sets in the sizes of published crops."""
    return not images.files(rows) or all(shape in ALIGNED_SIZES for shape in some_shapes(images, rows))


@attrs.frozen(eq=False)
class _Wrapped(Images):
    images: Images
    size: Size

    def source(self, row: int) -> str:
        return self.images.source(row)

    def files(self, rows: Indices) -> Sequence[Path]:
        return self.images.files(rows)


@attrs.frozen(eq=False)
class Reframed(_Wrapped):
    """Aligned crops at another size. They are cropped to its width, and not stretched."""

    def read(self, row: int) -> Pixels:
        image = self.images.read(row)
        height, width = image.shape[:2]
        return image if (height, width) == self.size else aligned(image, template((height, width)), self.size)


@attrs.frozen(eq=False)
class Photographs(_Wrapped):
    """Photographs as the aligned crops of their subjects. `readable` makes the crops, and `read` gives one."""

    folder: Path
    """The folder of the crops that this detector makes at this size. An empty file stands for no face."""
    detector: Path

    def read(self, row: int) -> Pixels:
        return read_image(self._crop(row))

    def readable(self, rows: Indices, skip_bad: bool) -> NDArray[np.bool_]:
        """The mask of the photographs that show a face."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):  # One rank does the work, and the others find it done.
                self._make([row for row in rows if not self._crop(row).exists()], skip_bad)
        except OSError as error:
            raise InputError(
                f"{error.filename or self.folder}: {error.strerror}. Aligned faces are kept in {self.folder}; "
                "STEPCELL_CACHE names another place."
            ) from None
        keep = np.array([crop.exists() and crop.stat().st_size > 0 for crop in map(self._crop, rows)], bool)
        warn_of_faceless([self.source(row) for row in rows[~keep]], len(rows))
        return keep

    def _make(self, rows: Sequence[int], skip_bad: bool) -> None:
        if not rows:
            return
        log.info("Aligning the faces in %d photographs. The crops are kept in %s.", len(rows), self.folder)
        subjects = Subjects(YuNet(self.detector), self.size)
        for row in rows:
            try:
                crop = subjects.crop(self.images.read(row), self.source(row))
            except InputError as error:
                if not skip_bad:
                    raise InputError(f"{error} Fix it, or pass --skip_bad true.") from None
                log.warning("Skipping %s", error)
                continue
            with files.replacing(self._crop(row)) as partial:
                if crop is None:
                    partial.write_bytes(b"")
                else:
                    write_picture(partial, Picture(crop))
        subjects.report()

    def _crop(self, row: int) -> Path:
        file = Path(self.source(row))
        status = file.stat()
        key = os.fsencode(file.resolve()) + repr((status.st_size, status.st_mtime_ns)).encode()
        return self.folder / f"{hashlib.sha256(key).hexdigest()[:24]}.png"
