"""A new task from three hooks: `python cli.py examples/classify.py:Classify`."""

import attrs
import numpy as np
from mindspore import nn
from skimage import data

import stepcell


@attrs.frozen(kw_only=True)
class Config(stepcell.TrainConfig):
    """Tell brick, grass and gravel apart."""

    width: int = 16  # Each field is a flag: --width 32.
    steps: int | None = 300
    lr: float = 0.01


class Loss(nn.Cell):
    def __init__(self, network: nn.Cell) -> None:
        super().__init__()
        self.network, self.entropy = network, nn.CrossEntropyLoss()

    def construct(self, image, label):
        return {"entropy": self.entropy(self.network(image), label)}


class Classify(stepcell.Trainer):
    config: Config

    def build_dataset(self, split):
        rows = range(0, 384 - 32, 8) if split == "train" else range(384, 512, 32)
        photos = np.float32([data.brick(), data.grass(), data.gravel()]) / 255 - 0.5
        places = [(label, y, x) for label in range(3) for y in rows for x in range(0, 512, 32)]
        return [(photos[label, None, y : y + 32, x : x + 32], label) for label, y, x in places]

    def build_network(self):
        width, layers = self.config.width, []
        for inputs in (1, width, width):
            layers += [nn.Conv2d(inputs, width, 3, stride=2), nn.BatchNorm2d(width), nn.ReLU()]
        return nn.SequentialCell([*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Dense(width, 3)])

    def build_loss(self, network):
        return Loss(network)

    def build_metric(self):  # Optional: without it, the validation loss is the score.
        return stepcell.Accuracy()
