"""What follows from the joints' names and the user's flags: flip pairs, OKS sigmas and the upper body."""

import re
from collections.abc import Sequence

from attrs import frozen

from stepcell.runtime.errors import InputError

Joint = int | str  # its place in the list, from 0, or its name

_PAIRED = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
COCO_SIGMAS = {"nose": 0.026} | {side + name: s for name, s in _PAIRED.items() for side in ("left", "right")}
DEFAULT_SIGMA = 0.067  # the mean of COCO's
DEFAULT_SOURCE = f"the default sigma {DEFAULT_SIGMA} for every joint"

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_LOWER_BODY = re.compile("hip|pelvis|knee|ankle|foot|heel|toe")


@frozen
class Skeleton:
    """The joints of one kind of object. Make one with `describe_skeleton`."""

    joints: tuple[str, ...]
    limbs: tuple[tuple[int, int], ...]
    mirror: tuple[int, ...] | None  # what each joint becomes in a mirror; None if that is not known
    sigmas: tuple[float, ...]
    sigma_source: str
    upper: tuple[bool, ...]

    def flip_note(self) -> str:
        """A sentence on what mirroring does to the joints."""
        if self.mirror is None:
            alone = [name for name in self.joints if _has_side(name) and not _partner(name, self.joints)]
            cause = f"no joint mirrors {alone[0]!r}" if alone else "the joints' names give no left and right"
            return (
                f"Images are not flipped, as {cause}. To flip them, give --flip_pairs, "
                "such as '[[1, 2], [3, 4]]', or '[]' if each joint mirrors itself."
            )
        pairs = [f"{self.joints[a]}/{self.joints[b]}" for a, b in enumerate(self.mirror) if a < b]
        return f"Flipping swaps {', '.join(pairs) or 'no joints'}."


def describe_skeleton(
    joints: Sequence[str],
    limbs: Sequence[Sequence[int]] = (),
    *,
    flip_pairs: Sequence[Sequence[Joint] | Joint] | None = None,
    sigmas: Sequence[float] | float | None = None,
    upper_joints: Sequence[Joint] | None = None,
) -> Skeleton:
    """Each flag that is None is worked out from the names."""
    if upper_joints is None:
        upper = [not _LOWER_BODY.search(name.lower()) for name in joints]
    else:
        chosen = {_index(joint, joints, "--upper_joints") for joint in upper_joints}
        upper = [i in chosen for i in range(len(joints))]
    mirror = _mirror_by_name(joints) if flip_pairs is None else _mirror_by_flag(flip_pairs, joints)
    return Skeleton(
        tuple(joints), tuple((a, b) for a, b in limbs), mirror, *_sigmas(sigmas, joints), tuple(upper)
    )


def _words(name: str) -> list[str]:
    """The words of LFrontPaw_2 are l, front, paw and 2."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


def _has_side(name: str) -> bool:
    return any(word in _OTHER_SIDE for word in _words(name))


def _partner(name: str, joints: Sequence[str]) -> str | None:
    """The joint whose name differs from `name` only by its side."""
    words, known = _words(name), {"".join(_words(joint)): joint for joint in joints}
    plain = "".join(words)
    guesses = (
        "".join(_OTHER_SIDE.get(word, word) for word in words),
        re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], plain),
        re.sub("^[lr]", lambda side: _OTHER_SIDE[side[0]], plain),
    )
    return next((known[guess] for guess in guesses if guess != plain and guess in known), None)


def _mirror_by_name(joints: Sequence[str]) -> tuple[int, ...] | None:
    partners = [_partner(name, joints) for name in joints]
    one_sided = any(_has_side(name) and not other for name, other in zip(joints, partners, strict=True))
    if one_sided or not any(partners):
        return None
    mirror = tuple(joints.index(other) if other else i for i, other in enumerate(partners))
    return mirror if all(mirror[other] == i for i, other in enumerate(mirror)) else None


def _mirror_by_flag(given: Sequence[Sequence[Joint] | Joint], joints: Sequence[str]) -> tuple[int, ...]:
    """From pairs, or from a flat list of each joint's partner, as YOLO's `flip_idx` is."""
    flat = [entry for entry in given if isinstance(entry, int | str)]
    if flat and not len(flat) == len(given) == len(joints):
        raise InputError(
            f"--flip_pairs: it lists {len(given)} entries, but the data has {len(joints)} joints. "
            "Give pairs, such as '[[1, 2], [3, 4]]', or a partner for every joint."
        )
    mirror: dict[int, int] = {}
    for i, entry in enumerate(given):
        pair = (i, entry) if isinstance(entry, int | str) else entry
        if len(pair) != 2:
            raise InputError(f"--flip_pairs: {list(pair)} is not a pair. Give two joints in each.")
        a, b = (_index(joint, joints, "--flip_pairs") for joint in pair)
        for one, other in ((a, b), (b, a)):
            if mirror.setdefault(one, other) != other:
                raise InputError(f"--flip_pairs: {joints[one]!r} has two partners. Give it one.")
    return tuple(mirror.get(i, i) for i in range(len(joints)))


def _index(joint: Joint, joints: Sequence[str], flag: str) -> int:
    if isinstance(joint, str) and joint in joints:
        return joints.index(joint)
    if str(joint).isdecimal() and int(joint) < len(joints):
        return int(joint)
    raise InputError(
        f"{flag}: there is no joint {joint!r}. Give a number from 0 to {len(joints) - 1}, "
        f"or one of: {', '.join(joints)}."
    )


def _sigmas(given: Sequence[float] | float | None, joints: Sequence[str]) -> tuple[tuple[float, ...], str]:
    if given is None:
        names = ["".join(_words(name)) for name in joints]
        if sorted(names) == sorted(COCO_SIGMAS):
            return tuple(COCO_SIGMAS[name] for name in names), "COCO's sigmas"
        return (DEFAULT_SIGMA,) * len(joints), DEFAULT_SOURCE
    sigmas = (float(given),) * len(joints) if isinstance(given, int | float) else tuple(given)
    if len(sigmas) != len(joints):
        raise InputError(
            f"--oks_sigmas: it lists {len(sigmas)} sigmas, but the data has {len(joints)} joints. "
            "Give one for each joint, or a single number for all."
        )
    if not all(0 < sigma < float("inf") for sigma in sigmas):
        raise InputError("--oks_sigmas: each must be above 0. COCO's run from 0.025 to 0.107.")
    return sigmas, "the sigmas of --oks_sigmas"
