"""Detection samples: an image on its canvas, and its boxes in as many slots as the fullest image needs."""

import logging
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import IGNORED, Augment, LabelledPicture, augmented, require_classes
from stepcell.datasets.detection.canvas import Canvas
from stepcell.datasets.detection.drawing import panel_picture
from stepcell.datasets.detection.frequency import perturb
from stepcell.datasets.detection.tiles import Tiles
from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.labels.inspection import audit_annotations
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Audit, Facts, Sample, Samples

log = logging.getLogger(__name__)

MIN_BOX_SIDE = 6.0  # boxes with shorter sides on the canvas match no anchor well
SPARE_SLOTS = 8  # the least room for objects, and for crowd regions, that a user's augmentation adds


@attrs.frozen
class Augmentation:
    """Chances of a left-right and an up-down mirror, and of shrinking by a factor from 1 to `max_shrink`."""

    flip: float = 0.0
    flip_vertical: float = 0.0
    shrink: float = 0.0
    max_shrink: float = 1.0


def usual_aspect(annotations: Annotations) -> float:
    """The width over the height of a canvas on which most of these images can take their full length."""
    sizes = np.maximum(annotations.sizes, 1)
    width, height = np.percentile(sizes / sizes.max(1, keepdims=True), 80, axis=0)
    return float(width / height)


class DetectionSamples(Samples):
    """A sample is the canvas, boxes (G, 4) on it, labels (G,) from 1, and crowd regions (C, 4).

    Empty slots hold zeros. In validation the image's width and height follow.
    """

    def __init__(self, annotations: Annotations, canvas: Canvas) -> None:
        self.annotations, self.canvas = annotations, canvas
        self.whole = annotations.whole if isinstance(annotations, Tiles) else annotations
        self.slots, self.crowd_slots = (
            int(np.bincount(annotations.owners[rows]).max(initial=1))
            for rows in (~annotations.crowd, annotations.crowd)
        )

    def __len__(self) -> int:
        return len(self.annotations)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        image, boxes, labels = self._labelled(index)
        canvas, size = self.canvas.view(*_size(image))
        slotted = self._slotted(_scaled(boxes, _size(image), size), labels)
        return canvas.paint(image, size), *slotted, np.array(_size(image), np.int32)

    def _labelled(self, index: int) -> tuple[NDArray[np.uint8], NDArray[np.float64], NDArray[np.int64]]:
        """An image, its boxes clipped to it, and their classes, which are IGNORED for crowd regions."""
        annotations, objects = self.annotations, self.annotations.objects(index)
        image = annotations.pixels(index)
        labels = np.where(annotations.crowd[objects], IGNORED, annotations.labels[objects])
        return image, annotations.boxes[objects].clip(0, _size(image) * 2), labels

    def _slotted(self, boxes: NDArray[np.float64], labels: NDArray[np.int64]) -> Sample:
        """The sample's boxes, labels and crowd regions. Objects without a slot count as crowds, and crowds merge."""
        slots, crowd_slots = self._capacity()
        objects = np.flatnonzero(labels != IGNORED)[:slots]
        crowds = np.delete(boxes, objects, 0)
        if len(crowds) > crowd_slots:
            crowds, rest = np.split(crowds, [crowd_slots - 1])
            crowds = np.vstack([crowds, [*rest[:, :2].min(0), *rest[:, 2:].max(0)]])
        return (
            _padded(boxes[objects], slots, np.float32),
            _padded(labels[objects] + 1, slots, np.int32),
            _padded(crowds, crowd_slots, np.float32),
        )

    def _capacity(self) -> tuple[int, int]:
        """How many objects, and how many crowd regions, a sample has room for."""
        return self.slots, self.crowd_slots

    def source(self, index: int) -> str:
        return str(self.annotations.files[index])

    def describe(self) -> str:
        tiles = "" if self.whole is self.annotations else f", in {len(self):,} tiles"
        return f"{len(self.whole):,} images, {int((~self.whole.crowd).sum()):,} objects{tiles}"

    def audit(self) -> Audit:
        return audit_annotations(self.whole)

    @property
    def objects_per_sample(self) -> float:
        return float((~self.annotations.crowd).sum() / len(self))

    def draw(self, sample: Sample) -> FigureRow:
        planes, boxes, labels, crowds, *rest = sample
        shown = (np.concatenate([boxes[labels > 0], crowds[crowds.any(1)]]), labels[labels > 0] - 1)
        views = [planes, *(view for view in rest if view.ndim == 3)]
        return [
            Panel(title, panel_picture(self.canvas.picture(view), *shown, self.annotations.classes))
            for title, view in zip(("labelled", "second view"), views, strict=False)
        ]


