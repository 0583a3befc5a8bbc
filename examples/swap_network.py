"""A built-in task with another network: `python cli.py examples/swap_network.py:DilatedDenoising`."""

from mindspore import nn

import stepcell


class Dilated(nn.Cell):
    """Noisy image in, clean image out."""

    def __init__(self, channels, width):
        super().__init__()
        layers = [nn.Conv2d(channels, width, 3, has_bias=True), nn.ReLU()]
        for dilation in (2, 1):
            layers += [nn.Conv2d(width, width, 3, dilation=dilation, has_bias=True), nn.ReLU()]
        self.noise = nn.SequentialCell([*layers, nn.Conv2d(width, channels, 3, weight_init="zeros")])

    def construct(self, noisy):
        return noisy - self.noise(noisy)


class DilatedDenoising(stepcell.DenoisingTrainer):
    def build_network(self):
        return Dilated(self.config.channels, self.config.net.width)
