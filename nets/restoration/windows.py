"""Swin's transformer blocks: attention within square windows, of which every second set is shifted.

Pixels are rows (N, H * W, C). They are gathered into the order of the windows, in place of rolling and
transposing the image, and stay in it, since all other layers treat each row alone.
"""

from functools import lru_cache

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal
from numpy.typing import NDArray

from stepcell.nets.attention import Attend, layer_norm
from stepcell.runtime.blocks import Gelu
from stepcell.runtime.gather import take

APART = -100.0  # added to the score of two pixels that a shift has brought together from opposite edges


def offsets(window: int) -> NDArray[np.int64]:
    """(area, area): for two pixels of a window, the row of their displacement in the table of biases."""
    down, across = np.divmod(np.arange(window**2), window)
    places = down * (2 * window - 1) + across
    return np.asarray(places[:, None] - places + 2 * window * (window - 1))


def _order(height: int, width: int, window: int, shift: int | None) -> NDArray[np.int64]:
    """The pixels window by window, with the first one's corner at (`shift`, `shift`). None is row by row."""
    pixels = np.arange(height * width).reshape(height, width)
    if shift is None:
        return pixels.ravel()
    rolled = np.roll(pixels, (-shift, -shift), (0, 1))
    return rolled.reshape(height // window, window, width // window, window).swapaxes(1, 2).ravel()


def regions(height: int, width: int, window: int) -> NDArray[np.float32]:
    """(windows, area): in shifted windows, a number for each side of the seams where the image wraps round."""
    down, across = np.divmod(_order(height, width, window, window // 2), width)
    return np.asarray(2 * (down < window // 2) + (across < window // 2), np.float32).reshape(-1, window**2)


@lru_cache(maxsize=16)
def _moves(height: int, width: int, window: int, old: int | None, new: int | None) -> NDArray[np.int32]:
    return np.argsort(_order(height, width, window, old))[_order(height, width, window, new)].astype(np.int32)


@ops.constexpr(reuse_result=False)
def _reordering(height: int, width: int, window: int, old: int | None, new: int | None) -> Tensor:
    return Tensor(_moves(height, width, window, old, new))


@ops.constexpr(reuse_result=False)
def _regions(height: int, width: int, window: int) -> Tensor:
    return Tensor(regions(height, width, window))


def _dense(cin: int, cout: int, gain: float = 1.0) -> nn.Dense:
    """At the published width of 180, the deviation is about the published 0.02. It keeps pace with others."""
    return nn.Dense(cin, cout, Normal(gain * 0.27 * cin**-0.5), "zeros")


class WindowAttention(nn.Cell):
    """Rows (N * H * W, C) in the order of the windows -> the same. `mask` is (windows, 1, area, area) or None."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.area = heads, window**2
        self.biases = Parameter(np.zeros(((2 * window - 1) ** 2, heads), np.float32))
        self.offsets = Tensor(offsets(window).ravel().astype(np.int32))
        self.qkv, self.proj = _dense(width, 3 * width), _dense(width, width)
        self.attend, self.thirds = Attend(width, heads), ops.Split(2, 3)

    def construct(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        heads, area, width = self.heads, self.area, rows.shape[1]
        queries, keys, values = self.thirds(self.qkv(rows).reshape(-1, area, 3 * width))
        biases = ops.gather(self.biases, self.offsets, 0).transpose(1, 0).reshape(1, heads, area, area)
        return self.proj(self.attend(queries, keys, values, mask, biases).reshape(-1, width))


class SwinBlock(nn.Cell):
    def __init__(self, width: int, heads: int, window: int, hidden: int) -> None:
        super().__init__()
        self.norm1, self.attn = layer_norm(width), WindowAttention(width, heads, window)
        self.norm2 = layer_norm(width)
        self.mlp = nn.SequentialCell(_dense(width, hidden), Gelu(), _dense(hidden, width))

    def construct(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        rows = rows + self.attn(self.norm1(rows), mask)
        return rows + self.mlp(self.norm2(rows))


class SwinStage(nn.Cell):
    """(N, C, H, W) -> the same, through `count` blocks. The window divides both sides."""

    def __init__(self, width: int, count: int, heads: int, window: int, hidden: int) -> None:
        super().__init__()
        self.window = window
        self.blocks = nn.CellList([SwinBlock(width, heads, window, hidden) for _ in range(count)])

    def construct(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        window = self.window
        sides = _regions(h, w, window).reshape(-1, 1, window**2, 1)
        mask = APART * ops.minimum(ops.abs(sides - sides.transpose(0, 1, 3, 2)), 1.0)
        rows, order = x.reshape(n, c, h * w).transpose(0, 2, 1), None
        for index in range(len(self.blocks)):
            shift = index % 2 * (window // 2)
            rows, order = take(rows, _reordering(h, w, window, order, shift)), shift
            rows = self.blocks[index](rows.reshape(-1, c), mask if shift else None).reshape(n, h * w, c)
        rows = take(rows, _reordering(h, w, window, order, None))
        return rows.transpose(0, 2, 1).reshape(n, c, h, w)
