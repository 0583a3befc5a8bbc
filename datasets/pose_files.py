"""Finding and reading the pose task's files: annotations by split, and boxes to predict for."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.annotations import Annotations, collect
from stepcell.datasets.coco import coco_splits, read_coco, read_results
from stepcell.datasets.layouts import choose_splits, role
from stepcell.datasets.pose import clipped, with_joints
from stepcell.datasets.pose_demo import figures
from stepcell.datasets.splits import hold_out
from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Split

DEMO_SPLITS = {"train": (4000, 0), "val": (200, 1)}  # count and seed


@attrs.frozen
class PoseSource:
    """The flags that say where the annotations are. Without any, they are the demo figures."""

    data: Path | None
    val_data: Path | None = None
    train_split: str | None = None
    val_split: str | None = None
    seed: int = 0

    def read(self, split: Split) -> tuple[Annotations, str]:
        """The split's annotations, and where they are from in a few words."""
        if split == "val" and self.val_data:
            files = _files(self.val_data, "--val_data")
            train, val = choose_splits(self.val_data, files, None, self.val_split)
            return _read(files, val or train or "", split)
        if self.data is None:
            if self.val_data:
                raise InputError("--val_data: give --data too. The skeleton comes from the training data.")
            return figures(*DEMO_SPLITS[split]), "synthetic figures"
        files = _files(self.data, "--data")
        wanted = None if self.val_data else self.val_split
        train, val = choose_splits(self.data, files, self.train_split, wanted)
        if split == "val" and val:
            return _read(files, val, split)
        if train is None:
            raise InputError(f"--data {self.data}: has only {', '.join(files)}. Name one with --train_split.")
        return _read(files, train, split) if val or self.val_data else self._divided(files[train], split)

    def _divided(self, file: Path, split: Split) -> tuple[Annotations, str]:
        """Whole images are held out, so that no object is seen in training beside its neighbour."""
        found = read_coco(file, keypoints=True)
        images = np.unique(with_joints(found).owners)
        _, held = hold_out(len(images), self.seed, what="labelled images", announce=split == "val")
        if split == "val":
            return found.subset(images[held]), f"a hold-out of {file.name}"
        return found.subset(np.setdiff1d(np.arange(len(found)), images[held])), file.name


def _read(files: dict[str, Path], name: str, split: Split) -> tuple[Annotations, str]:
    remark = (
        " (a test split, which also picks the best model)" if split == "val" and role(name) == "test" else ""
    )
    return read_coco(files[name], keypoints=True), f"{files[name].parent.name}/{files[name].name}{remark}"


def _files(source: Path, flag: str) -> dict[str, Path]:
    if not (files := coco_splits(source, keypoints=True)):
        raise InputError(
            f"{flag} {source}: no COCO annotation file is there. Give a keypoint JSON file, or its folder."
        )
    return files


def in_order(found: Annotations, joints: Sequence[str]) -> Annotations:
    """`found` with its joints in a model's order. They are matched by name, where the file has names."""
    joints = tuple(joints)
    if found.joints == joints:
        return found
    if sorted(found.joints) == sorted(joints):
        order = [found.joints.index(name) for name in joints]
        return attrs.evolve(found, keypoints=found.keypoints[:, order], joints=joints)
    if len(found.joints) == len(joints) and "joint_1" in (found.joints[0], joints[0]):
        return attrs.evolve(found, joints=joints)
    raise InputError(
        f"{found.source}: its {len(found.joints)} joints are not the model's {len(joints)}: they differ in "
        f"{', '.join(sorted(set(found.joints) ^ set(joints))[:6])}. Use data with the skeleton of training."
    )


def read_boxes(path: Path, images: Annotations, threshold: float) -> Annotations:
    """The boxes of the classes of `images` in a detector's results, or in a COCO annotation file."""
    if not path.is_file():
        raise InputError(f"--boxes {path}: no such file. Check the path.")
    with path.open("rb") as stream:
        is_annotations = stream.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    found = _annotated_boxes(path, images) if is_annotations else read_results(path, images)
    return clipped(found.keep(~found.crowd & (found.scores >= threshold)))


def _annotated_boxes(path: Path, images: Annotations) -> Annotations:
    found = read_coco(path, find_images=False)
    if len(found.classes) == len(images.classes) == 1:
        found = attrs.evolve(found, classes=images.classes)
    found = found.relabel(images.classes)
    places = {Path(file).name: i for i, file in enumerate(images.files.tolist())}
    names = [file.replace("\\", "/").rpartition("/")[2] for file in found.files.tolist()]
    if len(places) < len(images) or len(set(names)) < len(names):
        raise InputError(
            f"--boxes {path}: images are matched by name, and some share one. Use a results file."
        )
    matches = np.array([places.get(name, -1) for name in names])
    found = found.keep(matches[found.owners] >= 0)
    if not len(found.owners):
        raise InputError(f"--boxes {path}: it has no box of {', '.join(images.classes)} in these images.")
    ids = images.image_ids.astype(object)
    ids[matches[matches >= 0]] = found.image_ids[matches >= 0]
    return collect(
        path,
        files=images.files,
        image_ids=ids,
        sizes=images.sizes,
        owners=matches[found.owners],
        boxes=found.boxes,
        labels=found.labels,
        crowd=found.crowd,
        classes=found.classes,
        class_ids=found.class_ids,
    )
