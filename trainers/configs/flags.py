"""Flags, their help and their types, all read from a config class. Nested settings have dotted names."""

import argparse
import difflib
import inspect
import json
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import attrs
import docstring_parser
import jsonargparse

from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.yamlfile import require_tame
from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.trainers.configs.help import VERBS

Config = TypeVar("Config")


@attrs.frozen
class Flag:
    name: str
    kind: Any
    default: Any
    help: str
    metadata: Mapping[str, Any] = attrs.field(factory=dict)

    @property
    def is_shared(self) -> bool:
        """Whether every task has the setting."""
        return self.name.partition(".")[0] in attrs.fields_dict(TrainConfig)

    def is_read_by(self, verb: str) -> bool:
        """A field says so in its `verbs`. By default, shared ones are about training, and a task's about its model."""
        if self.is_shared:
            return verb in self.metadata.get("verbs", ["train"])
        own = "train" if verb == "find_lr" else verb
        return own in self.metadata.get("verbs", ["train", "eval", "predict", "export", "check"])


def flags_of(cls: type, defaults: Any = None, prefix: str = "", verbs: Any = None) -> Iterator[Flag]:
    """One flag for each setting that is not itself a group. The `verbs` of a group hold for its members."""
    kinds = typing.get_type_hints(cls)
    docs = {
        entry.arg_name: " ".join((entry.description or "").split())
        for owner in reversed(cls.__mro__[:-1])
        for entry in docstring_parser.parse(inspect.getdoc(owner) or "").params
    }
    for field in attrs.fields(cls):
        default = _default(field) if defaults is None else getattr(defaults, field.name)
        metadata = ({"verbs": verbs} if verbs else {}) | _metadata(cls, field.name)
        if attrs.has(kinds[field.name]):
            yield from flags_of(kinds[field.name], default, f"{prefix}{field.name}.", metadata.get("verbs"))
        else:
            yield Flag(prefix + field.name, kinds[field.name], default, docs.get(field.name, ""), metadata)


class Flags:
    """Turns what users type, in a command, a file or a dict, into checked settings with dotted names."""

    def __init__(self, cls: type[TrainConfig], program: str = "stepcell", verb: str | None = None) -> None:
        self.flags = {flag.name: flag for flag in flags_of(cls)}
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
        for flag in self.flags.values():
            options = _options(flag, cls)
            options |= VERBS[verb].reworded.get(flag.name, {}) if verb else {}
            if verb and not flag.is_read_by(verb):
                options["help"] = argparse.SUPPRESS
            group = common if flag.is_shared else own
            group.add_argument(f"--{flag.name}", type=_TEXTS.get(flag.kind, flag.kind), **options)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Only the settings that `arguments` give."""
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
            name = f"{prefix}{key}"
            value = attrs.asdict(value) if attrs.has(type(value)) else value
            group = any(flag.startswith(f"{name}.") for flag in self.flags)
            if group and isinstance(value, Mapping | None):
                yield from self.flatten(value or {}, f"{name}.")
            else:
                yield name, value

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
    for field in attrs.fields(cls):  # type: ignore[arg-type]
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


@contextmanager
def from_file(source: str, names: Collection[str]) -> Iterator[None]:
    """A refusal of a setting that weights brought, one of `names`, blames their file: nobody gave that flag."""
    try:
        yield
    except InputError as error:
        refused = re.match(r"--([\w.]+)", str(error))
        if not refused or refused[1] not in names:
            raise
        cause = str(error).removeprefix("--").removesuffix(" See --help.")
        raise InputError(f"{source}: its settings cannot be used here: {cause} Take another file.") from None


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
        return f"[{','.join([*inner, '...'] if origin is list else inner)}]"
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
