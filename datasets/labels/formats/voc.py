"""Pascal VOC XML: with `ImageSets`, in a folder for each split, or just beside or next to its images."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from stepcell.datasets.imaging.images import is_image_name, list_folders, list_images, natural_key
from stepcell.datasets.labels.annotations import Annotations, collect, measured
from stepcell.datasets.labels.layouts import locate_images, walk_files
from stepcell.datasets.splits import split_of
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

MAX_XML_BYTES = 64 << 20
_IMAGE_FOLDER = re.compile(r"(jpe?g|png)?_?(images?|imgs?|photos|pictures)", re.I)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def voc_splits(source: Path) -> dict[str, Path | list[Path]]:
    """By split name, a list in `ImageSets` or the XML files themselves. Empty if there are none."""
    if source.is_file():
        return {source.stem: source} if _voc_root(source) else {}
    lists = [
        file for depth in range(3) for file in sorted(source.glob("*/" * depth + "ImageSets/Main/*.txt"))
    ]
    lists = [
        file for file in lists or sorted(source.glob("ImageSets/*.txt")) if not file.name.startswith(".")
    ]
    if len(roots := sorted({str(_voc_root(file)) for file in lists})) > 1:
        raise InputError(f"{source}: holds several VOC sets ({', '.join(roots)}). Give --data one of them.")
    if lists:
        names = {file.stem for file in lists}  # VOC also has a list for each class, such as cat_train.txt
        return {
            file.stem: file
            for file in lists
            if "_" not in file.stem or file.stem.rpartition("_")[2] not in names
        }
    groups = defaultdict(list)
    for file in walk_files(source, ".xml"):
        groups[split_of(file.parent, source)].append(file)
    return dict(groups)


def read_voc(split: Path | list[Path], root: Path) -> Annotations:
    """Read one of `voc_splits(root)`. Corners are taken as they stand, and difficult objects as crowds."""
    source = split if isinstance(split, Path) else split[0].parent
    labels = _listed(split) if isinstance(split, Path) else split
    root = (_voc_root(split) if isinstance(split, Path) else None) or root.absolute()
    declared, sizes, owners, boxes, names, crowd = [], [], [], [], [], []
    for image, file in enumerate(labels):
        tree = _parse(file)
        declared.append((tree.findtext("filename") or "").strip() or file.stem)
        sizes.append([round(_number(file, tree, f"size/{side}", "it", "0")) for side in ("width", "height")])
        for number, item in enumerate(tree.iterfind("object"), 1):
            if not (name := (item.findtext("name") or "").strip()):
                raise InputError(f"{file}: object {number} has no <name>. Give it its class.")
            owners.append(image)
            names.append(name)
            boxes.append([_number(file, item, f"bndbox/{side}", f"object {number}") for side in _CORNERS])
            crowd.append((item.findtext("difficult") or "").strip().lower() in ("1", "true"))
    classes = {name: i for i, name in enumerate(sorted(set(names), key=natural_key))}
    files = _images(source, labels, declared, root, announce=not isinstance(split, Path))
    return collect(
        source,
        files=files,
        image_ids=[file.stem for file in labels] if len({f.stem for f in labels}) == len(labels) else None,
        sizes=measured(files, sizes),
        owners=owners,
        boxes=boxes,
        labels=[classes[name] for name in names],
        crowd=crowd,
        classes=tuple(classes),
    )


def _voc_root(split_list: Path) -> Path | None:
    return next((up.parent for up in split_list.absolute().parents[:2] if up.name == "ImageSets"), None)


def _listed(split_list: Path) -> list[Path]:
    root = _voc_root(split_list) or split_list.parent
    known = {file.stem: file for file in walk_files(root, ".xml")}
    files = []
    for number, line in read_lines(split_list):
        name = (
            line if line in known else re.sub(r"\s+-?[01]$", "", line).replace("\\", "/").rpartition("/")[2]
        )
        if name not in known and (is_image_name(name) or name.endswith(".xml")):
            name = name.rpartition(".")[0]
        if name not in known:
            raise InputError(
                f"{split_list}, line {number}: there is no {name}.xml under {root}. Add it there."
            )
        files.append(known[name])
    if not files:
        raise InputError(f"{split_list}: lists no images. Fill it, or choose another split.")
    return list(dict.fromkeys(files))


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, which could define entities")


def _parse(file: Path) -> ElementTree.Element:
    try:
        if file.stat().st_size > MAX_XML_BYTES:
            raise InputError(f"{file}: exceeds the limit of {MAX_XML_BYTES >> 20} MB for one image's labels.")
        tree = ElementTree.fromstring(
            file.read_bytes().lstrip(), ElementTree.XMLParser(target=_WithoutDoctype())
        )
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise InputError(f"{file}: cannot be read as XML ({error}). Fix or remove it.") from None
    if tree.tag.lower() != "annotation":
        raise InputError(f"{file}: starts with <{tree.tag}>, not <annotation>. Export as Pascal VOC or COCO.")
    return tree


def _number(file: Path, element: ElementTree.Element, path: str, owner: str, default: str = "") -> float:
    text = (element.findtext(path) or "").strip() or default
    try:
        if abs(value := float(text)) < 1e9:
            return value
    except ValueError:
        pass
    raise InputError(f"{file}: {owner} has {text!r} in <{path}>, where a number such as 12.5 should be.")


def _images(
    source: Path, labels: Sequence[Path], declared: Sequence[str], root: Path, announce: bool
) -> list[str]:
    """An XML file's image has its name. `<filename>` goes stale on renaming, so it comes second."""
    near = {folder: _images_near(folder.absolute()) for folder in {file.parent for file in labels}}
    names = []
    for file, name in zip(labels, declared, strict=True):
        choices = near[file.parent].get(file.stem, [])
        names.append(
            str(next((choice for choice in choices if choice.name == name), choices[0])) if choices else name
        )
    files = locate_images(source, names, [root], root.parent if "annot" in root.name.lower() else root)
    spare = {str(choices[0]) for found in near.values() for choices in found.values()} - set(files)
    if spare and announce:
        log.warning(
            "%s: %d images have no XML file and are left out, such as %s.", source, len(spare), min(spare)
        )
    return files


def _images_near(folder: Path) -> dict[str, list[Path]]:
    """By stem, the images in `folder`, or else in its counterpart: images/train for annotations/train."""
    choices = (
        sibling / folder.relative_to(up)
        for up in (folder, *folder.parents[:1])
        for sibling in list_folders(up.parent)
        if _IMAGE_FOLDER.fullmatch(sibling.name)
    )
    images = list_images(folder, recursive=False)
    while not images and (choice := next(choices, None)):
        images = list_images(choice, recursive=False) if choice.is_dir() else []
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    return by_stem
