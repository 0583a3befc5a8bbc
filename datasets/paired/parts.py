"""The splits of a set of pairs."""

from collections.abc import Iterable
from pathlib import Path

import attrs

from stepcell.datasets.imaging.images import list_folders, list_media
from stepcell.datasets.paired import names
from stepcell.datasets.split_names import TRAIN_NAMES, VAL_NAMES, WHOLE

_LOL_SPLITS = {"our485": "train", "eval15": "test"}


@attrs.frozen
class Part:
    """One split of a set: some of the folders in `root`, or the clips that a list names, or all of it."""

    root: Path
    folders: tuple[Path, ...] | None = None
    listing: Path | None = None
    inner: str | None = None  # the split's folder inside those of inputs and targets, as in `gt/train`


def find_parts(root: Path) -> dict[str, Part]:
    """The splits in `root` by name, from Vimeo90K's lists or the names of folders. May be empty."""
    if not root.is_dir():
        return {}
    for kind in ("sep", "tri"):  # septuplets and triplets
        lists = {name: root / f"{kind}_{name}list.txt" for name in ("train", "val", "test")}
        if listed := {name: Part(root, listing=file) for name, file in lists.items() if file.is_file()}:
            return listed
    folders: dict[str, tuple[Path, ...]] = {}
    for folder in list_folders(root):
        said = (word for word in names.words(folder.name) if word in names.SPLIT_WORDS)
        if name := next(said, _LOL_SPLITS.get(folder.name)):
            folders[name] = (*folders.get(name, ()), folder)
    parts = {
        name: Part(root, group)
        for name, group in folders.items()
        if _both(folders) or _says_only_its_role(group[0].name)
    }
    if parts and parts.keys().isdisjoint(TRAIN_NAMES):
        taken = {folder for name in parts for folder in folders[name]}
        if list_media(root, recursive=False) or set(list_folders(root)) - taken:
            parts[WHOLE] = Part(root)  # what lies beside `val` trains
    return parts or _inner_parts(root)


def _says_only_its_role(name: str) -> bool:
    """Whether a folder's name holds only a split and a role, as "train station" does not."""
    return bool(names.role(name)) or names.bare(name) in ("", "a", "b")


def _inner_parts(root: Path) -> dict[str, Part]:
    sides = [folder for folder in list_folders(root) if names.likely_role(folder.name)]
    inner = [{folder.name for folder in list_folders(side)} for side in sides]
    if len(sides) < 2 or not _both(common := set.intersection(*inner)):
        return {}
    return {name: Part(root, inner=name) for name in sorted(common) if name.casefold() in names.SPLIT_WORDS}


def _both(splits: Iterable[str]) -> bool:
    found = set(map(str.casefold, splits))
    return not found.isdisjoint(TRAIN_NAMES) and not found.isdisjoint(VAL_NAMES)
