"""What the settings of every network start with."""

import math
from typing import Any, ClassVar

import attrs

from stepcell.nets.architectures import Architecture, architecture, names_for
from stepcell.trainers.configs.base import CODE, RUN_ONLY, read_by

_OF_THE_MODEL = read_by("train check eval predict export")


@attrs.frozen(kw_only=True)
class OnnxConfig:
    """For a network from an ONNX file. It takes (x - mean) / std, of values from 0 to `white`.

    Args:
        graph: The hash of the graph. The file brings it.
        outputs: Cut the ONNX graph at the tensors of these names.
        mean: What is taken off the pixels for an ONNX file: one number, or one for each channel.
        std: What they are then divided by.
        white: The value of a white pixel before that: 1 or 255.
        bgr: The ONNX file takes blue first. `mean` and `std` are in its order.
    """

    graph: str | None = attrs.field(default=None, metadata=read_by(""))
    outputs: list[str] | None = attrs.field(default=None, metadata=_OF_THE_MODEL | RUN_ONLY)
    mean: list[float] | float = attrs.field(default=0.0, metadata=_OF_THE_MODEL)
    std: list[float] | float = attrs.field(default=1.0, metadata=_OF_THE_MODEL)
    white: float = attrs.field(default=1.0, validator=attrs.validators.gt(0), metadata=_OF_THE_MODEL)
    bgr: bool = attrs.field(default=False, metadata=_OF_THE_MODEL)

    def __attrs_post_init__(self) -> None:
        if not (_each(self.std) and all(0 < std < math.inf for std in _each(self.std))):
            raise ValueError(f"'std' must be above 0, not {self.std}")
        if not (_each(self.mean) and all(abs(mean) <= self.white for mean in _each(self.mean))):
            raise ValueError(
                f"'mean' {self.mean} is beyond white. For pixels from 0 to 255, set `white` to 255 too"
            )

    def __str__(self) -> str:
        steps = [f"{'BGR' if self.bgr else 'RGB'} from 0 to {self.white:g}"]
        steps += [f"less {self.mean}"] if any(_each(self.mean)) else []
        return ", ".join(steps + ([f"over {self.std}"] if set(_each(self.std)) != {1} else []))


def _each(numbers: list[float] | float) -> list[float]:
    return [numbers] if isinstance(numbers, int | float) else numbers


def onnx_inputs(config: Any) -> dict[str, str]:
    """Rows that say how the pictures for imported networks are prepared."""
    groups = (getattr(config, name, None) for name in ("net", "backbone"))
    imported = [str(group.onnx) for group in groups if isinstance(group, NamedNetwork) and group.onnx.graph]
    return {"ONNX input": "; ".join(imported)} if imported else {}


@attrs.frozen(kw_only=True)
class NamedNetwork:
    """A row of the table of architectures, or the user's own class. A subclass restates `name` with its default.

    Args:
        options: Further arguments of the network's constructor, such as `{growth: 32}`.
    """

    TASK: ClassVar[str]

    name: str = attrs.field(metadata=CODE)
    options: dict[str, Any] = attrs.field(factory=dict)
    onnx: OnnxConfig = OnnxConfig()

    @property
    def architecture(self) -> Architecture:
        """The named network's facts. Asking for them imports the network, and so MindSpore."""
        return architecture(self.name, "--backbone.name" if self.TASK == "backbone" else "--net.name")

    def __attrs_post_init__(self) -> None:
        if self.name not in names_for(self.TASK) and ":" not in self.name:
            raise ValueError(f"'name' must be {', '.join(names_for(self.TASK))} or module:Class: {self.name}")
