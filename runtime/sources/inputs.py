"""The default predictor of a network that takes several arrays, such as a sequence and its mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.runtime.errors import InputError
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Sample, narrowed
from stepcell.runtime.sources.batching import Arguments


class ManyInputs(Predictor):
    """A predictor that passes on as many of a sample's arrays as `construct` needs. Call it on a dict or a tuple."""

    def __init__(self, network: nn.Cell, batch_size: int = 16) -> None:
        super().__init__(network, batch_size)
        self.names = Arguments.of(network).required

    def prepare(self, image: Any) -> Sample:
        if isinstance(image, Mapping):
            image = tuple(image[name] for name in self.names if name in image)
        if not isinstance(image, tuple) or len(image) != len(self.names):
            raise InputError(f"This network takes a dict or a tuple of {', '.join(self.names)}.")
        return tuple(map(narrowed, image))

    def run(self, *batch: NDArray[Any]) -> Outputs:
        return self.forward(*batch[: len(self.names)])

    def example(self, sample: Sample) -> Sample:
        return tuple(narrowed(array)[np.newaxis] for array in sample[: len(self.names)])
