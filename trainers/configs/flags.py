"""Flags, their help and their types, all read from a config class. Nested settings have dotted names."""

import argparse
import difflib
import inspect
import json
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import attrs
import docstring_parser
import jsonargparse

from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.yamlfile import require_tame
from stepcell.trainers.configs.base import Settings, TrainConfig, old_names, settings_of
from stepcell.trainers.configs.help import VERBS, is_listed

Config = TypeVar("Config")


@attrs.frozen
class Flag:
    name: str
    kind: Any
    default: Any
    help: str
    metadata: Mapping[str, Any] = attrs.field(factory=dict)


def flags_of(cls: type, defaults: Any = None, prefix: str = "") -> Iterator[Flag]:
    """One flag for each setting that is not itself a group."""
    kinds = typing.get_type_hints(cls)
    docs = {
        entry.arg_name: " ".join((entry.description or "").split())
        for owner in reversed(cls.__mro__[:-1])
        for entry in docstring_parser.parse(inspect.getdoc(owner) or "").params
    }
    for field in settings_of(cls):
        default = _default(field) if defaults is None else getattr(defaults, field.name)
        if attrs.has(kinds[field.name]):
            yield from flags_of(kinds[field.name], default, f"{prefix}{field.name}.")
        else:
            about_it = docs.get(field.name, ""), _metadata(cls, field.name)
            yield Flag(prefix + field.name, kinds[field.name], default, *about_it)


