"""The names of splits: which one a file or folder mentions, and which of a set's splits train and validate."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from stepcell.datasets.imaging.listing import is_image_name
from stepcell.runtime.errors import InputError

# In order of preference. A split called "test" validates only where there is no other.
TRAIN_NAMES = ("train", "training", "trainval")
VAL_NAMES = ("val", "valid", "validation", "dev", "test", "testing")
WHOLE = "all"  # the name of data that is not split

_SPLIT = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)\d*(?![a-z])", re.I)
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def role(name: str) -> str:
    """A split's plain name: "val" for "val2017", "valid" and "Validation"."""
    match = _SPLIT.fullmatch(name)
    return _SYNONYMS.get(match[1].lower(), match[1].lower()) if match else name.lower()


def split_in(text: str) -> str | None:
    """The split that a file or folder name mentions: "val2017" for "instances_val2017"."""
    mentions = [match.group() for match in _SPLIT.finditer(text)]
    return mentions[-1] if mentions else None


def split_of(folder: Path, root: Path, default: str = WHOLE) -> str:
    """The split that the folders from `root` down to `folder` mention last."""
    return split_in("/".join(folder.relative_to(root).parts)) or default


def named_role(file: Path) -> str:
    """The `role` of the split that a file's path mentions, if any. An image's own name does not count."""
    return role(split_in(str(file.parent if is_image_name(file.name) else file)) or "")


def describe_split(name: str) -> str:
    """A named validation split, for the protocol."""
    if role(name) == "test":
        return f"split {name} (on which a run also picks its best model)"
    return f"split {name}"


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


def label_files(files: Sequence[Path], looks_right: Callable[[Path], bool]) -> list[Path]:
    """The files that look right, and those named like them for another split, but for the often bare `test`.

    So a train file that is empty or garbled is refused, where passing it over would train on another split.
    """
    right = set(filter(looks_right, files))
    patterns = {_SPLIT.sub("*", str(file)) for file in right}

    def is_namesake(file: Path) -> bool:
        return _SPLIT.sub("*", str(file)) in patterns and role(split_in(str(file)) or "") != "test"

    return [file for file in files if file in right or is_namesake(file)]


def _without_year(name: str) -> str:
    dated = name[-4:].isdigit() and name[-4:-2] in ("19", "20")
    return (name[:-4].rstrip("_- ") if dated else name).casefold()
