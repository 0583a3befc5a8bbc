"""What a task's `build_augmentation` works on."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray


@attrs.frozen(eq=False)
class LabelledPicture:
    """A training picture and its labels, in the picture's pixels. What a task does not have is None.

    Args:
        picture: (H, W, 3) RGB or (H, W, 1) grey: uint8, or float32 from 0 to 1 in denoising and editing.
        boxes: (N, 4): x1, y1, x2, y2.
        labels: (N,): the class of each box. Without boxes, (1,): that of the picture.
        joints: (N, K, 3): x, y, and 0 where the joint is not labelled.
        mask: (H, W): the class of each pixel, and -1 where it does not count.
    """

    picture: NDArray[Any]
    boxes: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    joints: NDArray[Any] | None = None
    mask: NDArray[Any] | None = None

    def replace(self, **changes: Any) -> "LabelledPicture":
        """A copy with other values for some fields."""
        return attrs.evolve(self, **changes)


Augment = Callable[[LabelledPicture, np.random.Generator], LabelledPicture]


def augmented(sample: LabelledPicture, augment: Augment | None, rng: np.random.Generator) -> LabelledPicture:
    """`augment(sample, rng)`. Without one, the sample, and nothing is drawn from `rng`."""
    return sample if augment is None else augment(sample, rng)
