"""Which part of the data trains and which validates."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import Account, Files, used
from stepcell.datasets.imaging.images import is_image_name
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source, Split

log = logging.getLogger(__name__)

# In order of preference. A split called "test" validates only where there is no other.
TRAIN_NAMES = ("train", "training", "trainval")
VAL_NAMES = ("val", "valid", "validation", "dev", "test", "testing")
WHOLE = "all"  # the name of data that is not split

_SPLIT = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)\d*(?![a-z])", re.I)
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}

Part = TypeVar("Part")
Items = TypeVar("Items", bound=Sized)
Indices = NDArray[np.int64]


class Splits(ABC, Generic[Part, Items]):
    """A task's `train` and `val` items, as the data flags choose them. Each is read when first needed.

    Validation is `--val_data`, else the layout's own split, else a seeded hold-out. Whichever it is, its
    files do not train. A subclass says how its layouts are found and read.
    """

    what = "images"  # the items, for messages
    most_held_out = 1000
    demo_origin = "synthetic data"
    accounted = False  # whether its readers tell `accounting` what they use, so that the rest is named

    def __init__(self, source: Source) -> None:
        self.source = source
        self._account = Account()

    @abstractmethod
    def find(self, path: Path, flag: str) -> Mapping[str, Part]:
        """The splits at `path` by name, unread: at least one, or an `InputError` that names the `flag`."""

    @abstractmethod
    def read(self, part: Part, split: Split) -> Items:
        """One of those, for use in `split`. What a hold-out is taken from is read as "train"."""

    @abstractmethod
    def subset(self, items: Items, indices: Indices) -> Items:
        """The items at these sorted indices."""

    @abstractmethod
    def files(self, items: Items) -> Iterable[str | Path]:
        """A file for each item, by which it is recognised in both splits."""

    @abstractmethod
    def demo(self, split: Split) -> Items:
        """The items when there is no data."""

    def scorable(self, items: Items) -> Indices:
        """The items that are worth holding out."""
        return np.arange(len(items))

    def files_of(self, part: Part) -> Files:
        """The files of a split that is not used. Override it where that is cheaper than reading the split."""
        return self.files(self.read(part, "val"))

    @cached_property
    def train(self) -> Items:
        if self.source.data is None:
            return self.demo("train")
        items = self._training_part
        taken = set(_identities(self.files(self.val) if self.val_name else ()))
        self._report(self.source.data, "--data")
        if self.val_name is None:
            return self.subset(items, np.setdiff1d(np.arange(len(items)), self._held_out))
        kept = np.flatnonzero([file not in taken for file in _identities(self.files(items))])
        if len(kept) == len(items):
            return items
        if not len(kept):  # as when one checks that a network can learn a set by heart
            log.warning("All training %s also validate: the score says nothing about new ones.", self.what)
            return items
        log.info("Not training on %d %s that also validate.", len(items) - len(kept), self.what)
        return self.subset(items, kept)

    @cached_property
    def val(self) -> Items:
        if self.val_name is not None:
            items = self._read(self._val_parts[self.val_name], "val")
            if (path := self.source.val_data) and not overlap(path, self.source.data):
                self._report(path, "--val_data")
            return items
        return self.subset(self._training_part, self._held_out) if self.source.data else self.demo("val")

    @cached_property
    def val_name(self) -> str | None:
        """The split that validates. None for a hold-out and for the demo."""
        if (path := self.source.val_data) is None:
            return self._chosen[1]
        train, val = choose_splits(path, self._val_parts, None, self.source.val_split)
        return val or train

    @property
    def origin(self) -> str:
        """Where `val` comes from, for the protocol."""
        if self.val_name is None:
            return f"held out with seed {self.source.seed}" if self.source.data else self.demo_origin
        place = (self.source.val_data or self.source.data or Path()).resolve().name
        return place if self.val_name == WHOLE else f"{place}, {describe_split(self.val_name)}"

    @cached_property
    def _parts(self) -> Mapping[str, Part]:
        with self._account.recording():
            return self.find(self.source.data, "--data") if self.source.data else {}

    @cached_property
    def _val_parts(self) -> Mapping[str, Part]:
        with self._account.recording():
            return self.find(self.source.val_data, "--val_data") if self.source.val_data else self._parts

    @cached_property
    def _chosen(self) -> tuple[str | None, str | None]:
        if (data := self.source.data) is None:
            return None, None
        val_split = None if self.source.val_data else self.source.val_split
        return choose_splits(data, self._parts, self.source.train_split, val_split)

    @cached_property
    def _training_part(self) -> Items:
        if (name := self._chosen[0]) is None:
            names = ", ".join(self._parts)
            raise InputError(f"--data {self.source.data}: has only {names}. Choose with --train_split.")
        return self._read(self._parts[name], "train")

    @cached_property
    def _held_out(self) -> Indices:
        scorable = self.scorable(self._training_part)
        # Items of one file, such as a stack's pages or one target's inputs, are too alike to be parted.
        numbers: dict[str | Path, int] = {}
        groups = np.array(
            [numbers.setdefault(file, len(numbers)) for file in self.files(self._training_part)]
        )
        choices = np.unique(groups[scorable])
        if len(choices) in (1, len(scorable)):
            return scorable[
                hold_out(len(scorable), self.source.seed, what=self.what, most=self.most_held_out)[1]
            ]
        most = max(1, self.most_held_out * len(choices) // len(scorable))
        what = f"files, each with all its {self.what}"
        held = choices[hold_out(len(choices), self.source.seed, what=what, most=most)[1]]
        return np.flatnonzero(np.isin(groups, held))

    def _read(self, part: Part, split: Split) -> Items:
        with self._account.recording():
            items = self.read(part, split)
            used(self.files(items) if self.accounted else ())
        return items

    def _report(self, root: Path, flag: str) -> None:
        """Name the files below `root` that belong to no split."""
        if not self.accounted:
            return
        source, trains = self.source, flag == "--data"
        parts = self._parts if trains else self._val_parts
        taken = self._chosen[0] if trains else None, None if trains and source.val_data else self.val_name
        spare = {name: part for name, part in parts.items() if name not in (*taken, WHOLE)}
        roles = {*map(role, spare), *(["test"] if self.val_name else [])} - {role(t) for t in taken if t}

        def expected(file: Path) -> bool:
            return named_role(file) in roles

        if spare and not all(map(expected, self._account.unused(root))):
            for part in spare.values():  # only their own lists tell which files are theirs
                with self._account.recording(), _silenced(), suppress(InputError):
                    used(self.files_of(part))
        chose = source.skip_bad or source.data_format or source.train_split
        self._account.report(root, flag, expected=expected, strict=trains and not chose)


def overlap(first: Path, second: Path | None) -> bool:
    """Whether one of the paths lies in the other."""
    if second is None:
        return False
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def named_role(file: Path) -> str:
    """The `role` of the split that a file's path mentions, if any. An image's own name does not count."""
    return role(split_in(str(file.parent if is_image_name(file.name) else file)) or "")


def describe_split(name: str) -> str:
    """A named validation split, for the protocol."""
    return f"split {name}" + " (on which a run also picks its best model)" * (role(name) == "test")


def hold_out(
    count: int, seed: int, *, what: str = "images", share: float = 0.1, most: int = 1000
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Sorted (training, validation) indices below `count`: a function of the count and the seed alone."""
    if count < 2:
        raise InputError(f"--data: too few {what} ({count}) to hold some out. Add more, or give --val_data.")
    held = min(max(round(count * share), 1), most, count - 1)
    order = np.random.default_rng([seed, count]).permutation(count)
    log.info("No validation data: holding out %d of %d %s (seed %d).", held, count, what, seed)
    return np.sort(order[held:]), np.sort(order[:held])


