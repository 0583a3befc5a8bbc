"""Learning-rate tables: one rate for each step of the run."""

import numpy as np
from numpy.typing import NDArray

from stepcell.trainers.configs.base import ScheduleConfig
from stepcell.trainers.step import EXACT_RATES, rate_stride


def table_steps(steps: int) -> NDArray[np.float64]:
    """The step of each rate in a table: every step, but for a run of many millions, whose later steps share rates."""
    first = np.arange(min(steps, EXACT_RATES), dtype=float)
    return np.concatenate([first, np.arange(EXACT_RATES, steps, rate_stride(steps), dtype=float)])


def rate_table(config: ScheduleConfig, peak: float, steps: int, epoch: int = 1) -> NDArray[np.float32]:
    """The warm-up reaches `peak` on its last step; the decay runs over the steps that are left.

    The model-zoo scripts depart from that, some by way of the steps in an `epoch`.
    """
    counting, step = config.counting, table_steps(steps)
    # A warm-up given in steps was meant for a full-length run, and must not swallow a short one.
    warmup = min(int(config.warmup), steps // 2) if config.warmup >= 1 else round(config.warmup * steps)
    span, climbed = max(steps - warmup, 1), step + 1
    drops = sorted(max(1, round(share * steps)) for share in config.milestones)
    if (
        counting == "faster_rcnn"
    ):  # Its cosine is laid over an epoch more than the run, and over the warm-up's length.
        warmup, span, climbed = int(config.warmup) if config.warmup >= 1 else warmup, steps + epoch, step
    elif counting == "mindediting":
        step = step // epoch * epoch
    elif counting == "dncnn":
        drops = [drop + 1 for drop in drops]
    elif counting == "dncnn_gpu":
        drops = list(range(40_000, steps, 40_000))
    progress = np.maximum(step - warmup, 0) / span
    match config.name:
        case "constant" | "plateau":
            shape = np.ones(len(step))
        case "multistep":
            shape = config.gamma ** np.searchsorted(drops, step, side="right")
        case "cosine":
            shape = config.floor + (1 - config.floor) * (1 + np.cos(np.pi * progress)) / 2
        case "polynomial":
            shape = config.floor + (1 - config.floor) * (1 - progress) ** config.power
        case "exponential":
            shape = config.gamma**progress
    climbing = step < warmup
    shape[climbing] = config.warmup_from + climbed[climbing] * ((1 - config.warmup_from) / max(warmup, 1))
    return (peak * shape).astype(np.float32)
