"""The records, enums and constants that Python hands to the C++ kernels. native/layouts.h declares the same.

A record travels as float32 values, or those of a planned network as int64, in the order of its fields.
Every build compiles `static_assertions()`, so a change to only one of the two files does not compile.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, NamedTuple

SAVED_ALIGNMENT = 16
"""Each tensor that a chain saves for its backward pass starts at a multiple of this many floats."""
VIEW_AXES = 6

Word = Annotated[int, "int64_t"]
Axes = Annotated[tuple[int, ...], "int64_t[VIEW_AXES]"]

Product = IntEnum("Product", "NONE CONVOLUTION TRANSPOSED DENSE", start=0)
# The kernels of one tensor and some weights that can be a chain's stage, by their names.
Unary = IntEnum("Unary", "NONE LayerNorm Gelu Gate WeighChannels", start=0)
Norm = IntEnum(
    "Norm", "NONE FROZEN LIVE", start=0
)  # a BatchNorm on its running statistics, or on the batch's
Kind = IntEnum("Kind", "PRODUCT WINOGRAD DEPTHWISE MAX_POOL RESIZE MAP LAYER_NORM MOMENTS ATTENTION", start=0)
Operation = IntEnum(
    "Operation", "COPY SLOPE GELU SIGMOID RELU6 HARD_SIGMOID HARD_SWISH ADD SUBTRACT MULTIPLY DIVIDE", start=0
)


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

    unary: Unary
    unary_weights: int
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


class ViewRecord(NamedTuple):
    """A `View` of planned/views.py. On base 0, its offset is an address; otherwise it counts floats."""

    base: Word
    offset: Word
    size: Axes
    stride: Axes


class StepRecord(NamedTuple):
    """A `Step` of planned/steps.py. Its views are its output, its skip, its gate, and then its sources."""

    kind: Word
    first_view: Word
    source_count: Word
    operation: Word
    weights: Word  # an address, as is the next
    constants: Word
    bfloat16: Word
    height: Word
    width: Word
    stride_h: Word
    stride_w: Word
    dilation_h: Word
    dilation_w: Word
    top: Word
    left: Word


ENUMS = Product, Unary, Norm, Kind, Operation
RECORDS: tuple[type[NamedTuple], ...] = (
    ConvSettings,
    PoolSettings,
    StageSettings,
    ChainSettings,
    WeightSettings,
    ViewRecord,
    StepRecord,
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
    yield "VIEW_AXES", f"VIEW_AXES == {VIEW_AXES}"
    for enum in ENUMS:
        name = enum.__name__
        yield name, f"{name}::COUNT == {len(enum)}"
        for member in enum:
            yield f"{name}.{member.name}", f"{name}::{member.name} == {member.value}"
    for record in RECORDS:
        name, offset = record.__name__, "0"
        for field, kind in record.__annotations__.items():
            declared = kind.__name__ if kind in RECORDS else getattr(kind, "__metadata__", ["float"])[0]
            yield f"{name}.{field}", f"std::is_same_v<decltype({name}::{field}), {declared}>"
            yield f"{name}.{field}", f"offsetof({name}, {field}) == {offset}"
            offset += f" + sizeof({declared})"
        yield name, f"sizeof({name}) == {offset}"