class Flags:
    """Turns what users type, in a command, a file or a dict, into checked settings with dotted names."""

    def __init__(self, cls: type[TrainConfig], program: str = "stepcell", verb: str | None = None) -> None:
        self.flags = {flag.name: flag for flag in flags_of(cls)}
        self.old_names = old_names(cls)
        summary = docstring_parser.parse(inspect.getdoc(cls) or "").short_description or ""
        self.parser = _Parser(
            prog=program,
            usage=f"%(prog)s {verb or '[' + '|'.join(VERBS) + ']'} [flags]",
            description=VERBS[verb].summary if verb else summary,
            epilog=VERBS[verb].note if verb else "A verb before --help lists only its flags.",
            formatter_class=_Help,
            allow_abbrev=False,
        )
        self.parser.add_argument(
            "--config", metavar="FILE", help="A YAML file of settings; flags override it."
        )
        own = self.parser.add_argument_group("Settings of this task")
        common = self.parser.add_argument_group("Settings of every task")
        shared = {field.name for field in attrs.fields(TrainConfig)}
        for flag in self.flags.values():
            is_shared, options = flag.name.partition(".")[0] in shared, _options(flag, cls)
            options |= VERBS[verb].reworded.get(flag.name, {}) if verb else {}
            if verb and not is_listed(flag.name, flag.metadata, verb, cls):
                options["help"] = argparse.SUPPRESS
            group = common if is_shared else own
            group.add_argument(f"--{flag.name}", type=_TEXTS.get(flag.kind, flag.kind), **options)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Only the settings that `arguments` give."""
        arguments = [f"--{self._current(word[2:])}" if word.startswith("--") else word for word in arguments]
        for name in (word[2:].partition("=")[0] for word in arguments if word.startswith("--")):
            if name not in ("config", "help"):
                self._require(name, "--")
        for word, before in zip(arguments, ["", *arguments], strict=False):
            name, _, value = word[2:].partition("=") if word.startswith("--") else (before[2:], "", word)
            if name in self.flags and self.flags[name].kind not in _TEXTS and value:
                with about(f"--{name}:"):
                    require_tame(value)  # jsonargparse reads it as YAML.
        return self._given(self.parser.parse_args(list(arguments), defaults=False))

    def check(self, settings: Settings, source: str = "") -> dict[str, Any]:
        """Nested or dotted settings, such as a file's. `source` names them in a message."""
        try:
            flat = dict(self.flatten(settings))
            for name in flat:
                self._require(name, "")
            # Parsed as flags are, since YAML takes `1e-4` for text and a folder named 2024 for a number.
            return self.parse([f"--{name}={_spell(value)}" for name, value in flat.items()])
        except InputError as error:
            raise InputError(f"{source}: {error}" if source else str(error)) from error

    def flatten(self, settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in settings.items():
            name = self._current(f"{prefix}{key}")
            value = attrs.asdict(value) if attrs.has(type(value)) else value
            group = any(flag.startswith(f"{name}.") for flag in self.flags)
            if group and isinstance(value, Mapping | None):
                yield from self.flatten(value or {}, f"{name}.")
            else:
                yield name, value

    def _current(self, name: str) -> str:
        head, dot, rest = name.partition(".")
        return self.old_names.get(head, head) + dot + rest

    def _given(self, parsed: jsonargparse.Namespace) -> dict[str, Any]:
        return {name: parsed[name] for name in ("config", *self.flags) if name in parsed}

    def _require(self, name: str, dashes: str) -> None:
        if name not in self.flags:
            near = [
                flag for flag in self.flags if f".{flag}".endswith(f".{name}") or flag.startswith(f"{name}.")
            ]
            near = near[:1] or difflib.get_close_matches(name, self.flags, 1)
            hint = f"Did you mean {dashes}{near[0]}?" if near else "--help lists them all."
            raise InputError(f"{dashes}{name} is not a setting. {hint}")


def build(cls: type[Config], settings: Settings, defaults: Any = None, prefix: str = "") -> Config:
    """The config from checked, dotted settings."""
    values = {}
    for field in settings_of(cls):
        name = prefix + field.name
        default = _default(field) if defaults is None else getattr(defaults, field.name)
        nested = attrs.has(type(default))
        values[field.name] = build(type(default), settings, default, f"{name}.") if nested else default
        values[field.name] = settings.get(name, values[field.name])
        if values[field.name] is attrs.NOTHING:
            raise InputError(f"--{name} has no default. Give it a value.")
    try:
        return cls(**values)
    except ValueError as error:
        message = re.sub(r"^'(\w+)'", rf"--{prefix}\1", str(error.args[0]))
        raise InputError(re.sub(r"(must be [<>]=? \S+):", r"\1, not", message).rstrip(".") + ".") from error


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if found := re.search(r'[Kk]ey "([\w.]+)"|argument --([\w.]+)', message):
            name = found[1] or found[2]
            action = next(action for action in self._actions if action.dest == name)
            value = re.search(r"(?:Got|Given) value: (.*)", message)
            got = f", not {value[1]}" if value else ""
            message = f"--{name} takes {_MEANINGS.get(str(action.metavar), action.metavar)}{got}"
        raise InputError(f"{message.strip().splitlines()[0]}. See --help.")


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        return action.help or ""


def _optional_text(value: str) -> str | None:
    return None if value == "null" else value


# jsonargparse would read text as YAML, in which `~` and `#1` mean nothing.
_TEXTS: dict[Any, Any] = {str: None, str | None: _optional_text}
_METAVARS = {int: "N", float: "X", bool: "true|false", str: "TEXT"}
_MEANINGS = {"N": "a whole number", "X": "a number, such as 0.5 or 1e-4", "true|false": "true or false"}


def _options(flag: Flag, cls: type[TrainConfig]) -> dict[str, Any]:
    shown = "" if flag.default in (None, attrs.NOTHING, [], {}) else f" Default: {_spell(flag.default)}."
    metavar = "|".join(cls.PRESETS) if flag.name == "preset" else _metavar(flag.kind)
    options = {"help": (flag.help + shown).replace("%", "%%"), "metavar": metavar}
    return options | ({"nargs": "?", "const": True} if metavar == "true|false" else {})


def _metavar(kind: Any) -> str:
    origin, parts = (
        typing.get_origin(kind),
        [part for part in typing.get_args(kind) if part is not type(None)],
    )
    if origin is typing.Literal:
        return "|".join(map(str, parts))
    if origin in (list, tuple):
        inner = [_metavar(part) if part is not ... else "..." for part in parts]
        return f"[{','.join(inner + ['...'] * (origin is list))}]"
    if origin is dict:
        return f"{{NAME: {_metavar(parts[1])}}}"
    return "|".join(map(_metavar, parts)) if origin else _METAVARS.get(kind, "VALUE")


def _spell(value: Any) -> str:
    """A value as it is typed after its flag."""
    if isinstance(value, Mapping | list | tuple | bool | None):
        return json.dumps(value, default=str)
    return str(value)


def _metadata(cls: type, name: str) -> dict[str, Any]:
    """A field that names code or a place still does in a subclass that restates its default."""
    owners = [attrs.fields_dict(owner) for owner in reversed(cls.__mro__) if attrs.has(owner)]
    return {key: value for own in owners if name in own for key, value in own[name].metadata.items()}


def _default(field: "attrs.Attribute[Any]") -> Any:
    factory = getattr(field.default, "factory", None)
    return factory() if factory else field.default
