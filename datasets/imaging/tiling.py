"""Running a network over an array that is too large for one call, without seams."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


@attrs.frozen
class Cut:
    """How one axis, of space or time, is cut. Lengths count input elements."""

    axis: int  # the same in input and output; negative counts from the end
    size: int  # of every tile, so that a network compiles once
    margin: int = 0  # dropped at inner edges; from the receptive radius up, tiling changes nothing
    scale: int = 1  # output length over input length
    blend: int = 0  # neighbours fade into each other over this length: for networks that see everything
    multiple: int = 1  # tiles start at multiples of it, where a network's strides start in the whole

    def __attrs_post_init__(self) -> None:
        if self.stride < 1:
            raise ValueError(f"a tile of {self.size} is all margin ({self.margin}) and blend ({self.blend})")

    @property
    def stride(self) -> int:
        stride = self.size - 2 * self.margin - self.blend
        return stride - stride % self.multiple if stride >= self.multiple else stride


def run_tiled(run: Callable[[Array], Array], array: Array, cuts: Sequence[Cut]) -> Array:
    """`run(array)`, computed tile by tile. An axis no longer than its tile is left whole."""
    if not cuts:
        return run(np.ascontiguousarray(array))
    cut, rest = cuts[0], cuts[1:]
    length = array.shape[cut.axis]
    if length <= cut.size:
        return run_tiled(run, array, rest)
    last = length - cut.size + (-(length - cut.size) % cut.multiple if cut.stride >= cut.multiple else 0)
    starts = [*range(0, last, cut.stride), last]
    total = np.empty(0, np.float32)  # with the cut axis last, as are the tiles below
    for start, weights in zip(starts, _weights(cut, starts, length), strict=True):
        tile = np.moveaxis(np.moveaxis(array, cut.axis, 0)[start : start + cut.size], 0, cut.axis)
        result = np.moveaxis(run_tiled(run, tile, rest), cut.axis, -1)
        if start == 0:
            total = np.zeros((*result.shape[:-1], length * cut.scale), np.float32)
        total[..., start * cut.scale : (start + cut.size) * cut.scale] += result * weights
    return np.moveaxis(total, -1, cut.axis)


def _weights(cut: Cut, starts: list[int], length: int) -> list[Array]:
    """Each tile's share of the output elements that it covers. The shares of an element sum to 1."""
    centres = (np.arange(cut.size * cut.scale) + 0.5) / cut.scale
    rising = np.clip((centres - cut.margin) / max(cut.blend, 1e-6), 0, 1)
    flat = np.ones_like(rising)
    weights = [(rising if at > 0 else flat) * (rising[::-1] if at < starts[-1] else flat) for at in starts]
    spans = [slice(at * cut.scale, (at + cut.size) * cut.scale) for at in starts]
    weights[-1] = weights[-1][: (length - starts[-1]) * cut.scale]
    coverage = np.zeros(length * cut.scale)
    for span, weight in zip(spans, weights, strict=True):
        coverage[span] += weight
    return [(weight / coverage[span]).astype(np.float32) for span, weight in zip(spans, weights, strict=True)]
