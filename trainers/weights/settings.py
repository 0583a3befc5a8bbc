"""The settings that `--weights` brings along, so that a model needs no other flag."""

import logging
from pathlib import Path
from typing import Any

import attrs

from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.base import SOURCES, Settings, TrainConfig, renamed, settings_of
from stepcell.trainers.configs.flags import Flags
from stepcell.trainers.weights.catalog import DEFAULTS, MODELS
from stepcell.trainers.weights.origin import Origin, open_weights

log = logging.getLogger(__name__)


@attrs.frozen
class Brought:
    defaults: dict[str, Any] = attrs.field(factory=dict)
    """Above the preset, and below what the user gives."""
    final: dict[str, Any] = attrs.field(factory=dict)
    """Above that too."""
    published: bool = False


def brought(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> Brought:
    """By dotted name. `given` holds the user's own settings."""
    spec = given.get("weights")
    if not spec and verb == "predict" and cls.TASK in DEFAULTS:
        spec = DEFAULTS[cls.TASK]
        log.warning("No --weights: taking %s. `models` lists the others.", spec)
    if not spec:
        return Brought(_backbone_of(given.get("backbone.pretrained")))
    origin = open_weights(spec).for_task(cls.TASK)
    if origin.recognised and origin.recognised.task == "backbone":
        if cls.TASK not in ("pose", "detection") or verb not in ("train", "check"):
            return Brought()
        return Brought(dict(origin.recognised.needs), {"weights": None, "backbone.pretrained": spec})
    if origin.model is None or (origin.recognised and not cls.TASK):
        return Brought()
    if origin.recognised and origin.model.task != cls.TASK:
        what = f"{origin.recognised.published.title}, a model of the task {origin.model.task}"
        raise InputError(f"--weights {origin.label}: is {what}. Run that task.")
    if origin.recognised and given.get("net.name", origin.recognised.name) != origin.recognised.name:
        return Brought()  # The user's own network gets the tensors that fit it.
    settings = _model_settings(cls, flags, origin, given, verb)
    if verb not in ("train", "check"):
        settings |= flags.check(
            origin.model.facts.get("settings", {})
        )  # what validation learnt, such as a threshold
    elif not _has_recipe(given, origin):
        settings |= flags.check(_fine_tuning(cls, flags, origin))
    final = {"weights": spec}
    if origin.recognised and verb == "eval" and given.get("data") and not given.get("val_data"):
        final |= {
            "data": None,
            "val_data": given["data"],
        }  # It was trained elsewhere, so nothing is held out.
    return Brought(settings, final, published=origin.recognised is not None)


def _fine_tuning(cls: type[TrainConfig], flags: Flags, origin: Origin) -> Settings:
    """Of another task's network, only the settings that this task has too."""
    own = origin.recognised and origin.recognised.task == cls.TASK
    return {name: value for name, value in origin.fine_tuning.items() if own or name in flags.flags}


def _has_recipe(given: Settings, origin: Origin) -> bool:
    """Whether the command names a preset, or describes the network as files of these kinds once needed it to."""
    described = any(name.startswith("net.") for name in given) and origin.label not in MODELS
    return "preset" in given or (described and origin.path.suffix in (".npz", ".safetensors", ".ckpt"))


def _backbone_of(source: str | None) -> dict[str, Any]:
    """A backbone's file says which one it holds."""
    if not source or not Path(source).expanduser().is_file():
        return {}
    found = open_weights(source, "--backbone.pretrained").recognised
    return (
        {name: value for name, value in found.needs.items() if name.startswith("backbone.")} if found else {}
    )


def _model_settings(
    cls: type[TrainConfig], flags: Flags, origin: Origin, given: Settings, verb: str
) -> dict[str, Any]:
    """Its task's settings and, if none is given, its validation data."""
    model = origin.model
    assert model is not None
    shared = attrs.fields_dict(TrainConfig)
    names = [
        own.name for own in settings_of(cls) if own.name not in shared and not own.metadata.get("run_only")
    ]
    names.append("bit_depth")
    if verb != "train":
        names += ["seed", "fast_kernels"]  # The seed picks the hold-out.
    stored = [model.settings[name] for name in SOURCES if model.settings.get(name)]
    at_hand = verb == "eval" or (verb == "export" and all(Path(source).exists() for source in stored))
    if at_hand and not origin.downloaded and not any(given.get(name) for name in SOURCES):
        names += [*SOURCES, "train_split", "val_split", "data_format", "skip_bad"]
    own = {
        name: value
        for name, value in renamed(cls, model.settings).items()
        if name in names or origin.recognised
    }
    settings = flags.check(own, f"--weights {origin.label}, a {model.task} model")
    for name in [name for name in settings if name not in given]:
        metadata = flags.flags[name].metadata
        if "code" in metadata and ":" in settings[name]:
            settings[name] = _beside(settings[name], origin.path)
            origin.imported(settings[name], ["mindspore.nn:Cell"], f"If you trust it, give it as --{name}.")
        elif "path" in metadata and origin.downloaded and "/" in (settings[name] or ""):
            del settings[name]  # It lies on its author's machine.
    return settings


def _beside(spec: str, model: Path) -> str:
    """Format 1 kept a file's path as it was typed, which was from a folder above the run's."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or Path(file).is_file():
        return spec
    places = (folder / file for folder in model.absolute().parents)
    return next((f"{place}:{name}" for place in places if place.is_file()), spec)
