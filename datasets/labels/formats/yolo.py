"""YOLO text labels, with a `data.yaml` or with a bare list of class names."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stepcell.datasets.imaging.images import list_images
from stepcell.datasets.labels.annotations import Annotations, collect, measured
from stepcell.datasets.labels.layouts import class_names, locate_images
from stepcell.datasets.splits import split_of
from stepcell.datasets.text import read_lines, read_text
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.yamlfile import read_yaml


@attrs.frozen
class YoloSplit:
    """Where one split's images are, and what its label files mean."""

    source: Path
    entries: tuple[str, ...]  # folders, images and lists of images, as `source` gives them
    classes: tuple[str, ...]
    base: str = ""  # data.yaml's `path`
    has_keypoints: bool = False


def yolo_splits(source: Path) -> dict[str, YoloSplit]:
    """The splits of the `data.yaml` at or just below `source`. Empty if there is none."""
    files = (
        [source] if source.is_file() else sorted(source.glob("*.y*ml")) or sorted(source.glob("*/data.y*ml"))
    )
    found = [file for file in files if _names_classes(file)]
    if len(found) > 1:
        raise InputError(
            f"{source}: holds {' and '.join(file.name for file in found)}. Give --data one of them."
        )
    if not found:
        return {}
    file, settings = found[0], read_yaml(found[0], as_text=True)  # a class may be called `no` or `007`
    classes, base = _classes(file, settings), str(settings.get("path", ""))
    splits = {}
    for name in ("train", "val", "valid", "test"):
        given = settings.get(name) or []
        entries = tuple(str(entry) for entry in (given if isinstance(given, list) else [given]))
        if entries and entries[0].lower() not in ("null", "~"):
            splits[name] = YoloSplit(file, entries, classes, base, "kpt_shape" in settings)
    if not splits:
        raise InputError(f"{file}: names no split. Add `train:` with a folder of images.")
    return splits


def bare_yolo_splits(source: Path) -> dict[str, YoloSplit]:
    """The splits of a folder with `classes.txt` and no `data.yaml`, as labelImg and Label Studio leave it."""
    folders = (source, source / "labels", source / "images") if source.is_dir() else ()
    classes = next(filter(None, map(class_names, folders)), None)
    if classes is None:
        return {}
    images, groups = list_images(source), defaultdict(list)
    for image in images if any(map(_label_file, images)) else ():
        groups[split_of(image.parent, source)].append(str(image.absolute()))
    return {name: YoloSplit(source, tuple(group), classes) for name, group in groups.items()}


def read_yolo(split: YoloSplit) -> Annotations:
    """Read a split. An image without a label file has no objects; a polygon gives its extent."""
    files = list(dict.fromkeys(file for entry in split.entries for file in _images(split, entry)))
    label_files = [_label_file(Path(file)) for file in files]
    if not any(label_files):
        raise InputError(
            f"{split.source}: no image in {split.entries[0]} has a label file. The labels of images/x.jpg "
            "belong in labels/x.txt, or in images/x.txt."
        )
    sizes = measured(files)
    owners, rows = [], []
    for image, file in enumerate(label_files):
        for number, line in read_lines(file) if file else ():
            owners.append(image)
            rows.append(_object(split, f"{file}, line {number}", line))
    table = np.array(rows).reshape(-1, 5)
    stems = [Path(file).stem for file in files]
    return collect(
        split.source,
        files=files,
        image_ids=stems if len(set(stems)) == len(stems) else None,
        sizes=sizes,
        owners=owners,
        boxes=table[:, 1:] * np.tile(np.maximum(sizes[owners], 1), 2),
        labels=table[:, 0],
        classes=split.classes,
        class_ids=range(len(split.classes)),
    )


def _names_classes(file: Path) -> bool:
    """Tell a data.yaml from other YAML, such as a run's settings."""
    is_yaml = file.suffix.lower() in (".yaml", ".yml") and not file.name.startswith(".")
    return is_yaml and re.search(r"""^["']?names["']?\s*:""", read_text(file), re.M) is not None


def _classes(file: Path, settings: dict[str, Any]) -> tuple[str, ...]:
    names = settings.get("names")
    if isinstance(names, dict):
        names = [names.get(str(i)) for i in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{file}: `names` should list the classes, or number them from 0 without gaps.")
    if len(set(names)) < len(names):
        raise InputError(f"{file}: `names` has {max(names, key=names.count)!r} twice. Rename one.")
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise InputError(
            f"{file}: `nc` is {settings['nc']!s:.20}, but `names` has {len(names)}. Correct one."
        )
    return tuple(names)


def _images(split: YoloSplit, entry: str) -> list[str]:
    """Paths in a data.yaml are often another machine's, so ever shorter endings are tried beside it."""
    home = split.source.absolute().parent
    given = Path(split.base.replace("\\", "/"), entry.replace("\\", "/"))
    endings = [home.joinpath(*given.parts[start:]) for start in range(len(given.parts) + 1)]
    if given.parts[:1] == ("..",):  # Roboflow writes ../train/images for a folder beside the file
        endings[:2] = endings[1::-1]
    path = next((ending for ending in endings[: max(len(given.parts), 1)] if ending.exists()), None)
    if path is None:
        raise InputError(f"{split.source}: there is no {given}, nor its like in {home}. Correct the path.")
    if path.suffix.lower() == ".txt":
        return locate_images(path, [line for _, line in read_lines(path)], [path.parent, home], home)
    return [os.path.normpath(image) for image in list_images(path)]


def _label_file(image: Path) -> Path | None:
    parts = image.with_suffix(".txt").parts
    folders = [i for i, part in enumerate(parts[:-1]) if part.lower() in ("images", "jpegimages")]
    places = [Path(*parts[:i], name, *parts[i + 1 :]) for i in folders[-1:] for name in ("labels", "Labels")]
    return next((place for place in (*places, Path(*parts)) if place.is_file()), None)


def _object(split: YoloSplit, where: str, line: str) -> list[float]:
    """The class, and the corners as fractions of the image."""
    try:
        label, *values = map(float, line.split()[: 5 if split.has_keypoints else None])
    except ValueError:
        label, values = 0, []
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise InputError(
            f"{where}: {line!r:.80} should be: class, centre x, centre y, width, height, as 0 0.5 0.5 1 1."
        )
    if not label.is_integer() or not 0 <= label < len(split.classes):
        raise InputError(
            f"{where}: class {label:g} is not from 0 to {len(split.classes) - 1}, as in {split.source}."
        )
    if max(values) > 1.5:
        raise InputError(
            f"{where}: {max(values):g} looks like pixels. Divide by the image's width and height."
        )
    if len(values) > 4:
        return [label, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    return [label, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
