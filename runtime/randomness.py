"""Randomness inside the graph, as a function of the seed, the step and the rank.

MindSpore's random operators keep state that no checkpoint holds, and its stateless ones have no CPU kernel.
These cells hash a counter instead, which the train step sets before every forward pass.
"""

import math

import mindspore as ms
from mindspore import Tensor, nn, ops

_MIXER = 0x45D9F3B


class Uniform(nn.Cell):
    """`Uniform()(shape)` gives float32 numbers strictly between 0 and 1, new ones at every call.

    The hash works in int32, whose products wrap round: Ascend is likely to leave int64 shifts to its slow AI CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.key = ms.Parameter(Tensor(0, ms.int64), name="key", requires_grad=False)
        self.one, self.word, self.sign = (Tensor(n, ms.int64) for n in (1, 2**32 - 1, 2**31))
        self.mixer = Tensor(_MIXER, ms.int32)
        self.half, self.half_mask = Tensor(16, ms.int32), Tensor(2**16 - 1, ms.int32)
        self.spare, self.fraction_mask = Tensor(9, ms.int32), Tensor(2**23 - 1, ms.int32)
        self.xor, self.both, self.shift = ops.BitwiseXor(), ops.BitwiseAnd(), ops.RightShift()
        self.to_float(ms.float32)  # Under --amp, uncompiled operators would round the words to infinity.

    def fold(self, x: Tensor) -> Tensor:
        return self.xor(x, self.both(self.shift(x, self.half), self.half_mask))

    def low_word(self, x: Tensor) -> Tensor:
        return (self.both(x + self.sign, self.word) - self.sign).astype(ms.int32)

    def mix(self, x: Tensor) -> Tensor:
        """A bijection of 32-bit words, signed in int32 or unsigned in int64. Each bit moves half of the others."""
        words = self.low_word(x) if x.dtype == ms.int64 else x
        words = self.fold(self.fold(self.fold(words) * self.mixer) * self.mixer)
        return self.both(words.astype(ms.int64), self.word) if x.dtype == ms.int64 else words

    def construct(self, shape: tuple[int, ...]) -> Tensor:
        key = self.key + self.one
        ops.assign(self.key, key)
        high = (key - self.both(key, self.word)) // (self.word + self.one)  # `//` keeps only 53 bits
        stream = self.mix(self.xor(self.mix(self.low_word(key)), self.low_word(high)))
        words = self.mix(self.xor(self.mix(ops.arange(math.prod(shape), dtype=ms.int32)), stream))
        # 23 bits, so that adding a half is exact
        bits = self.both(self.shift(words, self.spare), self.fraction_mask)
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
