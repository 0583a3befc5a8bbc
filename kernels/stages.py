"""What a chain of layers computes, as plain values: its stages, their shapes, and the table that the C++ reads."""

import math
from typing import TYPE_CHECKING, NamedTuple

from stepcell.kernels.layouts import (
    SAVED_ALIGNMENT,
    ChainSettings,
    ConvSettings,
    Norm,
    PoolSettings,
    Product,
    StageSettings,
    Unary,
    flattened,
)

if TYPE_CHECKING:
    from stepcell.runtime.blocks import Kernel

Shape = tuple[int, ...]
Pair = tuple[int, int]


class Window(NamedTuple):
    """How a convolution or a pooling slides. `padding` is (top, bottom, left, right), or None for "same"."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[int, int, int, int] | None = None

    @property
    def leading_padding(self) -> Pair:
        """The top and left padding as the kernels take it."""
        return (-1, -1) if self.padding is None else (self.padding[0], self.padding[2])

    @property
    def conv_settings(self) -> ConvSettings:
        """The window as a convolution's kernel takes it."""
        (stride_h, stride_w), (dilation_h, dilation_w), (top, left) = (
            self.stride,
            self.dilation,
            self.leading_padding,
        )
        return ConvSettings(
            stride_h=stride_h,
            stride_w=stride_w,
            dilation_h=dilation_h,
            dilation_w=dilation_w,
            top=top,
            left=left,
        )

    @property
    def pool_settings(self) -> PoolSettings:
        """The window as a pooling's kernel takes it."""
        (height, width), (stride_h, stride_w), (top, left) = self.size, self.stride, self.leading_padding
        return PoolSettings(
            height=height, width=width, stride_h=stride_h, stride_w=stride_w, top=top, left=left
        )

    def output_size(self, shape: Shape, transposed: bool = False) -> list[int]:
        """Height and width for an input of `shape`."""
        return [self._length(shape, axis, transposed) for axis in (0, 1)]

    def _length(self, shape: Shape, axis: int, transposed: bool) -> int:
        length, stride = shape[2 + axis], self.stride[axis]
        if self.padding is None:
            return length * stride if transposed else -(-length // stride)
        span = (self.size[axis] - 1) * self.dilation[axis] + 1
        pads = sum(self.padding[2 * axis : 2 * axis + 2])
        result = (length - 1) * stride + span - pads if transposed else (length + pads - span) // stride + 1
        if result < 1:
            raise ValueError(f"An input of shape {tuple(shape)} is too small for {self}.")
        return result


class Stage(NamedTuple):
    """activation(norm(product(source)) + skip), or else unary(source).

    Value 0 is the chain's input, and i + 1 the output of stage i.
    """

    source: int
    product: Product = Product.NONE
    window: Window = Window()
    channels: Pair = (0, 0)  # into and out of the product
    bfloat16: bool = False  # whether the product may round its factors to that
    biased: bool = False
    norm: Norm = Norm.NONE
    features: int = 0  # of the norm
    epsilon: float = 0.0
    momentum: float = 0.0  # the new batch's share in the running statistics
    skip: int | None = None
    learned_slopes: int = 0  # how many the activation learns
    slope: float = 1.0  # on the activation's negative side, where it is fixed
    unary: "Kernel | None" = None
    unary_weights: int = 0

    @property
    def needs_only_output(self) -> bool:
        """Whether the stage's output tells the backward pass all that it needs."""
        return not self.norm and not self.learned_slopes and self.slope >= 0

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The lengths of its tensors that get no gradient: running statistics, or a kernel's settings."""
        return (len(self.unary.settings),) if self.unary else (self.features,) * 2 if self.norm else ()

    @property
    def is_recomputed(self) -> bool:
        """Whether the backward pass recomputes the stage's output, from its product or its source."""
        return not self.needs_only_output and self.skip is None

    def output(self, values: list[Shape]) -> Shape | None:
        """The output's shape, from those of the values so far. None leaves the input to the stock cells."""
        shape = values[self.source]
        if kernel := self.unary:
            return kernel.shape(kernel.settings, shape) if kernel.fits(kernel.settings, shape) else None
        if self.product == Product.DENSE:
            if len(shape) < 2 or shape[-1] != self.channels[0]:
                return None
            shape = (*shape[:-1], self.channels[1])
        elif self.product:
            if len(shape) != 4 or shape[1] != self.channels[0]:
                return None
            sides = self.window.output_size(shape, self.product == Product.TRANSPOSED)
            shape = (shape[0], self.channels[1], *sides)
        if self.norm and (len(shape) != 4 or shape[1] != self.features):
            return None
        if self.learned_slopes > 1 and shape[1:2] != (self.learned_slopes,):
            raise ValueError(f"A PReLU of {self.learned_slopes} channels got a tensor of shape {shape}.")
        return shape if self.skip is None or values[self.skip] == shape else None

    def settings(self, shape: Shape) -> tuple[float, ...]:
        """The stage's `StageSettings` as floats, for an output of this shape."""
        view = (math.prod(shape[:-1]), shape[-1]) if self.product == Product.DENSE else shape
        n, c, h = (*view, 1, 1)[:3]
        settings = StageSettings(
            unary=Unary[self.unary.name] if self.unary else Unary.NONE,
            unary_weights=self.unary_weights,
            product=self.product,
            source=self.source,
            skip=-1 if self.skip is None else self.skip,
            n=n,
            c=c,
            h=h,
            w=math.prod(view[3:]),
            window=self.window.conv_settings,
            bfloat16=self.bfloat16,
            biased=self.biased,
            norm=self.norm,
            epsilon=self.epsilon,
            momentum=self.momentum,
            learned_slopes=self.learned_slopes,
            slope=self.slope,
        )
        return flattened(settings)


class Chain(NamedTuple):
    """Layers that run as one operator. native/chain.cc has a diagram."""

    stages: tuple[Stage, ...]
    saves: bool
    """Whether the forward pass saves what the backward pass needs. If not, the backward pass runs it again."""
    frozen: bool
    """Whether the weights' gradients are unlikely to be asked for."""

    @property
    def defers_input_grad(self) -> bool:
        """Whether the input's gradient is left to another operator: an image's is unlikely to be asked for."""
        first, *rest = self.stages
        alone = first.skip is None and all(0 not in (stage.source, stage.skip) for stage in rest)
        return first.product == Product.CONVOLUTION and first.channels[0] < 8 and alone

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each stage's output, or none if the chain cannot run on this input."""
        values = [tuple(shape)]
        for stage in self.stages:
            if (output := stage.output(values)) is None:
                return []
            values.append(output)
        return values[1:]

    def table(self, shape: Shape) -> list[float]:
        """The `ChainSettings` and then each stage's, or nothing if the chain cannot run on this input."""
        pairs = zip(self.stages, self.shapes(shape), strict=False)
        rows = [value for stage, output in pairs for value in stage.settings(output)]
        if not rows or max(rows) >= 2**24:  # beyond which float32 is not exact
            return []
        return [*ChainSettings(saves=self.saves, defers_input_grad=self.defers_input_grad), *rows]

    def saved_size(self, shapes: list[Shape]) -> int:
        """How many floats `Saved` in native/chain.cc lays out, for stages with these outputs, and room to align."""
        if not self.saves:
            return 1
        pairs = list(zip(self.stages, map(math.prod, shapes), strict=True))
        outputs = [size for stage, size in pairs[:-1] if not stage.is_recomputed]
        products = [size for stage, size in pairs if stage.product and not stage.needs_only_output]
        moments = [2 * stage.features for stage in self.stages]
        blocks = sum(-(-size // SAVED_ALIGNMENT) for size in outputs + products + moments)
        return (1 + blocks) * SAVED_ALIGNMENT
