"""Removing JPEG's blocks and ringing before an enlargement, which would turn them into mazes."""

import logging
from functools import cached_property

import attrs
import numpy as np

from stepcell.datasets.editing.compression import jpeg_step
from stepcell.datasets.editing.degradations import Floats
from stepcell.runtime.predictor import Predictor
from stepcell.trainers.editing.config import EditingConfig
from stepcell.trainers.loading import load_beside
from stepcell.trainers.prediction.items import Item

log = logging.getLogger(__name__)

MODEL = "dncnn3"
_VISIBLE = 3  # the step of a quality of about 85. Above that, the model takes more detail than damage.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@attrs.define(slots=False)
class Deblocker:
    config: EditingConfig
    _said: bool = False

    def __call__(self, item: Item, planes: Floats) -> Floats:
        """The picture's `planes` (C, H, W), with their luma cleaned if it is visibly compressed."""
        is_video = item.input is not None and item.input.kind == "video"
        if is_video or (step := jpeg_step(item.picture)) < _VISIBLE:
            return planes
        if not self._said:
            self._said = True
            message = (
                "%s is visibly compressed (JPEG, in steps of %d), so %s cleans it first, and inputs like it."
            )
            log.info(message, item.name, step, MODEL)
        luma = np.tensordot(_LUMA, planes, 1) if len(planes) == 3 else planes[0]
        [cleaned] = self._model.run(luma[None, None])
        return np.asarray(planes + (cleaned[0] - luma))

    @cached_property
    def _model(self) -> Predictor:
        return load_beside(self.config, MODEL)
