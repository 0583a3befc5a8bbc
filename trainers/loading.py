"""`stepcell.load`: a predictor from a model file."""

import sys
from pathlib import Path
from typing import Any

from stepcell.runtime.errors import InputError
from stepcell.runtime.locate import locate, spec_of
from stepcell.runtime.predictor import Predictor
from stepcell.runtime.weights.model_file import ModelFile
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.layers import resolve


def load(path: str | Path, trainer: type[Trainer] | None = None, **settings: Any) -> Predictor:
    """The predictor of a saved model: call it on an input, or use its `predict(source, out)` for files.

    Args:
        path: A run's `model.safetensors` or `best.safetensors`.
        trainer: The model's task, where that is a class of yours that has moved or lies outside this folder.
        settings: They override the model's own, as flags would.
    """
    model = ModelFile.read(Path(path).expanduser())
    if trainer is None:
        if model is None:
            raise InputError(f"{path}: is not a stepcell model. Pass trainer=, and the network's settings.")
        trainer = _find(model.trainer, path)
    config = resolve(trainer.config_class(), {**settings, "weights": str(path)}, "predict")
    return trainer(config, quiet=True).predictor()


def _find(spec: str, path: str | Path) -> type[Trainer]:
    """A model file is data: it gets only such code run as `import` could reach anyway."""
    known = [Trainer]
    for cls in known:
        known += cls.__subclasses__()
    if found := [cls for cls in known if cls.__module__ in sys.modules and spec_of(cls) == spec]:
        return found[-1]
    file = Path(spec.rpartition(":")[0])
    if file.suffix != ".py" or any(
        file.resolve().is_relative_to(Path(p).resolve()) for p in ("", sys.path[0])
    ):
        cls = locate(spec, f"{path}: its task")
        if isinstance(cls, type) and issubclass(cls, Trainer):
            return cls
    raise InputError(f"{path}: was trained by {spec}. Import that class first, or pass it as trainer=.")
