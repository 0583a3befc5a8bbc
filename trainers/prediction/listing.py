"""From `--input` to the files that are run, and the names of what is made from each."""

from collections.abc import Sequence
from pathlib import Path

from stepcell.datasets.accounting import name_unused
from stepcell.datasets.imaging.images import pages, readable_images, require_images
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.prediction.items import Input


def list_inputs(source: Path, config: TrainConfig, stacks: bool) -> list[Input]:
    """The readable images in a file or folder."""
    root = source if source.is_dir() else source.parent
    found = require_images(source, "--input")
    if source.is_dir():
        name_unused(source, "--input", found)
    ids = dict(zip(found, _image_ids(found), strict=True))
    inputs = []
    for file in readable_images(found, config.skip_bad, bit_depth=config.bit_depth, stacks=stacks):
        count = len(pages(file)) if stacks else 1
        name = file.relative_to(root).as_posix()
        inputs.append(Input(file, name, ids[file], "stack" if count > 1 else "image", count))
    return inputs


def _image_ids(files: Sequence[Path]) -> list[int]:
    """The names where those are numbers, as in COCO, else 1, 2, ..."""
    numbers = [int(file.stem) for file in files if file.stem.isdecimal() and len(file.stem) < 19]
    return numbers if len(set(numbers)) == len(files) else list(range(1, len(files) + 1))
