"""`--detector`: its file, and the data of a run as the crops that it makes of them."""

import logging
from pathlib import Path
from typing import TypeVar

import attrs

from stepcell.datasets.face.alignment import looks_cropped
from stepcell.datasets.face.index import Faces, Trial
from stepcell.datasets.face.photographs import Photographs, Reframed, is_aligned, some_shapes
from stepcell.datasets.face.yunet import YuNet
from stepcell.runtime.errors import InputError, about
from stepcell.runtime.io.cache import cache_folder
from stepcell.runtime.io.files import sha256
from stepcell.trainers.face.config import FaceConfig
from stepcell.weights import sources
from stepcell.weights.catalog import MODELS
from stepcell.weights.file import require_published

log = logging.getLogger(__name__)

NOT_CROPS = "is taken for one cropped and aligned face. For whole photographs, pass --detector yunet."

Data = TypeVar("Data", Faces, Trial)


def open_detector(spec: str) -> YuNet:
    with about("--detector"):
        if sources.is_name(spec) and MODELS[spec].task != "--detector":
            raise InputError(f"{spec}: gives no landmarks to align a face by. Take yunet.")
        if spec.lower() in ("none", "false", "off") and not Path(spec).is_file():
            raise InputError(f"{spec}: is no file. `--detector null` turns it off.")
        file = sources.find(spec)
        if sources.is_name(spec):
            require_published(spec, file, sha256(file))
        return YuNet(file)


def cropped(data: Data, config: FaceConfig, split: str) -> Data:
    """With a detector, the aligned faces, less the images that show none. Without, the images as they are."""
    images, size = data.images, config.input_size
    if not config.detector:
        likely = [looks_cropped(shape, size) for shape in some_shapes(images, data.rows)]
        if 2 * sum(likely) < len(likely):
            log.warning("The %s images do not look like crops, but each %s", split, NOT_CROPS)
        return data
    if is_aligned(images, data.rows):
        log.info("The %s images are taken as aligned already, and are not searched for faces.", split)
        return attrs.evolve(data, images=Reframed(images, size))
    file = open_detector(config.detector).file
    name = f"{sha256(file)[:12]}-{size[0]}x{size[1]}-{config.bit_depth or 0}"
    photographs = Photographs(images, size, cache_folder("faces") / name, file)
    return attrs.evolve(data, images=photographs).readable(config.skip_bad)


def cropped_trial(trial: Trial, config: FaceConfig) -> Trial:
    """The trial on aligned crops. Its `origin` tells of the alignment, and of the pairs that are not scored."""
    kept = cropped(trial, config, "validation")
    if not isinstance(kept.images, Photographs):
        return kept
    origin = f"{trial.origin}; aligned by YuNet"
    if lost := len(trial.pairs) - len(kept.pairs):
        origin += f", less {lost:,} of the pairs for want of a face"
    return attrs.evolve(kept, origin=origin)
