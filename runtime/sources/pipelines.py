"""A `mindspore.dataset` pipeline as a stream of samples."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from mindspore import dataset
from mindspore.dataset.engine import datasets as nodes

from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Columns, Facts, as_item
from stepcell.runtime.sources.streams import Items, Stream

log = logging.getLogger(__name__)

_MOST_EPOCHS = 2**31 - 1  # `set_init_step` fails with the -1 that means no end.
_BATCHES = (nodes.BatchDataset, nodes.PaddedBatchDataset, nodes.BucketBatchByLengthDataset)


class Pipeline(Stream):
    """A pipeline's rows, shuffled and transformed by it. A final `batch` or `repeat` goes; other batches are split."""

    def __init__(self, pipeline: dataset.Dataset, seed: int, batch_size: int, ranks: int) -> None:
        self._seed = seed % 2**32
        self._set_seed()
        own = None
        while isinstance(pipeline, nodes.RepeatDataset) or (
            isinstance(pipeline, nodes.BatchDataset) and pipeline.per_batch_map is None
        ):
            own, pipeline = getattr(pipeline, "batch_size", own), pipeline.children[0]
        self._pipeline, self._nodes = pipeline, list(_walk(pipeline))
        self._is_batched = any(isinstance(node, _BATCHES) for node in self._nodes)
        if (own := own or (self._is_batched and pipeline.get_batch_size())) and own != batch_size:
            log.warning("The pipeline makes batches of %s, but --batch_size %d counts.", own, batch_size)
        shards = {count for node in self._nodes if (count := _shards(node)) > 1}
        if shards - {ranks}:
            raise InputError(
                f"build_dataset: the pipeline has num_shards={max(shards)}, but the run has {ranks} "
                "ranks. Give it self.ranks.size and self.ranks.rank, or leave both out."
            )
        super().__init__(pipeline, sharded=bool(shards))

    def facts(self) -> Facts:
        with suppress(NotImplementedError, RuntimeError):
            indices = self._pipeline.get_class_indexing()
            if indices and sorted(map(str, indices.values())) == sorted(map(str, range(len(indices)))):
                return {"classes": sorted(indices, key=indices.get)}
        return {}

    def read(self, start: int) -> Items:
        """The samples from `start` on, from one iterator: each new one would repeat the first one's shuffle."""
        sought = start if self.length and not self._is_batched else 0
        with closing(self._samples(_MOST_EPOCHS, sought)) as samples:
            yield from islice(samples, (start - sought) % len(self), None)

    def _stated_length(self) -> int | None:
        # To count a generator, MindSpore would run it to its end, which it may not have.
        if self._is_batched or any(getattr(node, "source_len", 0) == -1 for node in self._nodes):
            return None
        size = self._pipeline.get_dataset_size()
        return None if size < 0 else size

    def _open(self, epoch: int) -> Iterator[Any]:
        return self._samples(1, 0)

    def _samples(self, epochs: int, start: int) -> Items:
        self._set_seed()
        names = self._pipeline.get_col_names()
        self._pipeline.set_init_step(start)
        rows = self._pipeline.create_tuple_iterator(num_epochs=epochs, output_numpy=True)
        try:
            while True:
                for row in rows:
                    for sample in zip(*row, strict=True) if self._is_batched else [row]:
                        yield as_item(Columns(zip(names, sample, strict=True)))
                if epochs == 1:
                    return
        finally:
            rows.stop()

    def _set_seed(self) -> None:
        """Set the seed under which the parts of a `split` are disjoint; only if need be, as it resets NumPy's too."""
        if dataset.config.get_seed() != self._seed:
            dataset.config.set_seed(self._seed)


def _walk(node: Any) -> Iterator[Any]:
    yield node
    for child in node.children:
        yield from _walk(child)


def _shards(node: Any) -> int:
    counts, sampler = [getattr(node, "num_shards", None)], getattr(node, "sampler", None)
    while sampler is not None:
        counts.append(getattr(sampler, "num_shards", None))
        sampler = getattr(sampler, "child_sampler", None)
    return max(count or 1 for count in counts)
