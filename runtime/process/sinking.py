"""Data sinking: MindSpore queues batches in a card's memory ahead of their use."""

from typing import Any

import mindspore as ms

from stepcell.runtime import internals


class Sunk:
    """An endless iterator over a data set's rows, which come through the device's queue.

    One batch is taken for each step, so that the loop still logs, saves and stops between any two.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.take = dataset, ms.data_sink(lambda *batch: batch, dataset, sink_size=1)

    def __next__(self) -> list[ms.Tensor]:
        return list(self.take())

    def stop(self) -> None:
        internals.stop_sinking(self.dataset)
