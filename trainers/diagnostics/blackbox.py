"""The black box: what is kept, and what is said, when steps stay non-finite."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import attrs
import mindspore as ms
import numpy as np

from stepcell.runtime.errors import InputError, RunError, about, listed
from stepcell.runtime.io import files
from stepcell.runtime.loader import Loader
from stepcell.runtime.process.device import uncompiled
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import is_finite
from stepcell.runtime.state import cells_of, restore
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.monitor import Skip
from stepcell.trainers.engine.output import Output
from stepcell.trainers.step import Report, TrainStep
from stepcell.weights.checkpoints import Checkpoints
from stepcell.weights.formats.npz import read_npz

REPORT = "report.json"


@attrs.frozen
class BlackBox:
    assembly: Assembly
    loader: Loader
    output: Output
    keep: Callable[[Path, int], None]
    """Writes the run's state, settings and model into a folder, for a step."""
    command: Callable[..., str]

    def non_finite_inputs(self, skip: Skip) -> list[str]:
        """The sources, on any rank, of the step's samples that are not finite. The batches are made again."""
        found = []
        for position in self.positions(skip):
            batch = self.loader.batch(position)
            sources = enumerate(self.loader.sources(position))
            found += [source for row, source in sources if not is_finite([array[row] for array in batch])]
        return list(dict.fromkeys(s for sources in self.loader.ranks.gather(found) for s in sources))

    def stop(self, skip: Skip, streak: int) -> NoReturn:
        """End the run. The weights are still those that `skip`, the first of the streak, began with."""
        loader, ranks, box = self.loader, self.loader.ranks, self.output.path / "blackbox"
        if inputs := self.non_finite_inputs(skip):
            cause = f"the input {listed(inputs)} holds NaN or infinity"
        else:
            cause = _cause(self.assembly.steps[skip.objective], skip.reports, ranks)
        self.keep(box, skip.step)
        positions = self.positions(skip)
        arrays = {f"{n}/{i}": x for n, at in enumerate(positions) for i, x in enumerate(loader.batch(at))}
        shares = ranks.gather((arrays, [source for at in positions for source in loader.sources(at)]))
        if ranks.is_main:
            with files.replacing(box / "batch.npz") as partial:
                np.savez(
                    partial, **{f"{r}/{k}": v for r, (own, _) in enumerate(shares) for k, v in own.items()}
                )
            facts = {
                "step": skip.step,
                "objective": skip.objective,
                "loss_scale": skip.reports[-1].loss_scale,
            }
            sources = [source for _, own in shares for source in own]
            files.write_text(box / REPORT, files.to_json({**facts, "cause": cause, "sources": sources}, 2))
        self.output.upload()
        ranks.part()
        raise RunError(
            f"Stopped after {streak} non-finite steps in a row. At step {skip.step}, the first of them, {cause}.\n"
            f"The batch, its sources and the last sound weights are in {box}. To repeat that step uncompiled:\n"
            + self.command("replay", "--input", box, "--mode", "pynative")
        )

    def positions(self, skip: Skip) -> list[int]:
        return [skip.consumed + number * self.loader.stride for number in range(len(skip.reports))]


def replay(assembly: Assembly, box: Path, ranks: Ranks) -> dict[str, str]:
    """Run a black box's step operator by operator, and say where it first goes wrong."""
    checkpoint = Checkpoints(box, ranks).newest()
    if checkpoint is None or not (box / REPORT).is_file():
        raise InputError(f"--input {box}: is not a black box. Name the `blackbox` folder of a run.")
    if misfits := checkpoint.misfits(assembly.state):
        raise InputError(f"--input {box}: does not fit these settings: {misfits[0]}. Undo the change.")
    checkpoint.load(assembly.state, ranks)
    facts = json.loads((box / REPORT).read_bytes())
    name, step = facts["objective"], assembly.steps[facts["objective"]]
    # The counter decides the rate and the randomness, and has run on since.
    restore(assembly.state, {f"{name}/steps": np.array(facts["step"] - 1)})
    restore(assembly.state, {f"{name}/scale": np.array(facts["loss_scale"])})
    non_finite: list[str] = []
    with about(f"--input {box}: its batch.npz"):
        arrays = read_npz((box / "batch.npz").read_bytes())
    with uncompiled(), assembly.using_cache(), _watching(step.network, non_finite):
        prefixes = [f"{ranks.rank}/{number}/" for number in range(step.accumulate)]
        batches = [[ms.Tensor(arrays[key].copy()) for key in arrays if key.startswith(p)] for p in prefixes]
        reports = [Report.read(step(*batch)) for batch in batches]
    first = next((path for paths in ranks.gather(non_finite[:1]) for path in paths), "none")
    outcome = "the step was finite this time" if reports[-1].applied else _cause(step, reports, ranks)
    return {
        "step": str(facts["step"]),
        "then": facts["cause"],
        "now": outcome,
        "first non-finite cell": first,
    }


def _cause(step: TrainStep, reports: Sequence[Report], ranks: Ranks) -> str:
    own = [
        (name, value) for report in reports for name, value in report.terms.items() if not np.isfinite(value)
    ]
    if terms := [term for terms in ranks.gather(own) for term in terms]:
        return "the loss term '{}' is {}".format(*terms[0])
    # The backward pass meets the last weights first, and ruins all that lie before them.
    names = [step.weights[index].name for index in np.flatnonzero(~np.isfinite(reports[-1].squares))[::-1]]
    if names:
        return f"the loss is finite, but not the gradient of {listed(names, 1)}"
    return "the loss is finite, but the gradient's norm or a BatchNorm statistic overflows"


def _watching(loss: ms.nn.Cell, non_finite: list[str]) -> ExitStack:
    """Note each cell whose output is not finite, in the order in which they finish."""
    stack = ExitStack()
    for path, cell in cells_of(loss):

        def note(cell: ms.nn.Cell, _: Any, output: Any, path: str = path) -> None:
            parts = (
                output.values()
                if isinstance(output, dict)
                else output
                if isinstance(output, tuple)
                else [output]
            )
            if not is_finite([part.asnumpy() for part in parts if isinstance(part, ms.Tensor)]):
                non_finite.append(f"{path.rstrip('.') or 'the loss'} ({type(cell).__name__})")

        stack.callback(cell.register_forward_hook(note).remove)
    return stack
