"""Pose samples: one crop for each object with labelled joints."""

import logging
from functools import cached_property

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment, LabelledPicture, augmented
from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.labels.inspection import audit_annotations
from stepcell.datasets.pose.drawing import panel_picture
from stepcell.datasets.pose.framing import Augmentation, Framing
from stepcell.datasets.pose.geometry import Crop, Floats
from stepcell.datasets.pose.mirroring import with_sides_kept
from stepcell.datasets.pose.skeleton import Skeleton
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Audit, Facts, Sample, Samples

log = logging.getLogger(__name__)


def clipped(objects: Annotations) -> Annotations:
    """The same objects, with boxes that end at their image's edges."""
    limits = np.where(objects.sizes > 0, objects.sizes, np.inf)[objects.owners]
    return attrs.evolve(objects, boxes=np.clip(objects.boxes, 0, np.tile(limits, 2)))


def with_joints(objects: Annotations) -> Annotations:
    """The objects that a pose model can learn from or be scored on."""
    objects = objects.keep(~objects.crowd, "a crowd")
    return clipped(objects.keep((objects.keypoints[..., 2] > 0).any(axis=1), "no labelled joint"))


@attrs.frozen(eq=False, slots=False)
class PoseSamples(Samples):
    """The base of pose's samples: the objects that have labelled joints, and the checks on their labels."""

    annotations: Annotations
    skeleton: Skeleton
    framing: Framing

    @cached_property
    def objects(self) -> Annotations:
        return with_joints(self.annotations)

    def __len__(self) -> int:
        return len(self.objects.owners)

    def source(self, index: int) -> str:
        return str(self.objects.files[self.objects.owners[index]])

    def describe(self) -> str:
        objects, joints = len(self.objects.owners), len(self.skeleton.joints)
        return f"{objects:,} objects of {joints} joints in {self.annotations.source.name}"

    def facts(self) -> Facts:
        keypoints, boxes = self.objects.keypoints, self.objects.boxes[:, None]
        shares = (keypoints[..., :2] - boxes[..., :2]) / (boxes[..., 2:] - boxes[..., :2])
        mean_pose = np.ma.array(shares, mask=np.repeat(keypoints[..., 2:] <= 0, 2, axis=2)).mean(axis=0)
        return {
            "joints": list(self.skeleton.joints),
            "limbs": [list(limb) for limb in self.skeleton.limbs],
            "classes": list(self.objects.classes),
            "class_ids": list(self.objects.class_ids),
            "mean_pose": mean_pose.filled(0.5).round(4).tolist(),
            **({"flip_idx": list(self.annotations.mirror)} if self.annotations.mirror else {}),
        }

    def checked(self) -> "PoseSamples":
        """Refuse labels that cannot be right, and warn of doubtful ones."""
        source, keypoints = self.annotations.source, self.objects.keypoints
        if not len(keypoints):
            raise InputError(f"{source}: no object with a box and a labelled joint is left. Label some.")
        if np.abs(keypoints[keypoints[..., 2] > 0, :2]).max() <= 1:
            raise InputError(
                f"{source}: every keypoint lies within 0 to 1, like a fraction of the image. "
                "COCO's keypoints are in pixels: convert them."
            )
        for warning in self._warnings():
            log.warning("%s", warning)
        return self

    def _warnings(self) -> list[str]:
        labelled, points = self.objects.keypoints[..., 2] > 0, self.objects.keypoints[..., :2]
        source, boxes = self.annotations.source, self.objects.boxes[:, None]
        notes = []
        if unseen := np.array(self.skeleton.joints)[~labelled.any(axis=0)].tolist():
            notes.append(f"{source}: no object has a label for {', '.join(unseen)}.")
        shape = np.array(self.framing.size[::-1])
        scale = ((boxes[..., 2:] - boxes[..., :2]) / shape).max(axis=2, keepdims=True) * self.framing.padding
        offsets = np.abs(points - (boxes[..., :2] + boxes[..., 2:] - 1) / 2)
        if (outside := (offsets > scale * shape / 2).any(axis=2) & labelled).any():
            notes.append(
                f"{source}: {outside.sum():,} of {labelled.sum():,} labelled joints lie outside the crop "
                f"around their box, such as in {self.source(int(outside.any(axis=1).argmax()))}. The model "
                "cannot find those: correct the boxes or raise --padding."
            )
        return notes

    def audit(self) -> Audit:
        audit = audit_annotations(self.objects)
        labels = (self.objects.keypoints[..., 2] > 0).sum(axis=0).tolist()
        counts = {f"joint {name}": count for name, count in zip(self.skeleton.joints, labels, strict=True)}
        counts |= {"crowd regions": int(self.annotations.crowd.sum()), "OKS": self.skeleton.sigma_source}
        return attrs.evolve(
            audit, counts={**audit.counts, **counts}, warnings=[*audit.warnings, *self._warnings()]
        )


