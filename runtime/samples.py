"""The contract for data: samples by index, and the order in which they are drawn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import FigureRow, Panel

Split = Literal["train", "val"]
Sample = tuple[NDArray[Any], ...]
Facts = dict[str, Any]

_NARROW: dict[np.dtype[Any], type] = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


class Columns(dict[str, Any]):
    """A row of a pipeline. Where its names are not those of `construct`, its order counts, as with `Model`."""


class DictSample(tuple[NDArray[Any], ...]):
    """A dict sample as predictors and metrics get it: `sample[0]` and `sample["label"]` both work."""

    names: Sequence[str]

    @classmethod
    def of(cls, names: Sequence[str], arrays: Iterable[NDArray[Any]]) -> "DictSample":
        sample = cls(arrays)
        sample.names = names
        return sample

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return dict(zip(self.names, self, strict=True))[key]
        return super().__getitem__(key)


@attrs.frozen(kw_only=True)
class Source:
    """The user's data flags, with archives and URLs fetched. Without `data`, a task has demo data."""

    data: Path | None = None
    val_data: Path | None = None
    train_split: str | None = None
    val_split: str | None = None
    skip_bad: bool = False
    seed: int = 0
    data_format: str | None = None
    bit_depth: int | None = None


@attrs.frozen
class Audit:
    """What `check` found in one split."""

    counts: Mapping[str, int | str] = attrs.field(factory=dict)
    """Rows of the report, such as `{"images": 205, "class RBC": 2382, "sizes": "640x480"}`."""
    warnings: Sequence[str] = ()
    """Things that training goes on with, such as labels that were dropped, and why."""
    errors: Sequence[str] = ()
    """Things that would end or ruin a run, such as unreadable files."""
    files: Sequence[Path] = ()
    """The image files, in which `check` looks for duplicates between training and validation."""


class Samples(ABC):
    """One split of a data set. Without `collate`, training samples all have the same shapes."""

    sequential = False
    """Whether the split can only be read in order, and the order may differ between passes."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in one epoch."""

    @abstractmethod
    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """The network's input, then whatever the loss, the decoder and the metric need; or a dict of them.

        Take all randomness from `rng`. It is a function of the seed, the epoch and the index, and in
        validation of the index alone, so that workers, ranks and resuming change nothing.
        """

    def source(self, index: int) -> str:
        """Where a sample comes from, for messages: usually its file."""
        return f"sample {index}"

    def facts(self) -> Facts:
        """What the network and the predictor must know of the data, such as class names, as JSON values."""
        return {}

    def describe(self) -> str:
        """A few words for the header."""
        return f"{len(self):,} samples"

    def audit(self) -> Audit:
        """Read everything, for `check`. Whatever is cheap to find is raised or logged when the split is built."""
        errors = []
        for index in range(len(self)):
            try:
                if not is_finite(self.sample(index, np.random.default_rng(index))):
                    errors.append(f"{self.source(index)} holds NaN or infinity.")
            except InputError as error:
                errors.append(str(error))
        return Audit({"samples": len(self)}, errors=errors)

    def draw(self, sample: Sample) -> FigureRow:
        """A training sample with its labels, for `check`. By default, each array that looks like an image."""
        images = [array for array in sample if array.ndim == 3 and array.shape[0] in (1, 3)]
        labels = ", ".join(str(array) for array in sample if array.ndim == 0)
        return [Panel(labels, _stretch(image).transpose(1, 2, 0)) for image in images]


class Indexable(Protocol):
    """A list, or a random-access source as `GeneratorDataset` takes it."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Indexed(Samples):
    """Any indexable object as `Samples`."""

    def __init__(self, items: Indexable) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return as_item(self.items[index])

    def facts(self) -> Facts:
        """The names of a Hugging Face data set's classes."""
        features = getattr(self.items, "features", None)
        columns = features.values() if isinstance(features, Mapping) else ()
        labels = [column.names for column in columns if type(column).__name__ == "ClassLabel"]
        return {"classes": list(labels[0])} if len(labels) == 1 else {}


class Sampler(ABC):
    """The order of indices in an epoch. The loader deals them out to batches and ranks."""

    @abstractmethod
    def __len__(self) -> int:
        """The length of every epoch's order."""

    @abstractmethod
    def order(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """One epoch's indices. `rng` is a function of the seed and the epoch."""


@attrs.frozen
class Shuffled(Sampler):
    """Every sample once an epoch."""

    count: int

    def __len__(self) -> int:
        return self.count

    def order(self, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.permutation(self.count)


def as_item(item: Any) -> Any:
    """A source's item as a tuple or a dict. Its numbers become arrays; text and the like stay, for `collate`."""
    if isinstance(item, Mapping):
        kind = Columns if isinstance(item, Columns) else dict
        return kind((key, _as_array(value)) for key, value in item.items())
    return tuple(map(_as_array, item if isinstance(item, tuple | list) else (item,)))


def is_numeric(value: Any) -> bool:
    array = _as_array(value)
    return isinstance(array, np.ndarray) and array.dtype.kind in "biuf"


def numbers_of(item: Any) -> list[NDArray[Any]]:
    return [np.asarray(x) for x in (item.values() if isinstance(item, Mapping) else item) if is_numeric(x)]


def label_of(sample: Sample) -> NDArray[Any]:
    """The array under the key `label`, or else the second."""
    return sample["label" if isinstance(sample, DictSample) and "label" in sample.names else 1]  # type: ignore[index]


def stack(samples: Sequence[Sample]) -> Sample:
    """Samples of equal shapes as one batch."""
    return tuple(np.stack(column) for column in zip(*samples, strict=True))


def shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [np.shape(array) for array in sample]


def is_finite(arrays: Sequence[NDArray[Any]]) -> bool:
    return all(np.isfinite(array).all() for array in numbers_of(arrays))


def narrowed(value: Any) -> NDArray[Any]:
    """`value` as an array, with float64 and int64 as the 32-bit types that networks and losses take."""
    array = np.asarray(value)
    narrow = _NARROW.get(array.dtype)
    return array if narrow is None else array.astype(narrow)


def _as_array(value: Any) -> Any:
    try:
        array = narrowed(value)
    except ValueError:
        return value
    return array if array.dtype.kind in "biuf" else value


def _stretch(image: NDArray[Any]) -> NDArray[Any]:
    return (image - image.min()) / max(float(np.ptp(image)), 1e-12)
