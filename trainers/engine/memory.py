"""Refusing work that cannot fit, before the system kills the process for it without a word."""

import logging
import resource
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import psutil

from stepcell.runtime import workspace
from stepcell.runtime.errors import InputError
from stepcell.runtime.internals import note_of, set_note, tensors_in
from stepcell.runtime.process import environment
from stepcell.runtime.process.device import Device, uncompiled
from stepcell.runtime.samples import Sample, narrowed
from stepcell.runtime.state import restore, snapshot, state_of
from stepcell.runtime.turns import turn
from stepcell.trainers.step import TrainStep

log = logging.getLogger(__name__)

_DOUBT = 1.5  # The estimate may be this many times too low.
_BATCH_COPIES = 3  # its samples, their stack, and the tensors
_WEIGHT_COPIES = 3  # beside those that exist: the gradient, the validated network, and what is being saved
_QUICKLY_MEASURED = 2 * 10**9  # bytes for one sample
_RUNTIME = 7 * 10**8  # bytes of Python, MindSpore and a restorer's weights
_SAMPLE_OVERHEAD = 200  # bytes of Python objects
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A compiled step holds these operators' outputs once. Measured, it takes twice the outputs of any other.
_LEAN = {"Custom", "Conv2D", "BatchNorm", "ReLU"}


def require_fit(steps: list[TrainStep], sample: Sample, batch_size: int, device: Device) -> None:
    """Raises `InputError` if a batch of samples like this one needs more memory than there is."""
    arrays = [np.ascontiguousarray(narrowed(array)[None]) for array in sample]
    data, weights = sum(array.nbytes for array in arrays), [w for step in steps for w in step.weights]
    room = min(
        device.ranks.gather(memory_limit())
    )  # A loss may hold collectives, so all ranks must act alike.
    each = _BATCH_COPIES * data + _SAMPLE_OVERHEAD
    fixed = psutil.Process().memory_info().rss + _WEIGHT_COPIES * sum(weight.nbytes for weight in weights)
    # Measuring takes a forward pass. It is spared where even a channel for each row of each weight would fit.
    rows = sum(weight.shape[0] for weight in weights if weight.ndim)
    most = max(room // batch_size, _QUICKLY_MEASURED)
    if device.target == "CPU" and batch_size * data * rows * _DOUBT > room:
        tally = max((_measured(step.network, arrays, most) for step in steps), key=lambda tally: tally.each)
        each, fixed = each + tally.each, fixed + tally.shared
    need, is_whole = fixed + each * batch_size, each <= most
    facts = (
        f"--batch_size {batch_size}: a step needs {'about' if is_whole else 'more than'} {need / 1e9:,.1f} GB, "
        f"and this process may use {room / 1e9:,.1f} GB."
    )
    if need > room:
        safe = int((room / _DOUBT - fixed) // each) if is_whole else 0
        fix = (
            f"a batch of {safe:,} or less"
            if safe > 0
            else "a smaller batch, smaller samples or a smaller network"
        )
        raise InputError(f"{facts} Take {fix}; --accumulate adds batches up.")
    if need * _DOUBT > room:
        log.warning("%s If the system kills the run, take a smaller batch and raise --accumulate.", facts)


def memory_limit() -> int:
    """This rank's share of the machine's memory and swap, or less where a container or `ulimit` says so."""
    shared = [psutil.virtual_memory().total]
    for path in _GROUP_LIMITS:
        with suppress(OSError, ValueError):
            shared.append(int(Path(path).read_text()))
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    share = (min(shared) + psutil.swap_memory().total) // environment.local_size()
    return min(limit for limit in (share, *own) if limit > 0)


def runtime_memory() -> int:
    """What the process takes of `memory_limit` without any work. A `ulimit` counts what is only reserved, too."""
    limit, used = memory_limit(), psutil.Process().memory_info()
    if limit == resource.getrlimit(resource.RLIMIT_AS)[0]:
        return int(_RUNTIME + used.vms - used.rss)
    if limit == resource.getrlimit(resource.RLIMIT_DATA)[0]:
        return int(_RUNTIME + max(getattr(used, "data", 0) - used.rss, 0))
    return _RUNTIME


def peak_of(run: Callable[[], object]) -> int:
    """The most bytes that operators' outputs and workspaces take at one time during an uncompiled `run()`."""
    peak = _Peak()
    before = workspace.watcher.set(peak.count)
    try:
        with turn(), peak:
            run()
    finally:
        workspace.watcher.reset(before)
    return peak.most


class _Peak(ms.MsDispatchMode):
    def __init__(self) -> None:
        self.now, self.most = 0, 0

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        result = func(*args)
        for tensor in tensors_in(result):
            self.count(tensor)
        return result

    def count(self, memory: Any) -> None:
        self.now += memory.nbytes
        self.most = max(self.most, self.now)
        weakref.finalize(memory, self._release, memory.nbytes)

    def _release(self, size: int) -> None:
        self.now -= size


class _Tally(ms.MsDispatchMode):
    """The bytes that a step takes for a forward pass's operators: for `each` sample, and `shared` by a batch.

    What follows from the weights alone is shared. The pass is ended once `each` is over `most`.
    """

    def __init__(self, most: int) -> None:
        self.most, self.each, self.shared = most, 0, 0

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        result = func(*args)
        size = sum(tensor.nbytes for tensor in tensors_in(result)) * (1 if func.name in _LEAN else 2)
        floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
        if all(tensor.param_info is not None or note_of(tensor) is self for tensor in floats):
            self.shared += size
            for tensor in tensors_in(result):
                set_note(tensor, self)
        else:
            self.each += size
        if self.each > self.most:
            raise MemoryError
        return result


def _measured(loss: ms.nn.Cell, arrays: list[Any], most: int) -> _Tally:
    """From an uncompiled forward pass of one sample, which keeps no activation and leaves the loss as it was."""
    tally, tensors = _Tally(most), [ms.Tensor(array) for array in arrays]
    state = {path: parameter for path, parameter in state_of(loss).items() if not parameter.requires_grad}
    before = snapshot(state)
    # A loss that cannot take a single sample counts as far as it came. Its faults are the first step's to report.
    with uncompiled(), suppress(Exception), tally:
        loss.construct(*tensors)  # A call of a step's own cell would record a gradient.
    restore(state, before)
    return tally
