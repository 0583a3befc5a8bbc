"""Pascal VOC XML: with `ImageSets`, in a folder for each split, or just beside or next to its images."""

import math
import re
from collections import defaultdict
from functools import partial
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from stepcell.datasets.accounting import set_aside, used
from stepcell.datasets.imaging.images import is_image_name
from stepcell.datasets.labels.annotations import Annotations, Reader, turned
from stepcell.datasets.labels.draft import Draft, number
from stepcell.datasets.labels.ignoring import flagged
from stepcell.datasets.labels.layouts import Search, find_files, head
from stepcell.datasets.labels.markup import Element, read_xml, root_tag
from stepcell.datasets.split_names import split_in
from stepcell.datasets.text import read_lines
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import folded

MAX_XML_BYTES = 64 << 20
_FLAG = re.compile(r"\s+-?[01]$")  # in a class's list: whether the image shows that class
_OTHER_TASKS = (
    "SegmentationClass",
    "SegmentationObject",
    "ImageSets/Segmentation",
    "ImageSets/Layout",
    "ImageSets/Action",
    "labelmap.txt",
)


def find(search: Search) -> dict[str, Reader]:
    return {name: partial(read_voc, split, search.root) for name, split in _splits(search).items()}


def _splits(search: Search) -> dict[str, Path | list[Path]]:
    """By split name, its list or lists in `ImageSets`, or the XML files themselves."""
    source = search.source
    if source.is_file():
        return {source.stem: source} if _voc_root(source) else {}
    texts = search.files(".txt")
    lists = [file for file in texts if file.parts[-3:-1] == ("ImageSets", "Main")]
    lists = lists or [file for file in texts if file.parent == source / "ImageSets"]
    if len(roots := sorted({str(_voc_root(file)) for file in lists})) > 1:
        raise InputError(f"{source}: holds several VOC sets ({', '.join(roots)}). Give --data one of them.")
    if not lists:
        return {**search.groups(search.files(".xml"), lambda file: root_tag(file) == "annotation")}
    set_aside(Path(roots[0], name) for name in _OTHER_TASKS)
    names, per_class = {file.stem for file in lists}, defaultdict(list)
    for file in lists:  # such as cat_train.txt
        _, bar, split = file.stem.rpartition("_")
        if bar and (
            split in names or (split_in(split) and _FLAG.search(head(file).partition("\n")[0].strip()))
        ):
            per_class[split].append(file)
    set_aside(taken := {file for files in per_class.values() for file in files})
    return {**per_class, **{file.stem: file for file in lists if file not in taken}}


def read_voc(split: Path | list[Path], root: Path) -> Annotations:
    """Read a split from its lists or XML files. Corners are taken as they stand, and difficult objects as crowds."""
    labels = [split] if isinstance(split, Path) else split
    draft = Draft(split if isinstance(split, Path) else split[0].parent)
    if listed := labels[0].suffix.lower() != ".xml":
        root = _voc_root(labels[0]) or labels[0].parent
        labels = _listed(labels, root)
    read = []
    for file in labels:
        tree = read_xml(file, MAX_XML_BYTES)
        if tree.tag.lower() == "annotation":
            _add_image(draft, file, tree)
            read.append(file)
        elif listed or len(labels) == 1:  # else it is a stray, and named as one
            raise InputError(f"{file}: starts with <{tree.tag}>, not <annotation>. Export it as Pascal VOC.")
    used(read)
    return draft.finish_files(read, root)


def _add_image(draft: Draft, file: Path, tree: Element) -> None:
    size = [number(_text(tree, f"size/{side}") or 0, f"{file}: <{side}>") for side in ("width", "height")]
    image = draft.image(_text(tree, "filename") or file.stem, *size)
    for place, item in enumerate(tree.iterfind("object"), 1):
        if not (name := _text(item, "name")):
            raise InputError(f"{file}: object {place} has no <name>. Give it its class.")
        own = {child.tag: child.text for child in item}
        attributes = {
            _text(pair, "name"): _text(pair, "value") for pair in item.iterfind("attributes/attribute")
        }
        draft.add(image, name, _box(item, file, place), crowd=flagged(own) or flagged(attributes))


def _box(item: Element, file: Path, place: int) -> list[float]:
    def numbers(*paths: str) -> list[float]:
        return [number(_text(item, path), f"{file}: <{path}> of object {place}") for path in paths]

    if item.find("bndbox") is None and item.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, angle = numbers(*(f"robndbox/{tag}" for tag in ("cx", "cy", "w", "h", "angle")))
        return turned([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle))
    return numbers("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def _text(element: Element, path: str) -> str:
    return str(element.findtext(path) or "").strip()


def _voc_root(split_list: Path) -> Path | None:
    return next((up.parent for up in split_list.absolute().parents[:2] if up.name == "ImageSets"), None)


def _listed(lists: list[Path], root: Path) -> list[Path]:
    known = defaultdict(list)
    for file in find_files(root, ".xml"):
        known[folded(unquote(file.stem))].append(file)
    files = []
    for path in lists:
        for row, line in read_lines(path):
            files.append(_entry(f"{path}, line {row}", line, known, root))
    if not files:
        raise InputError(f"{lists[0]}: lists no images. Fill it, or choose another split.")
    used(lists)
    return list(dict.fromkeys(files))


def _entry(where: str, line: str, known: dict[str, list[Path]], root: Path) -> Path:
    """The XML file that a list's line means: by its name, and by its folders where several have that name."""
    bare = _FLAG.sub("", line).replace("\\", "/")
    short = (
        bare.rpartition(".")[0] if is_image_name(bare.rpartition("/")[2]) or bare.endswith(".xml") else bare
    )
    for name in (line, bare, short):
        *folders, stem = name.split("/")
        if choices := known.get(folded(unquote(stem))):
            break
    else:
        raise InputError(f"{where}: there is no {short}.xml under {root}. Add it there.")

    def rank(file: Path) -> tuple[int, ...]:
        own = file.relative_to(root).parts[:-1]
        alike = sum(takewhile(bool, map(str.__eq__, own[::-1], folders[::-1])))
        return alike, file.stem == stem, own[:1] == ("Annotations",), len(own) - alike == 1

    best = sorted(choices, key=rank, reverse=True) if len(choices) > 1 else choices
    if len(best) > 1 and rank(best[0]) == rank(best[1]):
        raise InputError(f"{where}: {line!r} could be {best[0]} or {best[1]}. Give its folder too.")
    return best[0]
