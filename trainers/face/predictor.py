"""Embeddings of faces, and the nearest person in a gallery."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import nn
from numpy.typing import NDArray

from stepcell.datasets.face.samples import resized, to_input
from stepcell.datasets.imaging.images import read_image, readable_images, require_images
from stepcell.metrics.verification import Floats, unit
from stepcell.runtime.errors import InputError
from stepcell.runtime.predictor import Outputs, Predictor
from stepcell.runtime.samples import Sample
from stepcell.trainers.configs.face import FaceConfig

log = logging.getLogger(__name__)

UNKNOWN = "unknown"


class FacePredictor(Predictor):
    """A cropped and aligned face, (H, W, 3) RGB bytes of any size -> its embedding (E,), of length 1."""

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

    def predict(self, source: Path, out: Path) -> list[Path]:
        """Writes `embeddings.npy` (N, E), and `faces.json` with a record for each of its rows."""
        files = self._files(source, "--input")
        gallery = self._gallery()
        embeddings = self.embed(files)
        records = [{"file": _relative(file, source).as_posix()} for file in files]
        if gallery:
            matches = self._matches(embeddings, gallery)
            records = [record | match for record, match in zip(records, matches, strict=True)]
        written = [out / "embeddings.npy", out / "faces.json"]
        np.save(written[0], embeddings)
        written[1].write_text(json.dumps(records, indent=1), encoding="utf-8")
        return written

    def embed(self, files: Sequence[Path]) -> Floats:
        return np.stack(
            [vector for _, vector in self.infer(self.prepare(read_image(file)) for file in files)]
        )

    def _files(self, path: Path, flag: str) -> list[Path]:
        return readable_images(require_images(path, flag), self.config.skip_bad)

    def _gallery(self) -> dict[Path, Path]:
        """Each of the gallery's files, with its path inside the gallery."""
        if self.config.gallery is None:
            return {}
        if self.threshold is None:
            raise InputError(
                "--gallery: these weights carry no validated threshold. Give --threshold; `eval` reports one."
            )
        root = Path(self.config.gallery).expanduser()
        return {file: _relative(file, root) for file in self._files(root, "--gallery")}

    def _matches(self, embeddings: Floats, gallery: dict[Path, Path]) -> list[dict[str, Any]]:
        known, places = self.embed(list(gallery)), list(gallery.values())
        matches = []
        for embedding in embeddings:
            cosines = known @ embedding
            place, similarity = places[cosines.argmax()], float(cosines.max())
            name = place.parts[0] if len(place.parts) > 1 else place.stem
            identity = name if self.threshold is not None and similarity > self.threshold else UNKNOWN
            matches.append(
                {"identity": identity, "similarity": round(similarity, 4), "nearest": place.as_posix()}
            )
        recognised = sum(match["identity"] != UNKNOWN for match in matches)
        log.info("Recognised %d of %d faces, at a threshold of %g.", recognised, len(matches), self.threshold)
        return matches


def _relative(file: Path, source: Path) -> Path:
    return file.relative_to(source if source.is_dir() else source.parent)
