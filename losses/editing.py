"""The losses of restoration. Images are (N, C, H, W) or clips (N, T, C, H, W), and 1 is white."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mindspore import Tensor, float32, nn, ops


def as_images(x: Tensor) -> Tensor:
    """The frames of all clips as one batch, in float32."""
    return ops.cast(x.reshape((-1,) + x.shape[-3:]), float32)


class L1(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.abs(output - target).mean()


class MSE(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.square(output - target).mean()


class Charbonnier(nn.Cell):
    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.sqrt(ops.square(output - target) + 1e-12).mean()


class NegativePSNR(nn.Cell):
    """In decibels, for each image and then averaged."""

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        errors = ops.square(output - target).reshape(output.shape[0], -1).mean(1)
        return (10 / math.log(10)) * ops.log(errors + 1e-8).mean()


PIXEL_LOSSES: Mapping[str, type[nn.Cell]] = {
    "l1": L1,
    "mse": MSE,
    "charbonnier": Charbonnier,
    "psnr": NegativePSNR,
}


class Perceptual(nn.Cell):
    """The L1 distance between the features of a frozen `trunk`, averaged over the stages that it returns."""

    def __init__(self, trunk: nn.Cell, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.trunk = trunk
        self.mean, self.std = (Tensor(np.array(v, np.float32).reshape(1, 3, 1, 1)) for v in (mean, std))

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        found = self.trunk((output - self.mean) / self.std)  # which also spreads grey over three channels
        wanted = self.trunk((target - self.mean) / self.std)
        total = 0.0
        for stage in range(len(found)):
            total += ops.abs(found[stage] - wanted[stage]).mean()
        return total / len(found)


class Adversarial(nn.Cell):
    """The generator's side of the game, in its non-saturating form: -log D(output)."""

    def __init__(self, discriminator: nn.Cell) -> None:
        super().__init__()
        self.discriminator = discriminator

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return ops.softplus(-self.discriminator(output)).mean()


class RestorationLoss(nn.Cell):
    """(input, target) -> a weighted term for each of `terms`, which are cells of (output, target)."""

    def __init__(self, network: nn.Cell, terms: Mapping[str, nn.Cell], weights: Mapping[str, float]) -> None:
        super().__init__()
        self.network = network
        self.names = tuple(terms)
        self.terms = nn.CellList(list(terms.values()))
        self.factors = tuple(float(weights[name]) for name in terms)

    def term(self, name: str) -> nn.Cell:
        return self.terms[self.names.index(name)]

    def construct(self, given: Tensor, target: Tensor) -> dict[str, Tensor]:
        output, target = as_images(self.network(given)), as_images(target)
        losses = {}
        for i in range(len(self.names)):
            losses[self.names[i]] = self.factors[i] * self.terms[i](output, target)
        return losses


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
