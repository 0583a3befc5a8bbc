"""Copy a detection split as another camera would see it on a foggy day, to score a detector on an unseen domain.

    python benchmarks/fog.py BCCD test foggy
    python cli.py detection eval --weights runs/cells/model.safetensors --val_data foggy

Each image gets its own colour cast, then uneven fog. The boxes stay. No Fourier transform takes part, so the
shift is not the perturbation that two-view training uses.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stepcell.runtime.samples import Source
from stepcell.trainers.detection.data import DetectionSplits


def foggy(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Gains of 0.7 to 1.2 for each channel; then 35% to 75% of the light gets through a bright haze."""
    clouds = Image.fromarray(rng.uniform(0.35, 0.75, (3, 4)).astype(np.float32))
    clear = np.asarray(clouds.resize(image.shape[1::-1], Image.Resampling.BILINEAR))[..., None]
    seen = image * rng.uniform(0.7, 1.2, 3) * clear + rng.uniform(180, 230) * (1 - clear)
    return np.asarray(seen.round().clip(0, 255), np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("split")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    found, images = DetectionSplits(Source(data=options.data)).everything()[options.split], []
    options.out.mkdir(parents=True)
    for index in range(len(found)):
        Image.fromarray(foggy(found.pixels(index), np.random.default_rng(index))).save(
            options.out / f"{index}.png"
        )
        images.append({"id": index, "file_name": f"{index}.png"})
    boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
    columns = {"image_id": found.owners, "category_id": found.labels, "bbox": boxes, "iscrowd": found.crowd}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    document = {
        "images": images,
        "categories": [{"id": i, "name": name} for i, name in enumerate(found.classes)],
        "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
    }
    (options.out / f"{options.split}.json").write_text(json.dumps(document), encoding="utf-8")


if __name__ == "__main__":
    main()
