"""The train step on a line with known gradients: an overflow, the ranks' mean, and a resume.

Each check returns what it found, or raises `RunError`.
"""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from stepcell.runtime.errors import RunError
from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.samples import Split
from stepcell.runtime.state import snapshot, state_of
from stepcell.trainers.base import Trainer
from stepcell.trainers.configs.base import LossScaleConfig, ScheduleConfig, Settings, TrainConfig
from stepcell.trainers.step import Report, TrainStep


class Line(nn.Cell):
    """`weight * x`, summed. The product is taken in `dtype`."""

    def __init__(self, dtype: ms.Type = ms.float32) -> None:
        super().__init__()
        self.weight, self.kind = ms.Parameter(np.ones(1, np.float32), "weight"), dtype

    def construct(self, x: Tensor) -> Tensor:
        return (self.weight.astype(self.kind) * x.astype(self.kind)).astype(ms.float32).sum()


def overflow() -> str:
    """A scaled gradient of 1024 * 100 is beyond float16, though the loss is not."""
    line = Line(ms.float16)
    step = TrainStep(line, nn.SGD([line.weight], 0.25), scaling=LossScaleConfig(name="dynamic", value=1024))
    reports = [Report.read(step(Tensor([x], ms.float32))) for x in (1, 100, 1)]
    found = [report.applied for report in reports], reports[-1].loss_scale, line.weight.asnumpy().item()
    if found != (due := ([True, False, True], 512, 0.5)):
        raise RunError(f"updates, loss scale and weight are {found}, not {due}")
    return "the step was skipped and the loss scale halved"


def all_reduce() -> str:
    ranks, line = Ranks.current(), Line()
    TrainStep(line, nn.SGD([line.weight], 0.25))(Tensor([ranks.rank + 1], ms.float32))
    found, due = ranks.gather(line.weight.asnumpy().item()), 1 - 0.25 * (ranks.size + 1) / 2
    if not np.allclose(found, due, atol=1e-5):
        raise RunError(f"the ranks' weights are {found}, not {due}")
    return f"{ranks.size} ranks took the mean of their gradients"


class LineTrainer(Trainer):
    def build_dataset(self, split: Split) -> Any:
        return [(np.full(1, x, np.float32),) for x in (1, -2, 3, 5, -8)] if split == "train" else None

    def build_network(self) -> nn.Cell:
        return Line()

    def build_loss(self, network: nn.Cell) -> nn.Cell:
        return network


def resume(settings: Settings, folder: Path) -> str:
    def weight_after(steps: int, out: str) -> float:
        recipe: Settings = {"lr": 0.1, "batch_size": 1, "schedule": ScheduleConfig(name="constant")}
        trainer = LineTrainer(
            TrainConfig(steps=steps, out=str(folder / out), resume=True, **recipe, **settings), quiet=True
        )
        trainer.fit()
        return float(snapshot(state_of(trainer.predictor().network))["weight"][0])

    unbroken, _, resumed = weight_after(4, "unbroken"), weight_after(2, "broken"), weight_after(4, "broken")
    if resumed != unbroken:
        raise RunError(f"a resumed run ends at {resumed}, and an unbroken one at {unbroken}")
    return "a resumed run ends as an unbroken one"
