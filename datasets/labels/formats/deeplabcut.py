"""DeepLabCut's `CollectedData_<scorer>.csv`, of one animal or several. Lightning Pose writes it too."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stepcell.datasets.accounting import set_aside, used
from stepcell.datasets.labels.annotations import Annotations, Reader, spelled
from stepcell.datasets.labels.draft import Draft, cell_number
from stepcell.datasets.labels.layouts import Search, head, locate_images
from stepcell.datasets.split_names import split_in, split_of
from stepcell.datasets.text import read_text, split_cells
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.yamlfile import read_yaml

_HEADER = re.compile(r"""^["' ]*bodyparts["' ]*([,;\t])""", re.I | re.M)
_TITLES = ("scorer", "individuals", "bodyparts", "coords")
_LANDMARKS = "single"  # the individual that holds the points of the scene
_DERIVED = (
    "videos",
    "training-datasets",
    "dlc-models",
    "dlc-models-pytorch",
    "evaluation-results",
    "evaluation-results-pytorch",
)

Columns = dict[str, dict[str, dict[str, int]]]  # by individual, joint and coordinate


def find(search: Search) -> dict[str, Reader]:
    files = [file for file in search.files(".csv") if _is_labels(file)]
    files = [file for file in files if "labeled-data" in file.absolute().parts[-3:]] or files
    if not files and (
        stores := [file for file in search.files(".h5") if file.name.startswith("CollectedData")]
    ):
        raise InputError(
            f"{stores[0]}: only the .csv file that DeepLabCut saves beside it is read. Copy that too."
        )
    groups = defaultdict(list)
    for file in files:  # a video's name may hold any word, so it names no split
        above = [
            folder
            for folder in file.parents
            if folder.name == "labeled-data" and folder.is_relative_to(search.root)
        ]
        groups[
            split_of(above[0], search.root)
            if above
            else split_in(file.stem) or split_of(file.parent, search.root)
        ].append(file)
        set_aside(
            [
                file.with_suffix(".h5"),
                Path(f"{file.parent}_labeled"),
                *(_project(file) / name for name in _DERIVED),
            ]
        )
    return {name: partial(_read, group) for name, group in groups.items()}


def _is_labels(file: Path) -> bool:
    """Whether a CSV file holds labels. Predictions have the same form, with a likelihood."""
    text = head(file, 1 << 18)
    return file.name.startswith("CollectedData") or (
        _HEADER.search(text) is not None and "likelihood" not in text
    )


def _project(file: Path) -> Path:
    here = file.absolute().parent
    return here.parent.parent if here.parent.name == "labeled-data" else here


def _read(files: Sequence[Path]) -> Annotations:
    used(files)
    draft = Draft(files[0] if len(files) == 1 else files[0].parent.parent)
    images: dict[str, int] = {}
    joints: list[str] = []
    for file in files:
        columns, names, rows = _table(file)
        landmarks = columns.pop(_LANDMARKS, {}) if len(columns) > 1 else {}
        joints += [joint for own in columns.values() for joint in own]
        here, project = file.absolute().parent, _project(file)
        # Folders get renamed, and frames of different videos share their names: the one beside the file is meant.
        names = [name.rpartition("/")[2] if here != project else name for name in names]
        for path, (line, cells) in zip(locate_images(file, names, [here], here), rows, strict=True):
            where = f"{file}, line {line}"
            if path in images:
                draft.drop(images[path], "an image's second row, or its second scorer")
                continue
            image = images[path] = draft.image(path)
            for own in columns.values():
                if points := _points(own, cells, where):
                    draft.add(image, "animal", joints=points)
            if _points(landmarks, cells, where):
                draft.drop(image, "unique body parts, which belong to no animal")
    return draft.finish(draft.names, joints=joints, limbs=_limbs(_project(files[0]) / "config.yaml"))


def _table(file: Path) -> tuple[Columns, list[str], list[tuple[int, list[str]]]]:
    """The columns, and each row with its image's path, which takes one cell or three."""
    text = read_text(file)
    rows = split_cells(text, match[1], file) if (match := _HEADER.search(text)) else []
    titles = {cells[0].lower(): (line, cells) for line, cells in rows[:20] if cells[0].lower() in _TITLES}
    if not {"bodyparts", "coords"} <= titles.keys():
        raise InputError(
            f"{file}: lacks the rows that start with bodyparts and coords. Save it again with DeepLabCut."
        )
    (start, coords), parts = titles["coords"], titles["bodyparts"][1]
    individuals = titles.get("individuals", (0, [""] * len(coords)))[1]
    columns: Columns = defaultdict(lambda: defaultdict(dict))
    places = [i for i, coord in enumerate(coords) if coord.lower() in ("x", "y")]
    for i in places:
        if (
            not any(parts[i : i + 1])
            or i >= len(individuals)
            or coords[i].lower() in columns[individuals[i]][spelled(parts[i])]
        ):
            raise InputError(
                f"{file}: column {i + 1} has no body part of its own. Name each above its x and its y."
            )
        columns[individuals[i]][spelled(parts[i])][coords[i].lower()] = i
    rows = [(line, cells) for line, cells in rows if line > start]
    if halves := [name for own in columns.values() for name, axes in own.items() if len(axes) != 2]:
        raise InputError(f"{file}: {halves[0]!r} has only an x or a y. Give both columns the same body part.")
    if not rows or not places:
        raise InputError(f"{file}: should have an x and a y for each body part, and a row for each image.")
    for line, cells in rows:
        if len(cells) <= places[0] - 1 or any(cells[len(coords) :]):
            raise InputError(
                f"{file}, line {line}: has {len(cells)} cells, where the titles have {len(coords)}."
            )
    return columns, ["/".join(filter(None, cells[: places[0]])).replace("\\", "/") for _, cells in rows], rows


def _points(joints: dict[str, dict[str, int]], cells: list[str], where: str) -> dict[str, list[float]]:
    found = {}
    for name, places in joints.items():
        texts = ["".join(cells[places[axis] : places[axis] + 1]) for axis in "xy"]
        if any(text.lower() not in ("", "nan", "na") for text in texts):
            found[name] = [*(cell_number(text, f"{where}: a coordinate of {name}") for text in texts), 2]
    return found


def _limbs(config: Path) -> list[list[str]]:
    if not config.is_file():
        return []
    used([config])
    given = read_yaml(config, as_text=True).get("skeleton")
    pairs = (
        [pair for pair in given if isinstance(pair, list) and len(pair) == 2]
        if isinstance(given, list)
        else []
    )
    return [[spelled(str(name)) for name in pair] for pair in pairs]
