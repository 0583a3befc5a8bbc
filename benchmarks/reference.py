"""Writes what a peer is built from and checked against. Usage: python -m benchmarks.reference FOLDER TASK..."""

import pickle
import sys
from pathlib import Path
from typing import Any

import attrs
import mindspore as ms
import numpy as np

from benchmarks.cases import make_trainer
from stepcell.kernels.fastpath import accelerate
from stepcell.runtime.randomness import Uniform
from stepcell.runtime.samples import stack
from stepcell.runtime.state import BATCH_NORMS, cells_of, state_of


def describe(task: str) -> dict[str, Any]:
    """The loss cell's weights, one batch, the random numbers that it drew, and the terms that it gave."""
    ms.set_seed(0)
    trainer, rng = make_trainer(task), np.random.default_rng(0)
    samples = trainer.samples("train")
    loss = trainer.build_loss(trainer.build_network()).set_train()
    accelerate(loss, 1)
    state, cells, draws = state_of(loss), dict(cells_of(loss)), []
    # Layers that start at or near zero would hide all that comes before them from the check.
    weights = {
        path: (p.asnumpy() + rng.normal(0, 0.01, p.shape) * p.requires_grad).astype(np.float32)
        for path, p in state.items()
    }
    for path, parameter in state.items():
        parameter.set_data(ms.Tensor(weights[path]))
    for cell in cells.values():
        if isinstance(cell, Uniform):
            cell.register_forward_hook(lambda _cell, _inputs, output: draws.append(output.asnumpy().copy()))
    batch = stack(
        [samples.sample(int(i), rng) for i in rng.integers(len(samples), size=trainer.config.batch_size)]
    )
    norms = {path: cell for path, cell in cells.items() if isinstance(cell, BATCH_NORMS)}
    return {
        "config": attrs.asdict(trainer.config),
        "facts": trainer.facts,
        "samples": samples,
        "weights": weights,
        "trainable": {path for path, p in state.items() if p.requires_grad},
        "norms": {path: (cell.eps, cell.use_batch_statistics is False) for path, cell in norms.items()},
        "batch": batch,
        "terms": {name: float(value) for name, value in loss(*map(ms.Tensor, batch)).items()},
        "draws": draws,
    }


if __name__ == "__main__":
    for name in sys.argv[2:]:
        Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(describe(name)))
