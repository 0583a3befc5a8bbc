"""Which part of the data trains and which validates."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.images import list_folders
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

# In order of preference. A split called "test" validates only where there is no other.
TRAIN_NAMES = ("train", "training", "trainval")
VAL_NAMES = ("val", "valid", "validation", "dev", "test", "testing")


def hold_out(
    count: int,
    seed: int,
    *,
    what: str = "images",
    share: float = 0.1,
    most: int = 1000,
    announce: bool = True,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Sorted (training, validation) indices below `count`: a function of the count and the seed alone."""
    if count < 2:
        raise InputError(f"--data: too few {what} ({count}) to hold some out. Add more, or give --val_data.")
    held = min(max(round(count * share), 1), most, count - 1)
    order = np.random.default_rng([seed, count]).permutation(count)
    if announce:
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


def split_folders(
    root: Path, train_split: str | None = None, val_split: str | None = None
) -> tuple[Path | None, Path | None]:
    """The (training, validation) folders directly in `root`, each None if there is none."""
    names = [folder.name for folder in list_folders(root)] if root.is_dir() else []
    train = pick_split(names, train_split, TRAIN_NAMES, "--train_split", root)
    val = pick_split(
        names if val_split else set(names) - {train or ""}, val_split, VAL_NAMES, "--val_split", root
    )
    return (root / train if train else None), (root / val if val else None)


def _without_year(name: str) -> str:
    dated = name[-4:].isdigit() and name[-4:-2] in ("19", "20")
    return (name[:-4].rstrip("_- ") if dated else name).casefold()
