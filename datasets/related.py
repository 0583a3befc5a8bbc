"""Pictures that must not be parted between training and validation: links, copies, and crops of one photograph."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.io.files import sha256

Indices = NDArray[np.int64]

MOST_OPENED = 200_000  # Millions of small files nearly all share a size, and would take minutes to open.
_PROBE = 4096  # bytes from a file's middle, which tell most files of one size apart
_ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]{8}")
_BASICSR_CROP = re.compile(r"(.+)_s\d{3,}\.\w+$")


def families(files: Iterable[str | Path]) -> Indices:
    """For each file, the place of the first one that shows the same photograph."""
    return _families(list(map(str, files)), None, by_folder=False)


def related(
    first: Iterable[str | Path], second: Iterable[str | Path], *, by_folder: bool = False
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each side, the mask of the files that show a photograph which the other side shows too.

    With `by_folder`, names tell of one photograph only in folders of one name, such as a person's.
    """
    names = list(map(str, first))
    boundary = len(names)
    names += map(str, second)
    if boundary in (0, len(names)):
        shared = np.zeros(len(names), bool)
    else:
        shared = _repeated(_families(names, boundary, by_folder), boundary)
    return shared[:boundary], shared[boundary:]


def _families(files: Sequence[str], boundary: int | None, by_folder: bool) -> Indices:
    firsts = np.arange(len(files))

    def first_of(place: int) -> int:
        while firsts[place] != place:
            place = firsts[place]
        return place

    for group in (*_copies(files, boundary), *_namesakes(files, by_folder)):
        roots = [first_of(place) for place in group]
        firsts[roots] = min(roots)
    while (firsts != firsts[firsts]).any():
        firsts = firsts[firsts]
    return firsts


def _copies(files: Sequence[str], boundary: int | None) -> Iterator[list[int]]:
    """Groups of places with the same bytes. With a `boundary`, only sizes on both sides of it are looked at."""
    sizes, inodes = np.fromiter(map(_size_and_inode, files), (np.int64, 2), len(files)).T
    resolved = cache(os.path.realpath)
    yield from _alike(  # Names inside a pack are no files.
        np.flatnonzero(sizes < 0).tolist(),
        lambda place: (resolved(os.path.dirname(files[place])), os.path.basename(files[place])),  # noqa: PTH119, PTH120
    )
    suspects = _repeated(sizes, boundary) & (sizes >= 0)
    if suspects.sum() > MOST_OPENED:
        names = np.fromiter((hash(file.rpartition(os.sep)[2]) for file in files), np.int64, len(files))
        suspects &= _repeated(names ^ sizes, boundary) | _repeated(inodes, boundary)
    probe, digest = cache(_probe), cache(lambda file: sha256(Path(file)))
    for group in _alike(np.flatnonzero(suspects).tolist(), lambda place: probe(files[place])):
        if len({files[place] for place in group}) == 1:  # the pages of a stack, or the clips of a video
            yield group
        else:
            yield from _alike(group, lambda place: digest(files[place]))


def _namesakes(files: Sequence[str], by_folder: bool) -> Iterator[list[int]]:
    """Groups of places named after one photograph, as `a_jpg.rf.<hash>.jpg` and `a_s001.png` are."""
    photographs: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place, file in enumerate(files):
        if ".rf." in file or "_s" in file:
            folder, name = os.path.split(file)
            if match := _ROBOFLOW_COPY.match(name) or _BASICSR_CROP.match(name):
                photographs[folder.rpartition(os.sep)[2] if by_folder else "", match[1]].append(place)
    if len(photographs) < 2:  # `scan_s001`, `scan_s002`, ... is how the whole set is numbered
        return
    stems = {file.rpartition(".")[0]: place for place, file in enumerate(files)}
    for (_, stem), group in photographs.items():
        parts = {place: os.path.split(files[place]) for place in group}
        folders: dict[str, list[int]] = defaultdict(list)
        for place, (folder, _) in parts.items():
            folders[folder].append(place)
        for folder, places in folders.items():
            whole = stems.get(os.path.join(folder, stem))  # noqa: PTH118
            yield places if whole is None else [whole, *places]
        # Where one name comes up in two folders, each folder numbers its own photographs.
        if len({name for _, name in parts.values()}) == len(set(parts.values())):
            yield group


def _alike(places: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The groups of two or more places with one key."""
    groups = defaultdict(list)
    for place in places:
        groups[key(place)].append(place)
    return [group for group in groups.values() if len(group) > 1]


def _repeated(keys: Indices, boundary: int | None) -> NDArray[np.bool_]:
    """The mask of the keys that occur twice; with a `boundary`, once on each side of it."""
    if boundary is not None:
        return np.isin(keys, np.intersect1d(keys[:boundary], keys[boundary:]))
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[places] > 1


def _size_and_inode(file: str) -> tuple[int, int]:
    try:
        status = os.stat(file)  # noqa: PTH116 - a Path for each of a million files takes seconds
    except (OSError, ValueError):
        return -1, -1
    return status.st_size, hash((status.st_dev, status.st_ino))


def _probe(file: str) -> Hashable:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(size - _PROBE, 0) // 2)
            return size, zlib.crc32(stream.read(_PROBE))
    except OSError:  # It is named with the other unreadable files.
        return file
