"""MATLAB's `imresize`, from which the super-resolution benchmarks were made.

Pillow and OpenCV differ from it at the border or do not antialias, which moves a score by tenths of a dB.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


def resize(image: NDArray[Any], factor: float) -> NDArray[Any]:
    """Resize (..., H, W) to (..., ceil(H * factor), ceil(W * factor)), of the same type.

    As in MATLAB, rows go first, and integers are rounded and clipped after each pass.
    """
    return _resize_axis(_resize_axis(image, factor, -2), factor, -1)


def resize_to(image: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """`resize`, to a height and a width."""
    height, width = image.shape[-2:]
    return _resize_axis(_resize_axis(image, size[0] / height, -2), size[1] / width, -1)


def _resize_axis(image: NDArray[Any], factor: float, axis: int) -> NDArray[Any]:
    lines = np.moveaxis(image, axis, 0)
    weights = _weights(len(lines), factor)
    if image.dtype == np.float32:
        weights = weights.astype(np.float32)
    out = weights @ lines.reshape(len(lines), -1)
    if np.issubdtype(image.dtype, np.integer):
        out = np.floor(out + 0.5).clip(0, np.iinfo(image.dtype).max)
    return np.moveaxis(out.astype(image.dtype, copy=False).reshape(-1, *lines.shape[1:]), 0, axis)


@lru_cache(maxsize=64)
def _weights(size: int, factor: float) -> sparse.csr_array:
    """The matrix (new size, size) of what each old pixel gives to each new one."""
    count = math.ceil(round(size * factor, 6))
    squeeze = min(factor, 1.0)  # shrinking widens the kernel, which is the antialiasing
    centres = (np.arange(count)[:, None] + 0.5) / factor - 0.5
    sources = np.floor(centres - 2 / squeeze).astype(int) + np.arange(math.ceil(4 / squeeze) + 2)
    x = squeeze * np.abs(centres - sources)
    taps = np.where(x <= 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * np.minimum(x - 2, 0) ** 2)
    taps /= taps.sum(1, keepdims=True)
    folded = sources % (2 * size)
    mirrored = np.minimum(folded, 2 * size - 1 - folded)
    rows = np.repeat(np.arange(count), sources.shape[1])
    return sparse.csr_array((taps.ravel(), (rows, mirrored.ravel())), shape=(count, size))
