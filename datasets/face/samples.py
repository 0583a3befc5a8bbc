"""Faces as the network takes them, the order they come in, and what `check` says of them."""

from collections import Counter
from typing import Any

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.augmentation import Augment, LabelledPicture, augmented, require_classes
from stepcell.datasets.face.alignment import Pixels, Size, is_stretched
from stepcell.datasets.face.index import Faces, Groups, Images, Indices, Trial
from stepcell.runtime.errors import InputError
from stepcell.runtime.pictures import FigureRow, Panel
from stepcell.runtime.samples import Audit, Facts, Sample, Sampler, Samples

SMALL_SET_BYTES = 256 << 20  # up to which each loading process keeps the decoded training faces


def resized(image: Pixels, size: Size) -> Pixels:
    """An image stretched to (height, width)."""
    shrinks = image.shape[0] >= size[0] and image.shape[1] >= size[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def to_input(image: NDArray[Any], std: float = 127.5) -> NDArray[np.float32]:
    """An image (H, W, 3) from 0 to 255 as the network's input (3, H, W): (x - 127.5) / std."""
    return np.ascontiguousarray(image.transpose(2, 0, 1), np.float32) / np.float32(std) - np.float32(
        127.5 / std
    )


@attrs.frozen(kw_only=True)
class Augmentation:
    """Random changes to a training face. `AugmentConfig` explains each."""

    mirror: bool = True
    shift: float = 0.0
    zoom: float = 0.0
    rotation: float = 0.0
    light: float = 0.0
    erase: float = 0.0

    def __call__(self, image: Pixels, size: Size, rng: np.random.Generator) -> NDArray[Any]:
        if self.shift or self.zoom or self.rotation:
            image = self._warped(image, rng)
        image = resized(image, size)
        values = (cv2.flip(image, 1) if self.mirror and rng.random() < 0.5 else image).astype(np.float32)
        if self.light:
            values = self._colour_jittered(values, rng)
        if rng.random() < self.erase:
            height, width = (rng.uniform(0.2, 0.5, 2) * size).astype(int)
            top, left = rng.integers(size[0] - height + 1), rng.integers(size[1] - width + 1)
            values[top : top + height, left : left + width] = rng.uniform(0, 255)
        return values

    def _warped(self, image: Pixels, rng: np.random.Generator) -> Pixels:
        sides = np.array(image.shape[1::-1])
        angle, scale = rng.uniform(-1, 1, 2) * (self.rotation, self.zoom)
        matrix = cv2.getRotationMatrix2D(((sides - 1) / 2).tolist(), angle, 1 + scale)
        matrix[:, 2] += rng.uniform(-self.shift, self.shift, 2) * sides
        return cv2.warpAffine(image, matrix, sides.tolist(), borderMode=cv2.BORDER_REPLICATE)

    def _colour_jittered(self, values: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float32]:
        brightness, contrast, saturation = (1 + rng.uniform(-self.light, self.light, 3)).tolist()
        # Saturation scales about a pixel's grey, and contrast about the image's mean.
        colours = np.full((3, 4), brightness * contrast * (1 - saturation) / 3)
        colours[:, :3] += np.eye(3) * (brightness * contrast * saturation)
        colours[:, 3] = brightness * (1 - contrast) * sum(cv2.mean(values)) / 3
        return np.clip(cv2.transform(values, colours), 0, 255)


@attrs.frozen(eq=False)
class TrainingFaces(Samples):
    """Training samples of (image (3, H, W), label)."""

    faces: Faces
    size: Size
    augment: Augmentation = Augmentation()
    std: float = 127.5
    user_augment: Augment | None = None
    _decoded: dict[int, Pixels] = attrs.field(init=False, factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.faces)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        if (image := self._decoded.get(index)) is None:
            image = self.faces.images.read(self.faces.rows[index])
            if image.nbytes * len(self) <= SMALL_SET_BYTES:
                self._decoded[index] = image
        face = LabelledPicture(image, labels=self.faces.labels[index : index + 1])
        face = augmented(face, self.user_augment, rng)
        assert face.labels is not None
        require_classes(face.labels, len(self.faces.names), lowest=0)
        values = self.augment(face.picture, self.size, rng)
        return to_input(values, self.std), np.array(face.labels[0], np.int32)

    def source(self, index: int) -> str:
        return self.faces.images.source(self.faces.rows[index])

    def facts(self) -> Facts:
        # Only their number: the names are personal data, and a model file gets passed around.
        return {"identities": len(self.faces.names)}

    def describe(self) -> str:
        return f"{len(self):,} faces of {len(self.faces.names):,} identities"

    def audit(self) -> Audit:
        counts, names = self.faces.counts(), self.faces.names
        report: dict[str, int | str] = {
            "identities": len(names),
            "fewest images": f"{counts.min()} ({names[counts.argmin()]})",
            "median images": int(np.median(counts)),
            "most images": f"{counts.max()} ({names[counts.argmax()]})",
            "identities with one image": int((counts == 1).sum()),
        }
        return _audit(self.faces.images, self.faces.rows, self.size, report)

    def draw(self, sample: Sample) -> FigureRow:
        return [Panel(str(self.faces.names[sample[1]]), _as_panel(sample[0], self.std))]


@attrs.frozen(eq=False)
class TrialFaces(Samples):
    """Samples of (image (3, H, W),): each picture of a trial once, however many pairs it is in."""

    trial: Trial
    size: Size
    std: float = 127.5

    def __len__(self) -> int:
        return len(self.trial.rows)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        return (to_input(self.picture(index), self.std),)

    def picture(self, index: int) -> Pixels:
        return resized(self.trial.images.read(self.trial.rows[index]), self.size)

    def source(self, index: int) -> str:
        return self.trial.images.source(self.trial.rows[index])

    def describe(self) -> str:
        return f"{len(self.trial.pairs):,} pairs of {len(self):,} faces"

    def audit(self) -> Audit:
        trial = self.trial
        others = {"distractors": trial.distractors, "mismatched pairs": int((~trial.same).sum())}
        report = {"identities": len(trial.names), "matched pairs": int(trial.same.sum()), **others}
        return _audit(trial.images, trial.rows, self.size, {name: n for name, n in report.items() if n})

    def draw(self, sample: Sample) -> FigureRow:
        return [Panel("", _as_panel(sample[0], self.std))]


class Balanced(Sampler):
    """Passes over the shuffled identities, with `each` faces of one in a row, until an epoch is full."""

    def __init__(self, labels: Indices, each: int) -> None:
        self.groups, self.each = Groups.of(labels), each

    def __len__(self) -> int:
        return len(self.groups.members)

    def order(self, rng: np.random.Generator) -> Indices:
        identities = len(self.groups.counts)
        passes = -(-len(self) // (identities * self.each))
        identities_in_order = rng.permuted(np.tile(np.arange(identities), (passes, 1)), axis=1).ravel()
        return self.groups.draw(identities_in_order, self.each, rng).ravel()[: len(self)]


def _as_panel(face: NDArray[np.float32], std: float) -> NDArray[np.float32]:
    return np.clip((face.transpose(1, 2, 0) * std + 127.5) / 255, 0, 1)


def _audit(images: Images, rows: Indices, size: Size, counts: dict[str, int | str]) -> Audit:
    sizes: Counter[tuple[int, ...]] = Counter()
    errors = []
    for row in rows:
        try:
            sizes[images.read(row).shape[:2]] += 1
        except InputError as error:
            errors.append(str(error))
    common = ", ".join(f"{width}x{height} ({n:,})" for (height, width), n in sizes.most_common(3))
    more = f" and {len(sizes) - 3} more" if len(sizes) > 3 else ""
    stretched = sum(n for shape, n in sizes.items() if is_stretched(shape, size))
    warning = (
        f"{stretched:,} images are stretched by more than a third to fit {size[1]}x{size[0]}. "
        "Without a detector, faces must come cropped and aligned."
    )
    counts = {"images": len(rows), **counts, "sizes": common + more}
    return Audit(counts, [warning] if stretched else [], errors, images.files(rows))
