"""This process's place among the ranks, and what the ranks tell each other outside the train step."""

import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import mindspore as ms
import numpy as np
from mindspore import communication, ops

from stepcell.runtime.blame import describe
from stepcell.runtime.errors import OtherRankFailed
from stepcell.runtime.state import is_sharded, restore

T = TypeVar("T")
_KNOWN_TO_ALL = "_stepcell_known_to_all_ranks"  # a mark on an exception


@attrs.frozen
class Ranks:
    """This process's rank and the world size. Every method is collective: all ranks call it, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        if not communication.GlobalComm.INITED:
            return cls()
        return cls(communication.get_rank(), communication.get_group_size())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Any) -> ms.Tensor:
        """The float32 sum over the ranks. Nothing waits for the device until the result is read."""
        tensor = ms.Tensor(np.atleast_1d(np.asarray(values, np.float32)))
        return ops.AllReduce()(tensor) if self.size > 1 else tensor

    def barrier(self) -> None:
        self.sum(0).asnumpy()  # The CPU backend has no barrier operator.

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. Only this job's own ranks ever see the pickles."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        longest = int(ops.AllGather()(ms.Tensor([len(payload)], ms.int64)).asnumpy().max())
        words = np.frombuffer(payload.ljust(-(-longest // 4) * 4, b"\0"), np.int32)
        rows = ops.AllGather()(ms.Tensor(words)).asnumpy().reshape(self.size, -1)
        return [pickle.loads(row.tobytes()) for row in rows]

    def share(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def broadcast(self, state: Mapping[str, ms.Parameter]) -> None:
        """Give every rank rank 0's values of the unsharded parameters, bit for bit, in one message."""
        arrays = {name: p.asnumpy() for name, p in state.items() if not is_sharded(p)}
        if self.size == 1 or not arrays:
            return
        payload = b"".join(array.tobytes() for array in arrays.values())
        words = np.frombuffer(payload + bytes(-len(payload) % 4), np.int32)
        received, start = ops.Broadcast(0)((ms.Tensor(words),))[0].asnumpy().tobytes(), 0
        for name, array in arrays.items():
            arrays[name] = np.frombuffer(received, array.dtype, array.size, start).reshape(array.shape)
            start += array.nbytes
        restore(state, arrays)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, and they can still talk. It must send no message."""
        own = None
        try:
            yield
        except Exception as error:
            if self.all_know(error):
                raise
            own = error
        if self.size > 1 and self.sum(own is not None).asnumpy().any():
            messages = self.gather(None if own is None else describe(own))
            rank = next(rank for rank, message in enumerate(messages) if message is not None)
            shared = OtherRankFailed(f"Rank {rank} failed: {messages[rank]}") if own is None else own
            vars(shared)[_KNOWN_TO_ALL] = True
            raise shared

    def all_know(self, error: Exception) -> bool:
        """Whether every rank is raising at this point. It sends no message."""
        return self.size == 1 or _KNOWN_TO_ALL in vars(error)

    def part(self) -> None:
        """Wait for the others before exiting. A rank that exits straight after a message can fail its reader."""
        if self.size > 1:
            self.barrier()
            time.sleep(0.5)
