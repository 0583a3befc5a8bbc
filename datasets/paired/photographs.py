"""Telling clean photographs from the masks and noisy inputs that lie among them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.imaging.images import read_picture
from stepcell.datasets.paired import names
from stepcell.datasets.paired.clips import show_one_scene
from stepcell.datasets.paired.matching import unmarked
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

_PLAIN = names.NOISE_WORDS | {"image", "images", "img", "imgs", "real", "input", "inputs", "sigma"}
_MASK_SHADES = 8
# The part of a file's name that may name its scene: its numbers, or all but a mark at the end or the start.
_SCENE_NAMES: tuple[Callable[[tuple[str, ...]], Hashable], ...] = (
    lambda name: tuple(filter(str.isdigit, name)),
    lambda name: name[:-1],
    lambda name: name[1:],
)


def photographs(files: Sequence[Path], root: Path) -> list[Path]:
    """The files below `root` that may be taken as clean. The others are announced.

    A name alone does not decide, since `mask/` may hold portraits and `noisy street.jpg` be clean.
    """
    left: dict[str, list[Path]] = defaultdict(list)
    folders: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    for folder, group in folders.items():
        parts = folder.parts[len(root.parts) :]
        if any(map(says_noisy, parts)):
            left["noisy inputs"] += group
        elif any("nois" in file.name.casefold() for file in group):
            left["noisy inputs"] += _noisy_namesakes(group)
    noisy = set(left["noisy inputs"])
    left["masks"] = _masks([file for file in files if file not in noisy], root)
    left = {kind: group for kind, group in left.items() if group}
    for kind, group in left.items():
        log.warning("Leaving out %d files as %s, such as %s.", len(group), kind, group[0])
        set_aside(group)
    if says_noisy(root.name) and root.is_dir():
        log.warning(
            "%s is taken as clean, despite its name. To train on pairs, give the folder of both.", root
        )
    dropped = {file for group in left.values() for file in group}
    if files and len(dropped) == len(files):
        raise InputError(f"{root}: holds only {' and '.join(left)}. Add the clean images.")
    return [file for file in files if file not in dropped]


def says_noisy(folder: str) -> bool:
    """Whether a folder's name says little else: `noisy`, `train_noisy`, `noise25`."""
    found = {token for token in names.tokens(names.bare(folder)) if not token.isdigit()}
    return bool(found & names.NOISE_WORDS) and found <= _PLAIN


def warn_of_lookalike_pairs(files: Sequence[Path]) -> None:
    """Warn if the files come in twos that look alike: pairs, whose names do not say which is the target."""
    tokens = [names.tokens(file.stem) for file in files]
    for key in _SCENE_NAMES:
        groups = defaultdict(list)
        for file, own in zip(files, tokens, strict=True):
            groups[key(own)].append(file)
        twos = [group for group in groups.values() if len(group) == 2]
        with suppress(InputError):  # It is named with the other unreadable files.
            if len(twos) > max(len(files) / 4, 1) and all(
                show_one_scene(*two) for two in twos[:: 1 + len(twos) // 4]
            ):
                log.warning(
                    "%d images come in twos of one scene, such as %s and %s. All are taken as targets. If they "
                    "are pairs, put `input` and `target` in their names, or in those of their folders.",
                    *(2 * len(twos), *twos[0]),
                )
                return


def _noisy_namesakes(files: Sequence[Path]) -> list[Path]:
    """The files that are named as the noisy copy of another, as `a_noisy` beside `a`."""
    noisy = [not names.NOISE_WORDS.isdisjoint(names.tokens(file.stem)) for file in files]
    rows = list(zip(files, unmarked(files), noisy, strict=True))
    plain = {key for _, key, is_noisy in rows if not is_noisy}
    return [file for file, key, is_noisy in rows if is_noisy and key in plain]


def _masks(files: Sequence[Path], root: Path) -> list[Path]:
    """Images of a few shades that are called masks, or named after photographs, as `labels/a` and `a_seg`."""
    tokens = {file: names.tokens(file.stem) for file in files}
    bearers = defaultdict(list)
    for file, own in tokens.items():
        bearers[own].append(file)
    called: dict[tuple[Hashable, bool], list[Path]] = defaultdict(list)
    derived: dict[Hashable, list[tuple[Path, Path]]] = defaultdict(list)
    role = cache(names.role)
    for file, own in tokens.items():
        folders = file.parts[len(root.parts) : -1]
        if "mask" in map(role, folders) or not names.MASK_WORDS.isdisjoint(own):
            called[folders, "mask" in map(role, folders)].append(file)
            continue
        for name, mark in ((own, ()), (own[:-1], own[-1:]), (own[1:], own[:1])):
            if other := next((other for other in bearers.get(name, ()) if other != file), None):
                derived[folders[:2], mark].append((file, other))
                break
    found: list[Path] = []
    for (_, whole_folder), group in called.items():
        if _is_mask(group[0]) or _is_mask(group[-1]):
            found += group if whole_folder else filter(_is_mask, group)
    for pairs in derived.values():
        probes = [pairs[0], pairs[-1]] if 10 * len(pairs) >= len(files) else []
        if probes and all(_is_mask(file) and not _is_mask(other) for file, other in probes):
            found += [file for file, _ in pairs]
    return found


def _is_mask(file: Path) -> bool:
    """Whether a few shades fill nearly all of the image. Soft edges and JPEG add others."""
    try:
        shades = np.bincount(read_picture(file).to_uint8(1).ravel())
    except InputError:  # It is named with the other unreadable files.
        return False
    return bool(np.sort(shades)[-_MASK_SHADES:].sum() >= 0.8 * shades.sum())