@attrs.frozen(eq=False, slots=False)
class TrainingPoses(PoseSamples):
    """Augmented crops (3, H, W), their heat maps (K, H/4, W/4) and the joints' weights (K,)."""

    augment: Augmentation
    user_augment: Augment | None = None

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        (image, box, keypoints), framing = self._object(index, rng), self.framing
        crop = self.augment(framing.crop(box), keypoints, self.skeleton, framing.size, rng)
        return framing.input(image, crop), *framing.targets(keypoints, crop, self.skeleton)

    def _object(self, index: int, rng: np.random.Generator) -> tuple[NDArray[np.uint8], Floats, Floats]:
        """An object's image, box and keypoints: after `user_augment`, unless that leaves it without sure labels."""
        objects = self.objects
        image = self.annotations.pixels(int(objects.owners[index]))
        box, keypoints = objects.boxes[index], objects.keypoints[index]
        if self.user_augment is not None:
            given = LabelledPicture(image, box[None], objects.labels[index, None], keypoints[None])
            result = augmented(given, self.user_augment, rng)
            assert result.boxes is not None and result.joints is not None
            if len(result.boxes):
                joints = with_sides_kept(keypoints, result.joints[0], self.skeleton)
                if joints is not None:
                    return result.picture, result.boxes[0], joints
        return image, box, keypoints

    def draw(self, sample: Sample) -> FigureRow:
        """A crop with its skeleton, which is read back from the heat maps: what the network is really taught."""
        planes, maps, weights = sample
        height, width = self.framing.size
        joints = self.framing.keypoints(maps, Crop((width - 1) / 2, (height - 1) / 2, width))
        shown = (weights > 0) & (joints[:, 2] > 0.5)
        return [
            Panel("labels", panel_picture(self.framing.picture(planes), joints[:, :2], shown, self.skeleton)),
            Panel("heat maps", maps.max(axis=0)),
        ]


@attrs.frozen(eq=False, slots=False)
class ValidationPoses(PoseSamples):
    """Crops (3, H, W), boxes (4,) and true keypoints (K, 3); then any `detected` boxes, unlabelled."""

    detected: Annotations | None = None

    def __len__(self) -> int:
        return len(self.objects.owners) + (0 if self.detected is None else len(self.detected.owners))

    def source(self, index: int) -> str:
        objects, number = self._object_at(index)
        return str(objects.files[objects.owners[number]])

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        objects, number = self._object_at(index)
        image, box = self.annotations.pixels(int(objects.owners[number])), objects.boxes[number]
        keypoints = objects.keypoints[number] if number == index else np.zeros((len(self.skeleton.joints), 3))
        return self.framing.input(image, self.framing.crop(box)), box, keypoints

    def _object_at(self, index: int) -> tuple[Annotations, int]:
        beyond = index - len(self.objects.owners)
        return (self.objects, index) if beyond < 0 or self.detected is None else (self.detected, beyond)
