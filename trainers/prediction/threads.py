"""Decoding and writing beside the network. Each has one thread, and holds only a few pictures."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
WAITING = 2


@contextmanager
def read_ahead(values: Iterable[T]) -> Iterator[Iterator[T]]:
    """The same values, made a little before they are asked for. An error comes in its value's place."""
    source = iter(values)

    def taken() -> Iterator[T]:
        coming = deque(thread.submit(next, source, None) for _ in range(WAITING))
        while (value := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, source, None))
            yield value

    with ThreadPoolExecutor(1) as thread:
        yield taken()


@contextmanager
def write_behind() -> Iterator[Callable[..., None]]:
    """Yield `later(function, *arguments)`. The calls are made in order, and all before the block is left."""
    waiting: deque[Future[Any]] = deque()

    def later(function: Callable[..., Any], *arguments: Any) -> None:
        if len(waiting) == WAITING:
            waiting.popleft().result()
        waiting.append(thread.submit(function, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield later
        for call in waiting:
            call.result()
