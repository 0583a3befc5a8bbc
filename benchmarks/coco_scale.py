"""Time and memory from a fresh process to the first detection batch, with a COCO-sized annotation file.

    python -m benchmarks.coco_scale [--images 12000 120000]

As in COCO, there are 7.2 boxes to an image, each with an outline. All images are links to a few 640x480 files.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.first_batch import COLUMNS, cost

BOXES_PER_IMAGE = 860_000 / 120_000
LINKS_PER_FILE = 30_000  # file systems limit them


def write_split(root: Path, split: str, count: int) -> None:
    rng, names = np.random.default_rng(count), [f"{number:012d}.jpg" for number in range(count)]
    (root / split).mkdir()
    for number, name in enumerate(names):
        if number % LINKS_PER_FILE:
            (root / split / name).hardlink_to(root / split / names[number - number % LINKS_PER_FILE])
        else:
            Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 30).convert("RGB").save(root / split / name)
    images = [{"id": i, "file_name": name, "width": 640, "height": 480} for i, name in enumerate(names)]
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, 81)]
    outline = json.dumps([rng.uniform(0, 480, 56).round(2).tolist()])
    boxes = rng.uniform(10, 240, (round(count * BOXES_PER_IMAGE), 4)).round(2).tolist()
    with (root / f"annotations/instances_{split}.json").open("w") as file:
        file.write(
            f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": ['
        )
        file.writelines(
            f'{"," if i else ""}{{"id": {i}, "image_id": {owner}, "category_id": {1 + i % 80}, "bbox": {box}, '
            f'"area": {box[2] * box[3]:.2f}, "iscrowd": 0, "segmentation": {outline}}}'
            for i, (owner, box) in enumerate(zip(rng.integers(count, size=len(boxes)), boxes, strict=True))
        )
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, nargs="+", default=[12_000, 120_000])
    options = parser.parse_args()
    print(f"| Images | Boxes | File, MB | {COLUMNS} |\n|---|---|---|---|---|---|")
    for count in options.images:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "annotations").mkdir()
            write_split(Path(folder), "train2017", count)
            write_split(Path(folder), "val2017", count // 24)
            size = Path(folder, "annotations/instances_train2017.json").stat().st_size >> 20
            row = f"{count:,} | {round(count * BOXES_PER_IMAGE):,} | {size}"
            print(f"| {row} | {cost('detection', Path(folder))} |", flush=True)


if __name__ == "__main__":
    main()
