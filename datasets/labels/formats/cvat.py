"""CVAT's own XML, "for images" and "for video": one file for a job, a task or a whole project."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import attrs

from stepcell.datasets.accounting import used
from stepcell.datasets.labels.annotations import Annotations, Reader, turned
from stepcell.datasets.labels.draft import Draft, number, numbered_joints
from stepcell.datasets.labels.ignoring import HIDDEN_FLAGS, flagged
from stepcell.datasets.labels.layouts import Search, images_of_list
from stepcell.datasets.labels.markup import Element, read_xml, root_tag
from stepcell.datasets.labels.shapes import Shape, add_boxes, add_poses, ellipse_extent, extent
from stepcell.runtime.errors import InputError

MAX_XML_BYTES = 512 << 20
_WITHOUT_AREA = ("points", "skeleton", "polyline", "tag", "cuboid")


@attrs.frozen
class _Frame:
    name: str
    size: Sequence[str | None]
    subset: str
    shapes: list[tuple[Element, Element]]  # each with the element that holds its label: itself, or its track


def find(search: Search) -> dict[str, Reader]:
    files = search.splits(search.files(".xml", depth=2), lambda file: root_tag(file) == "annotations")
    splits: dict[str, Reader] = {}
    for name, file in files.items():
        tree, subsets = read_xml(file, MAX_XML_BYTES), defaultdict(list)
        for frame in _frames(file, tree):
            subsets[frame.subset].append(frame)
        if not subsets:
            raise InputError(f"{file}: has no <image> and no <track>. Export it again, as CVAT for images.")
        for subset, frames in subsets.items():
            own = name if len(subsets) == 1 else subset if len(files) == 1 else f"{name}/{subset}"
            splits[own] = partial(_read, file, tree, frames, search.keypoints)
    return splits


def _frames(file: Path, tree: Element) -> Iterator[_Frame]:
    for image in tree.iterfind("image"):
        size, shapes = (image.get("width"), image.get("height")), [(shape, shape) for shape in image]
        yield _Frame(image.get("name", ""), size, image.get("subset") or "default", shapes)
    if len({track.get("task_id") for track in tree.iterfind("track")}) > 1:
        raise InputError(f"{file}: has the tracks of several videos. Export it as CVAT for images.")
    tracked = defaultdict(list)
    for track in tree.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            tracked[int(number(shape.get("frame"), f"{file}, line {shape.sourceline}: frame"))].append(
                (shape, track)
            )
    size = (tree.findtext("meta//original_size/width"), tree.findtext("meta//original_size/height"))
    for frame in sorted(tracked):
        yield _Frame(f"frame_{frame:06d}", size, "default", tracked[frame])


def _read(file: Path, tree: Element, frames: Sequence[_Frame], keypoints: bool) -> Annotations:
    used([file])
    draft = Draft(file)
    for frame in frames:
        image = draft.image(
            frame.name, *(number(side or 0, f"{file}: the size of {frame.name}") for side in frame.size)
        )
        if keypoints:
            add_poses(draft, image, _shapes(file, frame), f"{file}, {frame.name}")
        else:
            add_boxes(draft, image, _shapes(file, frame))
    files = images_of_list(file, draft.names, frames[0].subset.replace("default", ""))
    labels = [label for label in tree.iterfind("meta//labels/label") if label.findtext("name")]
    if not keypoints:
        areas = [
            label
            for label in labels
            if label.findtext("type") not in _WITHOUT_AREA and label.find("parent") is None
        ]
        return draft.finish(files, [label.findtext("name") for label in areas])
    everywhere = list(_frames(file, tree))  # one subset may lack a joint that another has
    seen = {name: None for frame in everywhere for shape in _shapes(file, frame) for name in shape.joints}
    parents = {
        shape.get("label") or track.get("label")
        for frame in everywhere
        for shape, track in frame.shapes
        if shape.tag == "skeleton"
    }
    joints = [label.findtext("name") for label in labels if label.findtext("parent", "") in parents]
    limbs = [
        limb
        for label in labels
        if label.findtext("name") in parents
        for limb in _limbs(label.findtext("svg", ""))
    ]
    ordered = [label.findtext("name") for label in labels if label.findtext("name") in seen]
    return draft.finish(files, joints=[*joints, *ordered, *seen], limbs=limbs)


def _shapes(file: Path, frame: _Frame) -> list[Shape]:
    shown = (pair for pair in frame.shapes if pair[0].tag != "tag" and pair[0].get("outside") != "1")
    return [_shape(file, *pair) for pair in shown]


def _shape(file: Path, element: Element, holder: Element) -> Shape:
    where = f"{file}, line {element.sourceline}"
    if not (label := holder.get("label", "").strip()):
        raise InputError(f"{where}: <{element.tag}> has no label. Give it its class.")
    group = None if holder.get("group_id", "0") in ("0", "") else holder.get("group_id")
    shape = Shape(label, group=group, crowd=flagged(_attributes(element)))
    if element.tag == "skeleton":
        parts = [part for part in element.iterfind("points") if part.get("outside") != "1"]
        joints = {part.get("label", ""): (*_points(part, where)[0], _visibility(part)) for part in parts}
        return attrs.evolve(shape, joints=joints, whole=True)
    if element.tag == "points":  # several in one shape are an object's joints, in the order of the clicks
        points = [(*point, _visibility(element)) for point in _points(element, where)]
        names = numbered_joints(len(points)) if len(points) > 1 else (label,)
        return attrs.evolve(shape, joints=dict(zip(names, points, strict=True)), whole=len(points) > 1)
    return attrs.evolve(shape, box=_box(element, where))


def _box(element: Element, where: str) -> list[float] | None:
    def numbers(*keys: str) -> list[float]:
        return [number(element.get(key), f"{where}: {key}") for key in keys]

    angle = number(element.get("rotation", 0), f"{where}: rotation")
    if element.tag == "box":
        box = numbers("xtl", "ytl", "xbr", "ybr")
        return turned(box, angle) if angle else box
    if element.tag == "ellipse":
        return ellipse_extent(numbers("cx", "cy"), numbers("rx", "ry"), angle)
    if element.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return [x, y, x + width, y + height]
    return extent(_points(element, where)) if element.tag == "polygon" else None


def _points(element: Element, where: str) -> list[list[float]]:
    pairs = [pair.split(",") for pair in element.get("points", "").strip("; ").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"{where}: points is {element.get('points')!r:.60}, where x,y;x,y should be.")
    return [[number(value, f"{where}: a point") for value in pair] for pair in pairs]


def _visibility(element: Element) -> int:
    return 1 if element.get("occluded") == "1" or flagged(_attributes(element), HIDDEN_FLAGS) else 2


def _attributes(element: Element) -> dict[str, str]:
    """The shape's attributes, which the project has defined for its label."""
    return {attribute.get("name"): attribute.text for attribute in element.iterfind("attribute")}


def _limbs(svg: str) -> list[tuple[str, str]]:
    """The pairs of joints in the drawing of a skeleton's label, where lines join numbered circles."""
    tags = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', tag)) for tag in svg.split("<")]
    names = {tag.get("node-id"): tag["label-name"] for tag in tags if "label-name" in tag}
    return [
        (names.get(tag["node-from"], ""), names.get(tag.get("node-to"), ""))
        for tag in tags
        if "node-from" in tag
    ]
