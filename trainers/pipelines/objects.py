"""`--detector`: any of our detection models, as the step that finds the objects for another model."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.images import Picture
from stepcell.datasets.labels.annotations import Annotations, collect, spelled
from stepcell.metrics.boxes import Detections
from stepcell.runtime.errors import InputError, listed
from stepcell.runtime.process.ranks import Ranks
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.loading import load
from stepcell.trainers.prediction.items import Item
from stepcell.trainers.tasks import config_class
from stepcell.weights.catalog import MODELS
from stepcell.weights.file import open_weights
from stepcell.weights.sources import is_name

log = logging.getLogger(__name__)

SHARED = ("device_target", "device_id", "mode", "fast_kernels")
"""The settings in which the detector follows the model that it serves."""


@attrs.frozen(eq=False)
class ObjectFinder:
    detector: Any
    """The detection task's predictor, whose results are `Boxes`."""
    labels: NDArray[np.int64]
    """For each of its classes, the label that the other model gives it, or -1."""

    @property
    def threshold(self) -> float:
        """The score from which the detector itself shows an object."""
        return float(self.detector.config.draw_score)

    def find(self, items: Iterable[Item], threshold: float) -> Iterator[tuple[Item, Detections]]:
        """Each item with its objects of the wanted classes, in order."""
        for item, result in self.detector.results(items):
            found = (
                result if result.candidates is None else result.candidates
            )  # with those below the detector's own threshold
            labels, boxes = self.labels[found.labels], np.asarray(found.boxes, np.float64)
            kept = (labels >= 0) & (found.scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            yield item, Detections(boxes[kept], labels[kept], found.scores[kept])

    def annotate(self, images: Annotations, threshold: float, ranks: Ranks) -> Annotations:
        """The same images, with the objects that are found in place of their own. The ranks share the work."""
        log.info("Running the detector on %s images.", f"{len(images):,}")
        mine = range(len(images) * ranks.rank // ranks.size, len(images) * (ranks.rank + 1) // ranks.size)
        items: Iterator[Item] = (
            Item(Picture(images.pixels(index)), str(images.files[index])) for index in mine
        )
        shares = ranks.gather([objects for _, objects in self.find(items, threshold)])
        found = [objects for share in shares for objects in share]
        return collect(
            images.source,
            files=images.files,
            image_ids=images.image_ids,
            sizes=images.sizes,
            owners=np.repeat(np.arange(len(images)), [len(objects.scores) for objects in found]),
            boxes=np.concatenate([objects.boxes for objects in found]),
            labels=np.concatenate([objects.labels for objects in found]),
            scores=np.concatenate([objects.scores for objects in found]),
            classes=images.classes,
            class_ids=images.class_ids,
        )


def open_finder(
    spec: str, config: TrainConfig, classes: Sequence[str], wanted: Sequence[str] | None = None
) -> ObjectFinder:
    """The detector that `spec` names, for a model with `config` and `classes`.

    Args:
        spec: Whatever `--weights` takes.
        config: The other model's.
        classes: The other model's. The detector's classes of these names are taken, or else its only one.
        wanted: The detector's classes to take instead. Those of other names get the label 0.
    """
    task = (
        MODELS[spec].task if is_name(spec) else open_weights(spec, "--detector").task()
    )  # without a download
    if task != "detection":
        raise InputError(
            f"--detector {spec}: is not a model of the detection task. "
            f"Give {next(iter(config_class('detection').DEFAULT_MODELS))}, or the best.safetensors of a detection run."
        )
    detector: Any = load(spec, **{name: getattr(config, name) for name in SHARED})
    theirs, ours = [_key(name) for name in detector.classes], [_key(name) for name in classes]
    choice = f"It has {listed(list(detector.classes), 12)}."
    if unknown := [name for name in wanted or () if _key(name) not in theirs]:
        raise InputError(f"--detector_classes: the detector has no class {unknown[0]}. {choice}")
    taken = [_key(name) for name in wanted] if wanted else theirs if len(theirs) == 1 else ours
    labels = np.array(
        [-1 if name not in taken else ours.index(name) if name in ours else 0 for name in theirs]
    )
    if labels.max() < 0:
        raise InputError(
            f"--detector {spec}: has no class {listed(list(classes))}. {choice} "
            "Name those to take with --detector_classes."
        )
    log.info("The detector looks for: %s.", ", ".join(np.array(detector.classes)[labels >= 0]))
    return ObjectFinder(detector, labels)


def _key(name: str) -> str:
    return spelled(name).casefold()
