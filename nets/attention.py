"""Multi-head attention, as DETR, the vision transformers and SwinIR use it."""

from collections.abc import Callable
from typing import Any

from mindspore import Tensor, nn, ops

from stepcell.runtime.blocks import Fusable, Kernel, Shape, first_shape

_ABSENT = Tensor([0.0])  # how the kernel is told of no mask or bias


def dense(inputs: int, outputs: int) -> nn.Dense:
    return nn.Dense(inputs, outputs, "xavier_uniform", "zeros")


def layer_norm(width: int, epsilon: float = 1e-5) -> nn.LayerNorm:
    return nn.LayerNorm((width,), epsilon=epsilon)


class Attend(Fusable):
    """Queries (N, Q, width), keys and values (N, K, width) -> the values, mixed: (N, Q, width).

    A constant `mask` (B, 1, 1 or Q, K) and a `bias` (1, heads, Q, K) are added to the logits. B divides N, and the
    samples take the masks in turn.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.depth, self.scale = heads, width // heads, (width // heads) ** -0.5
        self.compare, self.mix = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()
        self.softmax, self.reshape, self.transpose = ops.Softmax(3), ops.Reshape(), ops.Transpose()

    def construct(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        logits = self.compare(self.by_head(queries * self.scale), self.by_head(keys))
        if bias is not None:
            logits = logits + bias.astype(logits.dtype)
        if mask is not None:
            shape, constant = logits.shape, ops.stop_gradient(mask).astype(logits.dtype)
            logits = self.reshape(self.reshape(logits, (-1, mask.shape[0], *shape[1:])) + constant, shape)
        mixed = self.mix(self.softmax(logits), self.by_head(values))
        return self.reshape(self.transpose(mixed, (0, 2, 1, 3)), queries.shape)

    def kernel(self) -> Kernel:
        return Kernel("Attend", first_shape, self.fits, (self.heads, self.scale), gradients=4)

    def fused(self, run: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        queries, keys, values, mask, bias = inputs
        return run(
            queries, keys, values, _ABSENT if bias is None else bias, _ABSENT if mask is None else mask
        )

    @staticmethod
    def fits(settings: Any, queries: Shape, keys: Shape, values: Shape, *added: Shape) -> bool:
        if len(queries) != 3 or keys != values or keys[::2] != queries[::2] or queries[2] % settings[0]:
            return False
        forms = (1, 1, keys[1]), (1, queries[1], keys[1]), (settings[0], queries[1], keys[1])
        return all(shape[1:] in forms and not queries[0] % shape[0] for shape in added)

    def by_head(self, x: Tensor) -> Tensor:
        """(N, L, width) -> (N, heads, L, depth)."""
        return self.transpose(self.reshape(x, (x.shape[0], -1, self.heads, self.depth)), (0, 2, 1, 3))


class Attention(nn.Cell):
    """`Attend`, with a dense layer before each of its three inputs, and one after it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (dense(width, width) for _ in range(4))
        self.attend = Attend(width, heads)

    def construct(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return self.out(self.attend(self.query(queries), self.key(keys), self.value(values), mask, None))
