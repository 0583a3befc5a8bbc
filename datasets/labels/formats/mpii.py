"""MPII Human Pose as it is published: `mpii_human_pose_v1_u12_1.mat`, whose test images have no joints."""

import os
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.labels.annotations import Annotations, Reader, some
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.formats.lsp import ARMS, LEGS
from stepcell.datasets.labels.layouts import Search, locate_images
from stepcell.datasets.labels.matlab import read_variable
from stepcell.runtime.errors import InputError

_SPINE = ("pelvis", "thorax", "upper_neck", "head_top")
_JOINTS = (*LEGS, *_SPINE, *ARMS)
_LIMBS = (
    *pairwise((*LEGS[:3], "pelvis", *LEGS[3:])),
    *pairwise(_SPINE),
    *pairwise((*ARMS[:3], "thorax", *ARMS[3:])),
)


def find(search: Search) -> dict[str, Reader]:
    files = [file for file in search.files(".mat", depth=2) if "mpii" in file.name.lower()]
    return {"train" if len(files) == 1 else file.stem: partial(_read, file) for file in files}


def _read(file: Path) -> Annotations:
    entries = _structs(_field(read_variable(file, "RELEASE"), "annolist"))
    names = [str(_field(_field(entry, "image"), "name")) for entry in entries]
    people = [
        [
            joints
            for person in _structs(_field(entry, "annorect"))
            if (joints := _joints(person, f"{file}: {name}"))
        ]
        for name, entry in zip(names, entries, strict=True)
    ]
    labelled = {name: poses for name, poses in zip(names, people, strict=True) if poses}
    if not labelled:
        raise InputError(
            f"{file}: `RELEASE.annolist` has no person with `annopoints`. Use the file as it was published."
        )
    here, draft = file.absolute().parent, Draft(file)
    folders = [
        base / inner
        for base in (here, here.parent, here.parent.parent)
        for inner in ("images", "mpii_human_pose_v1/images", "")
    ]
    home = max(folders, key=lambda folder: sum(os.path.isfile(folder / name) for name in names[:50]))  # noqa: PTH113 - never raises
    set_aside(
        home / name for name in names if name not in labelled and name.isprintable() and len(name) < 200
    )
    absent = [name for name in labelled if not os.path.isfile(home / name)]  # noqa: PTH113
    if 0 < len(absent) <= len(labelled) // 1000:  # more would be a broken download
        draft.remarks.append(f"{len(absent)} of its images are missing, and left out ({some(absent)})")
        labelled = {name: poses for name, poses in labelled.items() if name not in absent}
    for name, poses in labelled.items():
        image = draft.image(name)
        for joints in poses:
            draft.add(image, "person", joints=joints)
    return draft.finish(locate_images(file, draft.names, [home], here), joints=_JOINTS, limbs=_LIMBS)


def _joints(person: Any, where: str) -> dict[str, list[float]]:
    joints = {}
    for point in _structs(_field(_field(person, "annopoints"), "point")):
        index, x, y = (number(_field(point, key), f"{where}: a point's {key}") for key in ("id", "x", "y"))
        if index not in range(len(_JOINTS)):
            raise InputError(f"{where}: has joint {index:g}, where MPII's run from 0 to 15.")
        hidden = str(_field(point, "is_visible")) in ("0", "0.0", "False")  # a number, a character or nothing
        joints[_JOINTS[int(index)]] = [x, y, 1 if hidden else 2]
    return joints


def _field(struct: Any, name: str) -> Any:
    """A struct's field, or None. SciPy gives a struct as a dict, or deep in an array as an object."""
    return struct.get(name) if isinstance(struct, dict) else getattr(struct, name, None)


def _structs(value: Any) -> list[Any]:
    """An array of structs as a list. SciPy gives a single struct without its array."""
    if isinstance(value, np.ndarray):
        return list(value.ravel())
    return value if isinstance(value, list) else [] if value is None else [value]
