"""Which files belong together, by their names."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from stepcell.datasets.paired import names
from stepcell.datasets.paired.names import Role

log = logging.getLogger(__name__)

Pair = tuple[Path, Path]  # a target and its partner
Key = TypeVar("Key", bound=Hashable)
Keys = Callable[[Sequence[Path]], Sequence[Hashable]]
_SCALE_MARK = re.compile(r"(?i)x[1-8](?![0-9])")
_PLAIN_MARKS = names.INPUT_WORDS | names.TARGET_WORDS | names.MASK_WORDS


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

    Names must agree but for the suffix, or else but for marks such as `x4` and `_lr`, or else but for what
    all names of a side begin and end with. With `in_order`, frames whose names say nothing pair by position
    when the counts agree.
    """
    partners = dict(_one_to_one(targets, others, (_stems, _bare_names, unmarked, _without_affixes)))
    if in_order and len(partners) < len(targets) == len(others):
        if partners:
            log.warning("%s and %s are numbered differently: frames pair by order.", targets[0], others[0])
        partners = dict(zip(targets, others, strict=True))
    return partners, unpaired(targets, others, partners.items())


def match_inputs(targets: Sequence[Path], inputs: Sequence[Path], *, affixes: bool = True) -> list[Pair]:
    """As `match`, but a target may have several inputs, whose names go on from its own: `1_a`, `1_b` for `1`."""
    ways: tuple[Keys, ...] = (_stems, _bare_names, unmarked, *([_without_affixes] if affixes else []))
    pairs = _one_to_one(targets, inputs, ways)
    if len(pairs) < len(inputs):
        pairs = max(pairs, *(_by_beginning(keys, targets, inputs) for keys in (_tokens, unmarked)), key=len)
    return pairs


def match_folders(targets: dict[Path, list[Path]], inputs: dict[Path, list[Path]]) -> Iterator[Pair]:
    """Pair targets and inputs folder by folder. Targets without inputs beside them take those further down."""
    served = set()
    for folder, files in sorted(inputs.items(), key=lambda item: len(item[0].parts)):
        home = next((name for name in (folder, *folder.parents) if name in targets), None)
        if home is None or home in served or (home != folder and names.role(folder.name) == "mask"):
            continue
        pairs = match_inputs(targets[home], files)
        served |= {folder} if pairs else set()
        scene = len(targets[home]) == 1 < len(targets) and home == folder != Path()
        yield from pairs or [(targets[home][0], file) for file in files if scene]


def unpaired(targets: Iterable[Path], others: Iterable[Path], pairs: Iterable[Pair]) -> list[str]:
    taken = {file for pair in pairs for file in pair}
    faults = [f"{file} has no partner, or more than one." for file in targets if file not in taken]
    return faults + [f"{file} has no target, or more than one." for file in others if file not in taken]


def match_within(files: Sequence[Path], partner: Role) -> tuple[list[Pair], list[str]] | None:
    """The pairs and faults among files that lie together, such as `1_real` and `1_mean`, or `1` and `1_noisy`.

    None if most of them do not pair up, and so are plain photographs.
    """
    if 4 * sum(bool(names.likely_role(file.stem)) for file in files) < len(files):
        return None
    roles = _roles(files)
    folders: dict[tuple[Path, Role | None], list[Path]] = defaultdict(list)
    for file in files:
        folders[file.parent, roles[file]].append(file)
    ways: list[tuple[Role | None, Role | None]] = [("target", partner), (None, partner), ("target", None)]
    for first, second in ways[: 2 if partner == "mask" else 3]:
        if not {first, second} <= set(roles.values()):
            continue
        pairs = [
            pair
            for folder in dict.fromkeys(file.parent for file in files)
            for pair in match_inputs(folders[folder, first], folders[folder, second], affixes=False)
        ]
        marked = all(names.role(file.stem) in ("target", partner) for file in files)
        if (first and second and marked) or 2 * len({file for pair in pairs for file in pair}) > len(files):
            targets, others = ([f for f in files if side and roles[f] == side] for side in (first, second))
            return pairs, unpaired(targets, others, pairs)
    return None


def unmarked(files: Sequence[Path]) -> list[tuple[str, ...]]:
    """Each name without the marks of role and scale."""
    found = (names.tokens(_SCALE_MARK.sub(" ", file.stem)) for file in files)
    return [tuple(token for token in name if token not in names.MARKS) for name in found]


def _roles(files: Sequence[Path]) -> dict[Path, Role | None]:
    """Each file's role, by the marks in which namesakes differ: `high_street_real` is not taken for `high`."""
    groups = defaultdict(list)
    for file, key in zip(files, unmarked(files), strict=True):
        groups[file.parent, key].append(file)
    roles: dict[Path, Role | None] = {}
    for group in groups.values():
        marks = [Counter(names.tokens(file.stem)) for file in group]
        common = Counter({mark: min(own[mark] for own in marks) for mark in marks[0] if len(group) > 1})
        for file, own in zip(group, marks, strict=True):
            roles[file] = names.role_of_marks(own - common) or (None if common else names.role(file.stem))
        if common and not any(roles[file] for file in group):  # they differ in their scale, if at all
            roles |= {file: names.role(file.stem) for file in group}
    return roles


def _one_to_one(targets: Sequence[Path], others: Sequence[Path], ways: Iterable[Keys]) -> list[Pair]:
    """The pairs, by the first of the `ways` to key files that pairs the most."""
    best: list[Pair] = []
    for keys in ways:
        if len(best) < min(len(targets), len(others)):
            left, right = _unique(keys(targets), targets), _unique(keys(others), others)
            best = max(best, [(file, right[key]) for key, file in left.items() if key in right], key=len)
    return best


def _by_beginning(
    keys: Callable[[Sequence[Path]], list[tuple[str, ...]]], targets: Sequence[Path], inputs: Sequence[Path]
) -> list[Pair]:
    known, found = _unique(keys(targets), targets), defaultdict(list)
    distinct = list(_unique(_stems(inputs), inputs).values())
    for key, file in zip(keys(distinct), distinct, strict=True):
        if start := next((key[:n] for n in range(len(key), 0, -1) if key[:n] in known), None):
            found[start].append(file)
    return [(target, file) for key, target in known.items() for file in found.get(key, ())]


def _unique(keys: Sequence[Key], files: Sequence[Path]) -> dict[Key, Path]:
    counts = Counter(keys)
    return {key: file for key, file in zip(keys, files, strict=True) if counts[key] == 1}


def _stems(files: Sequence[Path]) -> list[str]:
    return [unicodedata.normalize("NFC", file.stem) for file in files]


def _tokens(files: Sequence[Path]) -> list[tuple[str, ...]]:
    return list(map(names.tokens, _stems(files)))


def _bare_names(files: Sequence[Path]) -> list[str]:
    found = (names.words(_SCALE_MARK.sub(" ", stem)) for stem in _stems(files))
    return [" ".join(word for word in name if word not in _PLAIN_MARKS) for name in found]


def _without_affixes(files: Sequence[Path]) -> list[tuple[str, ...]]:
    """The names without the start and the end that all of them share. A lone name keeps its first number."""
    found = _tokens(files)
    if len(found) == 1:
        return [next(((token,) for token in found[0] if token.isdigit()), found[0])]
    start = len(list(takewhile(str.isalpha, _shared(found))))  # `scene1_` is not `scene2_`
    end = len(_shared([name[start:][::-1] for name in found]))
    return [name[start : len(name) - end] for name in found]


def _shared(found: Sequence[tuple[str, ...]]) -> list[str]:
    """The tokens that all begin with."""
    return [
        column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*found, strict=False))
    ]
