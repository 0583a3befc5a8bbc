"""The contract for inference: prepare, run, decode, draw. Validation, `predict` and `export` share it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Listener
from stepcell.runtime.export.nms import Nms
from stepcell.runtime.export.outputs import largest_difference
from stepcell.runtime.internals import forget_kernels
from stepcell.runtime.io.folder import writing_alone
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.pickling import pack, unpack
from stepcell.runtime.pictures import FigureRow
from stepcell.runtime.samples import Sample, narrowed, shapes, stack
from stepcell.runtime.turns import in_turn, others_first

Outputs = tuple[NDArray[Any], ...]

PLANS = "_stepcell_plans"
"""A network's attribute, if the CPU fast path has set it: what runs it by a plan. See kernels/planned."""
KEPT_SHAPES = 32
_shapes_run: set[tuple[tuple[int, ...], ...]] = set()  # by any network, as MindSpore's cache is the process's


class Predictor:
    """Runs a network on NumPy arrays. As it stands, it hands over a sample's first array and returns the output.

    Any thread may call it: a call, `prepare`, `run`, `decode` and `forward` take turns in the process, also
    where a subclass overrides them. A pickle of it holds the weights.
    """

    resizable: bool = True
    """Whether a dynamic export may free the height and width. False where other sizes run, but mean nothing."""
    listener: Listener | None = None
    """Hears of the progress of `predict`. The verb sets it."""
    nms: Nms | None = None
    """A detector's final suppression, to be written into the exported model."""

    def __init__(self, network: nn.Cell, batch_size: int = 16) -> None:
        self.network = network
        self.batch_size = batch_size

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _take_turns(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "listener"}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pack((type(self), self.__getstate__())),)

    def __copy__(self) -> "Predictor":
        """The copy shares the network, which one by way of `__reduce__` would not."""
        return _made(type(self), self.__getstate__())

    def prepare(self, image: NDArray[Any]) -> Sample:
        """A user's input as a sample that `run` and `decode` take."""
        return (np.asarray(image, np.float32),)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        """Outputs for a batch of samples, each with the batch on axis 0. The place for flip tests and tiling."""
        return self.forward(batch[0])

    def decode(self, sample: Sample, outputs: Outputs) -> Any:
        """One sample's outputs as the prediction that the metric and the user get."""
        return outputs[0] if len(outputs) == 1 else outputs

    def draw(self, sample: Sample, prediction: Any) -> FigureRow:
        """One validation sample's row in `samples.png`."""
        return []

    def ideal(self, sample: Sample) -> Outputs | None:
        """What `run` would give for one validation sample if the network were perfect.

        `check` decodes and scores it, to prove that labels, transforms, decoder and metric agree.
        """
        return None

    def example(self, sample: Sample) -> Sample:
        """The network's inputs for export, from a validation sample. They fix all shapes but dynamic ones."""
        return (narrowed(sample[0])[None],)

    def difference(self, expected: Outputs, actual: Outputs) -> float:
        """How far an exported model's outputs are from the network's."""
        return largest_difference(expected, actual)

    def describe(self) -> dict[str, Any]:
        """The preprocessing and the meaning of the outputs, for the JSON file beside an exported model."""
        return {}

    def predict(self, source: Path, out: Path) -> list[Path]:
        """Predict for a file or folder, write into the folder `out`, and return what was written."""
        files = sorted(source.glob("*.npy")) if source.is_dir() else [source]
        if not files or files[0].suffix != ".npy":
            raise InputError(
                f"--input {source}: this task reads .npy files of one input each. "
                "For pictures and video, return a stepcell.PicturePredictor from build_predictor."
            )
        with writing_alone(out):
            folder, names = OutputFolder(out), [f"{file.stem}.prediction.npy" for file in files]
            folder.reserve(names, files)
            for file, name in zip(files, names, strict=True):
                with folder.writing(name) as partial:
                    np.save(partial, self(np.load(file)))
        return [out / name for name in names]

    def __call__(self, image: NDArray[Any]) -> Any:
        """The prediction for one input."""
        [(_, prediction)] = self.infer([self.prepare(image)])
        return prediction

    def infer(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Any]]:
        """Each sample with its prediction, in order. Neighbours of equal shapes share a batch."""
        for group in batches(samples, self.batch_size_for):
            outputs = self.run(*stack(group))
            for row, sample in enumerate(group):
                yield sample, self.decode(sample, tuple(output[row] for output in outputs))

    def batch_size_for(self, sample: Sample) -> int:
        """How many samples of these shapes share a batch."""
        return self.batch_size

    def forward(self, *inputs: NDArray[Any]) -> Outputs:
        """The bare network. It runs uncompiled, so that a new shape costs no compilation."""
        _shapes_run.add(tuple(map(np.shape, inputs)))
        if len(_shapes_run) > KEPT_SHAPES:
            forget_kernels()
            _shapes_run.clear()
        tensors = [ms.Tensor(np.ascontiguousarray(narrowed(array))) for array in inputs]
        with by_plans(self.network):
            outputs = self.network(*tensors)
        return tuple(x.asnumpy() for x in (outputs if isinstance(outputs, tuple | list) else (outputs,)))


def by_plans(network: nn.Cell) -> AbstractContextManager[None]:
    """Within the block, the parts of the network that have plans run by them."""
    plans = vars(network).get(PLANS)
    return plans.in_use() if plans else nullcontext()


def _take_turns(kind: type[Predictor]) -> None:
    """Wrap the methods that `kind` brings, itself or by a mixin. `predict` lets other threads in between batches."""
    wrappers: dict[str, Any] = dict.fromkeys(("__call__", "prepare", "run", "decode", "forward"), in_turn)
    for name, wrap in (wrappers | {"predict": others_first()}).items():
        owner = next(base for base in kind.__mro__ if name in vars(base))
        method = vars(owner)[name]
        if (owner is kind or not issubclass(owner, Predictor)) and inspect.isfunction(method):
            setattr(kind, name, wrap(method))


_take_turns(Predictor)


def _unpickled(packed: bytes) -> Predictor:
    return _made(*unpack(packed))


def _made(kind: type[Predictor], state: dict[str, Any]) -> Predictor:
    predictor = kind.__new__(kind)
    getattr(predictor, "__setstate__", vars(predictor).update)(state)
    return predictor


def batches(samples: Iterable[Sample], size_for: Callable[[Sample], int]) -> Iterator[list[Sample]]:
    """Runs of at most `size_for(sample)` consecutive samples of equal shapes."""
    group: list[Sample] = []
    for sample in samples:
        if group and shapes(sample) != shapes(group[0]):
            yield group
            group = []
        group.append(sample)
        if len(group) >= size_for(sample):
            yield group
            group = []
    if group:
        yield group
