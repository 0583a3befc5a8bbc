"""The published model that suits each input's noise."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from stepcell.trainers.denoising.predictor import DenoisingPredictor
from stepcell.trainers.loading import load_beside
from stepcell.trainers.prediction.items import Item

log = logging.getLogger(__name__)

FOR_CAMERAS, FOR_GREY = "nbsn-sidd", "dncnn-gray"
_SURELY_WHITE = 0.2  # the correlation up to which a rough measure is enough
_PASSED_ON = ("strength", "tile", "batch_size")


class ChoosingPredictor(DenoisingPredictor):
    """Runs its own network on colour pictures with white noise. The others are loaded when an input needs them."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self._others: dict[str, DenoisingPredictor] = {}

    def results(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        for name, group in groupby(map(self.admitted, items), self._model_for):
            results = super().results if name == self.config.weights else self._other(name).results
            yield from results(group)

    def _model_for(self, item: Item) -> str:
        noise = self.noise_of(item, roughly=True)
        if not noise or noise.correlation > _SURELY_WHITE:
            noise = self.noise_of(item)
        if noise and noise.suits_a_camera_model:
            name = FOR_CAMERAS
        else:
            grey = len(noise.variance) == 1 if noise else item.picture.pixels.shape[2] == 1
            name = FOR_GREY if grey else str(self.config.weights)
        if name not in self._said:
            self._said.add(name)
            found = noise and f"sigma {noise.sigma:.2g}, correlated by {noise.correlation:.2f}"
            if noise and noise.is_smeared and not noise.suits_a_camera_model:
                found = f"{FOR_CAMERAS} would blur its detail"
            log.info(
                "Taking %s for %s (%s), and for inputs like it.",
                name,
                item.name,
                found or "no noise to measure",
            )
        return name

    def _other(self, name: str) -> DenoisingPredictor:
        if name not in self._others:
            other = load_beside(
                self.config, name, **{setting: getattr(self.config, setting) for setting in _PASSED_ON}
            )
            assert isinstance(other, DenoisingPredictor)
            self._others[name] = other
        return self._others[name]
