"""The faces in a picture, their embeddings, and the nearest person in a gallery."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.face.alignment import LARGEST_CROP, Pixels, aligned, looks_cropped, template
from stepcell.datasets.face.known import known_people
from stepcell.datasets.face.photographs import Subjects, warn_of_faceless
from stepcell.datasets.face.samples import resized, to_input
from stepcell.datasets.face.yunet import DetectedFaces, YuNet
from stepcell.datasets.imaging.images import read_image, readable_images
from stepcell.metrics.verification import Floats, unit
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.folder import writing_alone
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.runtime.turns import in_turn, turn
from stepcell.trainers.face.config import FaceConfig
from stepcell.trainers.face.detector import NOT_CROPS, open_detector
from stepcell.trainers.face.gallery import SUFFIX, Gallery
from stepcell.trainers.face.result import UNKNOWN, Faces
from stepcell.trainers.prediction.items import Done, Item
from stepcell.trainers.prediction.predictor import PicturePredictor
from stepcell.trainers.prediction.results import Found, write_records

log = logging.getLogger(__name__)

GALLERY = f"gallery{SUFFIX}"
PHOTOGRAPH_STRETCH = 1.3  # Cameras start at 4:3, and the box around a face is squarer.


class FacePredictor(PicturePredictor[DetectedFaces]):
    """A picture -> `Faces`. With a detector, it has any number of them; without, it is one aligned crop."""

    config: FaceConfig
    returns = Faces
    reports = ("embeddings.npy", "faces.json")
    side_inputs = ("gallery", "detector")
    resizable = False

    def __init__(
        self, network: nn.Cell, config: FaceConfig, validated_threshold: float | None = None
    ) -> None:
        super().__init__(network, config)
        self.draws = bool(config.detector)  # A crop has nothing to draw.
        self.threshold = validated_threshold if config.threshold is None else config.threshold
        self._detector: YuNet | None = None
        self._gallery: Gallery | None = None

    def __getstate__(self) -> dict[str, Any]:
        """OpenCV's network does not pickle, and is opened again."""
        return super().__getstate__() | {"_detector": None}

    # One crop

    def prepare(self, image: NDArray[Any]) -> Sample:
        return (to_input(resized(image, self.config.input_size), self.config.input_std),)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        [embeddings] = self.forward(batch[0])
        if self.config.flip_test:
            embeddings = embeddings + self.forward(batch[0][..., ::-1])[0]
        return (unit(embeddings),)

    def describe(self) -> dict[str, Any]:
        config, (height, width) = self.config, self.config.input_size
        mirrored = "add the output for the mirrored face, then " if config.flip_test else ""
        return {
            "preprocessing": f"a cropped and aligned face, RGB, resized to {height} rows of {width} "
            f"(by area when shrinking), as (x - 127.5) / {config.input_std:g}, channels first",
            **({"landmarks": template(config.input_size).round(2).tolist()} if config.detector else {}),
            "outputs": [
                f"embeddings (N, {config.embedding}): {mirrored}scale to length 1. "
                "Two faces show one person if their dot product exceeds the threshold"
            ],
            "input_std": config.input_std,
            "flip_test": config.flip_test,
            "threshold": self.threshold,
        }

    # Pictures

    def results(self, items: Iterable[Item[DetectedFaces]]) -> Iterator[tuple[Item[DetectedFaces], Found]]:
        if self.detector:
            find = in_turn(self.detector)  # It keeps the size of the picture that it is searching.
            items = (attrs.evolve(item, given=find(item.pixels)) for item in items)
        return super().results(items)

    def samples(self, item: Item[DetectedFaces]) -> Sequence[Sample]:
        image, size = item.pixels, self.config.input_size
        if item.given is not None:
            return [self.prepare(aligned(image, landmarks, size)) for landmarks in item.given.landmarks]
        return [self.prepare(self._as_crop(image, item.name))]

    def result(self, item: Item[DetectedFaces], predictions: list[Floats]) -> Faces:
        height, width = item.picture.pixels.shape[:2]
        embeddings = np.array(predictions, np.float32).reshape(len(predictions), self.config.embedding)
        found, gallery = item.given, self.gallery
        return Faces(
            embeddings=embeddings,
            boxes=np.array([[0.0, 0.0, width, height]]) if found is None else found.boxes,
            scores=None if found is None else found.scores,
            landmarks=None if found is None else found.landmarks,
            matches=[gallery.match(row, self._needed_threshold()) for row in embeddings] if gallery else [],
            people=gallery.people if gallery else [],
            image=item.pixels,
        )

    def embed(self, files: Sequence[Path]) -> Floats:
        """(N, E): the embedding of the one person that each file shows."""
        found = self._subjects(files)
        if faceless := [file for file in files if file not in found]:
            raise InputError(f"{faceless[0]}: no face is found in it.")
        return np.stack([found[file] for file in files])

    # No `cached_property`: a thread in its turn would wait for that one's lock, whose holder waits for a turn.
    @property
    def detector(self) -> YuNet | None:
        with turn():
            if self._detector is None and self.config.detector:
                self._detector = open_detector(self.config.detector)
            return self._detector

    @property
    def gallery(self) -> Gallery | None:
        """The known people, from their photographs or from a saved file."""
        with turn():
            if self._gallery is None and self.config.gallery:
                self._gallery = self._read_gallery(Path(self.config.gallery).expanduser())
            return self._gallery

    def _read_gallery(self, root: Path) -> Gallery:
        self._needed_threshold()
        size = self.config.input_size
        pattern = (np.arange(3 * size[0] * size[1]) * 7 % 251).astype(np.uint8).reshape(*size, 3)
        [(_, signature)] = self.infer([self.prepare(pattern)])
        if self._gallery_is_saved():
            with about("--gallery"):
                return Gallery.read(root, signature)
        people = known_people(root)
        files = readable_images(list(people), self.config.skip_bad, bit_depth=self.config.bit_depth)
        if not (found := self._subjects(files)):
            raise InputError(
                f"--gallery {root}: no face is found in its images. For crops, pass --detector null."
            )
        warn_of_faceless([str(file) for file in files if file not in found], len(files))
        paths = [os.path.relpath(file, root if root.is_dir() else root.parent) for file in found]
        return Gallery(np.stack(list(found.values())), [people[file] for file in found], paths, signature)

    # Files

    def predict(self, source: Path, out: Path) -> list[Path]:
        """A gallery of photographs is saved too."""
        if not self.config.gallery or self._gallery_is_saved():
            return super().predict(source, out)
        with writing_alone(out := Path(out).expanduser()):
            OutputFolder(out).reserve([GALLERY])
            written = super().predict(source, out)
            with OutputFolder(out).writing(GALLERY) as partial:
                assert self.gallery
                self.gallery.save(partial)
        return [*written, out / GALLERY]

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        """`embeddings.npy` (N, E), and `faces.json` with a record for each of its rows."""
        identities = [[record.get("identity") for record in done.records] for done in results]
        count = sum(map(len, identities))
        with out.writing(self.reports[0]) as partial, partial.open("wb") as stream:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, self.config.embedding)}
            np.lib.format.write_array_header_1_0(stream, header)
            for done in results:
                stream.write(np.array([record["embedding"] for record in done.records], "<f4").tobytes())
        hidden = ("embedding",) if self.config.detector else ("embedding", "box")
        rows = (
            {"file": done.input.name} | {key: record[key] for key in record if key not in hidden}
            for done in results
            for record in done.records
        )
        write_records(out, self.reports[1], rows)
        if self.config.detector:
            log.info(
                "Found %d faces, in %d of %d pictures.", count, sum(map(bool, identities)), len(identities)
            )
        if self.config.gallery:
            known = count - sum(names.count(UNKNOWN) for names in identities)
            log.info("Recognised %d of %d faces, at a threshold of %g.", known, count, self.threshold)

    @in_turn
    def _subjects(self, files: Sequence[Path]) -> dict[Path, Floats]:
        """The embedding of each file's main face, if it has one."""
        subjects = Subjects(self.detector, self.config.input_size) if self.detector else None
        kept = []

        def samples() -> Iterator[Sample]:
            for file in files:
                image = read_image(file, bit_depth=self.config.bit_depth)
                crop = subjects.crop(image, str(file)) if subjects else self._as_crop(image, str(file))
                if crop is not None:
                    kept.append(file)
                    yield self.prepare(crop)

        embeddings = [embedding for _, embedding in self.infer(samples())]
        if subjects:
            subjects.report()
        return dict(zip(kept, embeddings, strict=True))

    def _as_crop(self, image: Pixels, name: str) -> Pixels:
        (height, width), size = image.shape[:2], self.config.input_size
        stretch = width / height * size[0] / size[1]
        if max(height, width) > max(LARGEST_CROP, *size) and max(stretch, 1 / stretch) > PHOTOGRAPH_STRETCH:
            raise InputError(
                f"{name}: has {width}x{height} pixels, the size and shape of a whole photograph, and this model "
                f"takes cropped faces. Pass --detector yunet. If it is a crop, resize it to {size[1]}x{size[0]}."
            )
        if not looks_cropped(image.shape, size):
            self.warn_once("crops", f"{name} has {width}x{height} pixels, but {NOT_CROPS}")
        return image

    def _gallery_is_saved(self) -> bool:
        path = Path(self.config.gallery or "").expanduser()
        return path.suffix.lower() == SUFFIX and not path.is_dir()

    def _needed_threshold(self) -> float:
        if self.threshold is None:
            raise InputError(
                "--gallery: these weights carry no validated threshold. Give --threshold; `eval` reports one."
            )
        return self.threshold
