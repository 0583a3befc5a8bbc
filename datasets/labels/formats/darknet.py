"""YOLO text labels without a `data.yaml`: with Darknet's lists of images, or just in folders."""

from collections import defaultdict
from pathlib import Path

from stepcell.datasets.accounting import used
from stepcell.datasets.imaging.images import is_image_name, list_images
from stepcell.datasets.labels.annotations import Reader
from stepcell.datasets.labels.formats import visdrone
from stepcell.datasets.labels.formats.yolo import YoloSplit, readers
from stepcell.datasets.labels.formats.yolo_paths import LabelFiles, locate_entry
from stepcell.datasets.labels.formats.yolo_rows import numbers
from stepcell.datasets.labels.layouts import CLASS_FILES, Search, class_names, head, read_names
from stepcell.datasets.split_names import WHOLE, label_files, role, split_in, split_of
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError


def find(search: Search) -> dict[str, Reader]:
    texts = search.files(".txt")
    if search.source.is_dir() and not any(map(_has_rows, texts)):
        return {}
    settings = [file for file in search.files(".data", depth=1) if "=" in head(file)]
    if len(settings) > 1:
        raise InputError(
            f"{search.source}: holds {' and '.join(map(str, settings))}. Give --data one of them."
        )
    if settings:
        return readers(_from_settings(settings[0]), search)
    lists = [file for file in search.files(".txt", depth=1) if split_in(file.stem) or search.source.is_file()]
    splits = {
        name: YoloSplit(file, (str(file.absolute()),), _classes(search))
        for name, file in search.splits(label_files(lists, _lists_images), lambda _: True).items()
    }
    listed = {*map(role, splits), *([WHOLE] if splits else [])}
    if not {"train", "val"} <= listed:
        splits |= {name: split for name, split in _in_folders(search).items() if role(name) not in listed}
    return readers(splits, search)


def _in_folders(search: Search) -> dict[str, YoloSplit]:
    """The splits of a folder of images and label files, as labelImg and Label Studio leave it."""
    source, groups = search.source, defaultdict(list)
    images = [image.absolute() for image in list_images(source)] if source.is_dir() else []
    label_file, classes = LabelFiles(), _classes(search)
    files = [label_file(str(image)) for image in images]
    if not any(file and (classes or _has_rows(file)) for file in files):
        return {}
    # Among images and labels, one without a label file is a background. In a folder of its own it may be anything.
    labelled = {image.parent for image, file in zip(images, files, strict=True) if file}
    for image in images:
        name = split_of(image.parent, source.absolute())
        if (
            image.parent in labelled
            or name != WHOLE
            or "images" in image.relative_to(source.absolute()).parts
        ):
            groups[name].append(str(image))
    return {name: YoloSplit(source, tuple(group), classes) for name, group in groups.items()}


def _from_settings(file: Path) -> dict[str, YoloSplit]:
    """The splits in Darknet's `obj.data`, which has lines of `key = value`."""
    used([file])
    pairs = (line.partition("=") for _, line in read_lines(file) if line[0] not in "#;")
    settings = {key.strip().lower(): value.partition(" #")[0].strip(" \t'\"") for key, _, value in pairs}
    names = settings.get("names")
    classes = read_names(locate_entry(file, names)) if names else class_names(file.parent) or ()
    if classes and settings.get("classes", str(len(classes))) != str(len(classes)):
        raise InputError(
            f"{file}: `classes` is {settings['classes']:.20}, but {len(classes)} are named. Correct one."
        )
    lists = {key: path for key, path in settings.items() if path and role(key) in ("train", "val", "test")}
    if not lists:
        raise InputError(f"{file}: names no split. Add `train = train.txt`.")
    return {
        key: YoloSplit(file, (path,), classes, others=tuple(lists.values())) for key, path in lists.items()
    }


def _classes(search: Search) -> tuple[str, ...]:
    """The class names, from the list nearest the top. Tools leave a copy in each folder, and those must agree."""
    files = [
        file
        for file in search.files(".txt", ".names", ".labels")
        if file.name in CLASS_FILES or file.suffix == ".names"
    ]
    top = min((len(file.parts) for file in files), default=0)
    if not files or top == len(search.root.parts) + 1:
        nearest = class_names(search.root) or (
            read_names(min(files, key=lambda file: len(file.parts))) if files else ()
        )
        used(file for file in files if tuple(head(file).split("\n")) == nearest)
        return nearest
    lists = {read_names(file): file for file in files}
    longest = max(lists, key=len)
    if odd := [file for names, file in lists.items() if names != longest[: len(names)]]:
        raise InputError(
            f"{odd[0]} and {lists[longest]} number the classes differently. Make the labels agree."
        )
    return longest


def _has_rows(file: Path) -> bool:
    line = head(file, 4096).partition("\n")[0]
    return len(numbers(line.rstrip("e-. "))) >= 5 and not visdrone.is_row(line)


def _lists_images(file: Path) -> bool:
    lines = [line.strip(' \t"') for line in head(file).split("\n")[:3]]
    return all(
        is_image_name(line.replace("\\", "/").rpartition("/")[2]) for line in (lines[0], *filter(None, lines))
    )
