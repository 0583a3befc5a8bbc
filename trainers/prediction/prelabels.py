"""Predictions as a labelled data set, for a person to correct in a labelling tool."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import attrs
import numpy as np

from stepcell.datasets.labels.annotations import Annotations, collect
from stepcell.datasets.labels.writing import WRITERS, write_labels, writer_of
from stepcell.datasets.pose.skeleton import Skeleton
from stepcell.runtime.errors import InputError
from stepcell.trainers.prediction.items import Done, Input

log = logging.getLogger(__name__)
VISIBLE = 2  # COCO's code


@attrs.frozen
class Labelling:
    """How records with a `label`, a `score`, a `box` and perhaps `keypoints` become labels."""

    classes: Sequence[str]
    class_ids: Sequence[int | str]
    min_score: float = 0.0
    """Only the objects that score more are labelled: by their `box_score`, if they have one."""
    skeleton: Skeleton | None = None
    joint_threshold: float = 0.0
    """Only the joints of more confidence are labelled."""
    placeholders: Collection[str] = ()
    """The classes that only fill rows of the network's head. A labelling tool is not offered them."""

    def write(
        self, results: Iterable[Done], source: Path, out: Path, form: str, keep_gps: bool = False
    ) -> Path:
        """The labels and copies of their images, in the folder `form` of `out`. Returns the main file."""
        found = self._table(results, source)
        main, *_ = write_labels({"train": found}, out / form, form, keep_gps)
        counts = f"{len(found.boxes):,} objects in {len(found):,} images"
        chosen = f", those that score above {self.min_score:.2f}" if self.min_score else ""
        log.info("Labelled %s%s.", counts, chosen)
        return main

    def _table(self, results: Iterable[Done], source: Path) -> Annotations:
        images, sizes, owners, records = [], [], [], []
        for index, done in enumerate(results):
            sure = [r for r in done.records if r.get("box_score", r["score"]) > self.min_score]
            images.append(done.input)
            sizes.append(done.size)
            owners += [index] * len(sure)
            records += sure
        joints = self.skeleton.joints if self.skeleton else ()
        poses = np.reshape(
            [record.get("keypoints", []) for record in records], (len(records), len(joints), 3)
        )
        poses = np.where(poses[..., 2:] > self.joint_threshold, poses * [1, 1, 0] + [0, 0, VISIBLE], 0.0)
        found = collect(
            source,
            files=[str(image.path) for image in images],
            image_ids=[image.id for image in images],
            sizes=sizes,
            owners=owners,
            boxes=[record["box"] for record in records],
            labels=[record["label"] for record in records],
            keypoints=poses,
            classes=self.classes,
            class_ids=self.class_ids,
        )
        if self.skeleton is None:
            return found.relabel([name for name in self.classes if name not in self.placeholders])
        return attrs.evolve(found, joints=joints, skeleton=self.skeleton.limbs, mirror=self.skeleton.mirror)


def wanted(labelling: Labelling | None, form: str, inputs: Sequence[Input]) -> Labelling | None:
    """`labelling`, if `form` is a format of labels. What cannot be written is refused before any work."""
    if form not in WRITERS:
        return None
    if labelling is None:
        raise InputError(f"--format {form}: only detection and pose predict labels. Leave it out.")
    writer_of(form, keypoints=labelling.skeleton is not None)
    videos = [given.path for given in inputs if given.kind != "image"]
    if len(videos) == len(inputs):
        raise InputError(
            f"--format {form}: labels images, and {videos[0]} is a video. Save its frames first."
        )
    if videos:
        log.warning("Only images get %s labels, not videos such as %s.", form, videos[0])
    return labelling
