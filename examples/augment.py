"""Albumentations in two built-in tasks: `python cli.py examples/augment.py:Pose check`.

It needs `pip install albumentations`.
"""

import os

import numpy as np

import stepcell

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the internet for a newer version
import albumentations as A

MOVES = {"scale": (0.8, 1.2), "translate_percent": (-0.1, 0.1), "rotate": (-10, 10)}


def from_albumentations(*transforms):
    """The transforms as a function for any task. For pose, keep to plain borders: mirrored ones repeat joints."""
    pipeline = A.Compose(
        [*transforms, A.NoOp()],  # without it, colour changes alone get a warning about the boxes
        bbox_params=A.BboxParams("pascal_voc", label_fields=["kept"], min_visibility=0.25),
        keypoint_params=A.KeypointParams("xy", remove_invisible=False),
    )

    def augment(sample, rng):
        boxes = np.zeros((0, 4)) if sample.boxes is None else sample.boxes
        joints = np.zeros((len(boxes), 0, 3)) if sample.joints is None else sample.joints
        pipeline.set_random_seed(int(rng.integers(2**31)))
        out = pipeline(
            image=sample.picture,
            bboxes=boxes,
            kept=np.arange(len(boxes)),
            keypoints=joints[..., :2].reshape(-1, 2),
            **({} if sample.mask is None else {"mask": sample.mask}),
        )
        sample = sample.replace(picture=out["image"], mask=out.get("mask"))
        if sample.boxes is None:
            return sample
        kept = np.array(out["kept"], int)
        joints[..., :2] = np.reshape(out["keypoints"], (*joints.shape[:2], 2))
        return sample.replace(boxes=out["bboxes"], labels=sample.labels[kept], joints=joints[kept])

    return augment


class Detection(stepcell.DetectionTrainer):
    def build_augmentation(self):
        return from_albumentations(A.Affine(**MOVES), A.ColorJitter(), A.MotionBlur(p=0.2))


class Pose(stepcell.PoseTrainer):
    def build_augmentation(self):
        return from_albumentations(A.HorizontalFlip(), A.Affine(**MOVES), A.CoarseDropout())
