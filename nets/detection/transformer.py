"""DETR's transformer: attention that is told positions at every layer, and the positions themselves."""

import math
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepcell.runtime.blocks import Fusable, Kernel, Shape, first_shape
from stepcell.runtime.randomness import Dropout

HIDDEN = -1e4  # added to a padded cell's attention logit; float16 holds it


def dense(inputs: int, outputs: int) -> nn.Dense:
    return nn.Dense(inputs, outputs, "xavier_uniform", "zeros")


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm((width,), epsilon=1e-5)


class Attention(Fusable):
    """Queries (N, Q, width), keys and values (N, K, width), a bias (N, 1, 1, K) or None -> (N, Q, width)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.depth, self.scale = heads, width // heads, (width // heads) ** -0.5
        self.query, self.key, self.value, self.out = (dense(width, width) for _ in range(4))
        self.compare, self.mix = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()
        self.softmax, self.reshape, self.transpose = ops.Softmax(3), ops.Reshape(), ops.Transpose()

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        logits = self.compare(self.by_head(self.query(queries) * self.scale), self.by_head(self.key(keys)))
        if bias is not None:
            logits = logits + bias
        mixed = self.mix(self.softmax(logits), self.by_head(self.value(values)))
        return self.out(self.reshape(self.transpose(mixed, (0, 2, 1, 3)), queries.shape))

    def by_head(self, x: Tensor) -> Tensor:
        """(N, L, width) -> (N, heads, L, depth)."""
        return self.transpose(self.reshape(x, (x.shape[0], -1, self.heads, self.depth)), (0, 2, 1, 3))

    def kernel(self) -> Kernel | None:
        layers, width = (self.query, self.key, self.value, self.out), self.heads * self.depth
        if not all(type(layer) is nn.Dense and layer.weight.shape == (width, width) for layer in layers):
            return None
        settings = self.heads, self.scale, width
        return Kernel("Attend", first_shape, self.fits, settings, None, tuple((layer,) for layer in layers))

    def fused(self, run: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        queries, keys, values, bias = inputs
        bias = ops.zeros((keys.shape[0], 1, 1, keys.shape[1]), ms.float32) if bias is None else bias
        return run(queries, keys, values, bias)

    @staticmethod
    def fits(settings: Any, queries: Shape, keys: Shape, values: Shape, bias: Shape | None = None) -> bool:
        alike = len(queries) == 3 and keys == values and keys[::2] == queries[::2] and keys[2] == settings[2]
        return alike and bias in (None, (keys[0], 1, 1, keys[1]))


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
