"""How labelling tools say that something does not count: by a flag on a label, or by a class of its own."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.labels.annotations import Annotations

IGNORED = "__ignore__"  # LabelMe's class for regions in which nothing counts
IGNORE_FLAGS = frozenset((IGNORED, "ignore", "ignored"))
CROWD_FLAGS = IGNORE_FLAGS | {"difficult", "iscrowd", "is_crowd", "crowd"}
HIDDEN_FLAGS = CROWD_FLAGS | {"occluded", "hidden", "invisible"}  # on a joint

_IGNORED_CLASS = re.compile(r"_*ignored?([ _-]?regions?)?_*", re.I)


def is_true(value: Any) -> bool:
    """Whether a flag is set, be it a number, a Boolean or text."""
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def flagged(flags: Any, names: Collection[str] = CROWD_FLAGS) -> bool:
    """Whether `flags` is a mapping in which one of the `names` is set, in any letter case."""
    return isinstance(flags, Mapping) and any(
        str(name).strip().lower() in names and is_true(value) for name, value in flags.items()
    )


def is_ignored_class(name: str) -> bool:
    return _IGNORED_CLASS.fullmatch(name) is not None


def without_ignored_classes(found: Annotations) -> Annotations:
    """The annotations without a class such as `__ignore__`, whose labels become crowd regions.

    A crowd region excuses only detections of its own class, so each is repeated for every class that has objects.
    """
    real = [label for label, name in enumerate(found.classes) if not is_ignored_class(name)]
    if len(real) == len(found.classes):
        return found
    is_region = ~np.isin(found.labels, real)
    scored = np.unique(found.labels[~is_region & ~found.crowd]).tolist() or real[:1]
    rows = np.repeat(np.arange(len(is_region)), np.where(is_region, len(scored), 1))
    labels = found.labels[rows]
    labels[is_region[rows]] = np.tile(scored, is_region.sum())
    names = [found.classes[label] for label in np.unique(found.labels[is_region])]
    remarks = [
        f"the class {name!r} was read as regions that do not count. To train on it, rename it"
        for name in names
        if name != IGNORED
    ]
    return attrs.evolve(
        found.take(rows),
        labels=np.searchsorted(real, labels),
        crowd=(found.crowd | is_region)[rows],
        classes=tuple(found.classes[label] for label in real),
        class_ids=tuple(found.class_ids[label] for label in real),
        remarks=(*found.remarks, *remarks),
    )
