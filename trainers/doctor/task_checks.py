"""A few steps of a task: uncompiled on the CPU's stock operators, and then as training runs them.

Each check returns what it found, or raises `RunError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mindspore as ms
import numpy as np

from stepcell.runtime.errors import RunError, listed
from stepcell.runtime.loader import Loader
from stepcell.runtime.locate import locate
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.state import Weights, cells_of, restore, snapshot
from stepcell.trainers.configs.base import Settings
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.doctor.miniatures import MINIATURES
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.resuming import Progress
from stepcell.trainers.step import Report, TrainStep
from stepcell.trainers.tasks import config_class, trainer_spec

STEPS = 3
# Relative. Cards convolve in float16 or TF32, and rounding can flip a ReLU; a faulty operator is off by far more.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05
# Adam's first moment is a weighted sum of the gradients. At this rate, rounding cannot lead two runs apart.
RECIPE = {
    "steps": STEPS,
    "lr": 1e-7,
    "optimizer.name": "adam",
    "optimizer.weight_decay": 0.0,
    "clip_norm": None,
}
# Their gradients are not their losses' slopes: they stop at proposals, and at the spectral norm's vectors.
UNSLOPED = ("detection", "GAN")


def reference(title: str, folder: Path) -> str:
    """Record the CPU's steps, and hold its gradients against the loss's slope."""
    with _assembled(title, {"mode": "pynative", "fast_kernels": False}) as (assembly, loader):
        start, rng = snapshot(assembly.model), np.random.default_rng(0)
        for weight in (weight for step in assembly.steps.values() for weight in step.weights):
            if (
                np.abs(start[weight.name]).max() < 0.01
            ):  # A layer that starts near zero would hide all before it.
                start[weight.name] = rng.normal(0, 0.05, weight.shape).astype(np.float32)
        np.savez(folder / f"{title}.start.npz", **start)
        np.savez(folder / f"{title}.npz", **_steps(assembly, loader, start))
        if title in UNSLOPED:
            return "recorded"
        [step] = assembly.steps.values()
        agreed = _slopes_agree(step, [ms.Tensor(array) for array in loader.batch(0)])
    if wrong := [name for name, agrees in agreed.items() if not agrees]:
        raise RunError(f"the gradient of {listed(wrong[::-1])} is not the loss's slope")
    return (
        f"{len(agreed)} of {len(step.weights)} gradients could be held against finite differences, and match"
    )


def compare(title: str, settings: Settings, folder: Path) -> str:
    if not (folder / f"{title}.npz").exists():
        raise RunError("the CPU gave nothing to compare with")
    with _assembled(title, settings) as (assembly, loader):
        ours = _steps(assembly, loader, dict(np.load(folder / f"{title}.start.npz")))
    theirs, found = dict(np.load(folder / f"{title}.npz")), []
    for kind, tolerance in ("loss", LOSS_TOLERANCE), ("gradient", GRADIENT_TOLERANCE):
        sizes = {name: float(np.linalg.norm(x)) for name, x in theirs.items() if name.startswith(kind)}
        floor = 1e-3 * max(sizes.values())  # A bias before a norm has only rounding for a gradient.
        gaps = {name: np.linalg.norm(ours[name] - theirs[name]) / max(sizes[name], floor) for name in sizes}
        if wrong := [name for name, gap in gaps.items() if not gap <= tolerance]:
            more = f", as do {len(wrong) - 1} more" if len(wrong) > 1 else ""
            raise RunError(f"the {wrong[-1]} differs from the CPU's by {gaps[wrong[-1]]:.0%}{more}")
        found.append(float(max(gaps.values())))
    return "losses within {:.0e} and gradients within {:.0e} of the CPU's".format(*found)


@contextmanager
def _assembled(title: str, settings: Settings) -> Iterator[tuple[Assembly, Loader]]:
    task, small = MINIATURES[title]
    slow = {"discriminator.lr": RECIPE["lr"]} if small.get("adversarial") else {}
    config = resolve(config_class(task), {**small, **RECIPE, **slow, **settings})
    with locate(trainer_spec(task))(config, quiet=True)._open("check", training=True) as (parts, _):
        loader = parts.loader()
        yield parts.assemble(loader, Progress(), fresh=True)[0], loader


def _steps(assembly: Assembly, loader: Loader, start: Weights) -> Weights:
    restore(assembly.model, start)
    losses: dict[str, list[float]] = {}
    for step in range(STEPS):
        outputs = assembly([ms.Tensor(array) for array in loader.batch(step * loader.stride)])
        for objective, report in zip(assembly.steps, map(Report.read, outputs), strict=True):
            if not report.applied:
                raise RunError(f"step {step + 1} is not finite")
            for term, value in report.terms.items():
                losses.setdefault(f"loss {objective}/{term}", []).append(value)
    moments = {name.partition("/moment1/")[2]: p for name, p in assembly.state.items() if "/moment1/" in name}
    gradients = snapshot({f"gradient of {name}": moment for name, moment in moments.items()})
    return {name: np.array(values) for name, values in losses.items()} | gradients


def _slopes_agree(step: TrainStep, batch: list[ms.Tensor]) -> dict[str, bool]:
    """For each weight whose gradient can be told from rounding: whether the loss rises along it as it says."""
    keys = {path: cell.key for path, cell in cells_of(step.network) if isinstance(cell, Uniform)}
    draws = snapshot(keys)
    (loss, _, _), grads = step.differentiate(*batch)
    size, agreed = abs(float(loss)), {}

    def loss_at(weight: ms.Parameter, value: np.ndarray) -> float:
        restore({**keys, "weight": weight}, {**draws, "weight": value})
        return float(step.scaled_loss(*batch)[0])

    for weight, grad in zip(step.weights, [grad.asnumpy().copy() for grad in grads], strict=True):
        start, square = weight.asnumpy().copy(), float(np.square(grad, dtype=float).sum())
        if square < (1e-4 * size) ** 2:
            continue
        # A long move crosses ReLUs' kinks, and a short one drowns in rounding: only three alike show a fault.
        ratios: list[float] = []
        for rise in size * np.array([1e-4, 2e-5, 5e-6]):
            up, down = (loss_at(weight, start + grad * np.float32(sign * rise / square)) for sign in (1, -1))
            ratios.append((up - down) / (2 * rise))
            if abs(ratios[-1] - 1) <= GRADIENT_TOLERANCE:
                agreed[weight.name] = True
                break
        else:
            gaps = np.abs(np.diff(ratios))
            if (gaps < 0.1 * np.abs(np.array(ratios[1:]) - 1)).all():
                agreed[weight.name] = False
        restore({"weight": weight}, {"weight": start})
    return agreed
