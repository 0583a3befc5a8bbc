"""The discriminators of adversarial restoration."""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from stepcell.nets.architectures import Published
from stepcell.nets.blocks import conv
from stepcell.nets.restoration.parts import he_conv


class PatchDiscriminator(nn.Cell):
    """(N, C, H, W) -> logits (N, 1, H/8, W/8): how real each patch looks.

    It has no BatchNorm, whose statistics the generator's step would move as well.
    """

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        widths = [channels, width, 2 * width, 4 * width]
        layers = [
            layer for i in range(3) for layer in (he_conv(widths[i], widths[i + 1], 4, 2), nn.LeakyReLU(0.2))
        ]
        self.body = nn.SequentialCell([*layers, he_conv(widths[-1], 1, gain=0.1)])

    def construct(self, x: Tensor) -> Tensor:
        return self.body(2 * x - 1)


class SpectralConv(nn.Cell):
    """A convolution without bias, over its weight's largest singular value, and a LeakyReLU.

    Each pass in training improves the estimate of the singular vector `u` by one power iteration.
    """

    def __init__(self, cin: int, cout: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.activation = conv(cin, cout, kernel, stride), nn.LeakyReLU(0.2)
        matrix = self.conv.weight.init_data().asnumpy().reshape(cout, -1)
        self.u = Parameter(np.linalg.eigh(matrix @ matrix.T)[1][:, -1].copy(), requires_grad=False)

    def construct(self, x: Tensor) -> Tensor:
        matrix = self.conv.weight.reshape(self.u.shape[0], -1)
        v = ops.stop_gradient(_unit(ops.matmul(self.u.reshape(1, -1), matrix)))
        image = ops.matmul(matrix, v.reshape(-1, 1)).reshape(-1)
        if self.training:
            ops.assign(self.u, ops.stop_gradient(_unit(image)))
        # Dividing the output, and not the weight, leaves a stock cell for the CPU fast path.
        return self.activation(self.conv(x) * (1 / _length(image)))


def _length(vector: Tensor) -> Tensor:
    return ops.sqrt((vector * vector).sum() + 1e-24)


def _unit(vector: Tensor) -> Tensor:
    return vector / _length(vector)


class UNetDiscriminator(nn.Cell):
    """Real-ESRGAN's: (N, C, H, W) -> logits (N, 1, H, W), how real each pixel looks."""

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        widths = (width, 2 * width, 4 * width)
        self.stem = nn.SequentialCell(conv(channels, width, bias=True), nn.LeakyReLU(0.2))
        self.downs = nn.CellList([SpectralConv(w, 2 * w, 4, 2) for w in widths])
        self.ups = nn.CellList([SpectralConv(2 * w, w) for w in reversed(widths)])
        self.head = nn.SequentialCell(
            SpectralConv(width, width), SpectralConv(width, width), conv(width, 1, bias=True)
        )

    def construct(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips: tuple[Tensor, ...] = ()
        for down in self.downs:
            skips, x = (x,) + skips, down(x)
        for level in range(len(self.ups)):
            x = skips[level] + self.ups[level](ops.interpolate(x, skips[level].shape[2:], mode="bilinear"))
        return self.head(x)


def unet_names() -> dict[str, str]:
    """Real-ESRGAN's name for each tensor of `UNetDiscriminator`."""
    layers = [*(f"{side}.{level}" for side in ("downs", "ups") for level in range(3)), "head.0", "head.1"]
    ends = {"stem.0": "conv0", "head.2": "conv9"}
    names = {
        f"{ours}.{leaf}": f"{theirs}.{leaf}" for ours, theirs in ends.items() for leaf in ("weight", "bias")
    }
    for number, layer in enumerate(layers, 1):
        names |= {f"{layer}.conv.weight": f"conv{number}.weight_orig", f"{layer}.u": f"conv{number}.weight_u"}
    return names


REAL_ESRGAN = Published(
    title="Real-ESRGAN's U-Net discriminator",
    landmarks=("conv0.weight", "conv8.weight_orig"),
    detect=lambda shapes: {"discriminator.width": shapes["conv0.weight"][0]},
    name=lambda path, network: unet_names()[path],
    ignored=r"weight_v$",
)
DISCRIMINATORS = {"patch": PatchDiscriminator, "unet": UNetDiscriminator}
