"""The settings that `--weights` brings along, so that a model needs no other flag."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import attrs

from stepcell.nets.architectures import ARCHITECTURES
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.folder import CONFIG, MODEL
from stepcell.runtime.io.remote import is_local
from stepcell.runtime.io.yamlfile import read_yaml
from stepcell.runtime.locate import spec_of
from stepcell.trainers.configs import sharing
from stepcell.trainers.configs.base import SOURCES, Settings, TrainConfig
from stepcell.trainers.configs.default_model import default_model
from stepcell.trainers.configs.flags import Flags, build, from_file
from stepcell.trainers.configs.network import OnnxConfig
from stepcell.trainers.configs.storing import read_settings, with_copies
from stepcell.weights import trust
from stepcell.weights.catalog import MODELS
from stepcell.weights.file import WeightsFile, open_weights
from stepcell.weights.sources import backbone_file, is_name

log = logging.getLogger(__name__)

_DATA = (*SOURCES, "train_split", "val_split", "data_format", "skip_bad")
_WITH_FALLBACK = ("words", "stand_in")


@attrs.frozen
class ModelSettings:
    """What a file of weights adds to a config, by dotted name."""

    defaults: dict[str, Any] = attrs.field(factory=dict)
    """Above the preset, and below what the user gives."""
    final: dict[str, Any] = attrs.field(factory=dict)
    """Above that too."""
    published: bool = False
    source: str = ""
    """The flag and the file that `defaults` come from, for messages."""


def model_settings(cls: type[TrainConfig], flags: Flags, given: Settings, verb: str) -> ModelSettings:
    """By dotted name. `given` holds the user's own settings."""
    spec = given.get("weights")
    if is_default := not spec and verb == "predict":
        spec = default_model(cls, given)
    if not spec:
        backbone = given.get("backbone.pretrained")
        return ModelSettings(_backbone_of(flags, backbone, given), source=f"--backbone.pretrained {backbone}")
    file = open_weights(spec).for_task(cls.TASK, given.get("net.onnx.outputs"))
    if file.recognised and file.recognised.task == "backbone":
        field = attrs.fields_dict(cls).get("backbone")
        if not field or "of_loss" in field.metadata or verb not in ("train", "check"):
            return ModelSettings()
        final = {"weights": None, "backbone.pretrained": spec}
        return ModelSettings(dict(file.recognised.needs), final, source=str(file))
    if file.model is None or (file.recognised and not cls.TASK):
        return ModelSettings()
    if file.recognised and file.model.task != cls.TASK:
        what = f"{file.recognised.published.title}, a model of the task {file.model.task}"
        raise InputError(f"{file}: is {what}. Run that task.")
    if file.recognised and given.get("net.name", file.recognised.name) != file.recognised.name:
        return ModelSettings()  # The user's own network gets the tensors that fit it.
    if verb not in ("train", "check"):
        _require_its_job(file, given)
    settings = _with_pixels(file, "net", _from_model(cls, flags, file, given, verb), given)
    for name, warning in file.recognised.published.assumed.items() if file.recognised else ():
        if name not in given:
            log.warning("%s: %s", file.label, warning)
    if verb == "predict" and is_name(spec) and MODELS[spec].detector and not given.get("boxes"):
        settings["detector"] = MODELS[spec].detector
    if verb in ("train", "check") and "preset" not in given:
        recipe = flags.check(_fine_tuning(cls, flags, file))
        settings = settings | recipe if file.recognised else recipe | settings
    settings |= cls.WITH_DEFAULT_MODEL if is_default else {}
    final = {"weights": spec}
    if file.recognised and verb == "eval" and given.get("data") and not given.get("val_data"):
        final |= {
            "data": None,
            "val_data": given["data"],
        }  # It was trained elsewhere, so nothing is held out.
    return ModelSettings(settings, final, file.architecture is not None, _described(cls, file))


def _described(cls: type[TrainConfig], file: WeightsFile) -> str:
    assert file.model is not None
    other = "" if file.model.task == cls.TASK else f", a model of the task {file.model.task}"
    return f"{file}{other}"


def _require_its_job(file: WeightsFile, given: Settings) -> None:
    """A built-in network does only the job that it was trained for."""
    assert file.model is not None
    job, net = file.model.settings.get("job"), file.model.settings.get("net")
    if job and given.get("job", job) != job and isinstance(net, dict) and ":" not in str(net.get("name")):
        raise InputError(f"{file}: is a model for --job {job}, not {given['job']}. Take another model.")


def _fine_tuning(cls: type[TrainConfig], flags: Flags, file: WeightsFile) -> Settings:
    """Of another task's network, only the settings that this task has too."""
    own = file.architecture and ARCHITECTURES[file.architecture].task == cls.TASK
    return {name: value for name, value in file.fine_tuning.items() if own or name in flags.flags}


def _backbone_of(flags: Flags, source: str | None, given: Settings) -> dict[str, Any]:
    """A backbone's file says which one it holds."""
    file = backbone_file(source or "")
    if not source or not (
        file.startswith(("hf://", "http://", "https://")) or Path(file).expanduser().is_file()
    ):
        return {}
    try:
        opened = open_weights(file, "--backbone.pretrained")
    except InputError:
        return {}  # Loading the backbone says what is wrong, and what to do.
    if opened.onnx and (opened := opened.for_task("backbone", given.get("backbone.onnx.outputs"))).model:
        return _with_pixels(opened, "backbone", flags.check(opened.model.settings, str(opened)), given)
    found = opened.recognised
    return (
        {name: value for name, value in found.needs.items() if name.startswith("backbone.")} if found else {}
    )


