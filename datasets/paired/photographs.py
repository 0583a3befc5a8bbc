"""Telling clean photographs from the masks and noisy inputs that lie among them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from stepcell.datasets.accounting import set_aside
from stepcell.datasets.imaging.images import read_picture
from stepcell.datasets.paired import names
from stepcell.datasets.paired.matching import unmarked
from stepcell.runtime.errors import InputError

log = logging.getLogger(__name__)

_PLAIN = names.NOISE_WORDS | {"image", "images", "img", "imgs", "real", "input", "inputs", "sigma"}
_MASK_SHADES = 8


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
        elif any(names.role(part) == "mask" for part in parts) and _is_mask(group[0]):
            left["masks"] += group
        elif any(mark in file.name.casefold() for file in group for mark in ("mask", "nois")):
            _sort_namesakes(group, left)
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


def _sort_namesakes(files: Sequence[Path], left: dict[str, list[Path]]) -> None:
    """`a_mask` and `a_noisy` beside `a`."""
    marks = [set(names.tokens(file.stem)) for file in files]
    keys = unmarked(files)
    plain = {
        key for key, own in zip(keys, marks, strict=True) if not own & (names.NOISE_WORDS | names.MASK_WORDS)
    }
    for file, key, own in zip(files, keys, marks, strict=True):
        if key in plain and own & names.NOISE_WORDS:
            left["noisy inputs"].append(file)
        elif key in plain and own & names.MASK_WORDS and _is_mask(file):
            left["masks"].append(file)


def _is_mask(file: Path) -> bool:
    """Whether a few shades fill nearly all of it. Soft edges and JPEG add others."""
    try:
        shades = np.bincount(read_picture(file).to_uint8(1).ravel())
    except InputError:  # It is named with the other unreadable files.
        return False
    return bool(np.sort(shades)[-_MASK_SHADES:].sum() >= 0.8 * shades.sum())
