"""From a script's YAML file and flags to our settings, by its table."""

import difflib
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.yamlfile import read_yaml, require_tame
from stepcell.runtime.process import environment
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.zoo import dncnn, face, faster_rcnn, mindediting, omnipose
from stepcell.trainers.configs.zoo.script import Refused, Script, Values

log = logging.getLogger(__name__)

SCRIPTS = (
    dncnn.FOR_ASCEND,
    dncnn.FOR_GPU,
    face.SCRIPT,
    faster_rcnn.SCRIPT,
    omnipose.SCRIPT,
    mindediting.SCRIPT,
)
_SWITCHES = {
    "true": True,
    "1": True,
    "yes": True,
    "on": True,
    "false": False,
    "0": False,
    "no": False,
    "off": False,
}


def split_flags(
    task: str | None, ours: Settings, arguments: Sequence[str]
) -> tuple[list[str], dict[str, Any]]:
    """The arguments that are ours, and the values of the scripts' flags. `ours` has each of our flags' types."""
    rest, theirs, words = list[str](), dict[str, Any](), list(arguments)
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        is_theirs = name not in ours and (
            name == "config_path" or any(s.knows(name) for s in _launched(task))
        )
        if not (word.startswith("--") and (is_theirs or ours.get(name) is bool)):
            rest.append(word)
            continue
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        if is_theirs:
            theirs[name] = value
        else:
            rest.append(f"--{name}={_SWITCHES.get(value.lower(), value)}")
    return rest, theirs


def translated(
    task: str | None, ours: Collection[str], settings: Settings, verb: str
) -> tuple[Settings, Settings]:
    """The settings that a script's file and flags among `settings` stand for, and the others of `settings`."""
    own = {"config" if name == "config_path" else name: value for name, value in settings.items()}
    script, values = _script_file(own.get("config"))
    if script and script.task != task:
        raise InputError(f"{own['config']}: is a config of {script.title}. Run the task {script.task}.")
    typed = {
        name: value
        for name, value in own.items()
        if name not in (*ours, "config") and not isinstance(value, dict)
    }
    typed = {name: value for name, value in typed.items() if any(s.knows(name) for s in _launched(task))}
    if not (script or typed):
        return {}, own
    source = str(own.pop("config")) if script else "the flags"
    script = script or max(_launched(task), key=lambda candidate: sum(map(candidate.knows, typed)))
    # A recipe of the user's own choosing is only changed by the flags that are typed.
    is_whole = bool(values) or not own.keys() & {"preset", "config"}
    try:
        found = _settings(script, values, typed, own, verb in ("train", "check"), is_whole)
    except Refused as refusal:
        raise InputError(f"{source}: {refusal}.") from None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{source}: has a value that {script.title} could not take either ({error})."
        ) from None
    _tell(script, source, [*values, *typed])
    return found, {name: value for name, value in own.items() if name not in typed}


def _launched(task: str | None) -> list[Script]:
    """The scripts of a task that have flags of their own."""
    return [script for script in SCRIPTS if script.task == task and script is not mindediting.SCRIPT]


def _script_file(file: Any) -> tuple[Script | None, dict[str, Any]]:
    """The script whose config the file's first document is. The others hold its help and its choices."""
    with suppress(InputError):  # It is read again as one of ours, which says what is wrong.
        values = dict(_flattened(read_yaml(Path(file).expanduser(), first_document=True))) if file else {}
        for script in SCRIPTS:
            if values.keys() >= set(script.marks):
                return script, values
    return None, {}


def _flattened(nested: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _settings(
    script: Script, file: Values, typed: Values, own: Settings, trains: bool, is_whole: bool
) -> Settings:
    stock, given = script.stock, {**file, **typed}
    for key in (key for key in given if not script.knows(key)):
        near = difflib.get_close_matches(key, stock, 1)
        fix = f"Write {near[0]}, or leave it out" if near else "Leave it out"
        raise Refused(
            f"{key} is no key of {script.title} that is known here, and may change the result. {fix}"
        )
    values = stock | {key: _as(stock[key], key, value) for key, value in given.items() if key in stock}
    for key in (key for key, only in script.fixed.items() if values[key] != only):
        raise Refused(f"{key} {values[key]} cannot be honoured here, where it is {script.fixed[key]}")
    # A flag that is both ours and the script's is read as ours, but the script's other values may follow from it.
    values |= {"device_target": own["device_target"]} if "device_target" in own else {}
    settings = _of(script, values, trains)
    if not is_whole:
        usual = _of(script, stock | {key: values[key] for key in own if key in stock}, trains)
        named = {script.plain[key][1] for key in typed if key in script.plain}
        return {name: value for name, value in settings.items() if name in named or usual.get(name) != value}
    if own.get("device_target", settings.get("device_target", "CPU")) == "CPU":
        settings["amp"] = "O0"  # Half precision is for cards.
    return settings


def _of(script: Script, values: Values, trains: bool) -> dict[str, Any]:
    found = {name: values[key] for key, (_, name) in script.plain.items()} | script.combine(values, trains)
    if found.get("data_url"):
        found.pop("data", None)
    if values.get("run_distribute") and environment.world_size() == 1:
        found["ranks"] = values["device_num"]
    return {**script.always, **{name: value for name, value in found.items() if value not in (None, "")}}


def _as(stock: Any, key: str, value: Any) -> Any:
    """A value as it was typed, in the type of the stock one. YAML takes `1e-4` for text."""
    if isinstance(stock, bool):
        if str(value).lower() not in _SWITCHES:
            raise Refused(f"{key} must be true or false, not {value}")
        return _SWITCHES[str(value).lower()]
    if isinstance(stock, str) or not isinstance(value, str) or key.endswith(("path", "dir", "name")):
        return value
    try:
        require_tame(value)
        return type(stock)(value) if isinstance(stock, int | float) else yaml.safe_load(value)
    except (ValueError, yaml.YAMLError):
        raise Refused(f"{key} must be like {stock}, not {value}") from None


def _tell(script: Script, source: str, keys: Sequence[str]) -> None:
    """As warnings, they also show before a command has set up its listeners."""
    taken = [key for key in dict.fromkeys(keys) if key in script.stock]
    log.warning("Taken from %s, as %s does: %s.", source, script.title, ", ".join(taken) or "its recipe")
    if idle := [key for key in dict.fromkeys(keys) if key not in taken]:
        log.warning("Left out, since they change nothing here: %s.", ", ".join(idle))
