"""What a pose model gives a Python program."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.pose.drawing import draw_skeleton
from stepcell.datasets.pose.geometry import Floats
from stepcell.datasets.pose.skeleton import Skeleton
from stepcell.trainers.prediction.results import Found


@attrs.frozen(eq=False)
class Poses(Found):
    """The people, or other objects, in one picture, best first."""

    keypoints: Floats
    """(N, K, 3): x and y in the picture, and confidence."""
    boxes: Floats
    """(N, 4): x1, y1, x2, y2 of the boxes that the poses were looked for in."""
    scores: Floats
    labels: NDArray[np.int64]
    names: list[str]
    """The class of each object."""
    skeleton: Skeleton = attrs.field(repr=False)
    image: NDArray[np.uint8] = attrs.field(repr=False)
    joint_threshold: float
    """`plot` leaves out the joints of no more confidence than this."""
    box_scores: Floats = attrs.field(repr=False)
    """(N,): the detector's score of each box."""
    draw_score: float = attrs.field(default=0.0, repr=False)
    """`plot` leaves out the poses whose box scores no more than this."""

    def __len__(self) -> int:
        return len(self.keypoints)

    @property
    def joints(self) -> tuple[str, ...]:
        """The names of the K joints."""
        return self.skeleton.joints

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "name": self.names[row],
                "label": int(self.labels[row]),
                "score": round(float(self.scores[row]), 6),
                "box": self.boxes[row].round(3).tolist(),
                "box_score": round(float(self.box_scores[row]), 6),
                "keypoints": pose.round(3).tolist(),
            }
            for row, pose in enumerate(self.keypoints)
        ]

    def plot(self) -> NDArray[np.uint8]:
        image = self.image.copy()
        for pose in self.keypoints[self.box_scores > self.draw_score]:
            draw_skeleton(image, pose[:, :2], pose[:, 2] > self.joint_threshold, self.skeleton)
        return image
