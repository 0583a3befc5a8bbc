"""Where labelled data keeps things: its label files, its class names and its images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from stepcell.datasets.imaging.images import list_folders, natural_key
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError


def walk_files(folder: Path, suffix: str, depth: int = 4) -> list[Path]:
    """The files with this suffix at most `depth` folders down, without hidden ones and those of runs."""
    files = [file for file in folder.iterdir() if file.name.lower().endswith(suffix) and file.name[0] != "."]
    files.sort(key=natural_key)
    for child in list_folders(folder) if depth else ():
        files += walk_files(child, suffix, depth - 1)
    return files


def class_names(folder: Path) -> tuple[str, ...] | None:
    """The names in the folder's `classes.txt` or `obj.names`, one to a line, if it has such a file."""
    for file in (folder / "classes.txt", folder / "obj.names"):
        if file.is_file():
            names = tuple(line for _, line in read_lines(file))
            if not names:
                raise InputError(f"{file}: is empty. List the classes, one to a line, or remove it.")
            if len(set(names)) < len(names):
                raise InputError(f"{file}: has {max(names, key=names.count)!r} twice. Rename one.")
            return names
    return None


def locate_images(source: Path, names: Sequence[str], folders: Sequence[Path], root: Path) -> list[str]:
    """The file of each image that `source` names.

    Names are tried in the likeliest of `folders`. A Windows or stale path is then looked for anywhere under
    `root` by its base name, and by as many of its parent folders as it takes to make that unique.
    """
    names = [name.strip().replace("\\", "/") for name in names]
    probes = names[:: len(names) // 50 + 1]

    def hits(folder: Path) -> tuple[int, int]:
        whole = sum(_is_file(f"{folder}/{name}") for name in probes)
        return whole, sum(_is_file(f"{folder}/{name.rpartition('/')[2]}") for name in probes)

    home = max(folders, key=hits)
    files = [name if name.startswith("/") else f"{home}/{name}" for name in names]
    # Outputs are named after these paths, and ".." would lead them out of their folder.
    files = [os.path.realpath(file) if "/../" in file else file for file in files]
    lost = [i for i, file in enumerate(files) if not _is_file(file)]
    by_name = _files_by_name(root) if lost else {}
    missing: list[str] = []
    taken: dict[str, str] = {}
    for i in lost:
        found = _closest(names[i], by_name.get(names[i].rpartition("/")[2].lower(), []), home)
        if not found:
            missing.append(names[i])
        elif len(found) > 1 or taken.setdefault(found[0], names[i]) != names[i]:
            rivals = " or ".join(found[:2]) if len(found) > 1 else f"the same file as {taken[found[0]]!r}"
            raise InputError(f"{source}: the image {names[i]!r} could be {rivals}. Correct its path.")
        else:
            files[i] = found[0]
    if missing:
        raise InputError(
            f"{source}: {len(missing)} of its {len(names)} images are not under {root}, such as "
            f"{missing[0]!r}. Put them there, or take them out of the labels."
        )
    return files


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - a Path for each of 100,000 names costs seconds


def _files_by_name(root: Path) -> dict[str, list[str]]:
    found, seen = defaultdict(list), set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        for name in names:
            found[name.lower()].append(f"{folder}/{name}")
    return found


def _closest(name: str, candidates: list[str], home: Path) -> list[str]:
    """The candidates that share the longest ending with `name`; of those, the ones in the split's folder."""
    parts = name.lower().split("/")[::-1]

    def rank(file: str) -> tuple[int, bool]:
        alike = map(str.__eq__, parts, file.lower().split("/")[::-1])
        return sum(takewhile(bool, alike)), file.startswith(f"{home}/")

    best = max(map(rank, candidates), default=None)
    return sorted(file for file in candidates if rank(file) == best)
