"""YOLO sets that were put together under one list of classes, though each numbers its classes by its own."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import attrs

from stepcell.datasets.accounting import Account, used
from stepcell.datasets.labels.formats.yolo_rows import YoloLabel
from stepcell.datasets.labels.formats.yolo_settings import (
    classes_in,
    describes_data,
    is_mindyolo,
    read_settings,
)
from stepcell.datasets.labels.layouts import CLASS_FILES, find_files, read_names
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import folded

_DEPTH = 4  # how far above its label files a set's list of classes may lie


@attrs.frozen(cache_hash=True)
class _ClassList:
    file: Path
    names: tuple[str, ...]
    is_copy: bool = False  # one that labelImg left among the labels of the main set, which overrules it

    def number_of(self, name: str) -> int | None:
        """The number of the class `name`. Letter case matters only where it tells two classes apart."""
        if name in self.names:
            return self.names.index(name)
        return next((number for number, own in enumerate(self.names) if folded(own) == folded(name)), None)

    def says(self, label: int) -> str:
        return f"{self.file} calls class {label} {self.names[label]!r}"


def renumbered(
    source: Path, classes: Sequence[str], rows: list[YoloLabel], images: Sequence[str]
) -> tuple[list[YoloLabel], list[str]]:
    """The rows with the numbers that `source` gives to their `classes`, and remarks where the lists disagree."""
    main = _ClassList(source, tuple(classes))
    lists = _lists_in_use(main, rows, images)
    if set(lists) <= {main}:
        return rows, []
    result, remarks = list(rows), []
    meanings: dict[int, dict[str, str]] = defaultdict(dict)  # for each new number: its names, and who says so
    for own, places in lists.items():
        in_use = {rows[place].label for place in places}
        numbers = {old: main.number_of(name) for old, name in enumerate(own.names) if old in in_use}
        remarks += _remarks(own, main, numbers)
        if own.is_copy:
            continue
        for old, new in numbers.items():
            meanings[old if new is None else new].setdefault(folded(own.names[old]), own.says(old))
        moves = {float(old): float(new) for old, new in numbers.items() if new is not None and new != old}
        for place in places:
            if rows[place].label in moves:
                result[place] = attrs.evolve(rows[place], label=moves[rows[place].label])
    for first, *others in (list(said.values()) for said in meanings.values()):
        if others:
            raise InputError(
                f"{source}: {first}, but {others[0]}. List both names among the classes of the whole; or, if "
                "they are one class, give it one name."
            )
    return result, remarks


def _remarks(own: _ClassList, main: _ClassList, numbers: Mapping[int, int | None]) -> list[str]:
    """What was done about a list whose classes have these `numbers` in the main one."""
    for old, new in numbers.items():
        if new not in (None, old) and not own.is_copy:
            return [
                f"{own.says(old)}, which is class {new} here, so that set's classes were matched by name. "
                "If its rows have the new numbers already, remove its list"
            ]
    for old, new in numbers.items():
        if new != old and old < len(main.names) and not main.names[old].isdecimal():
            return [
                f"{own.says(old)}, but it was read as {main.names[old]!r}. If that is wrong, correct the rows"
            ]
    return []


def _lists_in_use(
    main: _ClassList, rows: Sequence[YoloLabel], images: Sequence[str]
) -> dict[_ClassList, list[int]]:
    """For each list of classes, the places of the rows that go by it."""
    home = Path(os.path.normpath((main.file if main.file.is_dir() else main.file.parent).absolute()))
    list_in = cache(_list_in)

    @cache
    def nearest(labels: str, pictures: str) -> _ClassList:
        folder = Path(os.path.normpath(Path(labels).absolute()))
        shared = os.path.commonpath([folder, os.path.normpath(Path(pictures).absolute())])
        for up in (folder, *folder.parents)[:_DEPTH]:
            if not home.is_relative_to(up) and (own := list_in(up)):
                return attrs.evolve(own, is_copy=home.is_relative_to(shared))
        return main

    by_image: dict[int, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        by_image[row.image].append(place)
    found: dict[_ClassList, list[int]] = defaultdict(list)
    for image, places in by_image.items():
        found[nearest(str(rows[places[0]].file.parent), images[image].rpartition("/")[0])] += places
    for own in [own for own in found if own != main]:
        if not all(label in range(len(own.names)) for label in {rows[place].label for place in found[own]}):
            found[main] += found.pop(own)  # Its rows have the new numbers already.
        elif not own.is_copy:
            used([own.file])
    return found


def _list_in(folder: Path) -> _ClassList | None:
    """The folder's own names of classes. A list that cannot be read is left for the accounting to name."""
    with Account().recording(), suppress(InputError):
        settings = find_files(folder, ".yaml", 0) + find_files(folder, ".yml", 0)
        lists = [
            _ClassList(file, classes_in(file, read_settings(file)))
            for file in settings
            if describes_data(file) or is_mindyolo(file)
        ]
        lists += [
            _ClassList(file, read_names(file)) for name in CLASS_FILES if (file := folder / name).is_file()
        ]
        return next((own for own in lists if not all(map(str.isdecimal, own.names))), None)
    return None
