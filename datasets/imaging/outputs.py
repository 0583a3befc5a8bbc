"""What `predict` calls the files that it makes from its inputs."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from stepcell.runtime.io.written import folded

log = logging.getLogger(__name__)


def distinct_names(names: Sequence[str], wishes: Sequence[str], suffixes: Sequence[str]) -> list[str]:
    """The name of each output: `wishes[i] + suffixes[i]` for the input `names[i]`, unless another wants that too.

    Then each keeps its own suffix, as `a.jpg.png` beside `a.png`; and where that is not enough, it is
    numbered, as `a-2.png` beside `A.png`. No result differs from another, or from a folder, only in case.
    """
    wanted = Counter(folded(wish + suffix) for wish, suffix in zip(wishes, suffixes, strict=True))
    taken = {folded(str(folder)) for name in names for folder in PurePosixPath(name).parents}
    stems, shared = list(wishes), []
    for row, (name, suffix) in enumerate(zip(names, suffixes, strict=True)):
        wish = folded(stems[row] + suffix)
        shared.append(wanted[wish] > 1 and wish != folded(name))
        doubled = bool(suffix) and wish.endswith(suffix * 2)
        if (shared[-1] or doubled) and not (suffix and folded(name).endswith(suffix)):
            stems[row] = name
    found, numbered = [""] * len(names), []
    for row in sorted(range(len(names)), key=shared.__getitem__):
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        number = next(n for n in numbers if folded(stems[row] + n + suffixes[row]) not in taken)
        found[row] = stems[row] + number + suffixes[row]
        taken.add(folded(found[row]))
        if number:
            numbered.append(f"{names[row]} gives {found[row]}")
    if numbered:
        more = f", and {len(numbered) - 1:,} more are numbered" if len(numbered) > 1 else ""
        log.info("So that no two results share a name, %s%s.", numbered[0], more)
    return found


def without_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)
