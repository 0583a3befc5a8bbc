"""The trainer of a task on pictures."""

from collections.abc import Callable
from typing import Any

import attrs
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment
from stepcell.datasets.pictures.folders import PictureFolders
from stepcell.datasets.pictures.samples import PictureSamples
from stepcell.runtime.samples import Samples, Split
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.pictures import PictureConfig
from stepcell.trainers.vision.backbones import normalised


class PictureTrainer(Trainer, is_task=False):
    """A `Trainer` of a task on pictures, as the five built-in ones are."""

    config: PictureConfig
    _folders: PictureFolders | None = None

    def build_augmentation(self) -> Augment | None:
        """A function `(sample, rng) -> sample` on each `LabelledPicture` that trains, before the task's own changes."""
        return None

    def pictures(
        self,
        split: Split,
        size: int,
        masks: bool = False,
        prepare: Callable[[NDArray[Any]], NDArray[Any]] = normalised,
    ) -> Samples:
        """For `build_dataset`: the pictures of `--data`, each with its subfolder's class, or with its mask.

        Args:
            size: The side to which pictures are resized. Those with masks keep their scale: they train on crops of
                this side, and validate whole.
            masks: Read `masks/` beside `images/`. Each of their values is a class, in `facts["classes"]`.
            prepare: Makes the network's input of (H, W, 3) bytes.
        """
        folders = self._folders = self._folders or PictureFolders(self.source, masks)
        if split == "train":
            return PictureSamples(
                folders.train, size, prepare, folders.train.classes, True, self.build_augmentation()
            )
        if not (self.data or self.val_data) and folders.val.classes != self.facts["classes"]:
            # The demo cannot score a model of other classes, but `export` needs only an input.
            unlabelled = [attrs.evolve(entry, label=None) for entry in folders.val.entries]
            return PictureSamples(attrs.evolve(folders.val, entries=unlabelled), size, prepare, [], False)
        return PictureSamples(folders.val, size, prepare, self.facts["classes"], False)

    def tuned_config(self) -> Any:
        """`config`; after `fit`, with the thresholds that validation chose, as the model file would bring them."""
        if not self._fitted or self.training:
            return self.config
        fields, chosen = attrs.fields_dict(type(self.config)), self.facts.get("settings", {})
        unset = {name: chosen[name] for name in chosen if getattr(self.config, name) == fields[name].default}
        return attrs.evolve(self.config, **unset)
