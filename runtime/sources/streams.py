"""Sources that can only be read in order: generators and other iterables."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from itertools import count, islice
from typing import Any

import numpy as np

from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Audit, Sample, Samples, as_item, is_finite

log = logging.getLogger(__name__)

ENDLESS = 2**62
"""The samples in an epoch of a stream whose length is not known."""
_MOST_COUNTED, _MOST_AUDITED = 10**8, 1000

Items = Generator[Any, None, None]


class Stream(Samples):
    """An iterable of samples. `build_dataset` may return the bare iterable, unless it is `sharded`.

    Args:
        items: The samples; each pass is an epoch. For an iterator, `build_dataset` is called again for each pass.
        sharded: Whether `items` is only this rank's share. Otherwise rank 0 reads it, and deals the samples out.
    """

    sequential = True

    def __init__(self, items: Iterable[Any], sharded: bool = False) -> None:
        self.items, self.sharded = items, sharded
        self.length = self._stated_length()
        self.rebuild: Callable[[], Any] = lambda: self.items
        """Builds the source anew, for another pass over an iterator."""
        self._is_fresh = True
        self._cursor: Items | None = None
        self._position = 0

    def __len__(self) -> int:
        return self.length or ENDLESS

    def describe(self) -> str:
        size = f"{self.length:,} samples" if self.length else "unknown length"
        return f"a stream of {size} on each rank" if self.sharded else f"a stream of {size}"

    def source(self, index: int) -> str:
        return f"sample {index} of the stream"

    def measure(self) -> None:
        """Find the stream's length by reading it once."""
        log.info("Reading the stream once to count it. It must have an end.")
        with closing(self.one_pass()) as items:
            self.length = sum(1 for _ in islice(items, _MOST_COUNTED))
        if self.length == _MOST_COUNTED:
            raise InputError("build_dataset: this stream must have an end. Cut it with itertools.islice.")

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """The sample at `index`. Rising indices are quick; any other starts a new pass."""
        if self._cursor is None or index < self._position:
            self._cursor, self._position = self.one_pass(), 0
        item = next(islice(self._cursor, index - self._position, None), None)
        self._position = index + 1
        if item is None:
            raise InputError(f"build_dataset: the stream ended before sample {index}. Keep its length fixed.")
        if self._position == self.length:
            self._cursor = None
        return item

    def audit(self) -> Audit:
        with closing(self.one_pass()) as items:
            finite = [is_finite(item) for item in islice(items, self.length or _MOST_AUDITED)]
        errors = [f"{self.source(index)} holds NaN or infinity." for index, ok in enumerate(finite) if not ok]
        return Audit({"samples read": len(finite)}, errors=errors)

    def one_pass(self, epoch: int = 0) -> Items:
        is_empty = True
        for item in self._open(epoch):
            is_empty = False
            yield as_item(item)
        if is_empty:
            raise InputError("build_dataset: a pass over the stream gave no sample. Check --data.")

    def read(self, start: int) -> Items:
        """The samples from the one at `start` on, epoch after epoch."""
        first, skipped = divmod(start, len(self))
        if skipped:
            log.info("Reading past the %s samples that the stream has given already.", f"{skipped:,}")
        yield from islice((item for epoch in count(first) for item in self.one_pass(epoch)), skipped, None)

    def _stated_length(self) -> int | None:
        return len(self.items) if isinstance(self.items, Sized) else None

    def _open(self, epoch: int) -> Iterator[Any]:
        if isinstance(self.items, Iterator) and not self._is_fresh:
            found = self.rebuild()
            if (items := found.items if isinstance(found, Stream) else found) is self.items:
                raise InputError(
                    "build_dataset: returned the same iterator twice. Make a new one at every call."
                )
            self.items = items
        self._is_fresh = False
        if hasattr(self.items, "set_epoch"):  # Hugging Face's streams reshuffle by it.
            self.items.set_epoch(epoch)
        return iter(self.items)


def rewind(stream: Stream) -> None:
    """End the pass that `sample` has left open."""
    if stream._cursor is not None:
        stream._cursor.close()
    stream._cursor = None
