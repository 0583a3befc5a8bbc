"""What a script's table is made of."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import attrs

Values = Mapping[str, Any]
"""By a script's own keys, which are dotted where its YAML is nested."""

CLOUD = """enable_modelarts checkpoint_url data_path output_path load_path enable_profiling need_modelarts_dataset_unzip
    file_name file_format"""
"""The keys for ModelArts and for `export.py` that the zoo's scripts share."""


class Refused(ValueError):
    """Its message starts with the key."""


@attrs.frozen(kw_only=True)
class Script:
    title: str
    task: str
    marks: tuple[str, ...]
    """Keys that only its YAML files have together."""
    always: Values
    """Our settings for what its code fixes."""
    plain: Mapping[str, tuple[Any, str]]
    """For each key that is one of our settings: its stock value, and that setting. An empty value sets nothing."""
    combined: Values
    """The stock values of the keys that `combine` reads."""
    combine: Callable[[Values, bool], dict[str, Any]]
    """From all keys, and whether the command trains: more of our settings."""
    fixed: Values = attrs.field(factory=dict)
    """The keys that would change the result, each with the only value that can be honoured."""
    idle: str = ""
    """Patterns for the keys that mean nothing here, or that the script itself ignores."""

    @property
    def stock(self) -> dict[str, Any]:
        return {**{key: value for key, (value, _) in self.plain.items()}, **self.combined, **self.fixed}

    def is_idle(self, key: str) -> bool:
        return key not in self.stock and any(fnmatchcase(key, pattern) for pattern in self.idle.split())

    def knows(self, key: str) -> bool:
        return key in self.stock or self.is_idle(key)


def choice(values: Values, key: str, meanings: Mapping[Any, Any]) -> Any:
    """What the key's value stands for. Case does not count."""
    for theirs, ours in meanings.items():
        if str(values[key]).casefold() == str(theirs).casefold():
            return ours
    raise Refused(f"{key} {values[key]} cannot be honoured here. Give {' or '.join(map(str, meanings))}")


def drops(epochs: list[int], total: int, gamma: float) -> dict[str, Any]:
    """The schedule of a rate that drops at the start of those epochs."""
    shares = [epoch / total for epoch in epochs if 0 < epoch < total]
    return {"schedule.name": "multistep", "schedule.milestones": shares, "schedule.gamma": gamma}
