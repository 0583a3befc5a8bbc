"""What earlier releases stored, in today's terms. docs/reliability.md says how the formats differ."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stepcell.runtime.errors import InputError

Value = TypeVar("Value")

FORMAT = 3
"""Of checkpoints, model files and `config.yaml`."""

_DENOISER_ARGUMENTS = ("depth", "width", "levels", "residual", "batch_norm", "first_bias")


def check_format(path: Path, found: object) -> int:
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{path}: has format {found}, and this stepcell reads 1 to {FORMAT}. Upgrade it.")
    return int(str(found))


def settings(stored: Mapping[str, Any], version: int, state: Collection[str] = ()) -> dict[str, Any]:
    """Nested settings. `state` has the names of the tensors in a checkpoint of their run, if one is at hand."""
    current = dict(stored)
    if version == FORMAT:
        return current
    if "trunk" in current:
        current["backbone"] = current.pop("trunk")
    if "blind" in current and ":" in str((net := current.get("net") or {}).get("name")):
        # Denoising did not hand these to a user's class.
        current["net"] = {name: value for name, value in net.items() if name not in _DENOISER_ARGUMENTS}
    if isinstance(optimizer := current.get("optimizer"), Mapping):
        paths = [name.partition(".")[2] for name in state if "/" not in name]
        is_built_in = any(path.startswith(("neck.", "upsample.")) for path in paths) or not paths
        current["optimizer"] = _with_whole_paths(optimizer, paths, is_built_in and "backbone" in current)
    return current


def trainer(spec: str) -> str:
    """The class that a model file names."""
    return re.sub(r"^(stepcell\.trainers\.\w+):(?=\w+Trainer)(?<!base:)", r"\1.trainer:", spec)


def tensors(stored: Mapping[str, Value], wanted: Collection[str]) -> dict[str, Value]:
    """The same values under the `wanted` names, where those have changed. A user's own `trunk` keeps its name."""
    current = {}
    for name, value in stored.items():
        new = re.sub(r"/calm$", "/steps_since_overflow", re.sub(r"(?<![^./])trunk\.", "backbone.", name))
        current[new if name not in wanted and new in wanted else name] = value
    return current


def _with_whole_paths(optimizer: Mapping[str, Any], paths: Collection[str], renamed: bool) -> dict[str, Any]:
    """A part could be named by its end alone, and `backbone` and `trunk` stood for each other."""

    def places(part: str) -> list[str]:
        head, dot, rest = part.partition(".")
        found = [part]
        for name in (part, {"backbone": "trunk", "trunk": "backbone"}.get(head, head) + dot + rest):
            splits = [f".{path}.".partition(f".{name}.") for path in paths]
            if above := list(dict.fromkeys(before for before, match, _ in splits if match)):
                found = [name] if "" in above else [f"{before[1:]}.{name}" for before in above]
                break
        return [re.sub(r"^trunk\b", "backbone", place) if renamed else place for place in found]

    current = dict(optimizer)
    if optimizer.get("frozen"):
        current["frozen"] = [place for part in optimizer["frozen"] for place in places(part)]
    for table in (table for table in ("rates", "thaw") if optimizer.get(table)):
        current[table] = {place: value for part, value in optimizer[table].items() for place in places(part)}
    return current
