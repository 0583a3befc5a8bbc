"""Running a network over an array that is too large for one call, without seams."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


@attrs.frozen
class Tile:
    """The tiles along one axis, of space or time. Lengths count input elements."""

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

    def evened(self, length: int) -> "Tile":
        """As many tiles as cover `length`, each no larger than that takes."""
        overlap = 2 * self.margin + self.blend
        if length <= self.size or self.stride < self.multiple:
            return self
        count = -(-(length - overlap) // self.stride)
        return attrs.evolve(
            self, size=-(-(length - overlap) // (count * self.multiple)) * self.multiple + overlap
        )


def run_tiled(run: Callable[[Array], Array], array: Array, tiles: Sequence[Tile]) -> Array:
    """`run(array)`, computed tile by tile. An axis no longer than its tile is left whole."""
    if not tiles:
        return run(np.ascontiguousarray(array))
    tile, rest = tiles[0], tiles[1:]
    length = array.shape[tile.axis]
    if length <= tile.size:
        return run_tiled(run, array, rest)
    last = length - tile.size + (-(length - tile.size) % tile.multiple if tile.stride >= tile.multiple else 0)
    starts = [*range(0, last, tile.stride), last]
    total = np.empty(0, np.float32)  # with the cut axis last, as are the tiles below
    for start, weights in zip(starts, _weights(tile, starts, length), strict=True):
        part = np.moveaxis(np.moveaxis(array, tile.axis, 0)[start : start + tile.size], 0, tile.axis)
        result = np.moveaxis(run_tiled(run, part, rest), tile.axis, -1)
        if start == 0:  # It lies in memory as the tiles do.
            total = np.zeros_like(result, np.float32, shape=(*result.shape[:-1], length * tile.scale))
        total[..., start * tile.scale : (start + tile.size) * tile.scale] += result * weights
    return np.moveaxis(total, -1, tile.axis)


def _weights(tile: Tile, starts: list[int], length: int) -> list[Array]:
    """Each tile's share of the output elements that it covers. The shares of an element sum to 1."""
    centres = (np.arange(tile.size * tile.scale) + 0.5) / tile.scale
    rising = np.clip((centres - tile.margin) / max(tile.blend, 1e-6), 0, 1)
    flat = np.ones_like(rising)
    weights = [(rising if at > 0 else flat) * (rising[::-1] if at < starts[-1] else flat) for at in starts]
    spans = [slice(at * tile.scale, (at + tile.size) * tile.scale) for at in starts]
    weights[-1] = weights[-1][: (length - starts[-1]) * tile.scale]
    coverage = np.zeros(length * tile.scale)
    for span, weight in zip(spans, weights, strict=True):
        coverage[span] += weight
    return [(weight / coverage[span]).astype(np.float32) for span, weight in zip(spans, weights, strict=True)]


def middle(image: NDArray[Any], side: int) -> NDArray[Any]:
    """The middle of (C, H, W), for `samples.png`: shrinking a whole image would hide what differs."""
    top, left = (max(length - side, 0) // 2 for length in image.shape[1:])
    return image[:, top : top + side, left : left + side]
