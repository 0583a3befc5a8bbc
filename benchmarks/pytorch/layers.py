"""PyTorch layers with the sizes and values of stepcell's, by attribute path."""

from typing import Any

import torch
from torch import Tensor, nn


class Source:
    """The part of a reference (see `benchmarks.reference`) below one attribute path."""

    def __init__(self, reference: dict[str, Any], path: str = "") -> None:
        self.reference, self.path = reference, path

    def __getitem__(self, name: str | int) -> "Source":
        return Source(self.reference, f"{self.path}{name}.")

    def __bool__(self) -> bool:
        return any(path.startswith(self.path) for path in self.reference["weights"])

    def children(self) -> list["Source"]:
        """The numbered parts that hold weights, in order."""
        below = (
            path.removeprefix(self.path) for path in self.reference["weights"] if path.startswith(self.path)
        )
        return [self[number] for number in sorted({int(path.split(".")[0]) for path in below})]

    def parameter(self, name: str) -> nn.Parameter | None:
        path = self.path + name
        if path not in self.reference["weights"]:
            return None
        return nn.Parameter(
            torch.tensor(self.reference["weights"][path]), path in self.reference["trainable"]
        )

    def conv(self, stride: int = 1) -> nn.Module:
        cout, cin, size, _ = self._shape()
        return self._filled(nn.Conv2d(cin, cout, size, stride, size // 2))

    def deconv(self, stride: int, padding: int, output_padding: int = 0) -> nn.Module:
        cin, cout, size, _ = self._shape()
        return self._filled(nn.ConvTranspose2d(cin, cout, size, stride, padding, output_padding))

    def dense(self) -> nn.Module:
        return self._filled(nn.Linear(*self._shape()[::-1]))

    def norm(self, kind: type[nn.Module] = nn.BatchNorm2d) -> nn.Module:
        """A frozen one is in eval mode, so never call `train` on a peer."""
        eps, frozen = self.reference["norms"][self.path]
        norm = kind(*self._shape("gamma"), eps).train(not frozen)
        norm.weight, norm.bias = self.parameter("gamma"), self.parameter("beta")
        norm.running_mean = self.parameter("moving_mean").data
        norm.running_var = self.parameter("moving_variance").data
        return norm

    def activation(self) -> nn.Module:
        """PReLU where there are slopes, and otherwise ReLU."""
        if not self:
            return nn.ReLU(inplace=True)
        prelu = nn.PReLU(*self._shape("w"))
        prelu.weight = self.parameter("w")
        return prelu

    def conv_bn(self, stride: int = 1, act: bool = False) -> nn.Module:
        return nn.Sequential(self[0].conv(stride), self[1].norm(), *([self[2].activation()] if act else []))

    def _shape(self, name: str = "weight") -> tuple[int, ...]:
        return self.reference["weights"][self.path + name].shape

    def _filled(self, layer: nn.Module) -> nn.Module:
        layer.weight, layer.bias = self.parameter("weight"), self.parameter("bias")
        return layer


class Peer(nn.Module):
    """`(*batch) -> {name: scalar}`, like stepcell's loss cell."""

    def __init__(self, reference: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.draws = reference["config"], list(reference["draws"])
        self.source = Source(reference)

    def uniform(self, like: Tensor) -> Tensor:
        """Random numbers. The first are those that stepcell drew, so that the two losses can be compared."""
        return torch.from_numpy(self.draws.pop(0)) if self.draws else torch.rand(like.shape)
