"""Training batches from a stream. Its order may be anything, so one rank reads it for all."""

import logging
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import mindspore as ms

from stepcell.runtime.loader import Loader
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Sample, Shuffled
from stepcell.runtime.sources.batching import Batcher
from stepcell.runtime.sources.streams import Stream

log = logging.getLogger(__name__)


class StreamLoader(Loader):
    """The loader of a stream. A batch cannot be made again, so the latest ones are kept for the black box."""

    samples: Stream
    most_unread = 8

    def __init__(self, samples: Stream, batch_size: int, seed: int, ranks: Ranks, batcher: Batcher) -> None:
        epoch = sum(ranks.gather(len(samples))) if samples.sharded and samples.length else len(samples)
        super().__init__(samples, Shuffled(epoch), batch_size, seed, ranks, batcher)
        self._readers = ranks.size if samples.sharded else 1
        self._kept: dict[int, Sample] = {}

    def picks(self, consumed: int) -> list[tuple[int, int]]:
        return [divmod(place, len(self.samples)) for place in self._places(consumed, self.ranks.rank)]

    def batch(self, consumed: int) -> Sample:
        if consumed in self._kept:
            return self._kept[consumed]
        with closing(self.samples.read(0)) as items:
            start = self._places(consumed, self.ranks.rank).start
            return self._next(islice(items, start, None), consumed, self.ranks.rank)

    def forget(self, but: Collection[int]) -> None:
        self._kept = {position: batch for position, batch in self._kept.items() if position in but}

    def _batches(self, positions: range, workers: int) -> Generator[list[ms.Tensor], None, None]:
        ranks, deals = self.ranks, self._readers < self.ranks.size
        if self.sink:
            log.warning("The batches of a stream are not sunk: each goes to the device with its step.")
        if deals:
            log.info(
                "Rank 0 reads the stream and deals it out. If each rank is to read its own share, give a "
                "pipeline num_shards, or return stepcell.Stream(items, sharded=True)."
            )
        with closing(self.samples.read(positions.start // self._readers)) as items:
            for position in positions:
                if deals:
                    with ranks.together():
                        takers = range(ranks.size) if ranks.is_main else ()
                        dealt = [self._next(items, position, rank) for rank in takers]
                    batch = ranks.share(dealt)[ranks.rank]
                else:
                    batch = self._next(items, position, ranks.rank)
                self._kept[position] = batch
                yield [ms.Tensor(array) for array in batch]

    def _next(self, items: Iterator[Any], consumed: int, rank: int) -> Sample:
        places = [place % len(self.samples) for place in self._places(consumed, rank)]
        return self.joined(list(islice(items, self.batch_size)), places)

    def _places(self, consumed: int, rank: int) -> range:
        """Where a rank's batch lies in the stream that it comes from."""
        start = consumed // self._readers if self.samples.sharded else consumed + rank * self.batch_size
        return range(start, start + self.batch_size)
