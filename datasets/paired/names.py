"""What the words in a folder's or a file's name say: target, input or mask, and which split and scale."""

import re
from collections.abc import Iterable
from typing import Literal

from stepcell.datasets.split_names import TRAIN_NAMES, VAL_NAMES

Role = Literal["target", "input", "mask"]

INPUT_WORDS = frozenset(
    (
        *("lr", "lq", "bicubic", "input", "inputs", "degraded", "blur", "blurry", "blurred"),
        *("noisy", "rain", "rainy", "hazy", "foggy", "low", "lowres"),
    )
)
TARGET_WORDS = frozenset(
    (
        *("hr", "hq", "gt", "gtmod12", "groundtruth", "truth", "target", "targets", "sharp", "sequences"),
        *("clean", "norain", "clear", "high", "highres"),
    )
)
MASK_WORDS = frozenset(("mask", "masks"))
# These are ordinary words too, so they count only where the files then do pair up.
LIKELY_INPUT_WORDS = frozenset(
    (
        *("real", "noise", "noised", "raw", "dark", "short", "haze", "fog", "snow", "source"),
        *("corrupt", "corrupted", "compressed"),
    )
)
LIKELY_TARGET_WORDS = frozenset(
    ("mean", "normal", "long", "ref", "reference", "original", "orig", "label", "labels", "denoised")
)
NOISE_WORDS = frozenset(("noisy", "noise", "noised"))
MARKS = INPUT_WORDS | TARGET_WORDS | MASK_WORDS | LIKELY_INPUT_WORDS | LIKELY_TARGET_WORDS
SPLIT_WORDS = frozenset(TRAIN_NAMES + VAL_NAMES)

_LETTERS: dict[str, Role] = {"a": "input", "b": "target"}
_SCALE_WORD = re.compile(r"(?:lr|bi|bd|bic|lrbic)?x([1-8])")
_JOINED = re.compile(r"(?<=[a-z]{3})(?=[A-Z])")  # trainA, NoisyImages
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


def words(name: str) -> list[str]:
    return [word for word in re.split(r"[\W_]+", _JOINED.sub(" ", name).casefold()) if word]


def tokens(name: str) -> tuple[str, ...]:
    """Runs of letters and of digits, the latter without leading zeros: "low", "1" for `Low0001`."""
    return tuple(token.lstrip("0") or "0" for token in _TOKEN.findall(name.casefold()))


def role(name: str) -> Role | None:
    found = set(words(name))
    if found & MASK_WORDS:
        return "mask"
    if found & INPUT_WORDS or (scale_of(name) or 1) > 1:
        return "target" if found & {"no", "free"} else "input"
    return "target" if found & TARGET_WORDS or found == {"x1"} else None


def likely_role(name: str) -> Role | None:
    """`role`, or what it is if the files pair up: `real` and `mean`, `noisy25`, pix2pix's `A` and `B`."""
    return role(name) or _LETTERS.get(bare(name)) or role_of_marks(tokens(name))


def role_of_marks(marks: Iterable[str]) -> Role | None:
    found = set(marks)
    if plain := role(" ".join(found & MARKS | found & {"no", "free"})):
        return plain
    return "input" if found & LIKELY_INPUT_WORDS else "target" if found & LIKELY_TARGET_WORDS else None


def scale_of(name: str) -> int | None:
    return next((int(found[1]) for word in words(name) if (found := _SCALE_WORD.fullmatch(word))), None)


def bare(name: str) -> str:
    """A folder's name without its split."""
    return " ".join(word for word in words(name) if word not in SPLIT_WORDS)
