"""What the settings of every network start with."""

from typing import Any, ClassVar

import attrs

from stepcell.nets.architectures import Architecture, architecture, names_for
from stepcell.trainers.configs.base import CODE


@attrs.frozen(kw_only=True)
class NamedNetwork:
    """A row of the table of architectures, or the user's own class. A subclass restates `name` with its default.

    Args:
        options: Further arguments of the network's constructor, such as `{growth: 32}`.
    """

    TASK: ClassVar[str]

    name: str = attrs.field(metadata=CODE)
    options: dict[str, Any] = attrs.field(factory=dict)

    @property
    def architecture(self) -> Architecture:
        """The named network's facts. Asking for them imports the network, and so MindSpore."""
        return architecture(self.name, "--backbone.name" if self.TASK == "backbone" else "--net.name")

    def __attrs_post_init__(self) -> None:
        if self.name not in names_for(self.TASK) and ":" not in self.name:
            raise ValueError(f"'name' must be {', '.join(names_for(self.TASK))} or module:Class: {self.name}")
