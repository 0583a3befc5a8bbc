"""Embeddings of faces, and the nearest person in a gallery."""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.face.samples import resized, to_input
from stepcell.datasets.imaging.images import read_image, readable_images, require_images
from stepcell.metrics.verification import Floats, unit
from stepcell.runtime.errors import InputError
from stepcell.runtime.io.written import OutputFolder
from stepcell.runtime.predictor import Outputs
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.face import FaceConfig
from stepcell.trainers.face.result import UNKNOWN, Faces, Match
from stepcell.trainers.prediction.finding import FindingPredictor, write_records
from stepcell.trainers.prediction.items import Done, Input, Item

log = logging.getLogger(__name__)


class FacePredictor(FindingPredictor):
    """A cropped and aligned face, (H, W, 3) RGB bytes of any size -> its embedding (E,), of length 1.

    A picture may be `given` the boxes (N, 4) of its faces. Otherwise it is one such face.
    """

    config: FaceConfig
    reports = ("embeddings.npy", "faces.json")
    side_inputs = ("gallery",)
    takes_levels = True
    resizable = False

    def __init__(
        self, network: nn.Cell, config: FaceConfig, validated_threshold: float | None = None
    ) -> None:
        super().__init__(network, config.batch_size)
        self.config = config
        self.threshold = validated_threshold if config.threshold is None else config.threshold

    def prepare(self, image: NDArray[Any]) -> Sample:
        return (to_input(resized(image, self.config.input_size)),)

    def run(self, *batch: NDArray[Any]) -> Outputs:
        [embeddings] = self.forward(batch[0])
        if self.config.flip_test:
            embeddings = embeddings + self.forward(batch[0][..., ::-1])[0]
        return (unit(embeddings),)

    def describe(self) -> dict[str, Any]:
        height, width = self.config.input_size
        mirrored = "add the output for the mirrored face, then " if self.config.flip_test else ""
        return {
            "preprocessing": f"a cropped and aligned face, RGB, resized to {height} rows of {width} "
            "(by area when shrinking), as x / 127.5 - 1, channels first",
            "outputs": [
                f"embeddings (N, {self.config.embedding}): {mirrored}scale to length 1. "
                "Two faces show one person if their dot product exceeds the threshold"
            ],
            "threshold": self.threshold,
        }

    def result(self, item: Item, predictions: list[Floats]) -> Faces:
        height, width = item.picture.pixels.shape[:2]
        embeddings = np.array(predictions, np.float32).reshape(-1, self.config.embedding)
        return Faces(
            embeddings[0] if item.given is None else embeddings,
            embeddings=embeddings,
            boxes=np.array([[0.0, 0.0, width, height]]) if item.given is None else item.given,
            matches=[self._match(embedding) for embedding in embeddings] if self.config.gallery else [],
            image=item.pixels,
        )

    def picture_name(self, image: Input) -> tuple[str, str] | None:
        """A crop has nothing to draw."""
        return None

    def report(self, results: Iterable[Done], out: OutputFolder) -> None:
        """`embeddings.npy` (N, E), and `faces.json` with a record for each of its rows."""
        identities = [record.get("identity") for done in results for record in done.records]
        with out.writing(self.reports[0]) as partial, partial.open("wb") as stream:
            header = {
                "descr": "<f4",
                "fortran_order": False,
                "shape": (len(identities), self.config.embedding),
            }
            np.lib.format.write_array_header_1_0(stream, header)
            for done in results:
                stream.write(np.array([record["embedding"] for record in done.records], "<f4").tobytes())
        rows = (
            {"file": done.input.name}
            | {key: record[key] for key in record if key not in ("box", "embedding")}
            for done in results
            for record in done.records
        )
        write_records(out, self.reports[1], rows)
        if self.config.gallery:
            known = len(identities) - identities.count(UNKNOWN)
            log.info(
                "Recognised %d of %d faces, at a threshold of %g.", known, len(identities), self.threshold
            )

    def embed(self, files: Sequence[Path]) -> Floats:
        images = (read_image(file, bit_depth=self.config.bit_depth) for file in files)
        return np.stack([vector for _, vector in self.infer(map(self.prepare, images))])

    @cached_property
    def _gallery(self) -> tuple[Floats, list[Path]]:
        """The embedding of each of the gallery's files, and its path inside the gallery."""
        if self.threshold is None:
            raise InputError(
                "--gallery: these weights carry no validated threshold. Give --threshold; `eval` reports one."
            )
        root = Path(self.config.gallery or "").expanduser()
        files = readable_images(require_images(root, "--gallery"), self.config.skip_bad)
        return self.embed(files), [file.relative_to(root if root.is_dir() else root.parent) for file in files]

    def _match(self, embedding: Floats) -> Match:
        known, places = self._gallery
        cosines = known @ embedding
        place, similarity = places[cosines.argmax()], float(cosines.max())
        name = place.parts[0] if len(place.parts) > 1 else place.stem
        identity = name if self.threshold is not None and similarity > self.threshold else UNKNOWN
        return Match(identity, round(similarity, 4), place.as_posix())
