"""Training batches as a function of one number: how many samples all ranks together have consumed."""

import os
from collections.abc import Generator
from functools import lru_cache

import mindspore as ms
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.process.sinking import Sunk
from stepcell.runtime.samples import Sample, Sampler, Samples, narrowed, shapes, stack

_ORDER, _SAMPLE = 0, 1  # Keep the two kinds of generator apart.
_PREFETCH = 4
_LONGEST = 2**20  # batches in one `GeneratorDataset`, which lists all their indices


class Loader:
    """Epochs are joined into one stream, so no sample is dropped or padded, whatever the batch and the ranks."""

    sink = False
    """Whether batches go through the device's queue."""

    def __init__(self, samples: Samples, sampler: Sampler, batch_size: int, seed: int, ranks: Ranks) -> None:
        self.samples, self.sampler = samples, sampler
        self.batch_size, self.seed, self.ranks = batch_size, seed, ranks
        self.stride = batch_size * ranks.size
        self._order = lru_cache(maxsize=2)(self._draw_order)
        first = samples.sample(0, np.random.default_rng(seed))
        if not isinstance(first, tuple) or not all(np.asarray(x).dtype.kind in "biuf" for x in first):
            raise InputError(f"build_dataset: {samples.source(0)} must be a tuple of numeric arrays.")
        self.first, self._shapes = first, shapes(first)

    def picks(self, consumed: int) -> list[tuple[int, int]]:
        """The epoch and index of each sample in this rank's next batch."""
        start = consumed + self.ranks.rank * self.batch_size
        places = (divmod(place, len(self.sampler)) for place in range(start, start + self.batch_size))
        return [(epoch, int(self._order(epoch)[offset])) for epoch, offset in places]

    def batch(self, consumed: int) -> Sample:
        samples = [self._sample(epoch, index) for epoch, index in self.picks(consumed)]
        return tuple(map(narrowed, stack(samples)))

    def sources(self, consumed: int) -> list[str]:
        return [self.samples.source(index) for _, index in self.picks(consumed)]

    def stream(self, consumed: int, count: int, workers: int) -> Generator[list[ms.Tensor], None, None]:
        """`count` batches, prepared ahead of their use."""
        positions = range(consumed, consumed + count * self.stride, self.stride)
        for start in range(0, count, _LONGEST):
            yield from self._prefetched(positions[start : start + _LONGEST], workers)

    def _prefetched(self, positions: range, workers: int) -> Generator[list[ms.Tensor], None, None]:
        ms.dataset.config.set_prefetch_size(_PREFETCH)
        dataset = ms.dataset.GeneratorDataset(
            _Batches(self, positions),
            [f"column{number}" for number in range(len(self._shapes))],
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

    def _sample(self, epoch: int, index: int) -> Sample:
        sample = self.samples.sample(index, np.random.default_rng([_SAMPLE, self.seed, epoch, index]))
        if shapes(sample) != self._shapes:
            raise InputError(
                f"build_dataset: {self.samples.source(index)} has the shapes {shapes(sample)}, but "
                f"{self.samples.source(0)} has {self._shapes}. Crop, pad or resize training samples to one shape."
            )
        return sample


class _Batches:
    """The random-access source that `GeneratorDataset` deals out to its workers."""

    def __init__(self, loader: Loader, positions: range) -> None:
        self.loader, self.positions = loader, positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Sample:
        return self.loader.batch(self.positions[int(index)])
