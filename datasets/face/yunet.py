"""Finding faces and their landmarks with YuNet (Wu, Peng and Yu, 2023), which OpenCV runs."""

from pathlib import Path

import attrs
import cv2
import numpy as np

from stepcell.datasets.face.alignment import Pixels, Points, similarity, template, warped
from stepcell.runtime.errors import InputError

LEAST_SCORE = 0.6
MOST_PIXELS = 4_000_000  # A larger picture is shrunk for the search.
_OVERLAP = 0.3
# YuNet sees faces of about 10 to 400 pixels. Each further level of the pyramid takes over the largest of them.
_SHRINK, _HANDOVER = 3, (270, 400)
_LEAST_SIDE = 64  # On a feature map of one row, OpenCV's convolutions give nonsense with a score of 1.
_CLOSE_UP, _LOOKS = 160, 2


@attrs.frozen(eq=False)
class DetectedFaces:
    """The faces in one picture, the surest first."""

    boxes: Points
    """(N, 4): x1, y1, x2, y2."""
    landmarks: Points
    """(N, 5, 2): the eyes, the nose and the corners of the mouth, each pair from the left of an upright face."""
    scores: Points

    def __len__(self) -> int:
        return len(self.scores)

    def main(self, shape: tuple[int, ...]) -> Points:
        """The landmarks of the picture's subject: the largest face, where one at the edge counts half as wide."""
        middle = np.array(shape[1::-1]) / 2
        off_centre = np.abs((self.boxes[:, :2] + self.boxes[:, 2:]) / 2 / middle - 1).max(axis=1)
        sides = np.sqrt((self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1))
        return self.landmarks[np.argmax(sides * (1 - off_centre / 2))]


class YuNet:
    """The face detector: (H, W, 3) RGB -> `DetectedFaces`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self._network = cv2.FaceDetectorYN.create(
                str(file), "", (_LEAST_SIDE,) * 2, LEAST_SCORE, _OVERLAP
            )
            self._search(np.zeros((1, 1, 3), np.uint8))
        except (cv2.error, SystemError):
            raise InputError(
                f"{file}: is no YuNet model that OpenCV {cv2.__version__} can run. Give its .onnx file, or yunet."
            ) from None

    def __call__(self, image: Pixels) -> DetectedFaces:
        rows = self._pyramid(image)
        rows = rows[np.array(cv2.dnn.NMSBoxes(rows[:, :4].tolist(), rows[:, 14].tolist(), 0, _OVERLAP), int)]
        corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        landmarks = [self._refined(image, row[4:14].reshape(5, 2)) for row in rows]
        return DetectedFaces(
            corners.clip(0, image.shape[1::-1] * 2), np.reshape(landmarks, (-1, 5, 2)), rows[:, 14]
        )

    def _pyramid(self, image: Pixels) -> Points:
        """The detections (N, 15) of all levels of an image pyramid, in the image's pixels."""
        sides = np.array(image.shape[1::-1])
        scale, least, found = min(1.0, np.sqrt(MOST_PIXELS / sides.prod())), 0.0, []
        while True:
            size = np.maximum(np.round(sides * scale), 1).astype(int)
            rows = self._search(cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA))
            last, lengths = size.min() <= _HANDOVER[1], rows[:, 2:4].max(axis=1)
            rows = rows[(lengths >= least) & (last | (lengths <= _HANDOVER[1]))]
            found.append(rows * [*np.tile(sides / size, 7), 1])
            if last:
                return np.concatenate(found)
            scale, least = scale / _SHRINK, _HANDOVER[0] / _SHRINK

    def _refined(self, image: Pixels, landmarks: Points) -> Points:
        """The landmarks found again in an upright close-up. YuNet underrates a tilt, and is coarse on small faces."""
        target = template((_CLOSE_UP // 2,) * 2) + _CLOSE_UP / 4
        for _ in range(_LOOKS):
            matrix = similarity(landmarks, target)
            found = self._search(warped(image, matrix, (_CLOSE_UP,) * 2))[:, 4:14].reshape(-1, 5, 2)
            distances = np.linalg.norm(found - target, axis=2).mean(axis=1)
            if not len(found) or distances.min() > _CLOSE_UP / 8:  # nothing, or only a neighbour
                break
            landmarks = cv2.transform(found[[distances.argmin()]], cv2.invertAffineTransform(matrix))[0]
        return landmarks

    def _search(self, image: Pixels) -> Points:
        """YuNet's detections (N, 15): a box's corner and size, five points and a score."""
        below, right = (max(_LEAST_SIDE - side, 0) for side in image.shape[:2])
        image = np.pad(image[..., ::-1], ((0, below), (0, right), (0, 0)))
        self._network.setInputSize(image.shape[1::-1])
        rows = self._network.detect(image)[1]
        return np.zeros((0, 15)) if rows is None else rows.astype(float)
