"""`stepcell.load`: a predictor from a model's name or file."""

import logging
import sys
from pathlib import Path
from typing import Any

from stepcell.runtime.errors import InputError
from stepcell.runtime.events import Event, Notice
from stepcell.runtime.locate import locate
from stepcell.runtime.predictor import Predictor
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.configs.storing import dotted
from stepcell.trainers.tasks import TASKS, trainer_spec
from stepcell.weights import trust
from stepcell.weights.file import WeightsFile, open_weights

_OF_THE_DEVICE = ("device_target", "device_id", "mode", "fast_kernels", "threads", "deterministic")


def load(path: str | Path, trainer: type[Trainer] | None = None, **settings: Any) -> Predictor:
    """The predictor of a model: call it on an input, or use its `predict(source, out)` for files.

    Args:
        path: A published model's name or file, a run's `best.safetensors`, a URL, or `hf://owner/repo/file`.
        trainer: The model's task, where that is a class of yours that is not imported and was not trained here.
        settings: They override the model's own, as flags would.
    """
    if trainer is None:
        file, outputs = open_weights(str(path)), dotted(settings).get("net.onnx.outputs")
        trainer = _trainer_of(file.for_task(file.task(outputs), outputs))
    config = resolve(trainer.config_class(), {**settings, "weights": str(path)}, "predict")
    listeners = [] if logging.getLogger("stepcell").hasHandlers() else [_print_warnings]
    return trainer(config, listeners=listeners, quiet=True).predictor()


def _print_warnings(event: Event) -> None:
    """As `logging` does in a program without handlers. While a verb runs, ours keeps it from that."""
    if isinstance(event, Notice) and event.warning:
        print(event.text, file=sys.stderr)


def load_beside(config: TrainConfig, path: str, **settings: Any) -> Predictor:
    """A model that serves the one of `config`, on the same device."""
    precision: dict[str, Any] = {"amp_dtype": config.amp_dtype} if config.amp == "O0" else {}
    return load(path, **{name: getattr(config, name) for name in _OF_THE_DEVICE}, **precision, **settings)


def _trainer_of(file: WeightsFile) -> type[Trainer]:
    """A model file alone never has code imported."""
    if (model := file.model) is None:
        raise InputError(
            f"{file.label}: is no model that stepcell knows. Pass trainer=, and the network's settings."
        )
    spec, task = model.trainer, model.task
    if task in TASKS and spec in ("", trainer_spec(task)):
        return locate(trainer_spec(task))
    if (built_in := model.provenance.opens_as) in TASKS:
        imported = trust.imported_class(spec, model.provenance.code.get(spec), Trainer)
        return imported or locate(trainer_spec(str(built_in)))
    fix = "If you have that code and trust it, import the class first, or pass it as trainer=."
    return file.code(spec, "stepcell.trainers.base:Trainer", fix)
