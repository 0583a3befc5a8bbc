"""From `--input` to the files that are run."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepcell.datasets.accounting import name_unused
from stepcell.datasets.imaging.animation import Animation, open_animation
from stepcell.datasets.imaging.images import list_files, pages, readable_images
from stepcell.datasets.imaging.listing import is_image_name, why_no_images
from stepcell.datasets.imaging.tiff import is_tiff
from stepcell.datasets.imaging.video.container import holds_video, is_video_name
from stepcell.datasets.imaging.video.reading import Video, open_video
from stepcell.runtime.errors import InputError
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.prediction.items import Input

log = logging.getLogger(__name__)


def list_inputs(source: Path, config: TrainConfig, stacks: bool) -> list[Input]:
    """The readable images in a file or folder, and then its videos and animations."""
    if not source.exists():
        raise InputError(f"--input {source}: no such file or folder. Check the path.")
    if not (found := list_files(source, _is_input_name)):
        raise InputError(f"--input {source}: {why_no_images(source)} Nor does it hold a video.")
    if source.is_dir():
        name_unused(source, "--input", found)
    root, images, clips = source if source.is_dir() else source.parent, [], list[Input]()
    for file in found:
        try:
            if clip := _open_clip(file):
                clips.append(
                    Input(file, file.relative_to(root).as_posix(), 0, "video", clip.count, clip=clip)
                )
            else:
                images.append(file)
        except InputError as error:
            skip_or_refuse(error, config.skip_bad, others=len(found) > 1)
    ids, stills = dict(zip(images, _image_ids(images), strict=True)), list[Input]()
    for file in images and readable_images(
        images, config.skip_bad, bit_depth=config.bit_depth, stacks=stacks
    ):
        count = len(pages(file)) if stacks else 1
        name = file.relative_to(root).as_posix()
        stills.append(
            Input(file, name, ids[file], "stack" if count > 1 else "image", count, is_tiff=is_tiff(file))
        )
    if not (stills or clips):
        raise InputError(f"--input {source}: no readable file is left.")
    return stills + clips


def _is_input_name(name: str) -> bool:
    is_gif = name.lower().endswith((".gif", ".apng")) and not name.startswith(".")
    return is_gif or is_image_name(name) or is_video_name(name)


def _open_clip(file: Path) -> Video | Animation | None:
    """The file's content decides, and its name only where that is no picture's or video's."""
    if holds_video(file):
        return open_video(file)
    with suppress(InputError):
        return open_animation(file)
    return None if is_image_name(file.name) else open_video(file)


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
