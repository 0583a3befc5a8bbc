"""Looking through a set's images before they are used: for faults, and for what a reader would miss."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.imaging.picture import Frame, VideoPage, file_of, require_known_white
from stepcell.datasets.imaging.reading import is_picture, loaded_jpeg, opened, pages, read_picture
from stepcell.datasets.imaging.tiff import Tiff
from stepcell.datasets.imaging.video.container import is_video_name
from stepcell.datasets.imaging.video.seeking import video_fault
from stepcell.runtime.errors import InputError, listed

log = logging.getLogger(__name__)

VERIFY_FILES, VERIFY_BYTES, VERIFY_PAGES = 10_000, 256 << 20, 32
# Files that are read this quickly spend their time in Python, where threads only hold each other up.
_QUICK_SECONDS, _WARM_UP_SECONDS = 2.5e-4, 0.05
# By type: the brightest value up to which a whole set is too dark to be meant so, and what to do about it.
_NARROW = {
    "uint16": (255, "If they hold bytes, pass --bit_depth 8; if they are dark, 16."),
    "uint8": (15, "Stretch them to the full range, unless they are meant to be nearly black."),
    "float32": (1 / 16, "Stretch them to run from 0 to 1, unless they are meant to be nearly black."),
}


@attrs.frozen
class _Finding:
    fault: str | None = None
    kind: str = "uint8"
    top: float = 255  # the brightest value
    white: int = 255
    spare_pages: int = 0
    spare_channels: int = 0


def find_faults(paths: Sequence[Frame], bit_depth: int | None = None) -> dict[int, str]:
    """Decode every file or page. Gives a message for the index of each that cannot be read."""
    places: dict[Frame, int] = {}
    for index, path in enumerate(paths):  # a video is decoded once, in order
        places.setdefault(VideoPage(path.file, 0) if isinstance(path, VideoPage) else path, index)
    findings = _inspect_all(list(places), bit_depth, 0)
    return {index: found.fault for index, found in zip(places.values(), findings, strict=True) if found.fault}


def verify_images(
    paths: Sequence[Path], skip_bad: bool, *, bit_depth: int | None = None, stacks: bool = False
) -> NDArray[np.bool_]:
    """Look for unreadable files before the first step. Gives the mask of those to keep.

    With `skip_bad` every file is decoded and the bad ones are announced. Without it a bad file is an
    error; a set beyond VERIFY_FILES or VERIFY_BYTES is only sampled, and the rest fail when they are read.
    `stacks` says that the caller reads scientific images: all `pages` of a file, at the depth that they use.
    """
    keep = np.ones(len(paths), bool)
    tried = paths if skip_bad else _affordable(paths)
    findings = _inspect_all(tried, bit_depth, (1 << 62 if skip_bad else VERIFY_PAGES) if stacks else 0)
    faults = {index: found.fault for index, found in enumerate(findings) if found.fault}
    if faults and not skip_bad:
        more = f" {len(faults) - 1} more cannot be read." if len(faults) > 1 else ""
        raise InputError(f"{faults[min(faults)]}{more} Fix or remove it, or pass --skip_bad true.")
    if faults and len(faults) == len(paths):
        raise InputError(f"{faults[0]} No readable image is left.")
    for index, fault in faults.items():
        log.warning("Skipping %s", fault)
        keep[index] = False
    knows_depth = stacks or bit_depth is not None
    if not knows_depth and (
        deep := [index for index, found in enumerate(findings) if found.kind == "uint16"]
    ):
        require_known_white(max(findings[index].top for index in deep), _some(tried, deep))
    for note in _notes(tried, findings, knows_depth):
        log.warning("%s", note)
    return keep


def readable_images(
    paths: Sequence[Path], skip_bad: bool, *, bit_depth: int | None = None, stacks: bool = False
) -> list[Path]:
    """The files that `verify_images` keeps."""
    mask = verify_images(paths, skip_bad, bit_depth=bit_depth, stacks=stacks)
    return [path for path, keep in zip(paths, mask, strict=True) if keep]


def _some(paths: Sequence[Path], indices: Sequence[int]) -> str:
    return listed([str(paths[index]) for index in indices], 1)


def _notes(paths: Sequence[Path], findings: Sequence[_Finding], knows_depth: bool) -> Iterator[str]:
    for kind, (most, advice) in _NARROW.items():
        alike = [index for index, found in enumerate(findings) if found.kind == kind and not found.fault]
        top = max((findings[index].top for index in alike), default=0)
        if 0 < top <= most and top != 1 and not (knows_depth and kind == "uint16"):  # 1 marks a mask
            count = f"{len(alike):,} files, such as {paths[alike[0]]}, reach"
            subject = count if len(alike) > 1 else f"{paths[alike[0]]} reaches"
            yield f"{subject} only {top:g} of {findings[alike[0]].white}. {advice}"
    if stacks := [index for index, found in enumerate(findings) if found.spare_pages]:
        spare = sum(found.spare_pages for found in findings)
        yield f"{_some(paths, stacks)}: only a file's first page or frame is read, which leaves {spare:,} unused."
    if wide := [index for index, found in enumerate(findings) if found.spare_channels]:
        yield f"{_some(paths, wide)}: channels beyond red, green and blue are not read."


def _inspect_all(paths: Sequence[Frame], bit_depth: int | None, most_pages: int) -> list[_Finding]:
    inspect, findings = partial(_inspect, bit_depth=bit_depth, most_pages=most_pages), list[_Finding]()
    allowed = time.perf_counter() + _WARM_UP_SECONDS
    while len(findings) < len(paths) and time.perf_counter() < allowed + _QUICK_SECONDS * len(findings):
        findings.append(inspect(paths[len(findings)]))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return [*findings, *pool.map(inspect, paths[len(findings) :])]


def _inspect(path: Frame, bit_depth: int | None, most_pages: int) -> _Finding:
    """Decode a file, and of a stack an even spread of `most_pages`. With 0, the caller reads only the first page."""
    if isinstance(path, VideoPage):
        return _Finding(video_fault(path.file, whole=True))
    if most_pages and is_video_name(path.name) and not is_picture(file_of(path)):
        return _Finding(video_fault(file_of(path), whole=most_pages > VERIFY_PAGES))
    try:
        with opened(path) as image:
            if isinstance(image, Tiff):
                count = len(image.pages()) if isinstance(path, Path) else 1
                channels = image.page.samplesperpixel - image.channels if image.is_plain else 0
            elif image.format in ("JPEG", "MPO"):
                image.draft(None, (1, 1))  # reads every byte, at an eighth of the size
                loaded_jpeg(image, path)
                return _SOUND
            else:
                count, channels = getattr(image, "n_frames", 1), 0
        frames = pages(path) if count > 1 and most_pages and isinstance(path, Path) else [path]
        top = 0.0
        for frame in frames[:: 1 + (len(frames) - 1) // max(most_pages, 1)]:
            picture = read_picture(frame, bit_depth=bit_depth)
            top = max(top, float(picture.pixels.max()))
    except InputError as error:
        return _Finding(str(error))
    return _Finding(None, picture.pixels.dtype.name, top, picture.white, count - len(frames), channels)


_SOUND = _Finding()


def _affordable(paths: Sequence[Path]) -> list[Path]:
    """All the files, or an even spread of them that is quick to decode."""
    spread = [paths[index] for index in range(0, len(paths), 1 + len(paths) // (VERIFY_FILES + 1))]
    # Of a video, only the start is decoded.
    images = (path for path in spread if not is_video_name(path.name))
    size = sum(path.stat().st_size for path in images if os.path.exists(path))  # noqa: PTH110 - never raises
    spread = spread[:: 1 + size // VERIFY_BYTES]
    if len(spread) < len(paths):
        log.info("Verifying %d of %d images; `check` reads them all.", len(spread), len(paths))
    return spread
