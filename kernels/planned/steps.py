"""The steps of a plan, and how to make them. A picture is a view of (N, H, W, C) here."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.kernels.layouts import VIEW_AXES, Kind, Operation
from stepcell.kernels.planned.packing import Floats, Packer
from stepcell.kernels.planned.views import View, merged_axes
from stepcell.kernels.stages import Pair, Window

# With fewer input channels or pixels, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_PIXELS = 8, 16


class Unplannable(Exception):
    """The network does something that a plan cannot hold, and so runs operator by operator."""


@attrs.define(eq=False)
class Step:
    """out = operation((what the kernel of `kind` makes of the sources) * scale + shift + skip, operand).

    `scale`, `shift` and `operand` are numbers, or have one for each channel. A map is only its operation, on its
    sources. native/steps.h has the kernels.
    """

    kind: Kind
    out: View
    sources: Sequence[View]
    weights: Floats | None = None
    bfloat16: bool = False
    window: Window = Window()
    corner: Pair = (0, 0)  # the padding at the top and the left, which may be negative
    gate: View | None = None  # (N, 1, 1, C): scales the input of a product
    scale: Any = 1.0
    shift: Any = 0.0
    skip: View | None = None
    operation: Operation = Operation.COPY
    operand: Any = 0.0

    @property
    def reads(self) -> list[View]:
        return [view for view in (*self.sources, self.gate, self.skip) if view is not None]

    @property
    def writes(self) -> list[View]:
        return [self.out]


@attrs.frozen(eq=False)
class Call:
    """What has no kernel here: `function` takes an array for each of `reads`, and gives one for each of `writes`."""

    function: Callable[..., Sequence[NDArray[Any]]]
    reads: Sequence[View]
    writes: Sequence[View]


@attrs.define(eq=False)
class Joined:
    """Pictures side by side in their channels, times a `gate`. A convolution reads them where they lie."""

    parts: Sequence[View]
    gate: View | None = None
    _copy: View | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.parts[0].shape[:3], sum(part.shape[3] for part in self.parts)

    def view(self, builder: "Builder") -> View:
        """For any other reader."""
        if self._copy is None and len(self.parts) == 1 and self.gate is None:
            self._copy = self.parts[0]
        elif self._copy is None:
            self._copy, start = View.new(self.shape), 0
            for part in self.parts:
                place = 3, start, part.shape[3]
                gates = [self.gate.sliced(*place)] if self.gate else []
                operation = Operation.MULTIPLY if gates else Operation.COPY
                builder.map(operation, part, *gates, out=self._copy.sliced(*place))
                start += part.shape[3]
        return self._copy


@attrs.define
class Builder:
    """Collects steps. Each method returns the view of its result."""

    packer: Packer
    steps: list[Step | Call] = attrs.field(factory=list)
    _copies: dict[View, View] = attrs.field(factory=dict)

    def add(self, kind: Kind, out: View, sources: Sequence[View], **fields: Any) -> View:
        self.steps.append(Step(kind, out, sources, **fields))
        return out

    def map(self, operation: Operation, *operands: View, out: View | None = None) -> View:
        """Elementwise, with broadcasting. The result lies in memory as its last full operand does."""
        shape = np.broadcast_shapes(*(view.shape for view in operands))
        sources = [view.broadcast(shape) for view in operands]
        if out is None:
            full = [view for view in operands if view.shape == shape and min(view.strides, default=1) > 0]
            varying = [view for view in full if view.buffer.array is None]
            out = (varying or full or [View.new(shape)])[-1].like()
        last = out.memory_order[-1:]
        if operation != Operation.COPY and any(out.shape[axis] > 1 for axis in last):
            sources = [
                x if x.strides[last[0]] in (0, 1) else self.map(Operation.COPY, x, out=out.like())
                for x in sources
            ]
        return self.add(Kind.MAP, out, sources, operation=operation)

    def row_major(self, x: View) -> View:
        if not x.is_row_major and x not in self._copies:
            self._copies[x] = self.map(Operation.COPY, x, out=View.new(x.shape))
        return self._copies.get(x, x)

    def reshaped(self, x: View, shape: Sequence[int]) -> View:
        return x.reshaped(shape) or self.reshaped(self.row_major(x), shape)

    def dense_rows(self, x: View) -> View:
        """With the last axis dense, as the kernels read it."""
        return x if x.strides[-1] == 1 or x.shape[-1] == 1 else self.row_major(x)

    def convolve(
        self, x: Joined, filters: Floats, window: Window, out: View | None = None, corner: Pair | None = None
    ) -> View:
        """`filters` are (outputs, inputs, height, width), with one input where they are depthwise."""
        count, height, width, channels = x.shape
        out = out or View.new((count, *window.output_size((0, 0, height, width)), len(filters)))
        is_dense_3x3 = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        kind = Kind.PRODUCT
        if filters.shape[1] != channels:
            kind, x = Kind.DEPTHWISE, Joined([x.view(self)])
        elif is_dense_3x3 and channels >= _LEAST_CHANNELS and height * width >= _LEAST_PIXELS:
            kind = Kind.WINOGRAD
            if x.gate or any(part.shape[3] % self.packer.lanes for part in x.parts[:-1]):
                x = Joined([x.view(self)])
        return self.add(
            kind,
            out,
            [self.dense_rows(part) for part in x.parts],
            weights=self.packer.packed(kind, filters),
            bfloat16=self.packer.rounds(kind, filters),
            window=window,
            corner=corner or _corner(window, x.shape, out.shape),
            gate=x.gate and self.dense_rows(x.gate),
        )

    def deconvolve(self, x: Joined, filters: Floats, window: Window) -> View:
        """A transposed convolution, as an ordinary one for each place of an output pixel within the stride."""
        count, height, width, _ = x.shape
        out = View.new((count, *window.output_size((0, 0, height, width), True), len(filters)))
        corner = _corner(window, out.shape, x.shape)
        for phase in np.ndindex(*map(min, window.stride, out.shape[1:3])):
            part, taps, pads = out, filters, []
            for axis, (start, step) in enumerate(zip(phase, window.stride, strict=True)):
                ahead, first = divmod(start + corner[axis], step)
                taps = np.flip(taps[(slice(None),) * (2 + axis) + (slice(first, None, step),)], 2 + axis)
                part = part.sliced(1 + axis, start, len(range(start, out.shape[1 + axis], step)), step)
                pads.append(taps.shape[2 + axis] - 1 - ahead)
            self.convolve(x, taps, Window((taps.shape[2], taps.shape[3])), part, (pads[0], pads[1]))
        return out

    def max_pool(self, x: View, window: Window) -> View:
        out = View.new((x.shape[0], *window.output_size((0, *x.shape[:3])), x.shape[3]))
        corner = _corner(window, x.shape, out.shape)
        return self.add(Kind.MAX_POOL, out, [self.dense_rows(x)], window=window, corner=corner)

    def resize(self, x: View, rows: Floats, columns: Floats) -> View:
        """Bilinear, from the place in `x` of each new row and column."""
        out = View.new((x.shape[0], len(rows), len(columns), x.shape[3]))
        places = np.hstack([rows.clip(0, x.shape[1] - 1), columns.clip(0, x.shape[2] - 1)])
        return self.add(Kind.RESIZE, out, [self.dense_rows(x)], weights=places.astype(np.float32))

    def normalise(self, x: View, epsilon: float) -> View:
        """Each pixel's channels, to mean 0 and variance 1."""
        return self.add(Kind.LAYER_NORM, View.new(x.shape), [self.dense_rows(x)], weights=_floats(epsilon))

    def moments(self, x: Joined, deviations: float = 0, least_variance: float = 0) -> View:
        """(N, 1, 1, C): each channel's mean, plus so many standard deviations."""
        out, start = View.new((x.shape[0], 1, 1, x.shape[3])), 0
        for part in [x.view(self)] if x.gate else x.parts:
            place, weights = out.sliced(3, start, part.shape[3]), _floats(deviations, least_variance)
            self.add(Kind.MOMENTS, place, [self.dense_rows(part)], weights=weights)
            start += part.shape[3]
        return out

    def attend(
        self, sources: Sequence[View], mask: View | None, bias: View | None, *, heads: int, scale: float
    ) -> View:
        """Queries, keys and values (N, tokens, width), and what `Attend` adds to the logits."""
        out = View.new(sources[0].shape)
        first, *rest = (
            self.reshaped(self.dense_rows(x), (*x.shape[:2], heads, x.shape[2] // heads)).transposed(
                (0, 2, 1, 3)
            )
            for x in (out, *sources)
        )
        mask, bias = (x and self.dense_rows(x).broadcast(x.shape) for x in (mask, bias))
        rounds = self.packer.rounds_attention(first.shape[3])
        self.add(Kind.ATTENTION, first, rest, weights=_floats(scale), bfloat16=rounds, skip=mask, gate=bias)
        return out


def map_views(step: Step) -> list[View]:
    """A map's output and sources as its kernel takes them: on `VIEW_AXES` axes, of which the last two are long."""
    views = [view if view.shape else view.broadcast((1,)) for view in (step.out, *step.sources)]
    out = views[0]
    # The batch stays apart, so that a routine can take its samples in groups.
    count = out.shape[0] if out.strides[0] > 1 and out.memory_order.index(0) <= out.shape.count(1) else 1
    order = [axis for axis in out.memory_order if axis or count == 1]
    inner = [view.transposed(order) for view in views]
    axes = merged_axes(inner[0].shape, [view.strides for view in inner])
    axes[:-2] = sorted(axes[:-2], key=lambda axis: -min(axis[1]))  # What is near in any view is near in time.
    if axes and axes[-1][1][1] > 1:  # A transposing copy reads along the axis before the last.
        axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[1][1] == 1)
    if len(axes) >= VIEW_AXES:
        raise Unplannable("an operation on too many axes")
    none = 1, (0,) * len(views)
    batch = (count, tuple(view.strides[0] for view in views)) if count > 1 else none
    shape, strides = zip(batch, *[none] * (VIEW_AXES - 1 - len(axes)), *axes, strict=True)
    return [
        View(x.buffer, x.offset, shape, own) for x, own in zip(views, zip(*strides, strict=True), strict=True)
    ]


def _corner(window: Window, before: Sequence[int], after: Sequence[int]) -> Pair:
    """The padding at the top and the left, between pictures of these shapes."""
    if window.padding is not None:
        return window.leading_padding
    axes = zip(before[1:3], after[1:3], window.size, window.stride, window.dilation, strict=True)
    top, left = (
        max((new - 1) * step + (size - 1) * gap + 1 - old, 0) // 2 for old, new, size, step, gap in axes
    )
    return top, left


def _floats(*values: float) -> Floats:
    return np.array(values, np.float32)
