"""The preset `auto`, which stands for the one that a trainer picks once it has seen the data."""

from collections.abc import Collection
from functools import reduce
from typing import Any

import attrs

from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.trainers.configs.flags import flags_of

AUTO = "auto"


@attrs.frozen
class Recipe:
    """What `choose_recipe` returns."""

    preset: str
    reason: str
    """It ends the line "Preset NAME, since ..."."""
    settings: Settings = attrs.field(factory=dict)
    """Laid over the preset, and below the user's own. Their names are dotted."""


class Undecided(str):
    """`auto`, with the names of the settings that the user gave: one of them may equal its default."""

    given: Collection[str]

    @classmethod
    def with_given(cls, names: Collection[str]) -> "Undecided":
        preset = cls(AUTO)
        preset.given = frozenset(names)
        return preset


def given_settings(config: TrainConfig) -> dict[str, Any]:
    """The user's own settings in a config whose preset is `auto`, by dotted name. `preset` is one if they named it."""
    named = config.preset.given if isinstance(config.preset, Undecided) else {"preset"}
    values = ((flag, reduce(getattr, flag.name.split("."), config)) for flag in flags_of(type(config)))
    given = {
        flag.name: value
        for flag, value in values
        if flag.name in named or (value != flag.default and flag.name != "preset")
    }
    return given | ({"steps": None} if config.epochs else {})


def first_of(given: Settings, names: Collection[str]) -> str | None:
    """The first given setting that is one of `names`, or in one of these groups."""
    found = [own for own in given if any(f"{own}.".startswith(f"{name}.") for name in names)]
    return min(
        found, key=lambda own: not own.endswith("pretrained"), default=None
    )  # That file brings others.