def pick_split(
    names: Collection[str], wanted: str | None, usual: Sequence[str], flag: str, where: Path
) -> str | None:
    """The split among `names` that `flag` asks for, else the first of the `usual` ones, else None.

    Letter case does not matter, nor does a year at the end: `val` finds `Val2017`.
    """
    if wanted in names:
        return wanted
    for choice in [wanted] if wanted else usual:
        found = [name for name in names if name.casefold() == choice.casefold()]
        found = found or [name for name in names if _without_year(name) == choice.casefold()]
        if len(found) > 1:
            raise InputError(f"{where}: has the splits {', '.join(sorted(found))}. Choose one with {flag}.")
        if found:
            return found[0]
    if wanted:
        known = f"It has {', '.join(sorted(names))}." if names else "It has no splits."
        raise InputError(f"{flag} {wanted}: {where} has no such split. {known}")
    return None


def split_in(text: str) -> str | None:
    """The split that a file or folder name mentions: "val2017" for "instances_val2017"."""
    mentions = [match.group() for match in _SPLIT.finditer(text)]
    return mentions[-1] if mentions else None


def split_of(folder: Path, root: Path, default: str = WHOLE) -> str:
    """The split that the folders from `root` down to `folder` mention last."""
    return split_in("/".join(folder.relative_to(root).parts)) or default


def label_files(files: Sequence[Path], looks_right: Callable[[Path], bool]) -> list[Path]:
    """The files that look right, and those named like them for another split, but for the often bare `test`.

    So a train file that is empty or garbled is refused, where passing it over would train on another split.
    """
    right = set(filter(looks_right, files))
    patterns = {_SPLIT.sub("*", str(file)) for file in right}

    def is_namesake(file: Path) -> bool:
        return _SPLIT.sub("*", str(file)) in patterns and role(split_in(str(file)) or "") != "test"

    return [file for file in files if file in right or is_namesake(file)]


def role(name: str) -> str:
    """A split's plain name: "val" for "val2017", "valid" and "Validation"."""
    match = _SPLIT.fullmatch(name)
    return _SYNONYMS.get(match[1].lower(), match[1].lower()) if match else name.lower()


def choose_splits(
    source: Path, names: Collection[str], train: str | None = None, val: str | None = None
) -> tuple[str | None, str | None]:
    """The training and validation splits among `names`: those asked for, else the customary ones.

    Validation is None where there is no split for it, and a hold-out is due. Training is None where the
    source has only splits for evaluation. A lone split trains, whatever its name.
    """
    val = pick_split(names, val, (), "--val_split", source)
    others = [name for name in names if name != val]
    train = pick_split(names if train else others, train, TRAIN_NAMES, "--train_split", source)
    if train is None:
        unnamed = [name for name in others if role(name) not in ("val", "test")]
        if len(unnamed) > 1:
            raise InputError(f"{source}: has the splits {', '.join(names)}. Choose one with --train_split.")
        train = next(iter(unnamed or (others if len(names) == 1 else ())), None)
    if val is None:
        seen = ("val",) if train and role(train) == "trainval" else ()
        unseen = [name for name in names if name != train and role(name) not in seen]
        val = pick_split(unseen, None, VAL_NAMES, "--val_split", source)
    return train, val


@contextmanager
def _silenced() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _without_year(name: str) -> str:
    dated = name[-4:].isdigit() and name[-4:-2] in ("19", "20")
    return (name[:-4].rstrip("_- ") if dated else name).casefold()


def _identities(files: Iterable[str | Path]) -> Iterator[tuple[str, str]]:
    """Folders are resolved once each: resolving 100,000 files takes seconds."""
    resolved = cache(os.path.realpath)
    return ((resolved(folder), name) for folder, name in map(os.path.split, files))
