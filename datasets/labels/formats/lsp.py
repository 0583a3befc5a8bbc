"""Leeds Sports Pose and its extended training set: `joints.mat`, for the images in order of their numbers."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.imaging.images import list_images
from stepcell.datasets.labels.annotations import Annotations, Reader, measured
from stepcell.datasets.labels.draft import Draft
from stepcell.datasets.labels.layouts import Search
from stepcell.datasets.labels.matlab import read_variable
from stepcell.datasets.split_names import WHOLE
from stepcell.runtime.errors import InputError

LEGS = ("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle")
ARMS = ("right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow", "left_wrist")
_JOINTS = (*LEGS, *ARMS, "neck", "head_top")
_LIMBS = (
    *pairwise(LEGS), *pairwise((*ARMS[:3], "neck", *ARMS[3:])),
    ("neck", "head_top"), ("right_hip", "right_shoulder"), ("left_hip", "left_shoulder"),
)  # fmt: skip
_PUBLISHED = 2000  # images, of which the first half trains


def find(search: Search) -> dict[str, Reader]:
    files = [file for file in search.files(".mat", depth=1) if file.name.lower() == "joints.mat"]
    if len(files) > 1:
        raise InputError(f"{search.source}: holds {' and '.join(map(str, files))}. Give --data one of them.")
    if not files:
        return {}
    here = files[0].absolute().parent
    set_aside([here / "visualized"])
    images = list_images(here / "images" if (here / "images").is_dir() else here, recursive=False)
    images = [image for image in images if image.name.lower().startswith("im")]
    halves = {"train": slice(_PUBLISHED // 2), "test": slice(_PUBLISHED // 2, None)}
    parts = halves if len(images) == _PUBLISHED else {WHOLE: slice(None)}
    return {name: partial(_read, files[0], images, part) for name, part in parts.items()}


def _read(file: Path, images: list[Path], part: slice) -> Annotations:
    poses = _poses(file)
    if len(poses) != len(images):
        raise InputError(
            f"{file}: has {len(poses):,} poses, but {len(images):,} images are named like images/im0001.jpg. "
            "They are matched by their order, so unpack all of them and no others."
        )
    draft, files = Draft(file), [str(image) for image in images[part]]
    for name, size, pose in zip(files, measured(files), poses[part], strict=True):
        inside = (pose[:, :2] >= 0).all(1) & (pose[:, :2] <= size).all(1) & (pose[:, 2] > 0)
        draft.add(
            draft.image(name, *size), "person", joints={_JOINTS[i]: pose[i] for i in np.flatnonzero(inside)}
        )
    return draft.finish(files, joints=_JOINTS, limbs=_LIMBS)


def _poses(file: Path) -> NDArray[np.float64]:
    """The poses (N, 14, 3): x, y, visibility. The two sets differ in their axes, and in what the flag means."""
    given = np.atleast_3d(read_variable(file, "joints"))
    if given.dtype.kind not in "fiu" or given.ndim > 3 or given.shape[:2] not in ((3, 14), (14, 3)):
        raise InputError(f"{file}: `joints` should be 3x14xN or 14x3xN numbers, as LSP publishes them.")
    original = len(given) == 3
    poses = given.astype(np.float64).transpose((2, 1, 0) if original else (2, 0, 1))
    marked = poses[..., 2] > 0  # LSP: occluded. The extended set: labelled.
    poses[..., 2] = np.where(marked, 1, 2) if original else 2 * marked
    return poses