class TiledValidationSamples(DetectionSamples):
    """Validation samples that the predictor splits into tiles: the image (H, W, 3) as it is, and its boxes."""

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        image, boxes, labels = self._labelled(index)
        return image, *self._slotted(boxes, labels), np.array(_size(image), np.int32)


class DetectionTrainingSamples(DetectionSamples):
    """Training samples: augmented, and without the image's size.

    With `two_view`, the perturbed image follows, placed alike. With `sized`, the width and height of the part
    of the canvas that is not padding follow; a shrunk image moves about inside that part.
    `user_augment` acts before `augmentation`.
    """

    def __init__(
        self,
        annotations: Annotations,
        canvas: Canvas,
        augmentation: Augmentation,
        two_view: bool = False,
        sized: bool = False,
        user_augment: Augment | None = None,
    ) -> None:
        super().__init__(annotations, canvas)
        self.augmentation, self.two_view, self.sized = augmentation, two_view, sized
        self.user_augment = user_augment
        if annotations.crowd.all():
            raise InputError(f"{annotations.source}: has no boxes to train on. Check the labels.")
        self._warn_of_tiny_boxes()

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        result = augmented(LabelledPicture(*self._labelled(index)), self.user_augment, rng)
        assert result.boxes is not None and result.labels is not None
        require_classes(result.labels, len(self.annotations.classes))
        image, chances, canvas = result.picture, self.augmentation, self.canvas
        flip, flip_vertical, shrinks = rng.random(3) < (chances.flip, chances.flip_vertical, chances.shrink)
        size = canvas.fit(*_size(image), rng.uniform(1, chances.max_shrink) if shrinks else 1.0)
        unpadded = np.array(canvas.fit(*_size(image)), np.int32)
        left, top = rng.integers(0, unpadded - size, endpoint=True).tolist()
        boxes = _scaled(result.boxes, _size(image), size)
        if flip:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
        if flip_vertical:
            boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
        first, *second = (
            canvas.paint(view[:: -1 if flip_vertical else 1, :: -1 if flip else 1], size, (left, top))
            for view in ([image, perturb(image, rng)] if self.two_view else [image])
        )
        sample = (first, *self._slotted(boxes + (left, top) * 2, result.labels), *second)
        return (*sample, unpadded) if self.sized else sample

    def _capacity(self) -> tuple[int, int]:
        if self.user_augment is None:
            return super()._capacity()
        return self.slots + max(self.slots, SPARE_SLOTS), self.crowd_slots + SPARE_SLOTS

    def facts(self) -> Facts:
        annotations = self.annotations
        aspect = self.canvas.width / self.canvas.height
        return {
            "classes": list(annotations.classes),
            "class_ids": list(annotations.class_ids),
            "aspect": aspect,
        }

    def _warn_of_tiny_boxes(self) -> None:
        annotations, canvas = self.annotations, self.canvas
        scales = ((canvas.width, canvas.height) / np.maximum(annotations.sizes, 1)).min(1)[annotations.owners]
        tiny = (annotations.boxes[:, 2:] - annotations.boxes[:, :2]).prod(1) * scales**2 < MIN_BOX_SIDE**2
        if tiny.mean() > 0.1:
            size, tile = f"{canvas.width}x{canvas.height}", max(canvas.width, canvas.height)
            log.warning(
                "About %.0f%% of the boxes are under %g pixels on the %s canvas. Raise --image_size, or cut "
                "the images into tiles with --tile %d.",
                *(100 * tiny.mean(), MIN_BOX_SIDE, size, tile),
            )


def _size(image: NDArray[np.uint8]) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def _scaled(boxes: NDArray[Any], original: tuple[int, int], size: tuple[int, int]) -> NDArray[np.float64]:
    """The boxes of an image that is resized from `original` to `size`."""
    return np.asarray(boxes * np.tile(np.divide(size, original), 2))


def _padded(rows: NDArray[Any], slots: int, dtype: type) -> NDArray[Any]:
    padded: NDArray[Any] = np.zeros((slots, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded
