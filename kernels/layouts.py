"""The records, enums and constants that Python hands to the C++ kernels. native/layouts.h declares the same.

A record travels as float32 values, in the order of its fields. Every build compiles `static_assertions()`, so a
change to only one of the two files does not compile.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

SAVED_ALIGNMENT = 16
"""Each tensor that a chain saves for its backward pass starts at a multiple of this many floats."""

Product = IntEnum("Product", "NONE CONVOLUTION TRANSPOSED DENSE", start=0)
Norm = IntEnum(
    "Norm", "NONE FROZEN LIVE", start=0
)  # a BatchNorm on its running statistics, or on the batch's


class ConvSettings(NamedTuple):
    """How a convolution slides. The padding `top` and `left` is -1 for "same"."""

    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    top: int
    left: int


class PoolSettings(NamedTuple):
    """How a pooling window slides. The padding is a convolution's."""

    height: int
    width: int
    stride_h: int
    stride_w: int
    top: int
    left: int


class StageSettings(NamedTuple):
    """One `Stage` of stages.py, with its output's shape (n, c, h, w). `skip` is -1 for none."""

    product: Product
    source: int
    skip: int
    n: int
    c: int
    h: int
    w: int
    window: ConvSettings
    bfloat16: bool
    biased: bool
    norm: Norm
    epsilon: float
    momentum: float
    learned_slopes: int
    slope: float


class ChainSettings(NamedTuple):
    """What follows the stages in a chain's table: see `Chain` in stages.py."""

    saves: bool
    defers_input_grad: bool


class WeightSettings(NamedTuple):
    """What an optimizer's kernel is told of each weight: the group whose rate it takes, and its decay."""

    group: int
    decay: float


ENUMS = Product, Norm
RECORDS: tuple[type[NamedTuple], ...] = (
    ConvSettings,
    PoolSettings,
    StageSettings,
    ChainSettings,
    WeightSettings,
)


def flattened(record: tuple[object, ...]) -> tuple[float, ...]:
    """A record's values, with those of a record inside it in their place."""
    return tuple(value for field in record for value in (field if isinstance(field, tuple) else (field,)))


def static_assertions() -> str:
    """C++ that compiles only after a native/layouts.h that agrees with this file."""
    return "".join(
        f'static_assert({condition}, "{subject} differs between layouts.py and layouts.h");\n'
        for subject, condition in _conditions()
    )


def _conditions() -> Iterator[tuple[str, str]]:
    yield "SAVED_ALIGNMENT", f"SAVED_ALIGNMENT == {SAVED_ALIGNMENT}"
    for enum in ENUMS:
        name = enum.__name__
        yield name, f"{name}::COUNT == {len(enum)}"
        for member in enum:
            yield f"{name}.{member.name}", f"{name}::{member.name} == {member.value}"
    for record in RECORDS:
        name, offset = record.__name__, 0
        for field, kind in record.__annotations__.items():
            declared, floats = (kind.__name__, len(kind._fields)) if kind in RECORDS else ("float", 1)
            yield f"{name}.{field}", f"std::is_same_v<decltype({name}::{field}), {declared}>"
            yield f"{name}.{field}", f"offsetof({name}, {field}) == {offset} * sizeof(float)"
            offset += floats
        yield name, f"sizeof({name}) == {offset} * sizeof(float)"
