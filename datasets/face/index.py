"""Indexes of face images. They are arrays, so that millions of faces cost a few bytes each."""

import logging
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.imaging.images import list_folders, list_images, read_image, verify_images
from stepcell.datasets.related import related
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

Indices = NDArray[np.int64]
SPOT_CHECKS = 1000
MOST_PAIRS = 3000  # of each kind, as in LFW


class Images(ABC):
    """Pictures by number, wherever they are kept."""

    @abstractmethod
    def read(self, row: int) -> NDArray[np.uint8]:
        """The picture as (H, W, 3) RGB."""

    @abstractmethod
    def source(self, row: int) -> str:
        """Where a picture comes from, for messages."""

    def at_depth(self, bit_depth: int | None) -> "Images":
        """The same pictures, with 16-bit ones read as having `bit_depth` bits in use."""
        return self

    def files(self, rows: Indices) -> Sequence[Path]:
        """The pictures' files, if each has its own."""
        return ()

    def readable(self, rows: Indices, skip_bad: bool) -> NDArray[np.bool_]:
        """The mask of pictures that decode. Without `skip_bad`, a spot check in which a fault is an error."""
        keep = np.ones(len(rows), bool)
        for index in range(0, len(rows), 1 if skip_bad else 1 + len(rows) // SPOT_CHECKS):
            try:
                self.read(rows[index])
            except InputError as error:
                if not skip_bad:
                    raise InputError(f"{error} Fix it, or pass --skip_bad true.") from None
                log.warning("Skipping %s", error)
                keep[index] = False
        return keep


class ImageFiles(Images):
    """Image files. The paths are packed into one string of bytes."""

    bit_depth: int | None = None

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.text, self.ends = bytearray(), array("q", [0])
        for path in paths:
            self.text += os.fsencode(path)
            self.ends.append(len(self.text))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __iter__(self) -> Iterator[str]:
        return (self.text[start:end].decode(errors="surrogateescape") for start, end in pairwise(self.ends))

    def read(self, row: int) -> NDArray[np.uint8]:
        return read_image(Path(self.source(row)), bit_depth=self.bit_depth)

    def at_depth(self, bit_depth: int | None) -> Images:
        images = copy(self)
        images.bit_depth = bit_depth
        return images

    def source(self, row: int) -> str:
        return os.fsdecode(bytes(self.text[self.ends[row] : self.ends[row + 1]]))

    def files(self, rows: Indices) -> Sequence[Path]:
        return _Paths(self, rows)

    def readable(self, rows: Indices, skip_bad: bool) -> NDArray[np.bool_]:
        return verify_images(self.files(rows), skip_bad, bit_depth=self.bit_depth)

    def also_in(self, paths: Iterable[Path]) -> NDArray[np.bool_]:
        """The mask of the files that are among `paths`, or are links to, or copies of, those."""
        return related(self, paths, by_folder=True)[0]


@attrs.frozen
class _Paths(Sequence[Path]):
    images: ImageFiles
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        return _Paths(self.images, rows) if isinstance(index, slice) else Path(self.images.source(rows))


@attrs.frozen(eq=False)
class Faces:
    """Pictures with their identities."""

    images: Images
    rows: Indices
    """(N,): each face's number in `images`."""
    labels: Indices
    """(N,): each face's place in `names`."""
    names: NDArray[Any]
    """(identities,). Every identity has a face."""

    def __len__(self) -> int:
        return len(self.rows)

    def counts(self) -> Indices:
        return np.bincount(self.labels, minlength=len(self.names))

    def keep(self, mask: NDArray[np.bool_]) -> "Faces":
        """Some of the faces, with their identities numbered anew."""
        if mask.all():
            return self
        used, labels = np.unique(self.labels[mask], return_inverse=True)
        return Faces(self.images, self.rows[mask], labels, self.names[used])

    def readable(self, skip_bad: bool) -> "Faces":
        return self.keep(self.images.readable(self.rows, skip_bad))


@attrs.frozen(eq=False)
class Trial:
    """What a model is scored on: pairs to verify or, where there are distractors, pairs to identify."""

    images: Images
    rows: Indices
    """(N,): the pictures to embed. The distractors come last."""
    pairs: Indices
    """(P, 2): places in `rows`. In identification, a zj picture and a jk picture."""
    same: NDArray[np.bool_]
    """(P,): whether a pair shows one person."""
    origin: str
    """Where the pairs come from, for the protocol."""
    distractors: int = 0
    names: Collection[str] = ()
    """The identities, where they are known."""

    def readable(self, skip_bad: bool) -> "Trial":
        """This trial without the pictures that cannot be read, and without their pairs."""
        keep = self.images.readable(self.rows, skip_bad)
        whole = keep[self.pairs].all(axis=1)
        trial = attrs.evolve(
            self,
            rows=self.rows[keep],
            pairs=(np.cumsum(keep) - 1)[self.pairs[whole]],
            same=self.same[whole],
            distractors=int(keep[len(keep) - self.distractors :].sum()),
        )
        matched, others = int(trial.same.sum()), trial.distractors or int((~trial.same).sum())
        if min(matched, others) < (1 if self.distractors else 2):
            kind = "distractors" if self.distractors else "mismatched pairs"
            raise InputError(
                f"{self.origin}: {matched} matched pairs and {others} {kind} are too few for a score. "
                "Validate on at least two identities with two images each."
            )
        return trial


def numbered(entries: Iterable[tuple[str | Path, str]]) -> Faces:
    """Faces from (file, identity). Identities are numbered as they first appear."""
    names: dict[str, int] = {}
    labels = array("q")

    def files() -> Iterator[str | Path]:
        for file, name in entries:
            labels.append(names.setdefault(name, len(names)))
            yield file

    images = ImageFiles(files())
    return Faces(images, np.arange(len(images)), np.array(labels, np.int64), np.array(list(names), object))


def read_folders(root: Path) -> Faces:
    """`root/<identity>/<any image>`, at any depth below the identity. Folders without images do not count."""
    faces = numbered((file, folder.name) for folder in list_folders(root) for file in list_images(folder))
    set_aside(beside := list_images(root, recursive=False))
    loose = len(beside)
    if not len(faces):
        cause = f"its {loose:,} images lie in no identity's folder" if loose else "holds no images"
        raise InputError(f"{root}: {cause}. Put each person's faces in a folder of their own.")
    if loose:
        log.warning(
            "%s: leaving out %d images that lie in no identity's folder, such as %s.",
            root,
            loose,
            beside[0].name,
        )
    return faces


@attrs.frozen(eq=False)
class Groups:
    """The faces of each identity, as places in a list of labels."""

    members: Indices
    starts: Indices
    counts: Indices

    @classmethod
    def of(cls, labels: Indices) -> "Groups":
        counts = np.bincount(labels)
        return cls(np.argsort(labels, kind="stable"), np.cumsum(counts) - counts, counts)

    def draw(self, identities: Indices, count: int, rng: np.random.Generator) -> Indices:
        """(len(identities), count): faces of each identity, drawn with replacement."""
        places = rng.integers(self.counts[identities, None], size=(len(identities), count))
        return self.members[self.starts[identities, None] + places]


def make_pairs(faces: Faces, seed: int, origin: str, most: int = MOST_PAIRS) -> Trial:
    """Equally many matched and mismatched pairs, none twice, with every identity equally likely."""
    rng = np.random.default_rng([seed, len(faces)])
    groups = Groups.of(faces.labels)
    several = np.flatnonzero(groups.counts > 1)
    if len(faces.names) < 2 or not len(several):
        raise InputError(f"{origin}: no pairs can be made. It takes two identities with two images each.")
    matched = groups.draw(rng.choice(several, 8 * most), 2, rng)
    strangers = groups.draw(rng.integers(len(faces.names), size=16 * most), 1, rng).reshape(-1, 2)
    matched = _distinct(matched[matched[:, 0] != matched[:, 1]])
    strangers = _distinct(strangers[faces.labels[strangers[:, 0]] != faces.labels[strangers[:, 1]]])
    count = min(len(matched), len(strangers), most)
    used, pairs = np.unique(np.concatenate([matched[:count], strangers[:count]]), return_inverse=True)
    same = np.arange(2 * count) < count
    return Trial(faces.images, faces.rows[used], pairs.reshape(-1, 2), same, origin, names=set(faces.names))


def _distinct(pairs: Indices) -> Indices:
    """Each unordered pair once, where it first appears."""
    return pairs[np.sort(np.unique(np.sort(pairs, axis=1), axis=0, return_index=True)[1])]
