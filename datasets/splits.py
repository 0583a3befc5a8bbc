"""A task's training and validation items, read so that no picture is in both."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import Account, Files, used
from stepcell.datasets.related import families, related
from stepcell.datasets.split_names import WHOLE, choose_splits, describe_split, named_role, role
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Source, Split

log = logging.getLogger(__name__)

Part = TypeVar("Part")
Items = TypeVar("Items", bound=Sized)
Indices = NDArray[np.int64]


class Splits(ABC, Generic[Part, Items]):
    """A task's `train` and `val` items, as the data flags choose them. Each is read when first needed.

    Validation is `--val_data`, else the layout's own split, else a seeded hold-out. Whichever it is, its
    files do not train, nor do those `related` to them. A subclass says how its layouts are found and read.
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
        """The items of a part from `find`, for use in `split`. What a hold-out is taken from is read as "train"."""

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

    def scored_files(self, items: Items) -> Iterable[str | Path]:
        """Every file that validating on the items scores, where an item has several."""
        return self.files(items)

    def files_of(self, part: Part) -> Files:
        """The files of a split that is not used. Override it where that is cheaper than reading the split."""
        return self.files(self.read(part, "val"))

    @cached_property
    def train(self) -> Items:
        if self.source.data is None:
            return self.demo("train")
        items, held_out = self._training_part, self.val_name is None
        self._report(self.source.data, "--data")
        if held_out:
            return self.subset(items, np.setdiff1d(np.arange(len(items)), self._held_out))
        if self._repeats_training or not self._also_validates.any():
            return items
        message = "Not training on %d of %d %s: they, or copies or crops of them, validate."
        log.info(message, self._also_validates.sum(), len(items), self.what)
        return self.subset(items, np.flatnonzero(~self._also_validates))

    @cached_property
    def val(self) -> Items:
        if self.val_name is None:
            return self.subset(self._training_part, self._held_out) if self.source.data else self.demo("val")
        if not self._repeats_training:
            return self._given_val
        log.info("Validating on the %d %s that do not train.", len(self._unseen), self.what)
        return self.subset(self._given_val, self._unseen)

    @cached_property
    def val_name(self) -> str | None:
        """The split that validates. None for a hold-out and for the demo."""
        if self._given_name is None or not self._repeats_training or _enough(self._unseen, self._given_val):
            return self._given_name
        log.info("The validation %s are the training ones, or copies or crops of them.", self.what)
        return None

    @property
    def origin(self) -> str:
        """Where `val` comes from, for the protocol."""
        if self.val_name is None:
            return f"held out with seed {self.source.seed}" if self.source.data else self.demo_origin
        place = (self.source.val_data or self.source.data or Path()).resolve().name
        return place if self.val_name == WHOLE else f"{place}, {describe_split(self.val_name)}"

    @cached_property
    def _given_name(self) -> str | None:
        """The split that the flags or the layout give for validation."""
        if (path := self.source.val_data) is None:
            return self._chosen[1]
        train, val = choose_splits(path, self._val_parts, None, self.source.val_split)
        return val or train

    @cached_property
    def _given_val(self) -> Items:
        assert self._given_name is not None
        items = self._read(self._val_parts[self._given_name], "val")
        if (path := self.source.val_data) and not overlap(path, self.source.data):
            self._report(path, "--val_data")
        return items

    @cached_property
    def _also_validates(self) -> NDArray[np.bool_]:
        """The mask of the training items that the given validation shows too."""
        return related(self.files(self._training_part), self.scored_files(self._given_val))[0]

    @cached_property
    def _repeats_training(self) -> bool:
        """Whether the given validation would leave next to nothing to train on, and must give way itself."""
        try:
            items = self._training_part
        except InputError:  # Scoring needs no training data, and `train` names the fault.
            return False
        return not _enough(np.flatnonzero(~self._also_validates), items)

    @cached_property
    def _unseen(self) -> Indices:
        """The given validation items that training does not show."""
        seen, _ = related(self.files(self._given_val), self.scored_files(self._training_part))
        return np.flatnonzero(~seen)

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
        files, seed = list(self.files(self._training_part)), self.source.seed
        if len({files[index] for index in scorable}) == 1:
            # Neighbouring frames or pages are nearly copies, so the held-out ones are a stretch at the end.
            return scorable[-len(hold_out(len(scorable), seed, what=self.what, most=self.most_held_out)[1]) :]
        # A stack's pages, one target's inputs and a photograph's copies or crops are too alike to be parted.
        numbers: dict[str | Path, int] = {}
        by_file = np.array([numbers.setdefault(file, len(numbers)) for file in files], np.int64)
        by_family = families(numbers)[by_file]
        # A stray copy only follows its original, so that it does not change which other files are drawn.
        few_copies = len(np.unique(by_family[scorable])) > 0.9 * len(np.unique(by_file[scorable]))
        groups = by_file if few_copies else by_family
        choices = np.unique(groups[scorable])
        most = max(1, self.most_held_out * len(choices) // max(len(scorable), 1))
        what = self.what if len(choices) == len(scorable) else f"groups of related {self.what}"
        held = choices[hold_out(len(choices), seed, what=what, most=most)[1]]
        return np.flatnonzero(np.isin(by_family, by_family[np.isin(groups, held)]))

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
        taken = self._chosen[0] if trains else None, None if trains and source.val_data else self._given_name
        spare = {name: part for name, part in parts.items() if name not in (*taken, WHOLE)}
        roles = {*map(role, spare), *(["test"] if self._given_name else [])} - {role(t) for t in taken if t}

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


@contextmanager
def _silenced() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _enough(kept: Indices, items: Sized) -> bool:
    """Whether a split is still of use with only these of its items."""
    return 10 * len(kept) >= len(items)
