"""The step alone, in a script that keeps `mindspore.Model` and its callbacks: `python examples/stock_model.py`."""

import mindspore as ms
import numpy as np
from mindspore import nn

import stepcell

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)

x = np.random.default_rng(0).standard_normal((512, 3), np.float32)
dataset = ms.dataset.NumpySlicesDataset((x, x @ np.float32([[1], [-2], [3]])), ["x", "y"]).batch(32)
network = nn.Dense(3, 1)

step = stepcell.TrainStep(
    nn.WithLossCell(network, nn.MSELoss()),
    nn.Adam(network.trainable_params(), 0.2),
    rates=np.linspace(0.2, 0, 160, dtype=np.float32),
    scaling=stepcell.LossScaleConfig(name="dynamic"),
    clip_norm=5.0,
)
ms.Model(step).train(10, dataset, callbacks=[ms.LossMonitor(32), ms.TimeMonitor()])
print("weights:", network.weight.asnumpy().round(2).tolist())
