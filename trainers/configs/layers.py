"""Where settings come from. Lowest first: the preset, the demo, a model file, a stored run, a file, flags."""

from pathlib import Path
from typing import Any, TypeVar

import attrs
import yaml

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CONFIG
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.trainers.configs.flags import Flags, build

Config = TypeVar("Config", bound=TrainConfig)

FORMAT = 1
_SOURCES = ("data", "data_url", "val_data")


def resolve(cls: type[Config], settings: Settings, verb: str = "train") -> Config:
    """The config that the command line would make of `settings`, whose key `config` may name a YAML file."""
    flags = Flags(cls)
    given = [flags.check({key: value for key, value in settings.items() if key != "config"})]
    if settings.get("config"):
        given.insert(0, _read(flags, Path(settings["config"]).expanduser()))
    if stored := _stored_run(flags, _merge(given), verb):
        # Its values would hide a changed preset, which is a change like any other.
        changed = _merge(given).get("preset", stored.get("preset")) != stored.get("preset")
        given[:0] = [stored, *(_preset(cls, flags, _merge(given), verb) if changed else [])]
    elif weights := _merge(given).get("weights"):
        given.insert(0, _model_settings(cls, flags, Path(weights).expanduser(), _merge(given), verb))
    return build(cls, _merge([*_preset(cls, flags, _merge(given), verb), *given]))


def storable(config: TrainConfig) -> dict[str, Any]:
    """All settings, such that they mean the same from any folder and hold no credentials."""
    from stepcell.runtime.io.remote import is_local, redact  # fsspec would slow down --help.

    settings: dict[str, Any] = attrs.asdict(config) | {"out": None, "resume": False, "input": None}
    for name in (*_SOURCES, "weights", "train_url"):
        if value := settings[name]:
            local = is_local(value) and not value.startswith("file://")
            settings[name] = str(Path(value).expanduser().absolute()) if local else redact(value)
    return settings | ({"steps": None} if config.epochs else {})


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
    settings = read_yaml(path)
    if (version := settings.pop("format_version", FORMAT)) != FORMAT:
        raise InputError(f"{path}: has format_version {version}; this stepcell reads {FORMAT}. Upgrade it.")
    return flags.check(settings, str(path))


def _preset(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> list[dict[str, Any]]:
    name = given.get("preset", flags.flags["preset"].default)
    if name not in cls.PRESETS:
        raise InputError(f"--preset {name}: is not one of {', '.join(cls.PRESETS)}.")
    layers = [cls.PRESETS[name]]
    if verb in ("train", "check") and not (given.get("data") or given.get("data_url")):
        if name == "quick":
            layers.append(cls.DEMO)
        elif name == "paper" and "steps" in cls.DEMO:
            layers.append({"steps": cls.DEMO["steps"]})
    return [flags.check(layer, f"{cls.__name__}'s presets") for layer in layers]


def _stored_run(flags: Flags, given: Settings, verb: str) -> dict[str, Any]:
    """The settings of the run to resume, or of the black box to replay."""
    if verb == "replay":
        if not given.get("input"):
            raise InputError("replay needs --input, the `blackbox` folder of a run that stopped on NaN.")
        return _read(flags, Path(given["input"], CONFIG))
    if not given.get("resume"):
        return {}
    out, url = given.get("out"), given.get("train_url")
    if out and (path := Path(out, CONFIG).expanduser()).is_file():
        return _read(flags, path)
    if not url:
        if not out:
            raise InputError("--resume needs --out, the folder of the run to go on with.")
        return {}
    from stepcell.runtime.io.mirror import Mirror
    from stepcell.runtime.io.storage import fetch

    return _read(flags, fetch(f"{url.rstrip('/')}/{CONFIG}")) if Mirror(url, Path()).holds_run() else {}


def _model_settings(
    cls: type[TrainConfig], flags: Flags, path: Path, given: Settings, verb: str
) -> dict[str, Any]:
    """What one of our own model files brings: its task's settings and, if none is given, its validation data."""
    from stepcell.runtime.weights.model_file import ModelFile  # NumPy would slow down --help.

    if (model := ModelFile.read(path)) is None:
        return {}
    shared = attrs.fields_dict(TrainConfig)
    names = [f.name for f in attrs.fields(cls) if f.name not in shared and not f.metadata.get("run_only")]
    if verb != "train":
        names.append("seed")  # It picks the hold-out.
    stored = [model.settings[name] for name in _SOURCES if model.settings.get(name)]
    at_hand = verb == "eval" or (verb == "export" and all(Path(source).exists() for source in stored))
    if at_hand and not any(given.get(name) for name in _SOURCES):
        names += [*_SOURCES, "train_split", "val_split", "skip_bad"]
    brought = {name: model.settings[name] for name in names if name in model.settings}
    return flags.check(brought, f"--weights {path}, a {model.task} model")
