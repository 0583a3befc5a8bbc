"""Randomness inside the graph, as a function of the seed, the step and the rank.

MindSpore's random operators keep state that no checkpoint holds, and its stateless ones have no CPU kernel.
These cells hash a counter instead, which the train step sets before every forward pass.
"""

import math

import mindspore as ms
from mindspore import Tensor, nn, ops

_WORD = 0xFFFFFFFF
_MIXER = 0x45D9F3B  # Below 2**27, so that a product with a 32-bit word fits in int64.


class Uniform(nn.Cell):
    """`Uniform()(shape)` gives float32 numbers strictly between 0 and 1, new ones at every call."""

    def __init__(self) -> None:
        super().__init__()
        self.key = ms.Parameter(Tensor(0, ms.int64), name="key", requires_grad=False)
        self.word = Tensor(_WORD, ms.int64)
        self.half_word = Tensor(16, ms.int64)
        self.mixer = Tensor(_MIXER, ms.int64)
        self.one = Tensor(1, ms.int64)
        self.xor, self.both, self.shift = ops.BitwiseXor(), ops.BitwiseAnd(), ops.RightShift()

    def mix(self, x: Tensor) -> Tensor:
        """A bijection of 32-bit words in which every input bit moves about half of the output bits."""
        x = self.both(self.xor(x, self.shift(x, self.half_word)) * self.mixer, self.word)
        x = self.both(self.xor(x, self.shift(x, self.half_word)) * self.mixer, self.word)
        return self.xor(x, self.shift(x, self.half_word))

    def construct(self, shape: tuple[int, ...]) -> Tensor:
        key = self.key + self.one
        ops.assign(self.key, key)
        high = self.shift(self.shift(key, self.half_word), self.half_word)
        stream = self.mix(self.xor(self.mix(self.both(key, self.word)), high))
        places = self.mix(ops.arange(math.prod(shape), dtype=ms.int64))
        bits = self.mix(self.xor(places, stream)) // 512  # 23 bits, so that adding a half is exact
        return ops.stop_gradient(((bits.astype(ms.float32) + 0.5) * 2.0**-23).reshape(shape))


class Dropout(nn.Cell):
    """Dropout with probability `p`, which resumes exactly."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p
        self.uniform = Uniform()

    def construct(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        return x * ((self.uniform(x.shape) >= self.p).astype(x.dtype) / (1 - self.p))
