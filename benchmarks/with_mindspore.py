"""The MindSpore contestants. Usage: python -m benchmarks.with_mindspore CONTESTANT TASK FOLDER"""

import sys
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from benchmarks.cases import make_trainer
from benchmarks.pacing import Pacer
from stepcell.runtime.events import Stepped


def fit(task: str, pacer: Pacer, **settings: Any) -> None:
    """The product as users run it, with its logs."""

    def listen(event: object) -> None:
        if isinstance(event, Stepped):
            pacer.stepped(event.waited)

    make_trainer(task, [listen], **settings).fit()


class TotalLoss(nn.Cell):
    def __init__(self, loss: nn.Cell) -> None:
        super().__init__()
        self.loss = loss

    def construct(self, *batch: ms.Tensor) -> ms.Tensor:
        return ms.ops.addn(tuple(self.loss(*batch).values()))


class Source:
    def __init__(self, samples: Any) -> None:
        self.samples, self.rng = samples, np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples.sample(int(index), self.rng)


def model_train(task: str, pacer: Pacer) -> None:
    """The same cells and samples under stock `Model.train`, with a stock optimizer and no gradient checks."""
    ms.set_context(mode=ms.GRAPH_MODE)
    trainer = make_trainer(task)
    config, source = trainer.config, Source(trainer.samples("train"))
    loss = TotalLoss(trainer.build_loss(trainer.build_network()))
    kind = {"adam": nn.Adam, "adamw": nn.AdamWeightDecay, "sgd": nn.Momentum}[config.optimizer.name]
    options = {"momentum": config.optimizer.momentum} if kind is nn.Momentum else {}
    optimizer = kind(
        loss.trainable_params(), config.lr, weight_decay=config.optimizer.weight_decay, **options
    )
    dataset = ms.dataset.GeneratorDataset(source, [f"column{i}" for i in range(len(source[0]))], shuffle=True)

    def stepped(context: Any) -> None:
        context.original_args().net_outputs.asnumpy()  # waits for the step, as LossMonitor does
        pacer.stepped()

    callback = ms.train.LambdaCallback(on_train_step_end=stepped)
    batches = dataset.batch(config.batch_size, drop_remainder=True)
    ms.Model(loss, optimizer=optimizer).train(config.steps, batches, [callback], dataset_sink_mode=False)


def main(contestant: str, task: str, folder: str) -> None:
    pacer = Pacer(Path(folder, f"{contestant}.json"))
    if contestant == "model_train":
        model_train(task, pacer)
    else:
        narrow = {"amp": "O2", "amp_dtype": "bfloat16"} if contestant.endswith("+bfloat16") else {}
        fit(task, pacer, fast_kernels="stock" not in contestant, out=str(Path(folder, contestant)), **narrow)


if __name__ == "__main__":
    main(*sys.argv[1:])
