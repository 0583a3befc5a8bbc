"""Training batches as a function of one number: how many samples all ranks together have consumed."""

import logging
import math
import os
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

import mindspore as ms
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.process.sinking import Sunk
from stepcell.runtime.samples import Sample, Sampler, Samples, narrowed, shapes, stack
from stepcell.runtime.sources.batching import Batcher
from stepcell.runtime.sources.streams import ENDLESS

log = logging.getLogger(__name__)

_MOST_SHAPES = 8
_ORDER, _SAMPLE = 0, 1  # Keep the two kinds of generator apart.
_PREFETCH = 4
_LONGEST = 2**20  # batches in one `GeneratorDataset`, which lists all their indices


class Loader:
    """This rank's training batches. Epochs are joined into one stream, so no sample is dropped or padded."""

    sink = False
    """Whether batches go through the device's queue."""
    most_unread: float = math.inf
    """The most steps that may pass before `forget` is called."""

    _ready: Callable[[int, int], Sample] | None = None

    def __init__(
        self,
        samples: Samples,
        sampler: Sampler,
        batch_size: int,
        seed: int,
        ranks: Ranks,
        batcher: Batcher | None = None,
    ) -> None:
        self.samples, self.sampler, self.batcher = samples, sampler, batcher or Batcher()
        self.batch_size, self.seed, self.ranks = batch_size, seed, ranks
        self.stride = batch_size * ranks.size
        self._order = lru_cache(maxsize=2)(self._draw_order)
        self.first = self.batcher.alone(samples.sample(0, np.random.default_rng(seed)), samples.source(0))
        self._shapes = shapes(self.first)

    def steps_per_epoch(self, accumulate: int, total: int) -> int:
        """The steps in an epoch. A stream of unknown length is one epoch, of the run's `total` steps."""
        count = len(self.sampler)
        return total if count == ENDLESS else max(1, count // (self.stride * accumulate))

    def picks(self, consumed: int) -> list[tuple[int, int]]:
        """The epoch and index of each sample in this rank's next batch."""
        start = consumed + self.ranks.rank * self.batch_size
        places = (divmod(place, len(self.sampler)) for place in range(start, start + self.batch_size))
        return [(epoch, int(self._order(epoch)[offset])) for epoch, offset in places]

    def batch(self, consumed: int) -> Sample:
        picks = self.picks(consumed)
        if self._ready is not None:
            return stack([self._ready(epoch, index) for epoch, index in picks])
        return self.joined([self.item(epoch, index) for epoch, index in picks], [index for _, index in picks])

    def item(self, epoch: int, index: int) -> Any:
        """A sample as the data set gives it in this epoch."""
        return self.samples.sample(index, np.random.default_rng([_SAMPLE, self.seed, epoch, index]))

    def draw_from(self, ready: Callable[[int, int], Sample], first: Sample) -> None:
        """Make the batches of `ready(epoch, index)`, which is shaped like `first`, and not of the data set's items."""
        self._ready, self.first = ready, first

    def sources(self, consumed: int) -> list[str]:
        return [self.samples.source(index) for _, index in self.picks(consumed)]

    def stream(self, consumed: int, count: int, workers: int) -> Generator[list[ms.Tensor], None, None]:
        """`count` batches, prepared ahead of their use."""
        positions, seen = range(consumed, consumed + count * self.stride, self.stride), set()
        with closing(self._batches(positions, workers)) as batches:
            for batch in batches:
                seen.add(tuple(tensor.shape for tensor in batch))
                if len(seen) == _MOST_SHAPES + 1:
                    message = (
                        "collate: has made over %d shapes of batches, and each compiles anew. Pad to fewer."
                    )
                    log.warning(message, _MOST_SHAPES)
                yield batch

    def forget(self, but: Collection[int]) -> None:
        """Drop any batches that were kept for `batch`, except those at the positions `but`."""

    def _batches(self, positions: range, workers: int) -> Generator[list[ms.Tensor], None, None]:
        for start in range(0, len(positions), _LONGEST):
            yield from self._prefetched(positions[start : start + _LONGEST], workers)

    def _prefetched(self, positions: range, workers: int) -> Generator[list[ms.Tensor], None, None]:
        ms.dataset.config.set_prefetch_size(_PREFETCH)
        dataset = ms.dataset.GeneratorDataset(
            _Batches(self, positions),
            [f"column{number}" for number in range(len(self.first))],
            shuffle=False,
            num_parallel_workers=max(1, min(workers, os.cpu_count() or 1)),
            python_multiprocessing=workers > 1,
        )
        # After each small product in a sample, the idle threads of NumPy's BLAS would spin on the step's cores.
        with threadpool_limits(1, "blas"):
            iterator = Sunk(dataset) if self.sink else dataset.create_tuple_iterator(num_epochs=1)
            try:
                for done in range(len(positions)):
                    try:
                        yield next(iterator)
                    except RuntimeError:
                        # A worker's exception arrives as text among MindSpore's own. Meet it again, as it is.
                        for position in positions[done : done + 8 * _PREFETCH * max(1, workers)]:
                            self.batch(position)
                        raise
            finally:
                iterator.stop()

    def _draw_order(self, epoch: int) -> NDArray[np.int64]:
        return self.sampler.order(np.random.default_rng([_ORDER, self.seed, epoch]))

    def joined(self, items: list[Any], indices: Sequence[int]) -> Sample:
        source = self.samples.source
        if self.batcher.collate is not None:
            return tuple(self.batcher.collated(items, source(indices[0])))
        samples = [
            item if isinstance(item, tuple) else self.batcher.alone(item, source(index))
            for item, index in zip(items, indices, strict=True)
        ]
        for sample, index in zip(samples, indices, strict=True):
            if shapes(sample) != self._shapes:
                raise InputError(
                    f"build_dataset: {source(index)} has the shapes {shapes(sample)}, but {source(0)} has "
                    f"{self._shapes}. Crop or resize training samples to one shape, or pad them in collate."
                )
        return tuple(map(narrowed, stack(samples)))


class _Batches:
    """The random-access source that `GeneratorDataset` deals out to its workers."""

    def __init__(self, loader: Loader, positions: range) -> None:
        self.loader, self.positions = loader, positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Sample:
        return self.loader.batch(self.positions[int(index)])
