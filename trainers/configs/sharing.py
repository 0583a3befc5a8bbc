"""What a model file holds and may bring. One rule serves writing and reading, and follows from the config's fields.

Numbers, switches, choices and plain words describe a network and its preprocessing. Places do not travel.
"""

import enum
import os
import re
import typing
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.io.files import sha256
from stepcell.runtime.locate import spec_of
from stepcell.runtime.samples import Facts
from stepcell.trainers.configs.base import SOURCES, TrainConfig
from stepcell.trainers.configs.flags import Flag, flags_of
from stepcell.trainers.configs.storing import storable
from stepcell.trainers.tasks import TASKS, config_class, trainer_spec
from stepcell.weights import trust
from stepcell.weights.catalog import MODELS
from stepcell.weights.model_file import ModelFile, Provenance

NOTHING: Any = attrs.NOTHING
_PLACE_NAME = re.compile(
    r"(.*[._])?((log|out|work|data)?dir|directory|folder|path|file|filename|root|url|uri|host|endpoint|cache|log"
    r"|weights|checkpoint|ckpt|pretrained)s?"
)
_PLACE = re.compile(r"^(/.|~|\.\.?(/|$))|://")
_MAYBE_PLACE = re.compile(r"[/\\]|^\.[^\d]|\.[A-Za-z]\w*$|\w:[A-Za-z_]")
_TRAINING_HOOKS = {
    *("build_dataset", "build_loss", "build_lr", "build_optimizer", "build_objectives", "build_metric"),
    *("build_callbacks", "build_sampler", "initial_weights", "adapt_weights", "name", "config", "_abc_impl"),
    *("build_augmentation", "collate", "data", "val_data", "source", "samples"),
}


def may_bring(flag: Flag, verb: str) -> bool:
    """The settings of a task, less those of one command. Of those that every task has, the few that a score needs."""
    if not flag.is_shared:
        return not flag.metadata.get("run_only")
    # The seed picks the hold-out.
    return flag.name == "bit_depth" or (verb != "train" and flag.name in ("seed", "fast_kernels"))


def without_places(flag: Flag, value: Any) -> Any:
    """As much of a setting as may travel, or NOTHING."""
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if not _names_place(str(key), item)}
    if not any(_texts(value)) or _is_choice(flag.kind) or "code" in flag.metadata:
        return value
    if "path" in flag.metadata:
        return value if value in flag.metadata.get("words", ()) else flag.metadata.get("stand_in", NOTHING)
    is_place = flag.name in SOURCES or "Path" in str(flag.kind) or _names_place(flag.name, value)
    return NOTHING if is_place else value


def is_doubtful(flag: Flag, value: Any, cls: type[TrainConfig]) -> bool:
    """Whether text for the user's code could be a place, a model or a class, but as well describe the network."""
    if (is_built_in(flag, cls) and not flag.name.endswith(".options")) or _is_choice(flag.kind):
        return False
    texts = () if flag.metadata.keys() & {"code", "path"} or value == flag.default else _texts(value)
    return any(text in MODELS or _MAYBE_PLACE.search(text) for text in texts)


def is_built_in(flag: Flag, cls: type[TrainConfig]) -> bool:
    own = config_class(cls.TASK) if cls.TASK in TASKS else TrainConfig
    for name in flag.name.split("."):
        if not attrs.has(own) or name not in attrs.fields_dict(own):
            return False
        own = type(attrs.fields_dict(own)[name].default)
    return True


def code_of(trainer: type, config: TrainConfig) -> dict[str, Path]:
    """The files of the user's classes that a run is made of, by the name that each is located by."""
    flags = [flag for flag in flags_of(type(config)) if "code" in flag.metadata]
    specs: list[Any] = [reduce(getattr, flag.name.split("."), config) or "" for flag in flags]
    specs += [] if spec_of(trainer) in map(trainer_spec, TASKS) else [spec_of(trainer)]
    return {spec: file for spec in specs if ":" in spec and (file := trust.code_file(spec))}


def describe(task: str, trainer: type, config: TrainConfig, facts: Facts, fine_tuned: bool) -> ModelFile:
    """What the model files of a run say, with no place of this machine in its settings."""
    settings, withheld = storable(config), []
    for flag in flags_of(type(config)):
        *groups, name = flag.name.split(".")
        group = reduce(getitem, groups, settings)
        value = group.get(name, NOTHING)
        kept = _unanchored(value) if "code" in flag.metadata and value else without_places(flag, value)
        if flag.name == "weights" and value in MODELS:
            continue
        if flag.metadata.get("run_only") or kept is NOTHING:
            group.pop(name, None)
        else:
            group[name] = kept
        if value not in (kept, flag.default) and "code" not in flag.metadata:
            withheld.append(flag.name)
    code = {_unanchored(spec): sha256(file) for spec, file in code_of(trainer, config).items()}
    provenance = Provenance(withheld, code, _opens_as(trainer, type(config)), fine_tuned)
    return ModelFile(task, _unanchored(spec_of(trainer)), settings, facts, 0, provenance)


def _opens_as(trainer: type, config: type[TrainConfig]) -> str | None:
    """The built-in task that builds and feeds the network as `trainer` does."""
    bases = {spec_of(cls): cls for cls in trainer.__mro__ if cls.__module__.startswith("stepcell.")}
    task = next((task for task in TASKS if trainer_spec(task) in bases), None)
    if task is None or (base := bases[trainer_spec(task)]) is trainer:
        return None
    own = {name for cls in trainer.__mro__ if cls not in base.__mro__ for name in vars(cls)}
    changed = {name for name in own - _TRAINING_HOOKS if hasattr(base, name) and not name.startswith("__")}
    # A network's constructor is handed every field of its group.
    groups = [flag for flag in flags_of(config) if flag.name.startswith(("net.", "backbone."))]
    return None if changed or not all(is_built_in(flag, config) for flag in groups) else task


def _unanchored(spec: str) -> str:
    return Path(spec).name if ".py:" in spec else spec


def _names_place(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_names_place(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_names_place(name, item) for item in value)
    if not (isinstance(value, str) and value):
        return False
    return bool(_PLACE_NAME.fullmatch(name) or _PLACE.search(value) or _is_at_hand(value))


def _is_at_hand(text: str) -> bool:
    """A plain word does not count: runs are often named after a setting."""
    return bool(_MAYBE_PLACE.search(text)) and os.path.exists(text)  # noqa: PTH110  Long text is no error.


def _is_choice(kind: Any) -> bool:
    """Whether parsing lets through no text but the field's own words."""
    if typing.get_origin(kind) is typing.Literal or isinstance(kind, enum.EnumMeta):
        return True
    parts = [part for part in typing.get_args(kind) if part is not ...]
    return all(map(_is_choice, parts)) if parts else kind in (int, float, bool, type(None))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
