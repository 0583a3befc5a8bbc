"""From samples as a source gives them, tuples or dicts, to the arrays that a cell takes in order."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.pictures import FigureRow
from stepcell.runtime.samples import Columns, DictSample, Sample, Samples, as_item, is_numeric, narrowed

log = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any]


@attrs.frozen
class Arguments:
    """The names of the arguments of a cell's `construct`."""

    required: tuple[str, ...]
    optional: tuple[str, ...]

    @classmethod
    def of(cls, cell: Any) -> "Arguments":
        found = inspect.signature(cell.construct).parameters.values()
        named = [own for own in found if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
        required = tuple(own.name for own in named if own.default is own.empty)
        return cls(required, tuple(own.name for own in named[len(required) :]))

    def among(self, keys: Sequence[str]) -> list[str] | None:
        """The arguments in order, if `keys` hold all the required ones. `construct(*batch)` takes every key."""
        if not set(self.required) <= set(keys):
            return None
        given = next((n for n, name in enumerate(self.optional) if name not in keys), len(self.optional))
        return [*self.required, *self.optional[:given]] or list(keys)

    def fits_in_order(self, keys: Sequence[str]) -> bool:
        """Whether `construct` takes one array for each key, and the names that both have are in the same places."""
        pairs = zip(keys, self.required, strict=False)
        return len(keys) == len(self.required) and all(a == b or a not in self.required for a, b in pairs)


@attrs.define(slots=False)
class Batcher:
    """Applies the `collate` hook, and orders a dict's arrays for the cell that takes them."""

    collate: Collate | None = None
    arguments: Callable[[], tuple[Arguments, Arguments]] = lambda: (Arguments((), ()),) * 2
    """Gives the arguments of the network and of the loss. Only dict samples ask for them."""
    scoring: bool = False
    """Whether the arrays are for the network and a metric, and not for the loss."""
    names: Sequence[str] = attrs.field(default=(), init=False)
    """The keys in use, once a dict has been seen."""

    def collated(self, items: list[Any], source: str) -> Sample:
        assert self.collate is not None
        batch = self._bound(as_item(self.collate(items)), f"the batch of {source}", "collate")
        if any(array.shape[:1] != (len(items),) for array in batch):
            raise InputError(
                f"collate: made the shapes {[array.shape for array in batch]} of {len(items)} samples. "
                "Return arrays with one row for each sample."
            )
        return batch

    def alone(self, item: Any, source: str) -> Sample:
        """One sample as it would be in a batch of its own."""
        if self.collate is None:
            return self._bound(item, source, "build_dataset")
        batch = self.collated([item], source)
        row = tuple(array[0, ...] for array in batch)
        return DictSample.of(batch.names, row) if isinstance(batch, DictSample) else row

    def _bound(self, item: Any, source: str, hook: str) -> Sample:
        if isinstance(item, Mapping):
            self.names = self.names or self._names(item, hook)
            if missing := [name for name in self.names if name not in item or not is_numeric(item[name])]:
                raise InputError(f"{hook}: {source} has no numbers under {listed(missing)}, as others do.")
            return DictSample.of(self.names, [narrowed(item[name]) for name in self.names])
        if not isinstance(item, tuple) or not all(map(is_numeric, item)):
            raise InputError(f"{hook}: {source} must be a tuple or a dict of numeric arrays.")
        return item

    def _names(self, item: Mapping[str, Any], hook: str) -> list[str]:
        keys, (network, loss) = [key for key in item if is_numeric(item[key])], self._arguments
        names = loss.among(keys)
        if names is None and isinstance(item, Columns) and loss.fits_in_order(keys):
            return keys
        if names is None:
            raise InputError(
                f"{hook}: the loss takes {', '.join(loss.required)}, but the samples have numbers under "
                f"{listed(keys, 12) or 'no key'}. Name the arguments of its construct as the keys."
            )
        if self.scoring:
            inputs = network.required if set(network.required) <= set(keys) else ()
            return list(dict.fromkeys([*inputs, *names, *keys]))
        if unused := [str(key) for key in item if key not in names]:
            log.info("The loss does not take the samples' %s.", listed(unused))
        return names

    @cached_property
    def _arguments(self) -> tuple[Arguments, Arguments]:
        return self.arguments()


@attrs.frozen
class SingleSamples(Samples):
    """A split as validation reads it: each sample a tuple, collated by itself."""

    samples: Samples
    batcher: Batcher

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def sequential(self) -> bool:  # type: ignore[override]
        return self.samples.sequential

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        item = self.samples.sample(index, rng)
        is_ready = isinstance(item, tuple) and self.batcher.collate is None
        return item if is_ready else self.batcher.alone(item, self.source(index))

    def source(self, index: int) -> str:
        return self.samples.source(index)

    def describe(self) -> str:
        return self.samples.describe()

    def draw(self, sample: Sample) -> FigureRow:
        return self.samples.draw(sample)


def padded(
    arrays: Sequence[ArrayLike], sizes: Sequence[int], axes: int | Sequence[int] = 0, fill: float = 0
) -> NDArray[Any]:
    """Arrays as one batch, for `collate`. Each of their `axes` is padded at its end to one of `sizes`.

    Args:
        arrays: An array for each sample.
        sizes: The sizes to pad to. The smallest that fits is taken, and the step compiles once for each shape.
        axes: The axes of a sample to pad, such as `(1, 2)` for the height and width of (C, H, W).
        fill: The value of the padding.
    """
    found = [narrowed(array) for array in arrays]
    full = [array for array in found if array.size] or found  # An empty list has lost its shape and type.
    shape, chosen = list(full[0].shape), np.atleast_1d(axes) % max(1, full[0].ndim)
    if len({(array.ndim, *np.delete(array.shape, chosen[chosen < array.ndim])) for array in full}) > 1:
        raise InputError(
            f"padded: the shapes {listed([str(a.shape) for a in full])} differ beyond axes={axes}."
        )
    for axis in chosen:
        longest = max(array.shape[axis] for array in full)
        if longest > max(sizes):
            raise InputError(
                f"padded: a sample has the size {longest}, over {max(sizes)}. Add a size, or crop."
            )
        shape[axis] = min(size for size in sizes if size >= longest)
    batch = np.full((len(found), *shape), fill, np.result_type(*{array.dtype for array in full}))
    for row, array in zip(batch, found, strict=True):
        if array.size:
            row[tuple(map(slice, array.shape))] = array
    return batch
