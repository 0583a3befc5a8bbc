"""Run an exported pose model with onnxruntime, NumPy and OpenCV alone.

python cli.py pose export --weights simplepose-lite --format onnx --out exported
python examples/onnx_pose.py exported/model.onnx photo.jpg --box 40 10 200 300
"""

import argparse
import json
import math
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

STRIDE = 4


def find_joints(model: Path, photo: Path, box: list[float] | None = None) -> dict[str, list[float]]:
    """Each joint's x, y and confidence. `box` holds the object's corners, unless it fills the picture."""
    session = onnxruntime.InferenceSession(str(model))
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    steps, flags, size = about["preprocessing"], about["flags"], np.array(about["input_shape"][:1:-1])
    image = cv2.imread(str(photo))[..., :: 1 if flags["bgr"] else -1]
    low, high = np.reshape(box or (0, 0, *image.shape[1::-1]), (2, 2))
    zoom = 1 / ((high - low) / size).max() / (steps["padding"] if box else 1)
    shift, shrunk = (size - 1) / 2 - zoom * (low + high - 1) / 2, 1
    while zoom * shrunk < 0.5:  # Sampling alone would alias a large photograph.
        image, shrunk = cv2.pyrDown(image), 2 * shrunk
    crop = cv2.warpAffine(image, np.column_stack([np.eye(2) * zoom * shrunk, shift]), size.tolist())
    planes = ((crop / 255 - steps["mean"]) / steps["std"]).transpose(2, 0, 1)[None].astype(np.float32)

    [[maps]], is_classic = session.run(None, {"input": planes}), flags["convention"] == "classic"
    if about["mirror"]:  # The flip test. Classic maps land a pixel to the left.
        [[mirrored]] = session.run(None, {"input": planes[..., ::-1].copy()})
        back = mirrored[about["mirror"], :, ::-1]
        maps = (
            maps
            + (np.dstack([back[..., :1], back[..., :-1]]) if is_classic and flags["flip_shift"] else back)
        ) / 2
    peaks = np.array([quarter_step(heat) if is_classic else summit(heat, about) for heat in maps])
    points = (STRIDE * peaks + (0 if is_classic else (STRIDE - 1) / 2) - shift) / zoom
    return dict(zip(about["joints"], np.c_[points, maps.max((1, 2))].round(3).tolist(), strict=True))


def highest(heat: np.ndarray) -> np.ndarray:
    return np.array(np.unravel_index(heat.argmax(), heat.shape)[::-1])


def quarter_step(heat: np.ndarray) -> np.ndarray:
    """The highest pixel, moved a quarter towards its higher neighbours."""
    x, y = peak = highest(heat)
    if not (1 < x < heat.shape[1] - 1 and 1 < y < heat.shape[0] - 1):
        return peak
    return peak + np.sign([heat[y, x + 1] - heat[y, x - 1], heat[y + 1, x] - heat[y - 1, x]]) / 4


def summit(heat: np.ndarray, about: dict) -> np.ndarray:
    """The top of the Gaussian that fits the smoothed map around its peak."""
    radius = math.ceil(2.5 * about["sigma"])
    smooth = cv2.GaussianBlur(heat, (2 * radius + 1,) * 2, about["sigma"])
    peak, last = highest(smooth if about["chances"] else heat), np.array(heat.shape[::-1]) - 1
    heat = smooth if (np.minimum(peak, last - peak) > radius).all() else heat
    x, y = centre = peak.clip(1, last - 1)
    log = np.log(heat[y - 1 : y + 2, x - 1 : x + 2].astype(float).clip(1e-10))
    slope = np.array([log[1, 2] - log[1, 0], log[2, 1] - log[0, 1]]) / 2
    skew = (log[2, 2] - log[2, 0] - log[0, 2] + log[0, 0]) / 4
    bend = np.array([[np.diff(log[1], 2)[0], skew], [skew, np.diff(log[:, 1], 2)[0]]])
    if bend[0, 0] >= 0 or np.linalg.det(bend) < 1e-12:
        return peak
    return (centre - np.linalg.solve(bend, slope)).clip(peak - 1, peak + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print an object's joints as JSON.")
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--box", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"))
    arguments = parser.parse_args()
    print(json.dumps(find_joints(arguments.model, arguments.image, arguments.box)))
