"""Multi-head attention, as DETR and the vision transformers use it."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.runtime.blocks import Fusable, Kernel, Shape, first_shape


def dense(inputs: int, outputs: int) -> nn.Dense:
    return nn.Dense(inputs, outputs, "xavier_uniform", "zeros")


def layer_norm(width: int, epsilon: float = 1e-5) -> nn.LayerNorm:
    return nn.LayerNorm((width,), epsilon=epsilon)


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
