"""A MindSpore training library for vision: one train step, five tasks, and runs that are never lost.

Names are imported on first use, so that the command line starts without MindSpore.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stepcell.runtime.environment import prepare

prepare()

__version__ = "0.1.0"
_MODULES = {
    "runtime.errors": ("InputError", "Interrupted", "RunError", "StepcellError"),
    "runtime.events": ("Event", "Finished", "Logged", "Notice", "Result", "Saved", "Stepped", "Validated"),
    "runtime.metric": ("Accuracy", "Baseline", "Metric", "Scores"),
    "runtime.pictures": ("Panel", "Plot"),
    "runtime.predictor": ("Predictor",),
    "runtime.randomness": ("Dropout", "Uniform"),
    "runtime.samples": ("Sampler", "Samples"),
    "trainers.base": ("Objective", "Trainer"),
    "trainers.configs.base": ("LossScaleConfig", "OptimizerConfig", "ScheduleConfig", "TrainConfig"),
    "trainers.configs.layers": ("resolve",),
    "trainers.loading": ("load",),
    "trainers.step": ("TrainStep",),
    **{
        f"trainers.{group}{task}": (f"{task.title()}{kind}",)
        for task in ("denoising", "detection", "editing", "face", "pose")
        for group, kind in (("", "Trainer"), ("configs.", "Config"))
    },
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepcell' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepcell.{_HOMES[name]}"), name)
