"""Run an exported detector with onnxruntime, NumPy and Pillow alone.

python cli.py detection export --weights runs/cells/best.safetensors --format onnx --out exported
python examples/onnx_detector.py exported/model.onnx photo.jpg
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def detect(model: Path, photo: Path) -> list[dict[str, object]]:
    """The objects in `photo`, best first, that score above the model's threshold."""
    session = onnxruntime.InferenceSession(str(model))
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    height, width = about["input_shape"][2:]
    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    scale = min(width / image.width, height / image.height)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    size, steps = (width, height) if about["stretch"] else size, about["preprocessing"]
    canvas = np.full((height, width, 3), steps.get("padding", 0.0))
    canvas[: size[1], : size[0]] = np.asarray(image.resize(size, Image.Resampling.BILINEAR)) / 255
    pixels = ((canvas - steps["mean"]) / steps["std"]).transpose(2, 0, 1).astype(np.float32)

    arrays = pixels[None], np.array([size], np.int32)  # DETR also takes the image's size on the canvas.
    outputs = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=False)})
    boxes, scores, *labels = (output[0] for output in outputs)

    scale = np.array([width, height]) * image.size / size
    boxes = (boxes * np.tile(scale, 2)).clip(0, image.size * 2)
    if "nms" in about:  # exported with --export_nms true
        found = [row for row in zip(boxes, labels[0], scores, strict=True) if row[1] >= 0]
    else:
        found = best_boxes(boxes, scores, **about["postprocessing"])
    return [
        {
            "category_name": about["classes"][label],
            "bbox": np.hstack([box[:2], box[2:] - box[:2]]).round(2).tolist(),
            "score": round(float(score), 5),
        }
        for box, label, score in found
    ]


def best_boxes(
    boxes: np.ndarray, scores: np.ndarray, min_score: float, nms_iou: float, max_detections: int
) -> list[tuple[np.ndarray, int, float]]:
    """Take the best box, strike out those of its class that it overlaps, and repeat."""
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    scores, found = np.where(areas > 0, scores, 0), []
    while len(found) < max_detections and scores.max() > min_score:
        row, label = np.unravel_index(scores.argmax(), scores.shape)
        box, rivals = boxes[row, label], boxes[:, label]
        found.append((box, int(label), scores[row, label]))
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        scores[shared > nms_iou * (areas[:, label] + areas[row, label] - shared), label] = 0
        scores[row, label] = 0
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the objects in an image as JSON.")
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    print(json.dumps(detect(arguments.model, arguments.image), indent=1))
