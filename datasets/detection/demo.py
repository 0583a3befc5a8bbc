"""The detection demo's data: seeded drawings of shapes among scribbles."""

import io
from pathlib import Path

import attrs
import numpy as np
from PIL import Image, ImageDraw

from stepcell.datasets.labels.annotations import Annotations, collect

CLASSES = ("ellipse", "rectangle", "triangle")
SIDE = 96
Corners = tuple[int, int, int, int]


def drawn_shapes(count: int, seed: int) -> Annotations:
    """`count` images with up to four shapes each, in colours that say nothing of the class."""
    scenes = [_scene(np.random.default_rng([seed, index])) for index in range(count)]
    images = {f"shapes-{seed}-{index}.bmp": image for index, (image, _) in enumerate(scenes)}
    objects = [(index, *item) for index, (_, items) in enumerate(scenes) for item in items]
    owners, labels, boxes = zip(*objects, strict=True)
    found = collect(
        Path("synthetic shapes"),
        files=list(images),
        sizes=[(SIDE, SIDE)] * count,
        owners=owners,
        boxes=boxes,
        labels=labels,
        classes=CLASSES,
    )
    return attrs.evolve(found, packed=images.__getitem__)


def _scene(rng: np.random.Generator) -> tuple[bytes, list[tuple[int, Corners]]]:
    background = rng.integers(0, 110, (3, 3, 3), np.uint8)
    image = Image.fromarray(background).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(image)
    for _ in range(3):
        pen.line(rng.integers(0, SIDE, 4).tolist(), tuple(rng.integers(0, 256, 3).tolist()))
    items: list[tuple[int, Corners]] = []
    for _ in range(5):
        width, height = (rng.uniform(18, 44) * rng.uniform(0.8, 1.25, 2)).astype(int).tolist()
        x, y = rng.integers(0, [SIDE - width, SIDE - height]).tolist()
        box = (x, y, x + width, y + height)
        if len(items) < 4 and all(_apart(box, other) for _, other in items):
            items.append((int(rng.integers(len(CLASSES))), box))
            _draw(pen, CLASSES[items[-1][0]], box, rng)
    encoded = io.BytesIO()
    image.save(encoded, "BMP")
    return encoded.getvalue(), items


def _apart(a: Corners, b: Corners) -> bool:
    return min(a[2], b[2]) <= max(a[0], b[0]) or min(a[3], b[3]) <= max(a[1], b[1])


def _draw(pen: ImageDraw.ImageDraw, shape: str, box: Corners, rng: np.random.Generator) -> None:
    colour = tuple(rng.permutation([rng.integers(190, 256), *rng.integers(60, 256, 2)]).tolist())
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1  # Pillow includes the last pixel
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (int(rng.integers(left, right)), top)], colour)
    else:
        (pen.ellipse if shape == "ellipse" else pen.rectangle)((left, top, right, bottom), colour)
