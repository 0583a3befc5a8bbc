"""`stepcell.load`: a predictor from a model's name or file."""

import sys
from pathlib import Path
from typing import Any

from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate, spec_of
from stepcell.runtime.predictor import Predictor
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.tasks import TASKS, trainer_spec
from stepcell.trainers.weights.origin import Origin, open_weights


def load(path: str | Path, trainer: type[Trainer] | None = None, **settings: Any) -> Predictor:
    """The predictor of a model: call it on an input, or use its `predict(source, out)` for files.

    Args:
        path: A published model's name or file, a run's `best.safetensors`, a URL, or `hf://owner/repo/file`.
        trainer: The model's task, where that is a class of yours that has moved or lies outside this folder.
        settings: They override the model's own, as flags would.
    """
    trainer = trainer or _trainer_of(open_weights(str(path)))
    config = resolve(trainer.config_class(), {**settings, "weights": str(path)}, "predict")
    return trainer(config, quiet=True).predictor()


def _trainer_of(origin: Origin) -> type[Trainer]:
    """A model file gets only such code run as `import` could reach anyway."""
    if origin.model is None:
        raise InputError(
            f"{origin.label}: is no model that stepcell knows. Pass trainer=, and the network's settings."
        )
    spec, task = origin.model.trainer, origin.model.task
    if task in TASKS and spec.replace(".trainer:", ":") == trainer_spec(task).replace(".trainer:", ":"):
        return locate(trainer_spec(task))
    known = [Trainer]
    for cls in known:
        known += cls.__subclasses__()
    if found := [cls for cls in known if cls.__module__ in sys.modules and spec_of(cls) == spec]:
        return found[-1]
    file, fix = Path(spec.rpartition(":")[0]), "Import that class first, or pass it as trainer=."
    near = any(file.resolve().is_relative_to(Path(folder).resolve()) for folder in ("", sys.path[0]))
    if file.suffix == ".py" and not near:
        raise InputError(f"{origin.label}: was trained by {spec}. {fix}")
    return origin.imported(spec, ["stepcell.trainers.base:Trainer"], fix)
