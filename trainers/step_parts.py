"""The stateful parts of the train step: loss scale, overflow register, fused all-reduce and weight average."""

from collections.abc import Sequence
from itertools import accumulate

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from stepcell.runtime import internals
from stepcell.trainers.configs.base import LossScaleConfig

Tensors = tuple[Tensor, ...]

MESSAGE_FLOATS = 16 * 2**20
"""Tensors are joined into all-reduce messages of about this size: each message has a high fixed cost."""


def counter(name: str, value: float = 0, dtype: ms.Type = ms.int64) -> Parameter:
    return Parameter(Tensor(value, dtype), name=name, requires_grad=False)


class LossScale(nn.Cell):
    """The factor on the loss. MindSpore's own `TrainOneStepWithLossScaleCell` does not run on a CPU."""

    def __init__(self, config: LossScaleConfig) -> None:
        super().__init__()
        self.enabled = config.name in ("static", "dynamic")
        self.dynamic = config.name == "dynamic"
        self.factor, self.window = float(config.factor), config.window
        self.floor = Tensor(config.floor, ms.float32)
        self.fixed = Tensor(config.value if self.enabled else 1, ms.float32)
        self.value = counter("value", config.value, ms.float32)
        self.good_steps = counter("good_steps")

    def construct(self) -> Tensor:
        # `maximum` makes a copy. A bare parameter, or `value * 1`, could be read after `adjust` has written it.
        return ops.stop_gradient(ops.maximum(self.value, self.floor)) if self.dynamic else self.fixed

    def adjust(self, ok: Tensor) -> Tensor:
        if self.dynamic:
            good_steps = (self.good_steps + 1) * ok.astype(ms.int64)
            power = (good_steps >= self.window).astype(ms.float32) + ok.astype(ms.float32) - 1
            ops.assign(self.value, ops.maximum(self.value * self.factor**power, self.floor))
            ops.assign(self.good_steps, good_steps % self.window)
        return ok


class OverflowRegister(nn.Cell):
    """Where a card that never gives infinities notes an overflow. Its operators have no order but by `depend`."""

    def __init__(self) -> None:
        super().__init__()
        self.clear, self.get = internals.status_operators()
        self.status = Tensor([0] * 8, ms.int32)

    def cleared(self, batch: Tensors) -> Tensors:
        """`batch`, once what validation or the last update left in the register is gone."""
        return ops.depend(batch, self.clear(ops.depend(self.status, batch)))

    def construct(self, grads: Tensors) -> Tensor:
        """1 if anything has overflowed on the way to `grads`, else 0."""
        return (self.get(ops.depend(self.status, grads)) != 0).any().astype(ms.float32)


class Packer(nn.Cell):
    """Joins tensors of known shapes into one vector, and cuts such a vector up again.

    Only primitives go under `Map`. A method that is called n times with equal tuples, such as shapes, takes
    the compiler a time that grows with n cubed: minutes for 200 tensors.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        super().__init__()
        sizes = [tensor.size for tensor in like]
        self.size = sum(sizes)
        self.shapes = tuple(tuple(tensor.shape) for tensor in like)
        self.lengths = tuple((size,) for size in sizes)
        self.starts = tuple((start,) for start in accumulate(sizes, initial=0))[:-1]
        self.flat = self.shapes == self.lengths
        self.each, self.reshape, self.join, self.cut = ops.Map(), ops.Reshape(), ops.Concat(0), ops.Slice()

    def construct(self, tensors: Tensors) -> Tensor:
        return self.join(tensors if self.flat else self.each(self.reshape, tensors, self.lengths))

    def unpack(self, vector: Tensor) -> Tensors:
        pieces = self.each(ops.partial(self.cut, vector), self.starts, self.lengths)
        return pieces if self.flat else self.each(self.reshape, pieces, self.shapes)


class FusedSum(nn.Cell):
    """Sums the gradients of unsharded weights over the ranks, in few messages, and passes the others through."""

    def __init__(self, weights: Sequence[Parameter], sharded: Sequence[bool]) -> None:
        super().__init__()
        messages: list[list[int]] = []
        filled = MESSAGE_FLOATS
        for index in (index for index, own in enumerate(sharded) if not own):
            if filled >= MESSAGE_FLOATS:
                messages.append([])
                filled = 0
            messages[-1].append(index)
            filled += weights[index].size
        self.messages = tuple(map(tuple, messages))
        self.packers = nn.CellList([Packer([weights[index] for index in message]) for message in messages])
        self.own = tuple(index for index, own in enumerate(sharded) if own)
        order = [*self.own, *(index for message in messages for index in message)]
        self.places = tuple(order.index(index) for index in range(len(weights)))
        self.sum, self.each = ops.AllReduce(), ops.Map()

    def pick(self, tensors: Tensors, index: int) -> Tensor:
        return tensors[index]

    def construct(self, grads: Tensors) -> Tensors:
        pick = ops.partial(self.pick, grads)
        done = self.each(pick, self.own) if self.own else ()
        for index in range(len(self.messages)):
            vector = self.packers[index](self.each(pick, self.messages[index]))
            # Every rank must send its messages in the same order.
            done += self.packers[index].unpack(self.sum(ops.depend(vector, done) if index else vector))
        return self.each(ops.partial(self.pick, done), self.places)


class Average(nn.Cell):
    """An exponential moving average. Its decay starts low, so that a short run forgets its first weights."""

    def __init__(self, sources: Sequence[Parameter], decay: float) -> None:
        super().__init__(auto_prefix=False)
        self.decay = Tensor(decay, ms.float32)
        self.sources = ms.ParameterTuple(sources)
        self.values = ms.ParameterTuple(
            Parameter(Tensor(p.asnumpy().copy()), name=f"ema.{p.name}", requires_grad=False) for p in sources
        )
        self.each, self.add_to = ops.Map(), ops.AssignAdd()

    def follow(self, share: Tensor, value: Parameter, source: Parameter) -> Tensor:
        return self.add_to(value, (source - value) * share)

    def construct(self, updates: Tensor) -> Tensors:
        """`updates` counts those before this one."""
        count = updates.astype(ms.float32)
        share = 1 - ops.minimum(self.decay, (count + 1) / (count + 10))
        return self.each(ops.partial(self.follow, share), self.values, self.sources)
