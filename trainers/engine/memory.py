"""Refusing a batch that cannot fit, before the system kills the process for it without a word."""

import logging
import math
import resource
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import psutil
from mindspore import nn

from stepcell.runtime.errors import InputError
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.samples import Sample, narrowed
from stepcell.runtime.state import cells_of, state_of
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.assembly import casts

log = logging.getLogger(__name__)

_USUAL_EXCESS = 3  # Gradients and the operators' own buffers come on top of the estimate.
_COPIES = 3  # of a batch: its samples, their stack, and the tensors
_SAMPLE_OVERHEAD = 200  # bytes of Python objects
_MOST_GROWTH = 4000  # No usual network's activations are more than this many times its input.
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_fit(config: TrainConfig, sample: Sample, network: nn.Cell, copy: Callable[[], nn.Cell]) -> None:
    """The estimate is a lower bound, so what is refused could never have run."""
    data = sum(narrowed(array).nbytes for array in sample)
    each, room = _COPIES * data + _SAMPLE_OVERHEAD, memory_limit()
    if config.device_target == "CPU" and config.batch_size * data * _MOST_GROWTH > room:
        trained = {path.rpartition(".")[0] for path, p in state_of(network).items() if p.requires_grad}
        each += _activations(copy(), sample, trained) // (2 if casts(config, "CPU") else 1)
    need = each * config.batch_size
    facts = (
        f"--batch_size {config.batch_size}: a batch needs at least {need / 1e9:,.1f} GB, "
        f"and this process may use {room / 1e9:,.1f} GB."
    )
    if need > room:
        raise InputError(
            f"{facts} Take a batch well below {max(2, room // each):,} or smaller samples; "
            "--accumulate adds batches up."
        )
    if need * _USUAL_EXCESS > room:
        log.warning("%s If the system kills the run, take a smaller batch and raise --accumulate.", facts)


def memory_limit() -> int:
    """The machine's memory and swap, or less where a container or `ulimit` says so."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _GROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) + psutil.swap_memory().total)
    return min(limit for limit in limits if limit > 0)


def _activations(network: nn.Cell, sample: Sample, trained: Collection[str]) -> int:
    """The bytes that one sample's backward pass needs: the input of each layer with trained weights."""
    inputs: dict[int, ms.Tensor] = {}

    def note(cell: nn.Cell, given: tuple[Any, ...], output: Any) -> None:
        inputs.update({id(x): x for x in given[:1] if isinstance(x, ms.Tensor)})

    # A network that takes more than a sample's first array goes unmeasured.
    with ExitStack() as stack, uncompiled(), suppress(Exception):
        for path, cell in cells_of(network):
            if path.rstrip(".") in trained and isinstance(
                cell, nn.Conv2d | nn.Conv2dTranspose | nn.BatchNorm2d
            ):
                stack.callback(cell.register_forward_hook(note).remove)
        network(ms.Tensor(np.ascontiguousarray(narrowed(sample[0])[None])))
    return sum(4 * math.prod(x.shape) for x in inputs.values())
