"""From `--input` to the files that are run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from stepcell.datasets.accounting import name_unused
from stepcell.datasets.imaging.images import list_files, pages, readable_images
from stepcell.datasets.imaging.listing import is_image_name, why_no_images
from stepcell.datasets.imaging.video import is_video_name, open_video
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.prediction.items import Input

log = logging.getLogger(__name__)


def list_inputs(source: Path, config: TrainConfig, stacks: bool) -> list[Input]:
    """The readable images in a file or folder, and then its videos."""
    if not source.exists():
        raise InputError(f"--input {source}: no such file or folder. Check the path.")
    if not (found := list_files(source, lambda name: is_image_name(name) or is_video_name(name))):
        raise InputError(f"--input {source}: {why_no_images(source)} Nor does it hold MP4, MOV, MKV or WebM.")
    if source.is_dir():
        name_unused(source, "--input", found)
    names = {
        file: file.relative_to(source if source.is_dir() else source.parent).as_posix() for file in found
    }
    images = [file for file in found if not is_video_name(file.name)]
    ids, inputs = dict(zip(images, _image_ids(images), strict=True)), []
    for file in images and readable_images(
        images, config.skip_bad, bit_depth=config.bit_depth, stacks=stacks
    ):
        count = len(pages(file)) if stacks else 1
        inputs.append(Input(file, names[file], ids[file], "stack" if count > 1 else "image", count))
    for file in (file for file in found if file not in ids):
        try:
            inputs.append(Input(file, names[file], kind="video", count=open_video(file).count))
        except InputError as error:
            skip_or_refuse(error, config.skip_bad, others=len(found) > 1)
    if not inputs:
        raise InputError(f"--input {source}: no readable file is left.")
    return inputs


def skip_or_refuse(error: InputError, skip_bad: bool, others: bool) -> None:
    """For a video that cannot be used, where there may be `others` to go on with."""
    if not others:
        raise error
    if not skip_bad:
        raise InputError(f"{error} Fix or remove it, or pass --skip_bad true.") from None
    log.warning("Skipping %s", error)


def _image_ids(files: Sequence[Path]) -> list[int]:
    """The names where those are numbers, as in COCO, else 1, 2, ..."""
    numbers = [int(file.stem) for file in files if file.stem.isdecimal() and len(file.stem) < 19]
    return numbers if len(set(numbers)) == len(files) else list(range(1, len(files) + 1))
