"""Vision transformers as backbones: ViT (Dosovitskiy et al. 2021) and DINOv2 (Oquab et al. 2024)."""

from functools import lru_cache
from typing import Any

import attrs
import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import Normal, initializer
from numpy.typing import NDArray

from stepcell.nets.architectures import Architecture
from stepcell.nets.attention import Attention, dense, layer_norm
from stepcell.nets.backbones import IMAGENET_MEAN, IMAGENET_STD
from stepcell.nets.backbones.resnet import freeze
from stepcell.nets.backbones.vit_names import PUBLISHED, Sizes, name_on_hub, sizes_of
from stepcell.nets.blocks import resized
from stepcell.runtime.blocks import Gelu


@lru_cache(maxsize=32)
def bicubic_weights(old: int, new: int, antialias: bool) -> NDArray[np.float32]:
    """(new, old): PyTorch's bicubic resizing along an axis, in its two forms. MindSpore's is neither."""
    a, stretch = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)  # which repeats the edge
    d = np.abs(taps - ((np.arange(new)[:, None] + 0.5) * old / new - 0.5)) / stretch
    weights = np.where(d < 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
    weights = weights @ np.eye(old)[taps.clip(0, old - 1)]
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


@ops.constexpr(reuse_result=False)
def _bicubic_weights(old: int, new: int, antialias: bool) -> Tensor:
    return Tensor(bicubic_weights(old, new, antialias))


def _drawn(*shape: int) -> Parameter:
    return Parameter(initializer(Normal(0.02), shape))


class Embedding(nn.Cell):
    """Images (N, 3, H, W) of whole patches -> tokens (N, 1 + registers + patches, dim), the class token first."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.grid, self.antialias, dim = sizes.grid, sizes.antialias, sizes.dim
        self.patches = nn.Conv2d(3, dim, sizes.patch, sizes.patch, "valid", has_bias=True)
        self.class_token, self.positions = _drawn(1, 1, dim), _drawn(1, 1 + sizes.grid**2, dim)
        self.registers = _drawn(1, sizes.registers, dim) if sizes.registers else None
        self.product = ops.MatMul()

    def construct(self, images: Tensor) -> Tensor:
        patches = self.patches(images)
        batch, dim, rows, columns = patches.shape
        tokens = patches.reshape(batch, dim, -1).transpose(0, 2, 1) + self.positions_on(rows, columns)
        first = self.class_token + self.positions[:, :1]
        if self.registers is not None:
            first = ops.concat((first, self.registers), 1)
        return ops.concat((ops.tile(first, (batch, 1, 1)).astype(tokens.dtype), tokens), 1)

    def positions_on(self, rows: int, columns: int) -> Tensor:
        """The patches' position codes (1, rows * columns, dim), resized from the grid of pre-training."""
        codes = self.positions[:, 1:]
        for count in (rows, columns):
            weights = _bicubic_weights(self.grid, count, self.antialias).astype(codes.dtype)
            codes = self.product(weights, codes.reshape(self.grid, -1))
            codes = codes.reshape(count, -1, self.positions.shape[2]).transpose(1, 0, 2)
        return codes.reshape(1, rows * columns, -1)


class SwiGlu(nn.Cell):
    """(..., 2 * C) -> (..., C): SiLU of the first half, times the second."""

    def construct(self, x: Tensor) -> Tensor:
        gate, value = ops.Split(2, 2)(x)
        return gate * ops.sigmoid(gate) * value


class Block(nn.Cell):
    """Tokens (N, L, dim) -> the same. Attention and a feed-forward block, each normalised first and then added."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        dim, hidden = sizes.dim, sizes.hidden
        self.attention_norm, self.attention = layer_norm(dim, sizes.epsilon), Attention(dim, sizes.heads)
        self.feed_norm = layer_norm(dim, sizes.epsilon)
        self.feed = nn.SequentialCell(
            dense(dim, hidden * (1 + sizes.gated)), SwiGlu() if sizes.gated else Gelu(), dense(hidden, dim)
        )
        self.scaled = sizes.layer_scale
        if sizes.layer_scale:
            self.attention_scale = Parameter(initializer("ones", (dim,)))
            self.feed_scale = Parameter(initializer("ones", (dim,)))

    def construct(self, x: Tensor) -> Tensor:
        y = self.attention_norm(x)
        y = self.attention(y, y, y, None)
        x = x + (y * self.attention_scale if self.scaled else y)
        y = self.feed(self.feed_norm(x))
        return x + (y * self.feed_scale if self.scaled else y)


class VisionTransformer(nn.Cell):
    """(N, 3, H, W) -> a map for each stage: the normalised tokens of every second block, up to the last.

    An image whose sides are not whole patches is resized to the nearest that are.

    Args:
        sizes: The transformer's.
        stages: How many maps it returns.
        pyramid: Resize the maps to the strides 4, 8, 16 and 32. Otherwise each has a pixel for a patch.
        frozen_stages: How many parts, of the embedding and the four quarters of the blocks, do not train.
    """

    def __init__(self, sizes: Sizes, stages: int = 4, pyramid: bool = True, frozen_stages: int = 0) -> None:
        super().__init__()
        self.patch, self.pyramid, self.early_blocks = sizes.patch, pyramid, sizes.blocks * 3 // 4
        self.options = attrs.asdict(sizes)  # which weights must agree with
        self.channels = (sizes.dim,) * stages
        self.strides = tuple(4 * 2**i if pyramid else sizes.patch for i in range(stages))
        self.taps = tuple(max(sizes.blocks - 1 - 2 * back, 0) for back in reversed(range(stages)))
        self.embedding = Embedding(sizes)
        self.blocks = nn.CellList([Block(sizes) for _ in range(sizes.blocks)])
        self.norm = layer_norm(sizes.dim, sizes.epsilon)
        self.centred = sizes.centred
        self.gain = Tensor(2 * np.reshape(IMAGENET_STD, (1, 3, 1, 1)), ms.float32)
        self.offset = Tensor(2 * np.reshape(IMAGENET_MEAN, (1, 3, 1, 1)) - 1, ms.float32)
        if frozen_stages:
            frozen = [*self.blocks][: sizes.blocks * (frozen_stages - 1) // 4]
            for part in (self.embedding, *frozen, *([self.norm] if frozen_stages == 5 else [])):
                freeze(part)

    def construct(self, images: Tensor) -> tuple[Tensor, ...]:
        batch, _, height, width = images.shape
        rows, columns = self.grid(images)
        states = self.through(self.early(images), self.early_blocks, len(self.blocks))
        maps: tuple[Tensor, ...] = ()
        for tokens, stride in zip(states, self.strides):  # noqa: B905 - the compiler lacks `strict`
            x = self.norm(tokens)[:, -rows * columns :].transpose(0, 2, 1).reshape(batch, -1, rows, columns)
            size = (height + stride - 1) // stride, (width + stride - 1) // stride
            maps += (resized(x, size) if self.pyramid else x,)
        return maps

    def early(self, images: Tensor) -> tuple[Tensor, ...]:
        """What the first three quarters of the blocks hand on: a place for `--cache.cut`."""
        rows, columns = self.grid(images)
        images = resized(images, (rows * self.patch, columns * self.patch))
        tokens = self.embedding(images * self.gain + self.offset if self.centred else images)
        return self.through((tokens,), 0, self.early_blocks)

    def through(self, states: tuple[Tensor, ...], start: int, stop: int) -> tuple[Tensor, ...]:
        """`states` are the tokens (N, L, dim) of the stages so far, and then those that block `start` takes."""
        states, x = states[:-1], states[-1]
        for number in range(start, stop):
            x = self.blocks[number](x)
            for tap in self.taps:
                if tap == number:
                    states += (x,)
        return states + (x,)

    def grid(self, images: Tensor) -> tuple[int, int]:
        """The rows and columns of patches."""
        height, width, patch = images.shape[2], images.shape[3], self.patch
        return max((height + patch // 2) // patch, 1), max((width + patch // 2) // patch, 1)


def build(
    name: str, stages: int = 4, frozen_stages: int = 0, pyramid: bool = True, **options: Any
) -> VisionTransformer:
    """`options` are a published `size`, and any of its `Sizes` to change."""
    return VisionTransformer(sizes_of(name, options), stages, pyramid, frozen_stages)


ARCHITECTURE = Architecture(
    cell=VisionTransformer,
    build=build,
    published=PUBLISHED,
    pretrained=name_on_hub,
    pretrained_rate=0.02,
)
