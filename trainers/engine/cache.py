"""Frozen features that are computed once: of a few views of each training sample, and of the validation's inputs."""

import hashlib
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from stepcell.runtime.errors import counted
from stepcell.runtime.events import Busy, Listener, Progressed
from stepcell.runtime.internals import tensors_in
from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.store import Arrays, ArrayStore
from stepcell.runtime.loader import Loader
from stepcell.runtime.process import environment
from stepcell.runtime.samples import Sample
from stepcell.runtime.state import Weights, state_of
from stepcell.runtime.turns import turn
from stepcell.trainers.configs.base import CacheConfig
from stepcell.trainers.engine.cut import (
    Cut,
    Features,
    FromFeatures,
    Frozen,
    NotCacheableError,
    Slots,
    arrays_of,
)

log = logging.getLogger(__name__)

_DRAWS = 8  # for a view that differs from the sample's earlier ones

Key = tuple[int, int]  # a sample's index, and the view's number


class FeatureCache:
    """Freezes the cut. Switched on, it gives the loader each sample with its features, for the steps to use."""

    def __init__(self, config: CacheConfig, network: nn.Cell, loss: nn.Cell, loader: Loader) -> None:
        self.config, self.loader = config, loader
        self.frozen = Frozen(Cut.of(network, str(config.cut)), loss)
        self.store = ArrayStore(config.memory * 1e9, cache_folder("features"))
        self.slots: Slots | None = None
        self._trial = self._tried()

    def switch_on(self, losses: Sequence[nn.Cell], drawn: int) -> None:
        """If it pays in a run of `drawn` samples with these objectives' losses, and changes no result."""
        loader, (batch, found), reason = self.loader, self._trial, None
        try:
            if any(loss is not self.frozen.loss for loss in losses):
                raise NotCacheableError("an objective has a loss of its own, which may give it other inputs")
            self._require_gain(drawn, batch, found[0])
            self.frozen.require_constant(batch, found)
        except NotCacheableError as error:
            reason = str(error)
        if reason := next(filter(None, loader.ranks.gather(reason)), None):
            log.info(
                "--cache.cut %s: runs at every step, without a cache, since %s.", self.config.cut, reason
            )
            return
        self.slots = Slots(found[0], loader.batch_size)
        loader.draw_from(self.sample, (*loader.first, *(rows[0] for rows in arrays_of(found[0]))))

    def standing_in(self) -> AbstractContextManager[None]:
        """For a step's call. Any other caller of the network, such as a callback, gets the cut itself."""
        return nullcontext() if self.slots is None else self.slots.standing_in(self.frozen.cut)

    def wrap(self, loss: nn.Cell) -> nn.Cell:
        """A loss as the step runs it."""
        return loss if self.slots is None else FromFeatures(loss, self.slots)

    def sample(self, epoch: int, index: int) -> Sample:
        return self.store[index, epoch % self.config.views]

    def describe(self) -> str:
        if self.slots is None:
            return "none, but the cut is frozen"
        size = len(self.loader.samples) * self.config.views * sum(array.nbytes for array in self.loader.first)
        place = f", {on_disk / 1e9:.1f} GB of it on disk" if (on_disk := self.store.on_disk(size)) else ""
        return f"{counted(self.config.views, 'view')} of each sample, up to {size / 1e9:.2g} GB{place}"

    def fill(self, emit: Listener, indices: Sequence[int] | None = None) -> None:
        """Compute the views of these samples, by default of all. The ranks share the work.

        Rounding may depend on a sample's neighbours in a batch, so a resumed run forms the same batches again.
        """
        if self.slots is None:
            return
        size, ranks, views = self.loader.batch_size, self.loader.ranks, self.config.views
        indices = range(len(self.loader.samples)) if indices is None else indices
        emit(Busy("Computing the frozen features"))
        began = time.monotonic()
        for start in range(0, len(indices), size * ranks.size):
            with ranks.together():
                own = self._computed(indices[start + size * ranks.rank :][:size])
            for samples, aliases in ranks.gather(own):
                for key, sample in samples.items():
                    self.store[key] = sample
                for key, same in aliases.items():
                    self.store.alias(key, same)
            done = min(start + size * ranks.size, len(indices))
            left = (time.monotonic() - began) / done * (len(indices) - done)
            emit(Progressed(done * views, len(indices) * views, "views", left))

    def _computed(self, indices: Iterable[int]) -> tuple[dict[Key, Sample], dict[Key, Key]]:
        """The samples' different views with their features, and which of those each other view repeats."""
        views: dict[Key, Sample] = {}
        aliases: dict[Key, Key] = {}
        for index in indices:
            own = self._views(index)
            views |= {(index, number): view for number, view in enumerate(own)}
            aliases |= {(index, n): (index, n % len(own)) for n in range(len(own), self.config.views)}
        keys, size = list(views), self.loader.batch_size
        for start in range(0, len(keys), size):
            whole = (keys[start : start + size] * size)[:size]  # A network may be built for one batch size.
            batch = self.loader.joined([views[key] for key in whole], [index for index, _ in whole])
            with turn(), self.frozen.leaving_no_trace():
                columns = (*batch, *self.frozen.features(batch))
            views |= {key: tuple(column[row, ...] for column in columns) for row, key in enumerate(whole)}
        return views, aliases

    def _views(self, index: int) -> list[Sample]:
        """The sample as the first epochs would draw it, but without repeats: two views are both sides of a mirror."""
        views: list[Sample] = []
        epoch = repeats = 0
        while len(views) < self.config.views and repeats < _DRAWS:
            view = self.loader.batcher.alone(
                self.loader.item(epoch, index), self.loader.samples.source(index)
            )
            is_new = not any(all(map(np.array_equal, view, earlier)) for earlier in views)
            views, repeats = ([*views, view], 0) if is_new else (views, repeats + 1)
            epoch += 1
        return views

    def _tried(self) -> tuple[Arrays, list[Features]]:
        """A batch and the cut's results for it. Two samples will do, unless the loss is built for one batch size."""
        batch = self.loader.batch(0)
        with suppress(Exception):
            few = tuple(array[:2] for array in batch)
            return few, self.frozen.freeze(few)
        return batch, self.frozen.freeze(batch)

    def _require_gain(self, drawn: int, batch: Arrays, features: Features) -> None:
        loader = self.loader
        if loader.samples.sequential or loader.batcher.collate is not None:
            raise NotCacheableError("a cache takes neither a stream nor `collate`")
        if (count := len(loader.samples) * self.config.views) >= drawn:
            raise NotCacheableError(f"the run draws {drawn:,} samples, and there would be {count:,} views")
        size = count * sum(x.nbytes for x in (*batch, *tensors_in(features))) // len(batch[0])
        if not self.store.has_room(size, environment.local_size()):
            raise NotCacheableError(f"the disk of {self.store.folder} has no room for {size / 1e9:,.1f} GB")


