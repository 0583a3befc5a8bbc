"""Settings as a run's `config.yaml` and its checkpoints keep them."""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import attrs
import yaml

from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CHECKPOINTS, MANIFEST
from stepcell.runtime.io.remote import is_local
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.runtime.redaction import redact, redacted
from stepcell.trainers.configs.base import SOURCES, Fetched, Settings, TrainConfig
from stepcell.trainers.configs.flags import flags_of
from stepcell.weights import migrations, sources, trust


def storable(config: TrainConfig) -> dict[str, Any]:
    """All settings, such that they mean the same from any folder and hold no credentials."""
    settings: dict[str, Any] = attrs.asdict(
        config, value_serializer=lambda _, __, value: value.url if isinstance(value, Fetched) else value
    )
    settings |= {"out": None, "resume": False, "input": None}
    for name in (*SOURCES, "weights", "train_url"):
        if (value := settings[name]) and not (name == "weights" and sources.is_name(value)):
            local = is_local(value) and not value.startswith("file://")
            settings[name] = str(Path(value).expanduser().absolute()) if local else value
    for flag in flags_of(type(config)):
        *groups, name = flag.name.split(".")
        if flag.metadata.keys() & {"path", "code"} and (group := reduce(getitem, groups, settings))[name]:
            group[name] = _anchored(group[name], "code" in flag.metadata)
    return redacted(settings) | ({"steps": None} if config.epochs else {})


def dump(config: TrainConfig) -> str:
    """The text of `config.yaml`."""
    settings = {"format_version": migrations.FORMAT, **storable(config)}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def read_settings(path: Path) -> dict[str, Any]:
    """The nested settings of a YAML file that a user wrote, or that any release stored."""
    settings = read_yaml(path)
    version = migrations.check_format(path, settings.pop("format_version", migrations.FORMAT))
    state: list[str] = []
    for manifest in sorted(path.parent.glob(f"{CHECKPOINTS}/step-*/{MANIFEST}"))[-1:]:
        with suppress(OSError, ValueError, KeyError):  # Resuming names a damaged checkpoint.
            state = list(json.loads(manifest.read_bytes())["shapes"])
    return migrations.settings(settings, version, state)


def with_defaults(config: TrainConfig, stored: Settings) -> dict[str, Any]:
    """Stored settings by dotted name. Those that their release did not have take their defaults."""
    defaults = {flag.name: flag.default for flag in flags_of(type(config))}
    return dotted(redacted(defaults)) | dotted(redacted(stored))


def dotted(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Stored settings by dotted name, for comparing them."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        value = list(value) if isinstance(value, tuple) else value
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def record_run(config_file: Path, config: TrainConfig) -> None:
    """Note that this machine trains the run, and the local copy of each URL that lost its credentials in the file."""
    names = [flag.name for flag in flags_of(type(config)) if "path" in flag.metadata]
    copies: dict[str, str] = {}
    for name in (*SOURCES, "weights", *names):
        place = reduce(getattr, name.split("."), config)
        if isinstance(place, Fetched):
            copies[name] = str(place)
        elif isinstance(place, str) and not is_local(place) and redact(place) != place:
            with suppress(InputError):
                copies[name] = str((fetch if name in SOURCES else sources.find)(place).absolute())
    trust.record(config_file, copies)


def with_copies(config_file: Path, settings: Settings) -> dict[str, Any]:
    """The settings of that file, such that its run needs no credentials for what it has fetched already."""
    kept = {name: copy for name, copy in trust.notes_on(config_file).items() if Path(copy).exists()}
    return {name: Fetched.of(url, kept[name]) if name in kept else url for name, url in settings.items()}


def _anchored(value: str, code: bool) -> str:
    """A path that exists, or a class in a file, as it is named from any folder."""
    path = Path(value).expanduser()
    return str(path.absolute()) if (".py:" in value if code else path.exists()) else value
