"""The YAML file that describes a YOLO set: Ultralytics' `data.yaml`, or MindYOLO's settings."""

import os
import re
from pathlib import Path
from typing import Any

from stepcell.datasets.labels.formats.box_lists import MAX_CLASS_NUMBER
from stepcell.datasets.labels.formats.yolo_paths import locate_entry, unescaped
from stepcell.datasets.labels.layouts import class_names, head, read_names
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.yamlfile import read_yaml


def has_key(file: Path, key: str) -> bool:
    return re.search(rf"""^["']?(?:{key})["']?\s*:""", head(file, 1 << 22), re.M | re.I) is not None


def describes_data(file: Path) -> bool:
    """Tell a data.yaml from other YAML, such as a run's settings or a network's."""
    counted = has_key(file, "nc") or file.stem.lower() in ("data", "dataset")
    return has_key(file, "names") or (counted and has_key(file, "train(ing)?|val(id(ation)?)?"))


def is_mindyolo(file: Path) -> bool:
    return has_key(file, "data") and re.search(r"\b(train|val)_set\W?\s*:", head(file, 1 << 22)) is not None


def read_settings(file: Path) -> dict[str, Any]:
    try:
        settings = read_yaml(file, as_text=True)  # a class may be called `no` or `007`
    except InputError as error:
        if not re.search(r'"[^"\n]*\\', head(file)):
            raise
        raise InputError(
            f"{error} A backslash in double quotes starts an escape: write / in paths."
        ) from None
    settings = {str(key).strip().lower(): value for key, value in settings.items()}
    if isinstance(data := settings.get("data"), dict) and not describes_data(file):
        return _of_mindyolo(file, data)
    return settings


def _of_mindyolo(file: Path, data: dict[str, Any]) -> dict[str, Any]:
    """What MindYOLO keeps under `data:`, by Ultralytics' keys."""
    settings: dict[str, Any] = {key: data[key] for key in ("nc", "names") if key in data}
    settings |= {split: data.get(f"{split}_set") for split in ("train", "val", "test")}
    if settings["test"] == settings["val"]:  # as its examples have it, for want of a test set
        del settings["test"]
    # Its paths start where it is run, which is often above the folder of its settings.
    home, entry = file.absolute().parent, unescaped(str(settings["train"] or settings["val"]))
    if not os.path.exists(home / Path(entry).name):  # noqa: PTH110 - never raises
        starts = (up for up in (home, *home.parents[:3]) if os.path.exists(up / entry))  # noqa: PTH110
        settings["path"] = str(next(starts, ""))
    return settings


def classes_in(file: Path, settings: dict[str, Any]) -> tuple[str, ...]:
    names, count = settings.get("names"), str(settings.get("nc", ""))
    if names is None and isinstance(settings.get("classes"), list | dict):
        names = settings["classes"]
    if isinstance(names, str) and names.endswith((".names", ".txt")):
        names = list(read_names(locate_entry(file, names)))
    if names is None and not (names := list(class_names(file.parent) or ())):
        if count and not (count.isdecimal() and 0 < int(count[:9]) <= MAX_CLASS_NUMBER):
            raise InputError(f"{file}: `nc` is {count:.20}, where the number of classes should be.")
        return tuple(map(str, range(int(count or 0))))
    if isinstance(names, dict):
        names = [names.get(str(i)) for i in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{file}: `names` should list the classes, or number them from 0 without gaps.")
    if len(set(names)) < len(names):
        raise InputError(f"{file}: `names` has {max(names, key=names.count)!r} twice. Rename one.")
    if count not in ("", str(len(names))):
        raise InputError(f"{file}: `nc` is {count:.20}, but `names` has {len(names)}. Correct one.")
    return tuple(names)
