"""Whatever `build_dataset` returns, as `Samples`."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from mindspore import dataset

from stepcell.runtime.errors import InputError
from stepcell.runtime.samples import Indexed, Samples, Split, numbers_of
from stepcell.runtime.sources.pipelines import Pipeline
from stepcell.runtime.sources.streams import Stream

log = logging.getLogger(__name__)

_PROBES = 4


def adopt(build: Callable[[], Any], split: Split, seed: int, batch_size: int, ranks: int) -> Samples | None:
    """Call `build`, and return its list, pipeline or iterable as `Samples`."""
    if (found := build()) is None:
        return None
    kind = type(found).__name__
    if isinstance(found, str | os.PathLike) or (isinstance(found, Mapping) and 0 not in found):
        raise InputError(
            f"build_dataset: returned a {kind}. Return the samples of one split, such as a list."
        )
    if isinstance(found, dataset.Dataset):
        found = Pipeline(found, seed, batch_size, ranks)
    elif hasattr(found, "dataset") and getattr(found, "batch_sampler", None) is not None:
        raise InputError(f"build_dataset: a {kind} gives batches. Return its .dataset, which gives samples.")
    elif not isinstance(found, Samples):
        found = _wrapped(found)
    if (found.length if isinstance(found, Stream) else len(found)) == 0:
        raise InputError(f'build_dataset: the "{split}" split is empty. Check --data.')
    if not isinstance(found, Stream):
        return found
    found.rebuild = build
    if split == "val":
        if found.sharded and ranks > 1:
            raise InputError('build_dataset: the "val" split is sharded. Give every rank all of it.')
        if found.length is None:
            found.measure()
    return found


def warn_if_inexact(samples: Samples) -> None:
    """Say that resuming is not bit-exact, if the samples are no function of the seed and their position."""
    if samples.sequential:
        log.info(
            "The training data is a stream, and keeps its own order. Resuming goes on at the same position, "
            "but is not bit-exact if the stream draws random numbers."
        )
    elif isinstance(samples, Indexed) and not all(_repeats(samples, n) for n in range(_PROBES)):
        log.info(
            "The samples differ from one reading to the next, so resuming will not be bit-exact. "
            "With stepcell.Samples and the generator that it is handed, it is."
        )


def _wrapped(found: Any) -> Samples:
    # An `IterableDataset` may inherit a `__getitem__` that only raises.
    streams = any(cls.__name__ == "IterableDataset" for cls in type(found).__mro__)
    if hasattr(found, "__len__") and hasattr(found, "__getitem__") and not streams:
        return Indexed(found)
    if isinstance(found, Iterable):
        # Hugging Face's split_dataset_by_node leaves this mark.
        return Stream(found, sharded=getattr(found, "_distributed", None) is not None)
    raise InputError(
        f"build_dataset: returned a {type(found).__name__}, which can be neither indexed nor iterated. "
        "Return a list, a mindspore.dataset pipeline, or any iterable of samples."
    )


def _repeats(samples: Samples, number: int) -> bool:
    index = number % len(samples)
    first, second = (
        [array.tobytes() for array in numbers_of(samples.sample(index, np.random.default_rng(0)))]
        for _ in range(2)
    )
    return first == second
