"""What a chain of layers computes, as plain values: its stages, their shapes, and the table that the C++ reads."""

import math
from enum import IntEnum
from typing import NamedTuple

Shape = tuple[int, ...]
Pair = tuple[int, int]


class Window(NamedTuple):
    """How a convolution or a pooling slides. `padding` is (top, bottom, left, right), or None for "same"."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[int, int, int, int] | None = None

    @property
    def corner(self) -> Pair:
        """The top and left padding as the kernels take it."""
        return (-1, -1) if self.padding is None else (self.padding[0], self.padding[2])

    @property
    def settings(self) -> tuple[int, ...]:
        """A convolution's, as the kernels take them."""
        return *self.stride, *self.dilation, *self.corner

    def output_size(self, shape: Shape, transposed: bool = False) -> list[int]:
        """Height and width for an input of `shape`."""
        return [self._length(shape, axis, transposed) for axis in (0, 1)]

    def _length(self, shape: Shape, axis: int, transposed: bool) -> int:
        length, stride = shape[2 + axis], self.stride[axis]
        if self.padding is None:
            return length * stride if transposed else -(-length // stride)
        reach = (self.size[axis] - 1) * self.dilation[axis] + 1 - sum(self.padding[2 * axis : 2 * axis + 2])
        result = (length - 1) * stride + reach if transposed else (length - reach) // stride + 1
        if result < 1:
            raise ValueError(f"An input of shape {tuple(shape)} is too small for {self}.")
        return result


Product = IntEnum("Product", "NONE CONVOLUTION TRANSPOSED DENSE", start=0)
Norm = IntEnum("Norm", "NONE FROZEN LIVE", start=0)


class Stage(NamedTuple):
    """activation(norm(product(source)) + skip). Value 0 is the chain's input, and i + 1 the output of stage i."""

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
    slopes: int = 0  # how many the activation learns
    slope: float = 1.0  # on the activation's negative side, where it is fixed

    @property
    def is_plain(self) -> bool:
        """Whether the backward pass can do with its output alone."""
        return not self.norm and not self.slopes and self.slope >= 0

    @property
    def is_derived(self) -> bool:
        """Whether the backward pass makes its output again, from the product's or from its source."""
        return not self.is_plain and self.skip is None

    def output(self, values: list[Shape]) -> Shape | None:
        """From the shapes of the values so far. None for what only the stock cells can run, or refuse."""
        shape = values[self.source]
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
        if self.slopes > 1 and shape[1:2] != (self.slopes,):
            raise ValueError(f"A PReLU of {self.slopes} channels got a tensor of shape {shape}.")
        return shape if self.skip is None or values[self.skip] == shape else None

    def row(self, shape: Shape) -> tuple[float, ...]:
        """`Row` in native/stage.h, for an output of this shape."""
        view = (math.prod(shape[:-1]), shape[-1]) if self.product == Product.DENSE else shape
        sides = (*view, 1, 1)[:3] + (math.prod(view[3:]),)
        links = self.product, self.source, -1 if self.skip is None else self.skip
        norm = self.norm, self.epsilon, self.momentum
        return (
            *links,
            *sides,
            *self.window.settings,
            self.bfloat16,
            self.biased,
            *norm,
            self.slopes,
            self.slope,
        )


class Chain(NamedTuple):
    stages: tuple[Stage, ...]
    keeps: bool
    """Whether the forward pass leaves what the backward pass needs. If not, that runs it again."""
    frozen: bool
    """Whether the weights' gradients are unlikely to be asked for."""

    @property
    def leads(self) -> bool:
        """Whether it begins with a convolution of an image, whose gradient is unlikely to be asked for."""
        first, *rest = self.stages
        alone = first.skip is None and all(0 not in (stage.source, stage.skip) for stage in rest)
        return first.product == Product.CONVOLUTION and first.channels[0] < 8 and alone

    def shapes(self, shape: Shape) -> list[Shape]:
        """Of each stage's output, or none if the chain cannot run on this input."""
        values = [tuple(shape)]
        for stage in self.stages:
            if (output := stage.output(values)) is None:
                return []
            values.append(output)
        return values[1:]

    def table(self, shape: Shape) -> list[float]:
        """Empty if the chain cannot run on this input."""
        shapes = self.shapes(shape)
        rows = [value for stage, own in zip(self.stages, shapes, strict=False) for value in stage.row(own)]
        return [*rows, self.keeps, self.leads] if rows and max(rows) < 2**24 else []  # exact in float32

    def kept(self, shapes: list[Shape]) -> int:
        """The floats that `Kept` in native/chain.cc lays out."""
        pairs = zip(self.stages, shapes[:-1], strict=False)
        sizes = [math.prod(shape) for stage, shape in pairs if not stage.is_derived]
        for stage, shape in zip(self.stages, shapes, strict=True):
            sizes += [math.prod(shape) * bool(stage.product and not stage.is_plain), 2 * stage.features]
        return sum(-(-size // 16) * 16 for size in sizes) * self.keeps
