"""DETR's transformer: attention that is told positions at every layer, and the positions themselves."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.nets.attention import Attention, dense, layer_norm
from stepcell.runtime.randomness import Dropout

HIDDEN = -1e4  # added to a padded cell's attention logit; float16 holds it


class EncoderLayer(nn.Cell):
    """Attention among the tokens (N, L, width), then a feed-forward block. Each is added, then normalised."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.attention_norm = Attention(width, heads), layer_norm(width)
        self.feed = nn.SequentialCell(dense(width, hidden), nn.ReLU(), dense(hidden, width))
        self.feed_norm, self.dropout = layer_norm(width), Dropout(dropout)

    def construct(self, x: Tensor, positions: Tensor, bias: Tensor) -> Tensor:
        return self.think(self.attend(x, positions, bias))

    def attend(self, x: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
        placed = x + positions
        return self.attention_norm(x + self.dropout(self.attention(placed, placed, x, bias)))

    def think(self, x: Tensor) -> Tensor:
        return self.feed_norm(x + self.dropout(self.feed(x)))


class DecoderLayer(EncoderLayer):
    """The same for the queries' states (N, Q, width), with attention to the image between the two."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(width, heads, hidden, dropout)
        self.cross, self.cross_norm = Attention(width, heads), layer_norm(width)

    def construct(  # type: ignore[override]
        self, x: Tensor, queries: Tensor, keys: Tensor, memory: Tensor, bias: Tensor
    ) -> Tensor:
        x = self.attend(x, queries, None)
        return self.think(self.cross_norm(x + self.dropout(self.cross(x + queries, keys, memory, bias))))


class SinePositions(nn.Cell):
    """Where the cells of a feature map lie in their image, which may fill only a part of the canvas.

    Takes each image's width and height (N, 2), and the height and width of the canvas and of the map. Gives
    sines and cosines of each cell's row, then of its column (N, cells, width), and a bias (N, 1, 1, cells)
    that hides the padding from attention.
    """

    def __init__(self, width: int, temperature: float = 10_000.0) -> None:
        super().__init__()
        channel = np.arange(width)
        within = channel % (width // 2)
        frequencies = 2 * math.pi / temperature ** (within // 2 * 4 / width)
        self.down = Tensor(frequencies * (channel < width // 2), ms.float32)
        self.across = Tensor(frequencies * (channel >= width // 2), ms.float32)
        self.phases = Tensor(within % 2 * math.pi / 2, ms.float32)
        self.split, self.sum = ops.Split(1, 2), ops.ReduceSum(keep_dims=True)
        self.to_float(ms.float32)

    def construct(
        self, sizes: Tensor, canvas: tuple[int, int], cells: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        batch = sizes.shape[0]
        widths, heights = self.split(sizes.astype(ms.float32))
        rows, real_rows = self.along(heights, canvas[0], cells[0])
        columns, real_columns = self.along(widths, canvas[1], cells[1])
        angles = rows.reshape(batch, -1, 1, 1) * self.down + columns.reshape(batch, 1, -1, 1) * self.across
        real = real_rows.reshape(batch, -1, 1) * real_columns.reshape(batch, 1, -1)
        positions = ops.sin(angles + self.phases).reshape(batch, cells[0] * cells[1], -1)
        return positions, (1.0 - real.reshape(batch, 1, 1, -1)) * HIDDEN

    def along(self, lengths: Tensor, pixels: int, cells: int) -> tuple[Tensor, Tensor]:
        """Each (N, cells): a cell's far edge as a share of the image, and 1 where it starts in the image."""
        index = ops.arange(cells).astype(ms.float32)
        real = (lengths > ops.floor((index * pixels + 0.5) / cells)).astype(ms.float32)
        return (index + 1) / self.sum(real, 1), real