class KeptFeatures:
    """Makes the cut of the validation's own `network` answer an input that it has seen from the cache."""

    def __init__(self, network: nn.Cell, cache: FeatureCache) -> None:
        cut, frozen = Cut.of(network, str(cache.config.cut)), {weight.name for weight in cache.frozen.weights}
        self._paths = [path for path in state_of(network) if f"network.{path}" in frozen]
        self._store, self._weights_digest = cache.store, b""
        self._kinds: dict[bytes, type] = {}
        cut.replace(partial(self._features, cut.function))

    def follow(self, weights: Weights) -> None:
        """Tell of the network's new weights. Those of an earlier run's best model may differ in the cut."""
        self._weights_digest = _digest(weights[path] for path in self._paths)

    def _features(self, compute: Any, *inputs: Any, **named: Any) -> Features:
        if named or not all(isinstance(x, Tensor) for x in inputs):
            return compute(*inputs, **named)
        key = self._weights_digest + _digest(arrays_of(inputs))
        if key in self._kinds:
            tensors = [Tensor(array) for array in self._store[key]]
            return tensors[0] if self._kinds[key] is Tensor else self._kinds[key](tensors)
        features = compute(*inputs)
        parts, kind = (features, type(features)) if type(features) in (tuple, list) else ([features], Tensor)
        if all(isinstance(x, Tensor) for x in parts) and self._store.has_room(sum(x.nbytes for x in parts)):
            self._store[key], self._kinds[key] = arrays_of(features), kind
        return features


def _digest(arrays: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
