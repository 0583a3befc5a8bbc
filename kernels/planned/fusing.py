"""Merges elementwise steps into the kernels before them, which apply them as they store their sums."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepcell.kernels.layouts import Kind, Operation
from stepcell.kernels.planned.steps import Call, Step
from stepcell.kernels.planned.views import Buffer, View

_FINISHING = {Kind.PRODUCT, Kind.WINOGRAD, Kind.DEPTHWISE, Kind.MAX_POOL, Kind.RESIZE, Kind.LAYER_NORM}
_COMMUTING = {Operation.ADD, Operation.MULTIPLY}


def fused(steps: Sequence[Step | Call], outputs: Sequence[View]) -> list[Step | Call]:
    """The same computation in fewer steps. One that takes in a map moves to its place, and writes its output."""
    readers = Counter(view.buffer for view in (*outputs, *(view for step in steps for view in step.reads)))
    writers: dict[Buffer, list[Any]] = defaultdict(list)
    kept: dict[Step | Call, None] = {}
    for step in steps:
        merged: list[Any] = [step]
        if isinstance(step, Step) and step.kind == Kind.MAP and step.out.is_whole:
            sources = list(step.sources)
            for x, *other in [sources[::-1], sources] if step.operation in _COMMUTING else [sources]:
                if readers[x.buffer] == 1 and _take_in(writers[x.buffer], step, x, *other):
                    merged = writers.pop(x.buffer)
                    break
        for own in merged:
            kept.pop(own, None)
            kept[own] = None
            for view in own.writes:
                writers[view.buffer].append(own)
    return list(kept)


def _take_in(writers: list[Any], step: Step, x: View, other: View | None = None) -> bool:
    """Let the `writers` of `x` do the map `step` too, if they can. A transposed convolution has several."""
    if not writers or not all(isinstance(own, Step) and own.kind in _FINISHING for own in writers):
        return False
    first, operation = writers[0], step.operation
    if first.operation != Operation.COPY or not (x.is_whole and x.has_strides(step.out.strides)):
        return False
    channels, order = first.out.shape[3], x.memory_order
    rows = other and other.transposed(order).reshaped((x.size // channels, channels))
    changes: dict[str, Any]
    if other is None:
        changes = {"operation": operation}
    elif rows and rows.buffer.array is not None and (rows.strides[0] == 0 or rows.shape[0] == 1):
        values = rows.buffer.array[rows.offset + rows.strides[1] * np.arange(channels)]
        if operation == Operation.ADD:
            changes = {"shift": first.shift + values}
        elif operation == Operation.MULTIPLY and first.skip is None:
            changes = {"scale": first.scale * values, "shift": first.shift * values}
        else:
            changes = {"operation": operation, "operand": values}
    elif operation == Operation.ADD and first.skip is None and first.out.is_whole:
        skip = other.transposed(order).reshaped(first.out.shape)
        if skip is None or (channels > 1 and skip.strides[3] != 1):
            return False
        changes = {"skip": skip}
    else:
        return False
    for own in writers:
        own.out = own.out._replace(buffer=step.out.buffer)
        for name, value in changes.items():
            setattr(own, name, value)
    return True
