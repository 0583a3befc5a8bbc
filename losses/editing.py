"""The losses of restoration. Images are (N, C, H, W) or clips (N, T, C, H, W), and 1 is white."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mindspore import Tensor, float32, nn, ops

from stepcell.losses.means import mean_of


def as_images(x: Tensor) -> Tensor:
    """The frames of all clips as one batch, in float32."""
    return ops.cast(x.reshape((-1,) + x.shape[-3:]), float32)


class L1(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return mean_of(ops.abs(output - target))


class MSE(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return mean_of(ops.square(output - target))


class Charbonnier(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return mean_of(ops.sqrt(ops.square(output - target) + 1e-12))


class NegativePSNR(nn.Cell):
    """In decibels, for each image and then averaged."""

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        errors = ops.square(output - target).reshape(output.shape[0], -1).mean(1)
        return (10 / math.log(10)) * ops.log(errors + 1e-8).mean()


class Frequency(nn.Cell):
    """The L1 distance between the unnormalised Fourier transforms, over their real and imaginary parts.

    The transform is two matrix products, which every backend can differentiate.
    """

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        h, w = output.shape[2:]
        rows = ops.matmul((output - target).reshape(-1, w), _waves(w, False))
        # Each column's real parts, then its imaginary ones.
        columns = rows.reshape(-1, h, 2, w).transpose(0, 3, 2, 1).reshape(-1, 2 * h)
        return mean_of(ops.abs(ops.matmul(columns, _waves(h, True))))


@ops.constexpr
def _waves(length: int, of_complex: bool) -> Tensor:
    """The matrix that takes a real or complex row to its transform's real and imaginary parts."""
    waves = np.fft.fft(np.eye(length))
    waves = np.vstack([waves, 1j * waves]) if of_complex else waves
    return Tensor(np.hstack([waves.real, waves.imag]).astype(np.float32))


class Census(nn.Cell):
    """IFRNet's soft census distance: how each pixel's brightness stands to that of its 7x7 neighbours."""

    def __init__(self) -> None:
        super().__init__()
        differences = np.eye(49, dtype=np.float32) - np.eye(49, dtype=np.float32)[24]
        self.kernel = Tensor(differences.reshape(49, 1, 7, 7))
        self.filter = ops.Conv2D(49, (7, 7))

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        gaps = ops.square(self.signs(output) - self.signs(target))
        return (gaps / (0.1 + gaps)).sum() / (49 * output[:, 0].size)  # The border counts as equal.

    def signs(self, image: Tensor) -> Tensor:
        differences = self.filter(image.mean(1, True), self.kernel)
        return differences / ops.sqrt(0.81 + ops.square(differences))


PIXEL_LOSSES: Mapping[str, type[nn.Cell]] = {
    "l1": L1,
    "mse": MSE,
    "charbonnier": Charbonnier,
    "psnr": NegativePSNR,
    "frequency": Frequency,
    "census": Census,
}


class Perceptual(nn.Cell):
    """The L1 distance between the features of a frozen `backbone`, averaged over the stages that it returns."""

    def __init__(self, backbone: nn.Cell, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean, self.std = (Tensor(np.array(v, np.float32).reshape(1, 3, 1, 1)) for v in (mean, std))

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        found = self.backbone((output - self.mean) / self.std)  # which also spreads grey over three channels
        wanted = self.backbone((target - self.mean) / self.std)
        total = 0.0
        for stage in range(len(found)):
            total += mean_of(ops.abs(found[stage] - wanted[stage]))
        return total / len(found)


class Adversarial(nn.Cell):
    """The generator's side of the game, in its non-saturating form: -log D(output)."""

    def __init__(self, discriminator: nn.Cell) -> None:
        super().__init__()
        self.discriminator = discriminator

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.softplus(-self.discriminator(output)).mean()


class RestorationLoss(nn.Cell):
    """(input, target) -> a weighted term for each of `terms`, which are cells of (output, target).

    A network may have a method `pyramid`, which gives its output and then smaller ones, each half the size of
    the last. The `PIXEL_LOSSES` are then summed over all of them.
    """

    def __init__(self, network: nn.Cell, terms: Mapping[str, nn.Cell], weights: Mapping[str, float]) -> None:
        super().__init__()
        self.network = network
        self.names = tuple(terms)
        self.terms = nn.CellList(list(terms.values()))
        self.factors = tuple(float(weights[name]) for name in terms)
        self.has_pyramid = hasattr(network, "pyramid")
        self.at_all_sizes = tuple(self.has_pyramid and name in PIXEL_LOSSES for name in terms)

    def term(self, name: str) -> nn.Cell:
        return self.terms[self.names.index(name)]

    def construct(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        found = self.network.pyramid(given) if self.has_pyramid else (self.network(given),)
        outputs = [as_images(output) for output in found]
        targets = [_shrunk(as_images(target), 2**n, outputs[n].shape[2:]) for n in range(len(outputs))]
        losses = {}
        for i in range(len(self.names)):
            total = self.terms[i](outputs[0], targets[0])
            for n in range(1, len(outputs) if self.at_all_sizes[i] else 1):
                total += self.terms[i](outputs[n], targets[n])
            losses[self.names[i]] = self.factors[i] * total
        return losses


def _shrunk(images: Tensor, factor: int, size: tuple[int, ...]) -> Tensor:
    if factor == 1:
        return images
    return ops.interpolate(images[:, :, : size[0] * factor, : size[1] * factor], size, mode="bilinear")


class DiscriminatorLoss(nn.Cell):
    """(input, target) -> the discriminator's side of the game: -log D(target) - log(1 - D(output))."""

    def __init__(self, network: nn.Cell, discriminator: nn.Cell) -> None:
        super().__init__()
        self.network = network
        self.discriminator = discriminator

    def construct(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        real = self.discriminator(as_images(target))
        made = self.discriminator(ops.stop_gradient(as_images(self.network(given))))
        return {"discriminator": ops.softplus(-real).mean() + ops.softplus(made).mean()}
