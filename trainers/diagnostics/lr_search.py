"""`find_lr`: a short run whose learning rate rises until the loss explodes (Smith's range test)."""

import logging
import math
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from stepcell.runtime.errors import RunError
from stepcell.runtime.events import Listener, Progressed
from stepcell.runtime.loader import Loader
from stepcell.runtime.pictures import Plot
from stepcell.trainers.configs.base import TrainConfig
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.diagnosis import explained
from stepcell.trainers.step import Report

log = logging.getLogger(__name__)

RATES = np.geomspace(1e-7, 10, 100, dtype=np.float32)
PLOT, TABLE = "lr.png", "lr.csv"
_WINDOW = 9  # steps, which span a factor of about five in the learning rate
_EXPLODED, _MARGIN = 4, 10


def sweep(assembly: Assembly, loader: Loader, config: TrainConfig, emit: Listener) -> NDArray[np.float64]:
    """The first objective's loss before each step, up to the one at which it explodes."""
    losses: list[float] = []
    with closing(loader.stream(0, len(RATES) * config.accumulate, config.workers)) as batches:
        while len(losses) < len(RATES) and not _has_exploded(losses):
            own = 0.0
            for _ in range(config.accumulate):
                with explained(list(assembly.steps.values()), batch := next(batches)):
                    own += sum(Report.read(assembly(batch)[0]).terms.values())
            loader.forget(())
            losses.append(loader.ranks.sum(own).asnumpy().item() / (loader.ranks.size * config.accumulate))
            emit(Progressed(len(losses), len(RATES), "steps", None))
    finite = np.array(losses if math.isfinite(losses[-1]) else losses[:-1])
    if len(finite) < _WINDOW:
        raise RunError(
            f"find_lr: the loss is not finite at a learning rate of {RATES[len(finite)]:.1g}. Run `check`."
        )
    return finite


def smoothed(losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """A centred mean: a running one would lag, and so favour too high a learning rate."""
    half = _WINDOW // 2
    return np.array([losses[max(0, at - half) : at + half + 1].mean() for at in range(len(losses))])


def suggest(losses: NDArray[np.float64]) -> float | None:
    """A tenth of the learning rate at the lowest loss. None if the loss never fell by more than its noise."""
    smooth, start = smoothed(losses), losses[: 2 * _WINDOW]
    if start.mean() - smooth.min() <= 1.5 * start.std():
        log.warning("The loss did not fall at any learning rate, so none is suggested. Look at %s.", PLOT)
        return None
    return float(f"{RATES[smooth.argmin()] / _MARGIN:.1g}")


def plot(losses: NDArray[np.float64], suggested: float | None) -> Plot:
    rates, top = RATES[: len(losses)], losses[:_WINDOW].max()
    top += top - losses.min()  # The explosion would flatten all else.
    lines = {"loss": (rates, np.minimum(losses, top)), "smoothed": (rates, np.minimum(smoothed(losses), top))}
    if suggested:
        lines[f"suggested: {suggested:g}"] = (
            np.full(2, suggested, np.float32),
            np.array([losses.min(), top]),
        )
    return Plot("", lines, "learning rate", "loss", log_x=True)


def _has_exploded(losses: list[float]) -> bool:
    if len(losses) < 2 * _WINDOW or not math.isfinite(losses[-1]):
        return bool(losses) and not math.isfinite(losses[-1])
    start = np.abs(losses[:_WINDOW]).max()
    return bool(np.median(losses[-3:]) > _EXPLODED * start)
