"""`python -m stepcell.kernels.selftest LIBRARY [SEED...]`. Each seed adds a round at other sizes."""

import sys
from collections.abc import Iterable

import numpy as np

from stepcell.kernels.selftest import blocks, boxes, chains, steps, updates
from stepcell.kernels.selftest.trial import Mismatch, Trial

CHECKS = (*chains.CHECKS, *blocks.CHECKS, *boxes.CHECKS, *updates.CHECKS, *steps.CHECKS)
# Images, channels in and out, height, width and threads.
SIZES = (
    (1, 3, 2, 3, 3, 1),  # below a vector of 4, 8 or 16 floats
    (2, 16, 16, 8, 16, 2),  # whole vectors
    (3, 35, 41, 7, 19, 3),  # several, and a rest
    (2, 9, 34, 5, 150, 2),  # rows longer than a block of pixels
    (1, 200, 198, 3, 4, 2),  # more channels than a block has
)


def run(library: str, seeds: Iterable[int] = ()) -> None:
    """Raises `Mismatch` at the first wrong result."""
    trials = [Trial(library, np.random.default_rng(0), *sizes) for sizes in SIZES]
    for rng in map(np.random.default_rng, seeds):
        channels, outputs = rng.choice([1, 3, 4, 8, 9, 17, 35, 70, 200], 2).tolist()
        longest = int((4000 / max(channels, outputs)) ** 0.5)
        images, height, width, threads = rng.integers([1, 3, 3, 1], [4, longest + 1, longest + 1, 5]).tolist()
        trials.append(Trial(library, rng, images, channels, outputs, height, width, threads))
    for trial in trials:
        for check in CHECKS:
            check(trial)


if __name__ == "__main__":
    try:
        run(sys.argv[1], map(int, sys.argv[2:]))
    except Mismatch as error:
        sys.exit(str(error))
