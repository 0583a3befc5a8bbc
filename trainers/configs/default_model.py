"""The published model that `predict` takes without `--weights`."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.base import Settings, TrainConfig
from stepcell.weights.file import open_weights

log = logging.getLogger(__name__)


def default_model(cls: type[TrainConfig], given: Settings) -> str | None:
    """The name of the task's model that serves the user's settings. None for a task that has no default."""
    if not (models := cls.DEFAULT_MODELS):
        return None
    preset = cls.PRESETS.get(given.get("preset", ""), {})
    asked: dict[str, Any] = {"job": preset.get("job"), **given}
    names = list(models)
    for setting in models[names[0]]:
        names = [name for name in names if _serves(models[name], asked, setting)]
        if not names:
            _refuse(cls, given, setting if setting in given else "preset")
    name = names[0]
    log.warning("No --weights: taking %s. %s", name, cls.DEFAULT_MODEL_NOTE)
    # Only the file tells the rest, such as its sizes. Options are compared once their defaults are known.
    found = open_weights(name, "The default model").for_task(cls.TASK).recognised
    needs = found.needs if found else {}
    for setting in needs:
        if setting in given and not setting.endswith(".options") and not _serves(needs, given, setting):
            _refuse(cls, given, setting)
    return name


def _serves(model: Mapping[str, Any], asked: Settings, setting: str) -> bool:
    return asked.get(setting) is None or np.array_equal(asked[setting], model[setting])


def _refuse(cls: type[TrainConfig], given: Settings, setting: str) -> NoReturn:
    raise InputError(
        f"--{setting} {given[setting]}: there is no such model among the defaults, so predict needs --weights. "
        f"Train one and give its best.safetensors, or give a published file. `models {cls.TASK}` lists some."
    )
