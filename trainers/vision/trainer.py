"""The trainer of a task on pictures."""

from stepcell.datasets.augmentation import Augment
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.pictures import PictureConfig


class PictureTrainer(Trainer):
    """A `Trainer` of a task on pictures, as the five built-in ones are."""

    config: PictureConfig

    def build_augmentation(self) -> Augment | None:
        """A function `(sample, rng) -> sample` on each `LabelledPicture` that trains, before the task's own changes."""
        return None
