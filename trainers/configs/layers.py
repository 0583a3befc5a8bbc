"""Where settings come from. Lowest first: the preset, the demo, a model file, a stored run, a file, flags."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

from stepcell.nets.architectures import ARCHITECTURES, architecture, names_for
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CONFIG
from stepcell.runtime.io.mirror import Mirror
from stepcell.runtime.io.storage import fetch
from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.trainers.configs.flags import Flags, build, from_file
from stepcell.trainers.configs.model_settings import model_settings
from stepcell.trainers.configs.recipes import AUTO, Recipe, Undecided, given_settings
from stepcell.trainers.configs.storing import read_settings, with_copies
from stepcell.trainers.configs.zoo.translating import translated

Config = TypeVar("Config", bound=TrainConfig)

DEMO_LIMITS = {"steps": 20, "batch_size": 4}
"""What a full-length preset is cut to without data: enough to prove its network, in minutes on a CPU."""


def resolve(cls: type[Config], settings: Settings, verb: str = "train") -> Config:
    """The config that the command line would make of `settings`, whose key `config` may name a YAML file.

    That file and the other keys may also be those of the task's model-zoo script.
    """
    flags, verb = Flags(cls), "train" if verb == "find_lr" else verb
    of_script, settings = translated(cls.TASK, flags.flags, settings, verb)
    given = [flags.check(of_script, "The script's settings")] if of_script else []
    given += [flags.check({key: value for key, value in settings.items() if key != "config"})]
    if settings.get("config"):
        given.insert(0, _read(flags, Path(settings["config"]).expanduser()))
    own = _merge(given)
    if stored := _stored_run(flags, own, verb):
        # Its values would hide a changed preset, which is a change like any other.
        changed = own.get("preset", stored.get("preset")) != stored.get("preset")
        given[:0] = [stored, *(_preset(cls, flags, own, verb) if changed else [])]
        return build(cls, _merge([*_preset(cls, flags, _merge(given), verb), *given]))

    weights = None if "weights" in own or "preset" not in own else _preset_weights(cls, flags, own, verb)
    model = model_settings(cls, flags, own | ({"weights": weights} if weights else {}), verb)
    preset, *demo = _preset(cls, flags, model.defaults | own, verb)
    if preset["preset"] == AUTO:
        given.append(
            {"preset": Undecided.with_given(own.keys() | model.defaults.keys() | model.final.keys())}
        )
    if weights:  # The preset was written for this model, and so overrides what the model brings.
        below = [model.defaults, preset, *demo]
    elif model.published:  # The demo's sizes are not for it, and it is too large for the demo's length.
        limits = DEMO_LIMITS | flags.check(cls.DEMOS.get("published", {}))
        below = [preset, model.defaults, limits if _is_demo(own, verb) else {}]
    else:
        below = [preset, *demo, model.defaults]
    if own.get("preset") == AUTO != preset["preset"]:
        given.append({"preset": preset["preset"]})
    with from_file(model.source, model.defaults.keys() - own.keys()):
        return build(cls, _merge([*below, *given, model.final]))


def with_recipe(config: Config, recipe: Recipe) -> Config:
    """The config that the recipe's preset and settings make, below those that the user gave for `config`."""
    given = given_settings(config)
    if recipe.preset == "quick" and not recipe.settings:
        with suppress(ValueError):  # `resolve` names the flag that does not suit it.
            return attrs.evolve(config, preset="quick")
    return resolve(type(config), _merge([dict(recipe.settings), given, {"preset": recipe.preset}]))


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
    if not (settings := read_settings(path)):
        raise InputError(
            f"{path}: is empty. Write settings into it, such as `data: photos`, or leave it out."
        )
    return flags.check(settings, str(path))


def _preset(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> list[dict[str, Any]]:
    """The preset's settings, and then the demo's, if this is one."""
    name = given.get("preset") or _preset_of_network(cls, given.get("net.name")) or _usual(cls, flags, given)
    if name == AUTO and name in cls.PRESETS and (verb not in ("train", "check") or _is_demo(given, verb)):
        name = "quick"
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


def _usual(cls: type[TrainConfig], flags: Flags, given: Settings) -> str:
    default = flags.flags["preset"].default
    return AUTO if AUTO in cls.PRESETS and default == "quick" and not given.get("weights") else default


def _preset_weights(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> str | None:
    """The model that the given preset starts from."""
    return _merge(_preset(cls, flags, given, verb)).get("weights") if verb in ("train", "check") else None


def _preset_of_network(cls: type[TrainConfig], name: str | None) -> str | None:
    """For a network that `quick`'s recipe would not train."""
    if not cls.TASK or name not in names_for(cls.TASK):
        return None
    own = architecture(str(name)).preset
    return (
        own
        if own in cls.PRESETS
        else cls.BORROWED_PRESET
        if ARCHITECTURES[str(name)].task != cls.TASK
        else None
    )


def _is_demo(given: Settings, verb: str) -> bool:
    return verb in ("train", "check") and not (given.get("data") or given.get("data_url"))


def _is_long(preset: Settings, flags: Flags) -> bool:
    return bool(preset.get("epochs") or (preset.get("steps") or 0) > (flags.flags["steps"].default or 0))


def _stored_run(flags: Flags, given: Settings, verb: str) -> dict[str, Any]:
    """The settings of the run to resume, or of the black box to replay."""
    if verb == "replay":
        if not given.get("input"):
            raise InputError("replay needs --input, the `blackbox` folder of a run that stopped on NaN.")
        return _read(flags, Path(given["input"], CONFIG))
    if not given.get("resume") or verb == "predict":
        return {}
    out, url = given.get("out"), given.get("train_url")
    if out and (path := Path(out, CONFIG).expanduser()).is_file():
        return with_copies(path, _read(flags, path))
    if not url:
        if not out:
            raise InputError("--resume needs --out, the folder of the run to go on with.")
        return {}
    return _read(flags, fetch(f"{url.rstrip('/')}/{CONFIG}")) if Mirror(url, Path()).holds_run() else {}
