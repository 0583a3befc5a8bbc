"""Which files of a restoration set belong together: targets, their inputs and their masks."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from stepcell.datasets.imaging.images import image_size, verify_images
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

INPUT_WORDS = frozenset(
    (
        *("lr", "lq", "bicubic", "input", "inputs", "degraded", "blur", "blurry", "blurred"),
        *("noisy", "rain", "rainy", "hazy", "low"),
    )
)
TARGET_WORDS = frozenset(
    (
        *("hr", "hq", "gt", "gtmod12", "groundtruth", "truth", "target", "targets", "sharp", "sequences"),
        *("clean", "norain", "clear", "high"),
    )
)
MASK_WORDS = frozenset(("mask", "masks"))
MIN_SIDE = 4  # of an input
_NAMED_FAULTS = 5


@attrs.frozen
class Clip:
    """Frames in order; a still image is a clip of one. Inputs and masks that are not given are made."""

    targets: tuple[Path, ...]
    inputs: tuple[Path, ...] = ()
    masks: tuple[Path, ...] = ()
    size: tuple[int, int] = (0, 0)  # of the targets, once `sound_clips` has measured it

    @property
    def files(self) -> tuple[Path, ...]:
        return self.targets + self.inputs + self.masks

    def frames(self) -> list["Clip"]:
        """Each frame as a clip of its own."""
        return [
            Clip(self.targets[t : t + 1], self.inputs[t : t + 1], self.masks[t : t + 1], self.size)
            for t in range(len(self.targets))
        ]


def words(name: str) -> list[str]:
    return [word for word in re.split(r"[\W_]+", name.casefold()) if word]


def by_folder(files: Sequence[Path], root: Path) -> dict[Path, list[Path]]:
    """The files by their folder, which is given relative to `root`."""
    groups = defaultdict(list)
    for file in files:
        groups[file.parent].append(file)
    return {folder.relative_to(root): group for folder, group in groups.items()}


def match(
    targets: Sequence[Path], others: Sequence[Path], *, in_order: bool = False
) -> tuple[dict[Path, Path], list[str]]:
    """The partner of each target among `others`, and a message for each file that has none.

    Names must agree but for the suffix, or else but for marks such as `x4` and `_lr`. With `in_order`,
    frames whose names say nothing pair by position when the counts agree.
    """
    exact, loose = (_match_by(key, targets, others) for key in (lambda file: file.stem, _bare_name))
    partners = loose if len(loose) > len(exact) else exact
    if in_order and len(partners) < len(targets) == len(others):
        if partners:
            log.warning("%s and %s are numbered differently: frames pair by order.", targets[0], others[0])
        partners = dict(zip(targets, others, strict=True))
    taken = set(partners.values())
    faults = [f"{file} has no partner, or more than one." for file in targets if file not in partners]
    return partners, faults + [
        f"{file} has no target, or more than one." for file in others if file not in taken
    ]


def refuse(faults: Sequence[str], skip_bad: bool) -> None:
    """Name the faults: as an error, or as warnings if the run goes on without those files."""
    if faults and not skip_bad:
        more = [f"... and {len(faults) - _NAMED_FAULTS} more."] if len(faults) > _NAMED_FAULTS else []
        lines = [*faults[:_NAMED_FAULTS], *more, "Fix the data, or leave these out with --skip_bad true."]
        raise InputError("\n".join(lines))
    for fault in faults:
        log.warning("Skipping: %s", fault)


def readable_clips(clips: Sequence[Clip], skip_bad: bool) -> list[Clip]:
    """The clips whose files can all be read."""
    files = [file for clip in clips for file in clip.files]
    bad = {file for file, keep in zip(files, verify_images(files, skip_bad), strict=True) if not keep}
    return [clip for clip in clips if bad.isdisjoint(clip.files)]


def sound_clips(clips: Sequence[Clip], scale: int, skip_bad: bool) -> list[Clip]:
    """The clips in which all sizes fit together, each with its size."""
    measured = [attrs.evolve(clip, size=image_size(clip.targets[0])) for clip in clips]
    faults = [_size_fault(clip, scale) for clip in measured]
    refuse([fault for fault in faults if fault], skip_bad)
    return [clip for clip, fault in zip(measured, faults, strict=True) if not fault]


def size_text(size: Sequence[int]) -> str:
    return f"{size[1]}x{size[0]}"


def _match_by(
    key: Callable[[Path], str], targets: Sequence[Path], others: Sequence[Path]
) -> dict[Path, Path]:
    groups: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((targets, others)):
        for file in files:
            groups[key(file)][side].append(file)
    return {left[0]: right[0] for left, right in groups.values() if len(left) == len(right) == 1}


def _bare_name(file: Path) -> str:
    marks = INPUT_WORDS | TARGET_WORDS | MASK_WORDS
    parts = words(re.sub(r"(?i)x[1-8](?![0-9])", " ", file.stem))
    return " ".join(part for part in parts if part not in marks)


def _size_fault(clip: Clip, scale: int) -> str | None:
    first, shown = clip.targets[0], size_text(clip.size)
    if min(clip.size) < MIN_SIDE * scale:
        return f"{first} is {shown}; a side must have at least {MIN_SIDE * scale} pixels."
    for file in clip.targets[1:] + clip.masks:
        if (size := image_size(file)) != clip.size:
            return f"{file} is {size_text(size)}, but {first} is {shown}."
    for file in clip.inputs:
        if not _fits(size := image_size(file), clip.size, scale):
            fitting = [other for other in (1, 2, 3, 4) if _fits(size, clip.size, other)]
            flag = "--job restore" if fitting == [1] else f"--scale {fitting[0]}" if fitting else None
            return f"{file} is {size_text(size)} and its target is {shown}, which is not scale {scale}." + (
                f" That fits {flag}." if flag else ""
            )
    return None


def _fits(small: tuple[int, int], large: tuple[int, int], scale: int) -> bool:
    """Tools round a side that the scale does not divide either way."""
    return all(abs(low * scale - high) < scale for low, high in zip(small, large, strict=True))
