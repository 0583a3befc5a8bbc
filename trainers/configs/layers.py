"""Where settings come from. Lowest first: the preset, the demo, a model file, a stored run, a file, flags."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

import attrs
import yaml

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CONFIG
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.runtime.redaction import redacted
from stepcell.trainers.configs.base import SOURCES, Fetched, Settings, TrainConfig, renamed
from stepcell.trainers.configs.flags import Flags, build, flags_of

Config = TypeVar("Config", bound=TrainConfig)

FORMAT = 2
DEMO_LIMITS = {"steps": 20, "batch_size": 4}
"""What a full-length preset is cut to without data: enough to prove its network, in minutes on a CPU."""


def resolve(cls: type[Config], settings: Settings, verb: str = "train") -> Config:
    """The config that the command line would make of `settings`, whose key `config` may name a YAML file."""
    flags, verb = Flags(cls), "train" if verb == "find_lr" else verb
    given = [flags.check({key: value for key, value in settings.items() if key != "config"})]
    if settings.get("config"):
        given.insert(0, _read(flags, Path(settings["config"]).expanduser()))
    own = _merge(given)
    if stored := stored_run(flags, own, verb):
        # Its values would hide a changed preset, which is a change like any other.
        changed = own.get("preset", stored.get("preset")) != stored.get("preset")
        given[:0] = [stored, *(_preset(cls, flags, own, verb) if changed else [])]
        return build(cls, _merge([*_preset(cls, flags, _merge(given), verb), *given]))

    from stepcell.trainers.configs.model_settings import brought  # NumPy would slow down --help.

    model = brought(cls, flags, own, verb)
    preset, *demo = _preset(cls, flags, model.defaults | own, verb)
    if model.published:  # The demo's sizes are not for it, and it is too large for the demo's length.
        limits = DEMO_LIMITS | flags.check(cls.DEMOS.get("published", {}))
        below = [preset, model.defaults, limits if _is_demo(own, verb) else {}]
    else:
        below = [preset, *demo, model.defaults]
    with from_file(model.source, model.defaults.keys() - own.keys()):
        return build(cls, _merge([*below, *given, model.final]))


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


def storable(config: TrainConfig) -> dict[str, Any]:
    """All settings, such that they mean the same from any folder and hold no credentials."""
    from stepcell.runtime.io.remote import is_local  # fsspec would slow down --help.
    from stepcell.weights.sources import is_name

    settings: dict[str, Any] = attrs.asdict(
        config,
        filter=lambda own, _: "now" not in own.metadata,
        value_serializer=lambda _, __, value: value.url if isinstance(value, Fetched) else value,
    )
    settings |= {"out": None, "resume": False, "input": None}
    for name in (*SOURCES, "weights", "train_url"):
        if (value := settings[name]) and not (name == "weights" and is_name(value)):
            local = is_local(value) and not value.startswith("file://")
            settings[name] = str(Path(value).expanduser().absolute()) if local else value
    for flag in flags_of(type(config)):
        *groups, name = flag.name.split(".")
        if flag.metadata.keys() & {"path", "code"} and (group := reduce(getitem, groups, settings))[name]:
            group[name] = _anchored(group[name], "code" in flag.metadata)
    return redacted(settings) | ({"steps": None} if config.epochs else {})


def places(config: TrainConfig) -> dict[str, Any]:
    """The settings that name something to read, by dotted name, with their credentials."""
    names = [flag.name for flag in flags_of(type(config)) if "path" in flag.metadata]
    return {name: reduce(getattr, name.split("."), config) for name in (*SOURCES, "weights", *names)}


def upgraded(config: TrainConfig, stored: Settings) -> dict[str, Any]:
    """Settings that any release stored, by today's dotted names. Those it did not have take their defaults."""
    defaults = {flag.name: flag.default for flag in flags_of(type(config))}
    return dotted(redacted(defaults)) | dotted(redacted(renamed(type(config), stored)))


def dump(config: TrainConfig) -> str:
    """The text of `config.yaml`."""
    return yaml.safe_dump({"format_version": FORMAT, **storable(config)}, sort_keys=False, allow_unicode=True)


def dotted(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Stored settings by dotted name, for comparing them."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        value = list(value) if isinstance(value, tuple) else value
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _anchored(value: str, code: bool) -> str:
    """A path that exists, or a class in a file, as it is named from any folder."""
    path = Path(value).expanduser()
    return str(path.absolute()) if (".py:" in value if code else path.exists()) else value


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer.get("steps") is not None and layer.get("epochs") is not None:
            raise InputError("--steps and --epochs both give the run's length. Leave one out.")
        if layer.get("steps") is not None or layer.get("epochs") is not None:
            merged |= {"steps": None, "epochs": None}
        if layer.get("data") or layer.get("data_url"):
            merged |= {"data": None, "data_url": None}
        merged |= layer
    return merged


def _read(flags: Flags, path: Path) -> dict[str, Any]:
    if not (settings := read_yaml(path)):
        raise InputError(
            f"{path}: is empty. Write settings into it, such as `data: photos`, or leave it out."
        )
    if (version := settings.pop("format_version", FORMAT)) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path}: has format_version {version}; this stepcell reads 1 to {FORMAT}. Upgrade it."
        )
    return flags.check(settings, str(path))


def _preset(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> list[dict[str, Any]]:
    """The preset's settings, and then the demo's, if this is one."""
    name = given.get("preset") or cls.NETWORK_PRESETS.get(
        given.get("net.name", ""), flags.flags["preset"].default
    )
    if name not in cls.PRESETS:
        raise InputError(f"--preset {name}: is not one of {', '.join(cls.PRESETS)}.")
    layers = [flags.check({**cls.PRESETS[name], "preset": name}, f"{cls.__name__}'s presets")]
    if _is_demo(given, verb):
        if name == "quick" or name in cls.DEMOS:
            layers.append(flags.check(cls.DEMOS.get(name, cls.DEMO), f"{cls.__name__}'s presets"))
        elif "steps" in cls.DEMO and _is_long(layers[0], flags):
            batch = min(
                DEMO_LIMITS["batch_size"], layers[0].get("batch_size", flags.flags["batch_size"].default)
            )
            layers.append(DEMO_LIMITS | {"batch_size": batch, "val_every": None})
    return layers


def _is_demo(given: Settings, verb: str) -> bool:
    return verb in ("train", "check") and not (given.get("data") or given.get("data_url"))


def _is_long(preset: Settings, flags: Flags) -> bool:
    return bool(preset.get("epochs") or (preset.get("steps") or 0) > (flags.flags["steps"].default or 0))


def stored_run(flags: Flags, given: Settings, verb: str) -> dict[str, Any]:
    """The settings of the run to resume, or of the black box to replay."""
    if verb == "replay":
        if not given.get("input"):
            raise InputError("replay needs --input, the `blackbox` folder of a run that stopped on NaN.")
        return _read(flags, Path(given["input"], CONFIG))
    if not given.get("resume") or verb == "predict":
        return {}
    out, url = given.get("out"), given.get("train_url")
    if out and (path := Path(out, CONFIG).expanduser()).is_file():
        from stepcell.weights.trust import with_copies

        return with_copies(path, _read(flags, path))
    if not url:
        if not out:
            raise InputError("--resume needs --out, the folder of the run to go on with.")
        return {}
    from stepcell.runtime.io.mirror import Mirror
    from stepcell.runtime.io.storage import fetch

    return _read(flags, fetch(f"{url.rstrip('/')}/{CONFIG}")) if Mirror(url, Path()).holds_run() else {}
