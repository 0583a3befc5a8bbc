"""Find, align and embed faces with onnxruntime, NumPy and OpenCV alone. docs/models.md says where YuNet's file is.

python cli.py face export --weights mobilefacenet --format onnx --out exported
python examples/onnx_face.py exported/model.onnx yunet_n_640_640.onnx photo.jpg
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

CLOSE_UP, LARGEST_FACE = 160, 400


def embed_faces(model: Path, yunet: Path, photo: Path) -> np.ndarray:
    """(N, E), the surest face first. Two show one person if their dot product exceeds the model's `threshold`."""
    session = onnxruntime.InferenceSession(str(model))
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    image, finder = cv2.imread(str(photo)), cv2.FaceDetectorYN.create(str(yunet), "", (64, 64), 0.6, 0.3)
    (height, width), template, found = about["input_shape"][2:], np.array(about["landmarks"]), []
    closer = (template - (width / 2, 0)) * CLOSE_UP / 2 / height + (CLOSE_UP / 2, CLOSE_UP / 4)
    for points in find_faces(finder, image):
        for _ in range(2):  # YuNet underrates a tilt, so it looks again at an upright close-up.
            crop, matrix = aligned(image, points, closer, (CLOSE_UP, CLOSE_UP))
            again = search(finder, crop)[:, 4:14].reshape(-1, 5, 2)
            distances = np.linalg.norm(again - closer, axis=2).mean(1)
            if len(again) and distances.min() <= CLOSE_UP / 8:
                points = cv2.transform(again[[distances.argmin()]], cv2.invertAffineTransform(matrix))[0]
        rgb = aligned(image, points, template, (width, height))[0][..., ::-1].astype(np.float32)
        planes = ((rgb - 127.5) / about["input_std"]).transpose(2, 0, 1)[None]
        views = [planes, planes[..., ::-1].copy()][: 1 + about["flip_test"]]
        total = sum(session.run(None, {"input": view})[0][0] for view in views)
        found.append(total / np.linalg.norm(total))
    return np.array(found)


def search(finder: cv2.FaceDetectorYN, image: np.ndarray) -> np.ndarray:
    """(N, 15): a box's corner and size, five points and a score."""
    finder.setInputSize(image.shape[1::-1])
    rows = finder.detect(image)[1]
    return np.zeros((0, 15)) if rows is None else rows.astype(float)


def find_faces(finder: cv2.FaceDetectorYN, image: np.ndarray) -> np.ndarray:
    """(N, 5, 2) landmarks. Faces that are too large for YuNet are found in smaller copies."""
    sides, found = np.array(image.shape[1::-1]), []
    for shrink in 3 ** np.arange(6):
        size = (sides / shrink).round().astype(int)
        rows = search(finder, cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA))
        is_last, lengths = size.min() <= LARGEST_FACE, rows[:, 2:4].max(1)
        kept = (lengths >= 90 * (shrink > 1)) & (is_last | (lengths <= LARGEST_FACE))
        found.append(rows[kept] * [*np.tile(sides / size, 7), 1])
        if is_last:
            break
    rows = np.concatenate(found)
    best = cv2.dnn.NMSBoxes(rows[:, :4].tolist(), rows[:, 14].tolist(), 0, 0.3)
    return rows[np.array(best, int), 4:14].reshape(-1, 5, 2)


def aligned(image: np.ndarray, points: np.ndarray, target: np.ndarray, size: tuple[int, int]) -> tuple:
    """The crop in which a turn, a zoom and a shift bring `points` nearest to `target`, and that map."""
    old, new = points @ (1, 1j), target @ (1, 1j)
    turn, shift = np.linalg.lstsq(np.c_[old, np.ones(5)], new, rcond=None)[0]
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    finer = int(np.clip(round(1 / abs(turn)), 1, 16))  # A large face is sampled finely, and then averaged.
    crop = cv2.warpAffine(image, matrix * finer + [0, 0, (finer - 1) / 2], (size[0] * finer, size[1] * finer))
    return cv2.resize(crop, size, interpolation=cv2.INTER_AREA), matrix


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the embedding of each face as JSON.")
    for name in ("model", "yunet", "image"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    print(json.dumps(embed_faces(arguments.model, arguments.yunet, arguments.image).tolist()))
