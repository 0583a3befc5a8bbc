"""One of several real ranks, for test_face_ranks.py. It writes what it found to `<folder>/<size>.<rank>.npz`."""

import os
import sys
from pathlib import Path

import mindspore as ms
import numpy as np

from stepcell.losses.margin import Margin, MarginSoftmax, Shard
from stepcell.runtime.process import device
from stepcell.trainers.configs.layers import resolve
from stepcell.trainers.face.config import FaceConfig
from stepcell.trainers.face.trainer import FaceTrainer

CLASSES, BATCH = 53, 4  # On 3 ranks, the last shard is nothing but padding.


def problem(size):
    rng = np.random.default_rng(size)
    labels = rng.integers(CLASSES, size=size * BATCH, dtype=np.int32)
    labels[:3] = CLASSES - 1, 31, 32
    return rng.standard_normal((size * BATCH, 8), np.float32), labels


def classifier(shard=None, sample_rate=1.0):
    head = MarginSoftmax(CLASSES, 8, Margin(1, 0.3, 0.2), scale=16, shard=shard, sample_rate=sample_rate)
    head.weight.set_data(ms.Tensor(head.weight.asnumpy() * 100))  # so that gradients are about 1
    return head


def gradients(head, x, labels, compiled=False):
    differentiate = ms.value_and_grad(head, 0, [head.weight])

    @ms.jit
    def graph(x, labels):
        return differentiate(x, labels)

    run = graph if compiled else differentiate
    for _ in range(2):  # Some of MindSpore's gradients go wrong from the second call on.
        loss, (dx, (dw,)) = run(ms.Tensor(x), ms.Tensor(labels))
    return {"loss": loss.asnumpy(), "dx": dx.asnumpy(), "dw": dw.asnumpy()}


class Watched(FaceTrainer):
    def build_objectives(self, network, loss, lr):
        [self.objective] = objectives = super().build_objectives(network, loss, lr)
        return objectives


def train(folder):
    """This rank's class weights and their momentum after a run, which goes on from any earlier one."""
    settings = {
        "data": str(folder / "people"),
        "out": str(folder / "run"),
        "resume": True,
        "mode": "pynative",
    }
    settings |= {"net.width": 2, "input_size": [8, 8], "batch_size": 4, "model_parallel": True}
    settings |= {"optimizer.name": "sgd"}
    trainer = Watched(resolve(FaceConfig, settings | {"steps": 2}), quiet=True)
    trainer.fit()
    optimizer = trainer.objective.optimizer
    [(weight, velocity)] = [
        pair
        for pair in zip(optimizer.parameters, optimizer.velocity, strict=True)
        if pair[0].layerwise_parallel
    ]
    return {"weight": weight.asnumpy(), "velocity": velocity.asnumpy()}


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), device.start("CPU", None, 1, 1).ranks
    shard = Shard(ranks.rank, ranks.size)
    mine = [np.split(array, ranks.size)[ranks.rank] for array in problem(ranks.size)]
    found = gradients(classifier(shard), *mine, compiled=True)
    found |= {f"sampled {k}": v for k, v in gradients(classifier(shard, 0.4), *mine).items()}
    found |= train(folder)
    np.savez(folder / f"{ranks.size}.{ranks.rank}.npz", **found)
    ranks.part()
    os._exit(0)
