"""Dict samples of different lengths: `python cli.py examples/sequences.py:Waves`."""

import numpy as np
from mindspore import nn

import stepcell

LENGTHS = (32, 64, 128)  # The step compiles once for each.


class Network(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.relu, self.head = nn.Conv1d(1, 16, 9), nn.ReLU(), nn.Dense(16, 3)

    def construct(self, signal, mask):
        features = self.relu(self.conv(signal[:, None])) * mask[:, None]
        return self.head(features.sum(-1) / mask.sum(-1, keepdims=True))


class Loss(nn.Cell):
    def __init__(self, network: nn.Cell) -> None:
        super().__init__()
        self.network, self.entropy = network, nn.CrossEntropyLoss()

    def construct(self, label, signal, mask):  # The batch's keys, in any order.
        return {"entropy": self.entropy(self.network(signal, mask), label)}


class Waves(stepcell.Trainer):
    """Tell slow, medium and fast waves apart."""

    def build_dataset(self, split):
        rng, samples = np.random.default_rng(len(split)), []
        for label in rng.integers(3, size=600 if split == "train" else 150):
            time = np.arange(min(128, 12 + int(rng.exponential(10))))
            wave = np.sin(0.5 * (label + 1) * time + rng.uniform(0, 7))
            samples.append({"signal": wave + rng.normal(0, 0.3, len(time)), "label": label})
        return samples

    def collate(self, samples):
        signals = [sample["signal"] for sample in samples]
        return {
            "signal": stepcell.padded(signals, LENGTHS),
            "mask": stepcell.padded([np.ones_like(signal) for signal in signals], LENGTHS),
            "label": [sample["label"] for sample in samples],
        }

    def build_network(self):
        return Network()

    def build_loss(self, network):
        return Loss(network)

    def build_metric(self):
        return stepcell.Accuracy()
