"""Run an exported denoiser or upscaler for colour pictures with onnxruntime, NumPy and Pillow alone.

python cli.py editing export --weights imdn-x4 --format onnx --dynamic true --out exported
python examples/onnx_restorer.py exported/model.onnx photo.jpg restored.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def restore(model: Path, photo: Path) -> Image.Image:
    session = onnxruntime.InferenceSession(str(model))
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"), np.float32) / 255
    (height, width), multiple, scale = pixels.shape[:2], about.get("size_multiple", 1), about.get("scale", 1)
    padded = np.pad(pixels, [(0, -height % multiple), (0, -width % multiple), (0, 0)], "reflect")
    [[planes]] = session.run(None, {"input": padded.transpose(2, 0, 1)[None]})
    restored = planes.transpose(1, 2, 0)[: scale * height, : scale * width]
    return Image.fromarray((255 * restored.clip(0, 1)).round().astype(np.uint8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Denoise or enlarge a picture.")
    parser.add_argument("model", type=Path, help="exported with --dynamic true")
    parser.add_argument("image", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    restore(arguments.model, arguments.image).save(arguments.out)
