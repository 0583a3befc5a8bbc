"""Steps that are ready to run: in routines, each of which is one call into C++ and has its memory laid out."""

import ctypes
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.layouts import VIEW_AXES, Kind, StepRecord, ViewRecord, flattened
from stepcell.kernels.planned.fusing import fused
from stepcell.kernels.planned.packing import CACHE_LINE, Floats, Packer, aligned
from stepcell.kernels.planned.steps import Builder, Call, Step, map_views
from stepcell.kernels.planned.views import Buffer, View

Arrays = dict[Buffer, NDArray[Any]]
Allocate = Callable[[int], Floats]

_ABSOLUTE, _WORKSPACE = 0, 1  # the first two bases, as in native/steps.cc
_NO_VIEW = ViewRecord(_ABSOLUTE, 0, (0,) * VIEW_AXES, (0,) * VIEW_AXES)
_MOST_WORKSPACE = 16 << 20  # floats of a sample that a thread takes alone


class Program:
    """A builder's steps, from `inputs` to `outputs`, which are row-major. It holds no memory between its calls."""

    def __init__(
        self, builder: Builder, inputs: Sequence[View], outputs: Sequence[View], threads: int
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        parts = list(_parts(fused(builder.steps, outputs)))
        touched = [{x.buffer for step in part for x in (*step.reads, *step.writes)} for part in parts]
        users: dict[Buffer, list[int]] = {x.buffer: [-1] for x in inputs}
        for number, buffers in enumerate([*touched, {x.buffer for x in outputs}]):
            for buffer in buffers:
                users.setdefault(buffer, []).append(number)
        shared = {buffer for buffer, numbers in users.items() if len(numbers) > 1}
        self.parts = [
            part[0] if isinstance(part[0], Call) else Routine(part, shared, builder.packer, threads)
            for part in parts
        ]
        self.finished = [[b for b in buffers if users[b][-1] == n] for n, buffers in enumerate(touched)]

    def __call__(self, inputs: Sequence[NDArray[Any]], allocate: Allocate) -> list[NDArray[Any]]:
        arrays = {view.buffer: np.ravel(array) for view, array in zip(self.inputs, inputs, strict=True)}
        for part, finished in zip(self.parts, self.finished, strict=True):
            if isinstance(part, Call):
                results = part.function(*(_array(view, arrays) for view in part.reads))
                arrays |= {x.buffer: y.reshape(x.size) for x, y in zip(part.writes, results, strict=True)}
            else:
                part.run(arrays, allocate)
            for buffer in finished:
                arrays.pop(buffer, None)
        return [_array(view, arrays) for view in self.outputs]


class Routine:
    """Steps in a row. The buffers that are not `shared` with others lie in a workspace, and take turns in it.

    Where no step mixes samples, each thread takes a few of them through all steps while they are in its cache.
    """

    def __init__(
        self, steps: Sequence[Step], shared: Collection[Buffer], packer: Packer, threads: int
    ) -> None:
        self.library = packer.library
        views = [_views(step) for step in steps]
        uses = [[x.buffer for x in own if x and x.buffer.array is None] for own in views]
        self.outer = list(dict.fromkeys(buffer for own in uses for buffer in own if buffer in shared))
        inner = [[buffer for buffer in own if buffer not in shared] for own in uses]
        count = views[0][0].shape[0]
        self.samples = count if all(_keeps_samples_apart(x, count) for own in views for x in own if x) else 1
        offsets, self.floats = _laid_out(inner, self.samples)
        self.group, self.workers = _group(steps, self.samples, self.floats, threads), threads
        offsets = {buffer: offset * (self.group or self.samples) for buffer, offset in offsets.items()}
        bases = {buffer: number for number, buffer in enumerate(self.outer, _WORKSPACE + 1)}

        def record(x: View | None) -> ViewRecord:
            if x is None:
                return _NO_VIEW
            if x.buffer.array is None:
                base, offset = bases.get(x.buffer, _WORKSPACE), offsets.get(x.buffer, 0) + x.offset
            else:
                base, offset = _ABSOLUTE, x.buffer.array.ctypes.data + 4 * x.offset
            more = VIEW_AXES - len(x.shape)
            return ViewRecord(base, offset, x.shape + (1,) * more, x.strides + (0,) * more)

        constants = [_constants(step) for step in steps]
        firsts = itertools.accumulate(map(len, views), initial=0)
        rows = [_record(*each) for each in zip(steps, constants, firsts, strict=False)]
        self.tables = (
            np.array(rows, np.int64),
            np.array([flattened(record(x)) for own in views for x in own], np.int64),
        )
        self._addressed = steps, constants

    def run(self, arrays: Arrays, allocate: Allocate) -> None:
        """Adds what it writes to `arrays`."""
        for buffer in self.outer:
            if buffer not in arrays:
                arrays[buffer] = aligned(buffer.size, allocate)
        # Groups touch less of it, but its size decides on tiles, which must not follow the count of threads.
        workspace = aligned(self.samples * self.floats, allocate)
        addresses = [0, workspace.ctypes.data, *(arrays[buffer].ctypes.data for buffer in self.outer)]
        (steps, views), word = self.tables, ctypes.c_int64
        bases = (word * len(addresses))(*addresses)
        sizes = map(word, (self.floats * self.group, self.samples, self.group, self.workers))
        if self.library.run_steps(
            steps.ctypes, word(len(steps)), views.ctypes, word(len(views)), bases, *sizes
        ):
            raise MemoryError


def _parts(steps: Sequence[Step | Call]) -> Iterator[list[Any]]:
    """Runs of steps, and lone calls. A call that needs nothing of the steps before it does not break their run."""
    run: list[Step] = []
    written: set[Buffer] = set()
    for step in steps:
        if isinstance(step, Step):
            run.append(step)
            written.add(step.out.buffer)
            continue
        if any(view.buffer in written for view in step.reads):
            yield run
            run, written = [], set()
        yield [step]
    if run:
        yield run


def _views(step: Step) -> list[Any]:
    out, *sources = map_views(step) if step.kind == Kind.MAP else (step.out, *step.sources)
    return [out, step.skip, step.gate, *sources]


def _keeps_samples_apart(x: View, samples: int) -> bool:
    each, axes = x.buffer.size // samples, zip(x.shape[1:], x.strides[1:], strict=True)
    last = x.offset + sum((length - 1) * step for length, step in axes)
    return x.shape[0] == samples and (x.buffer.array is not None or (x.strides[0] == each and last < each))


def _group(steps: Sequence[Step], samples: int, floats: int, threads: int) -> int:
    """How many samples, of so many `floats` each, a thread takes at a time. With 0, the threads share each step."""
    if samples < max(threads, 2) or floats > _MOST_WORKSPACE:
        return 0
    # Each group reads all the weights, so it should write at least as much.
    weights = sum(step.weights.size for step in steps if step.weights is not None)
    group = min(-(-max(weights, 1) * samples // sum(step.out.size for step in steps)), samples // threads)
    # The thread that ends last sets the time.
    while group and -(-samples // (group * threads)) * group * threads > 1.1 * samples:
        group -= 1
    return group


def _laid_out(uses: Sequence[Sequence[Buffer]], samples: int) -> tuple[dict[Buffer, int], int]:
    """For one sample, an offset for each buffer that some steps use, and the floats of all: the first gap that fits."""
    last = {buffer: number for number, own in enumerate(uses) for buffer in own}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for number, own in enumerate(uses):
        live = [span for span in live if span[2] >= number]
        for buffer in own:
            if buffer not in offsets:
                start, size = 0, -(-buffer.size // (samples * CACHE_LINE)) * CACHE_LINE
                for begin, end, _ in sorted(live):
                    if begin - start < size:
                        start = end
                offsets[buffer], total = start, max(total, start + size)
                live.append((start, start + size, last[buffer]))
    return offsets, total


def _constants(step: Step) -> Floats | None:
    if step.kind == Kind.MAP:
        return None
    rows = np.empty((3, step.out.shape[3]), np.float32)
    rows[0], rows[1], rows[2] = step.scale, step.shift, step.operand
    return rows


def _record(step: Step, constants: Floats | None, first_view: int) -> StepRecord:
    weights, rows = (0 if array is None else array.ctypes.data for array in (step.weights, constants))
    head = step.kind, first_view, len(step.sources), step.operation, weights, rows, step.bfloat16
    return StepRecord(*head, *step.window.size, *step.window.stride, *step.window.dilation, *step.corner)


def _array(view: View, arrays: Arrays) -> NDArray[Any]:
    memory = arrays[view.buffer] if view.buffer.array is None else view.buffer.array
    return memory[view.offset : view.offset + view.size].reshape(view.shape)
