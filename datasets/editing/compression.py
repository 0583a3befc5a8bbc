"""How coarsely a picture was compressed as JPEG, by its file or by its pixels: it may have been saved again since."""

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from stepcell.datasets.imaging.images import Picture

_MOST_BLOCKS, _LEAST_VALUES = 4096, 6
_STEPS = np.arange(3, 100)
_LOWEST = ((0, 1), (1, 0), (1, 1), (0, 2), (2, 0))  # frequencies, whose steps are about 12 at quality 50
_ON_STEPS = 0.7  # the mean cosine of values that are multiples of a step, but for rounding and clipping


def jpeg_step(picture: Picture) -> int:
    """The step to which the lowest frequencies of its blocks of luma are rounded, in grey levels. 0 if to none."""
    height, width = picture.pixels.shape[:2]
    # Turned upright, a picture's blocks may start from any of its corners.
    corners = {(top, left) for top in (0, height % 8) for left in (0, width % 8)}
    table = picture.metadata.jpeg_table
    stated = int(np.median([table[8 * row + column] for row, column in _LOWEST])) if table else 0
    return max(stated, *(_step_of(_blocks(picture, top, left)) for top, left in corners))


def _blocks(picture: Picture, top: int, left: int) -> NDArray[np.float32]:
    """(N, 8, 8) of luma, from all over the picture, but not where clipping has moved it."""
    rows, columns = (side // 8 for side in picture.pixels.shape[:2])
    every = int((rows * columns / _MOST_BLOCKS) ** 0.5) + 1
    whole = picture.pixels[top : top + 8 * rows, left : left + 8 * columns]
    blocks = whole.reshape(rows, 8, columns, 8, whole.shape[2])[::every, :, ::every].swapaxes(1, 2)
    strip = Picture(blocks.reshape(-1, 8, whole.shape[2]), bit_depth=picture.bit_depth)
    clipped = ((blocks == 0) | (blocks == picture.white)).mean((2, 3, 4)).ravel() > 0.05
    return 255 * strip.to_float(1).reshape(-1, 8, 8)[~clipped]


def _step_of(blocks: NDArray[np.float32]) -> int:
    if len(blocks) < _LEAST_VALUES:
        return 0
    spectra, steps = fft.dctn(blocks, axes=(1, 2), norm="ortho"), []
    for row, column in _LOWEST:
        # A drawing repeats its blocks, and so its values, without any compression.
        multiples = np.unique(np.abs(spectra[:, row, column]).round(2))[None, :] / _STEPS[:, None]
        counted = multiples > 0.5
        count = counted.sum(1)
        fits = (np.cos(2 * np.pi * multiples) * counted).sum(1) > _ON_STEPS * np.maximum(count, _LEAST_VALUES)
        steps.append(_STEPS[fits].max(initial=0))
    return int(np.median(steps))
