"""Which files of a data set were used, so that the rest can be named.

A reader calls `used` for what it reads, and `set_aside` for what it leaves on purpose. `Account.report` then
walks the folder, and says by kind what neither covers.
"""

import logging
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from stepcell.datasets.imaging.listing import (
    HEIC_ADVICE,
    HEIC_SUFFIXES,
    is_image_name,
    natural_key,
    walk,
)
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.io.folder import MARKER
from stepcell.runtime.io.written import OutputFolder

log = logging.getLogger(__name__)

Files = Iterable[str | Path]

_NOT_DATA = re.compile(
    r"\..*|~\$.*|.*~|icon\r|thumbs\.db|desktop\.ini|.*:zone\.identifier"
    r"|(read_?me|licen[cs]e|copying|copyright|citation|changelog|notice|(md5|sha\d+)sums?)(?![a-z]).*"
    r"|.*\.(md|rst|pdf|html?|docx?|bib|url|lnk|log|bak|cache|md5|sha\d+|py|pyc|ipynb|m|sh|bat|zip|tar|t?gz|bz2|xz|7z|rar)",
    re.IGNORECASE | re.DOTALL,
)
_LABEL_SUFFIXES = (".txt", ".xml", ".json")
_LISTS = re.compile(r"classes|labels|train(ing|val)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_TRAINS = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_MOST_KINDS, _MOST_NAMES, _MOST_SAMPLES = 4, 3, 20
_current: ContextVar["Account | None"] = ContextVar("account", default=None)


def used(files: Files) -> None:
    """Note that these files were read. A generator is only run if there is a folder to account for."""
    if account := _current.get():
        account.read.append(files)


def set_aside(paths: Files) -> None:
    """Note that these files or folders are unused on purpose, or that the reader has reported them itself."""
    if account := _current.get():
        account.aside.update(_identity(path) for path in paths)


def name_unused(root: Path, flag: str, files: Files) -> None:
    """Warn of what lies below `root` beside these `files`."""
    account = Account()
    account.read.append(files)
    account.report(root, flag)


def choose_format(where: Path, found: Sequence[str], wanted: str | None) -> str:
    """The `wanted` one of the ways in which `where` can be read, else the first, which is then announced."""
    if wanted is None:
        if others := " or ".join(found[1:]):
            log.warning(
                "%s: read as %s, though it could be %s. --data_format chooses.", where, found[0], others
            )
        return found[0]
    if wanted.lower() not in found:
        raise InputError(f"--data_format {wanted}: {where} can only be read as {' or '.join(found)}.")
    return wanted.lower()


class Account:
    """What the readers of one data set have used."""

    def __init__(self) -> None:
        self.read: list[Files] = []
        self.aside: set[str] = set()
        self._keys = array("q")  # hashes, so that millions of files cost a few bytes each

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Have `used` and `set_aside` write to this account, within the block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def unused(self, root: Path) -> list[Path]:
        """The files below `root`, as paths from it, that are neither used, set aside, nor notes and system files."""
        if not root.is_dir():
            return []
        real = cache(os.path.realpath)
        for file in chain.from_iterable(self.read):
            parent, slash, name = str(file).rpartition("/")
            self._keys.append(hash((real(parent or slash), name)))
        self.read.clear()
        keys = np.sort(np.append(self._keys, -1))  # no hash is -1
        found, outputs, samples = [], [], list[Path]()
        for folder, place, names in _listings(root, self.aside):
            outputs += [OutputFolder(root / folder)] if MARKER in names else []
            wanted = np.array([hash((place, name)) for name in names], np.int64)
            missing = keys[np.searchsorted(keys, wanted) % len(keys)] != wanted
            if outputs and len(samples) < _MOST_SAMPLES and not missing.all():
                samples.append(root / folder / names[missing.argmin()])
            left = (names[index] for index in np.flatnonzero(missing))
            found += [
                folder / name
                for name in left
                if not _NOT_DATA.fullmatch(name) and f"{place}/{name}" not in self.aside
            ]
        for output in outputs:
            if output.without_outputs(samples, root) == samples:  # else it is the data, as `convert` wrote it
                kept = output.without_outputs((root / file for file in found), root)
                found = [file.relative_to(root) for file in kept]
        return found

    def report(
        self,
        root: Path,
        flag: str,
        *,
        expected: Callable[[Path], bool] = lambda _: False,
        strict: bool = False,
    ) -> None:
        """Warn of the unused files below `root`, but for those that are `expected` to be.

        With `strict`, it is an error if they look more like the data than what was read.
        """
        unused = self.unused(root)
        if not (left := sorted((file for file in unused if not expected(file)), key=natural_key)):
            return
        leftovers = _UnusedFiles(root, self.aside, set(unused), left)
        lines = [f"{flag} {root}: {line}" for line in leftovers.sentences()]
        if strict and (reason := leftovers.why_misread()):
            advice = "Choose with --data_format, point at the right folder, or go on with --skip_bad true."
            raise InputError("\n".join([*lines, f"It seems to be misread: {reason}. {advice}"]))
        for line in lines:
            log.warning("%s", line)


class _UnusedFiles:
    """The files that no reader used, sorted into kinds and compared with those that were used."""

    def __init__(
        self, root: Path, aside: Collection[str], unused: Collection[Path], left: list[Path]
    ) -> None:
        self.left, self.aside = left, aside
        self.images = [file for file in left if is_image_name(file.name)]
        self.used_images, self.trains = 0, bool(_TRAINS.search(root.name))
        self.stems: set[str] = set()  # of all images, where label files are left
        labels: list[Path] = []
        with_stems = any(file.suffix.lower() in _LABEL_SUFFIXES for file in left)
        spare: dict[Path, set[str]] = defaultdict(set)
        for file in unused:
            spare[file.parent].add(file.name)
        for folder, _, names in _listings(root, aside):
            images = set(filter(is_image_name, names))
            count = len(images - spare[folder])
            self.used_images += count
            self.trains |= bool(count and _TRAINS.search(str(folder)))
            if with_stems:
                self.stems.update(name.rpartition(".")[0] for name in images)
                labels += [folder / name for name in set(names) - images - spare[folder]]
        self.label_places = {(file.parent, file.suffix) for file in labels if file.stem in self.stems}

    def sentences(self) -> list[str]:
        kinds: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for file in self.left:
            kinds[self._kind(file)].append(file)
        ranked = sorted(kinds.items(), key=lambda kind: (kind[0][0].startswith("."), -len(kind[1])))
        if len(ranked) > _MOST_KINDS + 1:
            rest = [file for _, files in ranked[_MOST_KINDS:] for file in files]
            ranked[_MOST_KINDS:] = [(("other file", "not read"), rest)]
        return [_sentence(*kind, files) for kind, files in ranked]

    def why_misread(self) -> str | None:
        """Why the reading is probably wrong. Spare images alone are no reason: sets are often part labelled."""
        unread = chain(self.left, map(Path, self.aside if self.images else ()))  # another format's too
        labels = {file.stem for file in unread if file.suffix.lower() in _LABEL_SUFFIXES}
        if (count := sum(file.stem in labels for file in self.images)) > self.used_images:
            return f"{count:,} images with label files were left, and only {self.used_images:,} were used"
        folders = [file.parent for file in self.images if _TRAINS.search(str(file.parent))]
        if len(folders) > self.used_images and not self.trains:
            return f"nothing in {folders[0]} would be trained on"
        return None

    def _kind(self, file: Path) -> tuple[str, str]:
        if is_image_name(file.name):
            return "image", "not used"
        among_labels = (file.parent, file.suffix) in self.label_places and not _LISTS.fullmatch(file.stem)
        if among_labels and file.stem not in self.stems:
            return "label file", "no image"
        return f"{file.suffix.lower()} file" if file.suffix else "other file", "not read"


def _sentence(noun: str, fate: str, files: Sequence[Path]) -> str:
    one, many = ("has", "have") if fate == "no image" else ("was", "were")
    count = f"{counted(len(files), noun)} {one if len(files) == 1 else many}"
    shown = list(map(str, files[:_MOST_NAMES]))
    if len(files) > _MOST_NAMES:  # one of each folder says more than three of the first
        firsts = {file.parent: file for file in reversed(files)}
        shown = [*sorted(map(str, firsts.values()), key=natural_key)[:_MOST_NAMES], "..."]
    sentence = f"{count} {fate} ({', '.join(shown)})."
    return f"{sentence} {HEIC_ADVICE}" if noun.startswith(HEIC_SUFFIXES) else sentence


def _identity(path: str | Path) -> str:
    """The key of a path. A link to a folder is that folder, and a link to a file is a file of its own."""
    path = Path(path)
    return os.path.realpath(path) if path.is_dir() else f"{os.path.realpath(path.parent)}/{path.name}"


def _listings(root: Path, aside: Collection[str]) -> Iterator[tuple[Path, str, list[str]]]:
    """Each data folder once: its path from `root`, its real path and the names of its files."""
    skip = set(aside)
    for folder in walk(root, skip=skip):
        skip.add(folder.real)
        path = folder.path.relative_to(root)
        # A folder that cannot be listed is itself reported as not read.
        yield (path.parent, "", [path.name]) if folder.error else (path, folder.real, folder.files)
