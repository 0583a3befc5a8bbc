"""What drawing tools save, such as LabelMe and CVAT: loose shapes, to be made into boxes or into poses."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import attrs

from stepcell.datasets.labels.draft import Draft, Joints
from stepcell.datasets.labels.ignoring import is_ignored_class
from stepcell.runtime.errors import InputError

UNNAMED = "object"  # the class of points without a box


@attrs.frozen
class Shape:
    """An area by its `box`, a whole skeleton or a lone point by its `joints`, or neither, such as a line."""

    label: str
    box: Sequence[float] | None = None
    joints: Joints = attrs.Factory(dict)
    whole: bool = False
    group: Hashable = None  # shapes that the user joined into one object
    crowd: bool = False


def extent(points: Sequence[Sequence[float]]) -> list[float]:
    xs, ys = zip(*points, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def ellipse_extent(centre: Sequence[float], radii: Sequence[float], degrees: float) -> list[float]:
    (x, y), (a, b) = centre, radii
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return [x - across, y - down, x + across, y + down]


def add_boxes(draft: Draft, image: int, shapes: Sequence[Shape]) -> None:
    """Add an object for each area. Points that belong to one are its keypoints, and do not count as dropped."""
    boxes = _objects(shapes)
    for box in boxes:
        draft.add(image, box.label, box.box, crowd=box.crowd)
    for shape in shapes:
        if not shape.box and not (shape.joints and _owners(shape, boxes)):
            draft.drop(image, "points or a line, without a box")


def add_poses(draft: Draft, image: int, shapes: Sequence[Shape], where: str) -> None:
    """Add the poses. Points go to the box of their group, else to the one around them, else into one object."""
    boxes, groups = [], {shape.group for shape in shapes if shape.joints} - {None}
    for box in _objects(shapes):
        # An ignored region takes no points from the objects that lie in it.
        if is_ignored_class(box.label) and box.group not in groups:
            draft.add(image, box.label, box.box)
        else:
            boxes.append(box)
    objects: dict[tuple[int | None, Hashable], dict[str, Sequence[float]]] = defaultdict(dict)
    for place, shape in enumerate(shapes):
        if shape.whole and shape.joints:
            own = [box for box in boxes if shape.group is not None and box.group == shape.group]
            box = own[0] if own else shape
            draft.add(image, shape.label, box.box, shape.joints, shape.crowd or box.crowd)
        elif shape.joints:
            owners = _owners(shape, boxes) or ([0] if len(boxes) == 1 and shape.group is None else [])
            joints = objects[(owners[0], None) if owners else (None, shape.group)]
            if len(owners) > 1 or joints.keys() & shape.joints:
                raise InputError(
                    f"{where}: it is not clear whose point {shape.label!r} (shape {place + 1}) is. "
                    "Put the points and the box of each object in a group of their own."
                )
            joints.update(shape.joints)
        elif not shape.box and not shape.whole:
            draft.drop(image, "a line, or another shape that is no point")
    for (owner, _), joints in objects.items():
        box = Shape(UNNAMED) if owner is None else boxes[owner]
        draft.add(image, box.label, box.box, joints, box.crowd)


def _objects(shapes: Sequence[Shape]) -> list[Shape]:
    """The areas, where those of one group and one class have become a box around them all."""
    parts: dict[Hashable, list[Shape]] = defaultdict(list)
    for place, shape in enumerate(shapes):
        if shape.box:
            # One box around several ignored regions would also hide what lies between them.
            is_alone = shape.group is None or is_ignored_class(shape.label)
            parts[place if is_alone else (shape.label, shape.group)].append(shape)
    return [own[0] if len(own) == 1 else _joined(own) for own in parts.values()]


def _joined(parts: Sequence[Shape]) -> Shape:
    corners = [corner for part in parts if part.box for corner in (part.box[:2], part.box[2:])]
    return attrs.evolve(parts[0], box=extent(corners), crowd=any(part.crowd for part in parts))


def _owners(shape: Shape, boxes: Sequence[Shape]) -> list[int]:
    """The boxes that a shape's points may belong to."""
    if grouped := [i for i, box in enumerate(boxes) if shape.group is not None and box.group == shape.group]:
        return grouped[:1]
    left, top, right, bottom = extent([point[:2] for point in shape.joints.values()])
    return [
        i
        for i, (x1, y1, x2, y2) in enumerate(box.box or () for box in boxes)
        if None in (shape.group, boxes[i].group) and x1 <= left and y1 <= top and right <= x2 and bottom <= y2
    ]
