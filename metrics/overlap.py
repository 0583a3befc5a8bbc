"""How much boxes overlap. Boxes are x1, y1, x2, y2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask


def iou(rows: NDArray[Any], columns: NDArray[Any], of_row: bool = False) -> NDArray[np.float64]:
    """(A, 4), (B, 4) -> (A, B) intersection over union, or over the row's area."""
    first, second = (np.hstack([x[:, :2], x[:, 2:] - x[:, :2]]).astype(float) for x in (rows, columns))
    return np.reshape(mask.iou(first, second, [of_row] * len(second)), (len(first), len(second)))