def _with_pixels(file: WeightsFile, group: str, settings: dict[str, Any], given: Settings) -> dict[str, Any]:
    """The user's way to prepare an ONNX file's pictures replaces the file's as a whole. A guess is told."""
    names = [f"{group}.onnx.{name}" for name in ("mean", "std", "white")]
    if file.onnx and any(name in given for name in names):
        return {name: value for name, value in settings.items() if name not in names}
    if file.assumed is not None:
        pixels = build(OnnxConfig, {**settings, **given}, prefix=f"{group}.onnx.")
        log.warning(
            "%s does not say how it is fed. Taking %s. If its authors do otherwise, give --%s.onnx.mean, .std, "
            ".white or .bgr.",
            *(file.label, "; ".join(filter(None, (str(pixels), file.assumed))), group),
        )
    return settings


def _from_model(
    cls: type[TrainConfig], flags: Flags, file: WeightsFile, given: Settings, verb: str
) -> dict[str, Any]:
    """What the file may bring, and what its run's folder adds: the places that the file does not hold."""
    assert file.model is not None
    stated, said = _stated(cls, flags, file, verb), str(file)
    run, is_own = _run_beside(flags, file, stated)
    withheld = {name for name in file.model.provenance.withheld if name in flags.flags}
    withheld |= {name for name in SOURCES if stated.get(name)}
    settings = {}
    for name, value in stated.items():
        flag = flags.flags[name]
        if name in given or not sharing.may_bring(flag, verb):
            continue
        if (kept := sharing.without_places(flag, value)) != value and value != flag.default:
            withheld.add(name)
        if sharing.is_doubtful(flag, kept, cls) and not (is_own and run.get(name) == value):
            raise InputError(
                f"{said}: sets {name} to {kept}, which could name a place or code. "
                f"If it is right, give it as --{name}."
            )
        if kept is not sharing.NOTHING:
            settings[name] = kept
    for flag in (flags.flags[name] for name in sorted(withheld - given.keys())):
        if not sharing.may_bring(flag, verb):
            continue
        # The built-in tasks only read their places.
        is_read = verb == "eval" and sharing.is_built_in(flag, cls) and _is_local(run.get(flag.name))
        if flag.name in run and (is_own or is_read):
            settings[flag.name] = run[flag.name]
        elif flag.is_read_by(verb) and flag.metadata.keys().isdisjoint(_WITH_FALLBACK):
            log.warning("%s: a model file brings no path. Give --%s if it is needed.", said, flag.name)
    with from_file(_described(cls, file), settings):
        settings = flags.check(settings)
    for name, spec in settings.items():
        if "code" in flags.flags[name].metadata and ":" in (spec or ""):
            fix = f"If you have that code and trust it, give it as --{name}."
            settings[name] = spec_of(file.code(spec, "mindspore.nn:Cell", fix))
    if withheld.intersection(SOURCES) and not any(given.get(name) for name in SOURCES):
        settings |= _data(flags, run, is_own, verb, said)
    own = {name: value for name, value in settings.items() if is_own and value == run.get(name)}
    return settings | (with_copies(file.path.with_name(CONFIG), own) if own else {})


def _stated(cls: type[TrainConfig], flags: Flags, file: WeightsFile, verb: str) -> dict[str, Any]:
    """All that the file says of this task's settings, by dotted name."""
    assert file.model is not None
    stated = dict(flags.flatten(file.model.settings))
    learnt = file.model.facts.get("settings")  # by the validation, such as a threshold
    if verb not in ("train", "check") and isinstance(learnt, Mapping):
        stated |= flags.flatten(learnt)
    groups = {name.partition(".")[0] for name in flags.flags} & {"net", "backbone"}
    if unknown := [name for name in stated if name.partition(".")[0] in groups and name not in flags.flags]:
        model = _described(cls, file)
        fix = "Run it with the code that trained it." if file.model.task == cls.TASK else "Run that task."
        raise InputError(
            f"{model}: its network needs {unknown[0]}, which is not a setting of this task. {fix}"
        )
    return {name: value for name, value in stated.items() if name in flags.flags}


def _run_beside(flags: Flags, file: WeightsFile, stated: Settings) -> tuple[dict[str, Any], bool]:
    """The settings of the run whose folder the file lies in, and whether this machine trained that run."""
    stored = file.path.with_name(CONFIG)
    if not (file.downloaded or file.recognised) and stored.is_file():
        with suppress(InputError):
            run = dict(flags.flatten(read_settings(stored)))
            is_named = file.path.name == MODEL or fnmatch(file.path.name, "best*.safetensors")
            agrees = all(run.get(name) == stated.get(name) for name in ("seed", "steps", "epochs", "lr"))
            if "format_version" in read_yaml(stored) and (is_named or agrees):
                return run, trust.is_recorded(stored)
    return {}, False


def _data(flags: Flags, run: Settings, is_own: bool, verb: str, said: str) -> dict[str, Any]:
    """The data that the run was validated on. A run from elsewhere has nothing fetched."""
    stored = [str(run[name]) for name in SOURCES if run.get(name)]
    is_usable = stored and (is_own or all(map(is_local, stored)))
    if verb == "eval" and not is_usable:
        raise InputError(
            f"{said}: does not say where its data is; only its run's folder does. Give --data or --val_data."
        )
    if verb == "eval" or (verb == "export" and all(Path(source).exists() for source in stored)):
        return flags.check({name: run[name] for name in _DATA if name in run})
    return {}


def _is_local(value: Any) -> bool:
    return isinstance(value, str) and is_local(value)
