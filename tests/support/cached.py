"""The toy task with a backbone, whose features can be cached."""

import mindspore as ms
from mindspore import nn
from toy import Loss, Toy

import stepcell


class Network(nn.Cell):
    """A BatchNorm beside the backbone runs before it, and `features` reads a weight only by slicing it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.beside = nn.SequentialCell(nn.Dense(3, 1, has_bias=False), nn.BatchNorm1d(1))
        layers = nn.Dense(3, 8), nn.BatchNorm1d(8), nn.Tanh(), stepcell.Dropout(dropout)
        self.backbone = nn.SequentialCell(*layers)
        self.shift = ms.Parameter(ms.Tensor([[0.1] * 9], ms.float32))
        self.head = nn.SequentialCell(stepcell.Dropout(0.25), nn.Dense(8, 1))

    def features(self, x):
        y = self.backbone(x)
        return y, y * self.shift[:, :8]

    def construct(self, x):
        beside = self.beside(x)
        first, second = self.features(x)
        return self.head(first + second) + 0.1 * beside


class Cached(Toy):
    def build_network(self):
        return Network()

    def build_loss(self, network):
        return Loss(network, self.config.fault)


class WithoutBatchEffects(Cached):
    def build_network(self):
        network = Network()
        network.beside, network.head = nn.Dense(3, 1), nn.Dense(8, 1)
        return network
