"""Finding and reading the pose task's files: annotations by split, and boxes to predict for."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.labels.annotations import Annotations, Reader, collect
from stepcell.datasets.labels.formats.coco import read_coco, read_results
from stepcell.datasets.labels.reading import LabelSplits
from stepcell.datasets.pose.demo import figures
from stepcell.datasets.pose.samples import clipped, with_joints
from stepcell.datasets.splits import Indices
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Split


class PoseSplits(LabelSplits):
    """The splits of a keypoint set. Whole images are held out, so that no object trains beside a validating one."""

    demo_origin = "synthetic figures"
    keypoints = True

    def read(self, part: Reader | Path, split: Split) -> Annotations:
        """The annotations of one split. A path stands for a COCO file."""
        return super().read(
            partial(read_coco, part, keypoints=True) if isinstance(part, Path) else part, split
        )

    def demo(self, split: Split) -> Annotations:
        return figures(4000, seed=0) if split == "train" else figures(200, seed=1)

    def scorable(self, items: Annotations) -> Indices:
        return np.unique(with_joints(items).owners)


def in_joint_order(annotations: Annotations, joints: Sequence[str]) -> Annotations:
    """`annotations` with its joints in a model's order. They are matched by name, where the file has names."""
    joints = tuple(joints)
    if annotations.joints == joints:
        return annotations
    if sorted(annotations.joints) == sorted(joints):
        order = [annotations.joints.index(name) for name in joints]
        return attrs.evolve(
            annotations, keypoints=annotations.keypoints[:, order], joints=joints, mirror=None
        )
    if len(annotations.joints) == len(joints) and "joint_1" in (annotations.joints[0], joints[0]):
        return attrs.evolve(annotations, joints=joints)
    raise InputError(
        f"{annotations.source}: its {len(annotations.joints)} joints are not the model's {len(joints)}: they differ in "
        f"{', '.join(sorted(set(annotations.joints) ^ set(joints))[:6])}. Use data with the skeleton of training."
    )


def read_boxes(path: Path, images: Annotations, threshold: float) -> Annotations:
    """The boxes of the classes of `images` in a detector's results, or in a COCO annotation file."""
    if not path.is_file():
        raise InputError(f"--boxes {path}: no such file. Check the path.")
    with path.open("rb") as stream:
        is_annotations = stream.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    annotations = _annotated_boxes(path, images) if is_annotations else read_results(path, images)
    return clipped(annotations.keep(~annotations.crowd & (annotations.scores >= threshold)))


def _annotated_boxes(path: Path, images: Annotations) -> Annotations:
    annotations = read_coco(path, find_images=False)
    if len(annotations.classes) == len(images.classes) == 1:
        annotations = attrs.evolve(annotations, classes=images.classes)
    annotations = annotations.relabel(images.classes)
    places = {Path(file).name: i for i, file in enumerate(images.files.tolist())}
    names = [file.replace("\\", "/").rpartition("/")[2] for file in annotations.files.tolist()]
    if len(places) < len(images) or len(set(names)) < len(names):
        raise InputError(
            f"--boxes {path}: images are matched by name, and some share one. Use a results file."
        )
    matches = np.array([places.get(name, -1) for name in names])
    annotations = annotations.keep(matches[annotations.owners] >= 0)
    if not len(annotations.owners):
        raise InputError(f"--boxes {path}: it has no box of {', '.join(images.classes)} in these images.")
    ids = images.image_ids.astype(object)
    ids[matches[matches >= 0]] = annotations.image_ids[matches >= 0]
    return collect(
        path,
        files=images.files,
        image_ids=ids,
        sizes=images.sizes,
        owners=matches[annotations.owners],
        boxes=annotations.boxes,
        labels=annotations.labels,
        crowd=annotations.crowd,
        classes=annotations.classes,
        class_ids=annotations.class_ids,
    )
