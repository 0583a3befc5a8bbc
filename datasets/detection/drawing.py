"""Boxes and their captions, drawn on images."""

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

PANEL_SIDE = 400


def draw_boxes(
    image: NDArray[np.uint8],
    boxes: NDArray[Any],
    labels: NDArray[Any],
    classes: Sequence[str],
    scores: NDArray[Any] | None = None,
) -> NDArray[np.uint8]:
    """A copy of an image (H, W, 3) with its boxes, in a colour for each class.

    Boxes beyond the last label are crowd regions, in grey.
    """
    picture = Image.fromarray(image)
    # Captions follow the picture's size, but must not bury small objects.
    median_side = np.median((boxes[:, 2:] - boxes[:, :2]).max(1)) if len(boxes) else 0
    size = max(min(max(picture.size) // 45, int(median_side / 3)), 10)
    pen, font = ImageDraw.Draw(picture), _font(size)
    for index, box in reversed(list(enumerate(boxes.tolist()))):
        colour, caption = (170, 170, 170), "crowd"
        if index < len(labels):
            red, green, blue = (
                int(255 * part) for part in colorsys.hsv_to_rgb(labels[index] * 0.618 % 1, 0.7, 1)
            )
            colour, caption = (red, green, blue), " ".join(classes[labels[index]].split())
            caption += "" if scores is None else f" {scores[index]:.2f}"
        pen.rectangle(box, outline=colour, width=max(size // 9, 2))
        corner = (box[0], max(box[1] - font.size - 1, 0))
        pen.rectangle(pen.textbbox(corner, caption, font), colour)
        pen.text(corner, caption, "black", font)
    return np.array(picture)


def panel_picture(
    image: NDArray[np.uint8],
    boxes: NDArray[Any],
    labels: NDArray[Any],
    classes: Sequence[str],
    scores: NDArray[Any] | None = None,
) -> NDArray[np.uint8]:
    """`draw_boxes` at the size of a cell of `samples.png`, where the captions stay legible."""
    scale = PANEL_SIDE / max(image.shape[:2])
    size = (max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1))
    return draw_boxes(np.array(Image.fromarray(image).resize(size)), boxes * scale, labels, classes, scores)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # slow to import; its font knows more alphabets than Pillow's own

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
