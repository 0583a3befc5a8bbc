"""What follows from the joints' names and the user's flags: flip pairs, OKS sigmas and the upper body."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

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

_SIDES = (
    "left/right l/r lt/rt lft/rgt links/rechts linke/rechte linker/rechter linkes/rechtes gauche/droit gauche/droite "
    "izquierdo/derecho izquierda/derecha izq/der sinistro/destro sinistra/destra sx/dx esquerdo/direito "
    "esquerda/direita port/starboard 左/右"
)
_PAIRS = [(a, b) for pair in _SIDES.split() for a, b in (pair.split("/"), pair.split("/")[::-1])]
_SIDE_WORDS = {side for side, _ in _PAIRS}
_PAIRED_PART = re.compile(
    "(fore|hind|front|back)?(eye|ear|brow|cheek|shoulder|arm|elbow|wrist|hand|hip|leg|knee|ankle|foot|heel|paw|hoof"
    "|wing|antenna|horn|side|flank|lateral)"
)
_MIDLINE = re.compile(
    "mid|cent|between|base|spin[ea]|tail|neck|back|body|head|nose|snout|thora|abdom|torso|chest|belly|dorsal|vertebra"
)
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
    why_no_mirror: str = ""

    def flip_note(self) -> str:
        """A sentence on what mirroring does to the joints."""
        if self.mirror is None:
            cause = self.why_no_mirror or "the joints' names give no left and right"
            return (
                f"Images are not flipped, as {cause}. To flip them, give --flip_pairs, "
                "such as '[[1, 2], [3, 4]]', or '[]' if each joint mirrors itself."
            )
        pairs = [f"{self.joints[a]}/{self.joints[b]}" for a, b in enumerate(self.mirror) if a < b]
        kept = [name for i, name in enumerate(self.joints) if self.mirror[i] == i]
        rest = f", and takes {', '.join(kept)} to have no side" if pairs and kept else ""
        return f"Flipping swaps {', '.join(pairs) or 'no joints'}{rest}."


def describe_skeleton(
    joints: Sequence[str],
    limbs: Sequence[Sequence[int]] = (),
    *,
    flip_pairs: Sequence[Sequence[Joint] | Joint] | None = None,
    sigmas: Sequence[float] | float | None = None,
    upper_joints: Sequence[Joint] | None = None,
    mirror: Sequence[int] | None = None,
) -> Skeleton:
    """The skeleton of these joints. A flag that is None follows from their names. `mirror` is the data's `flip_idx`."""
    if upper_joints is None:
        upper = [not _LOWER_BODY.search(name.lower()) for name in joints]
    else:
        chosen = {_index(joint, joints, "--upper_joints") for joint in upper_joints}
        upper = [i in chosen for i in range(len(joints))]
    order, why_no_mirror = (
        _mirror(joints, mirror) if flip_pairs is None else (_mirror_by_flag(flip_pairs, joints), "")
    )
    return Skeleton(
        tuple(joints),
        tuple((a, b) for a, b in limbs),
        order,
        *_sigmas(sigmas, joints),
        tuple(upper),
        why_no_mirror,
    )


def _words(name: str) -> list[str]:
    """The words of LFrontPaw2 are l, front, paw and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"\d+|[左右]|[^\W_\d左右]+", spaced.lower())


def _mirror(joints: Sequence[str], given: Sequence[int] | None) -> tuple[tuple[int, ...] | None, str]:
    """What each joint becomes in a mirror; or None, and why. A wrong flip teaches both sides as one."""
    known = {"".join(_words(name)): i for i, name in enumerate(joints)}
    named = [
        next((known[other] for other in _opposite_names(name) if known.get(other, i) != i), i)
        for i, name in enumerate(joints)
    ]
    if given is not None:
        if odd := [
            name for i, name in enumerate(joints) if named[i] not in (i, given[i]) and _has_side(name)
        ]:
            return None, f"the data's flip_idx does not swap {odd[0]!r} as its name suggests"
        return tuple(given), ""
    alone = [name for i, name in enumerate(joints) if named[i] == i or named[named[i]] != i]
    if sided := [
        name for name in alone if _has_side(name) or named[joints.index(name)] != joints.index(name)
    ]:
        return None, f"no joint mirrors {sided[0]!r}"
    if len(alone) == len(joints):
        return None, ""
    if unsure := _perhaps_sides(alone):
        return None, f"{unsure[0]!r} and {unsure[1]!r} may be a left and a right"
    return tuple(named), ""


def _has_side(name: str) -> bool:
    return not _SIDE_WORDS.isdisjoint(_words(name))


def _opposite_names(name: str) -> Iterator[str]:
    """What the joint on the other side might be called, likeliest first, without spaces or punctuation."""
    words = _words(name)
    plain, other = "".join(words), dict(_PAIRS)
    yield "".join(other.get(word, word) for word in words)
    for side, opposite in _PAIRS:  # joined to another word: leftear, linkerfuss
        if len(side) > 3:
            yield plain.replace(side, opposite)
    yield re.sub("^[lr]", lambda side: other[side[0]], plain)
    for i, word in enumerate(words):  # pawl, paw_FL, paw_LH
        for swapped in (
            re.sub("[lr]$", lambda side: other[side[0]], word),
            re.sub("^[lr]", lambda side: other[side[0]], word),
        ):
            yield "".join([*words[:i], swapped, *words[i + 1 :]])
    yield re.sub(f"[lr](?={_PAIRED_PART.pattern})", lambda side: other[side[0]], plain)  # frontlpaw


def _perhaps_sides(names: Sequence[str]) -> list[str]:
    """Unpaired joints that are told apart by a number or letter, or name the same limb, and not on the midline."""
    groups = defaultdict(list)
    for name in names:
        words = _words(name)
        stem = "".join(word for word in words if len(word) > 2 and not word.isdecimal())
        part = next((match[2] for word in words if (match := _PAIRED_PART.match(word))), None)
        if not _MIDLINE.search(re.sub("front|back|base|body", "", stem) if part else stem):
            groups[part or stem].append(name)
    return next((group for group in groups.values() if len(group) > 1), [])


def _mirror_by_flag(given: Sequence[Sequence[Joint] | Joint], joints: Sequence[str]) -> tuple[int, ...]:
    """Each joint's mirror partner, from pairs, or from a flat list of partners such as YOLO's `flip_idx`."""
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
