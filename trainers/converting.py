"""`convert`: the labels that a task reads, written for other tools. It needs no MindSpore."""

import logging
import sys
from pathlib import Path
from typing import Any

import attrs

from stepcell.datasets.labels.annotations import Annotations
from stepcell.datasets.labels.reading import LabelSplits
from stepcell.datasets.labels.writing import write_labels, writer_of
from stepcell.datasets.pose.files import PoseSplits, in_joint_order
from stepcell.datasets.pose.skeleton import describe_skeleton
from stepcell.runtime.errors import InputError, counted
from stepcell.runtime.events import Emitter
from stepcell.runtime.io import folder
from stepcell.runtime.io.remote import is_local
from stepcell.runtime.io.storage import fetch
from stepcell.runtime.reporting.lines import PlainLog
from stepcell.runtime.samples import Source
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.detection.config import DetectionConfig
from stepcell.trainers.detection.data import DetectionSplits
from stepcell.trainers.pose.config import PoseConfig

log = logging.getLogger(__name__)


def convert(config: TrainConfig) -> list[Path]:
    """Write every split of `config.data` into `config.out` as `config.format`. Returns the label files."""
    if not isinstance(config, DetectionConfig | PoseConfig):
        raise InputError("convert: only detection and pose have labels to convert.")
    writer_of(config.format, isinstance(config, PoseConfig))
    if not (config.data or config.data_url) or not config.out or not is_local(config.out):
        raise InputError("convert needs --data, the labelled images, and --out, a local folder to write to.")
    out = Path(config.out.removeprefix("file://")).expanduser()
    with Emitter([PlainLog(sys.stdout)]).capturing_logs():
        if isinstance(config, PoseConfig):
            splits = _one_skeleton(_splits(PoseSplits(_source(config)), config.format), config)
        else:
            splits = _splits(DetectionSplits(_source(config), config.classes), config.format)
        folder.make(out)
        written = write_labels(splits, out, config.format)
        for name, found in splits.items():
            log.info("%s: %s, %s", name, counted(len(found), "image"), counted(len(found.boxes), "object"))
        log.info("Wrote them to %s as %s.", out, config.format)
    return written


def _source(config: TrainConfig) -> Source:
    flags: dict[str, Any] = {field.name: getattr(config, field.name) for field in attrs.fields(Source)}
    places = {"data": config.data or config.data_url, "val_data": config.val_data}
    flags.update({name: fetch(url) if url else None for name, url in places.items()})
    return Source(**flags)


def _splits(data: LabelSplits, form: str) -> dict[str, Annotations]:
    """Ultralytics does not start without validation images, so it gets those that training here holds out."""
    splits = data.everything()
    if (
        form == "yolo"
        and data.val_name is None
        and len(splits) == 1
        and len(data.scorable(*splits.values())) > 1
    ):
        return {"train": data.train, "val": data.val}
    return splits


def _one_skeleton(splits: dict[str, Annotations], config: PoseConfig) -> dict[str, Annotations]:
    first = next(iter(splits.values()))
    skeleton = describe_skeleton(first.joints, flip_pairs=config.flip_pairs, mirror=first.mirror)
    log.info("%s", skeleton.flip_note())
    return {
        name: attrs.evolve(in_joint_order(found, first.joints), mirror=skeleton.mirror)
        for name, found in splits.items()
    }
