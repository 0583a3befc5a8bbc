"""Convolution blocks, with PyTorch's padding."""

from typing import Any

from mindspore import Tensor, nn, ops


def conv(
    cin: int, cout: int, kernel: int = 3, stride: int = 1, *, bias: bool = False, **options: Any
) -> nn.Conv2d:
    """A convolution that keeps the size at stride 1. `options` go to `nn.Conv2d`.

    MindSpore's default, "same", pads another side than PyTorch at stride 2, which shifts the features.
    """
    options.setdefault("padding", options.get("dilation", 1) * (kernel - 1) // 2)
    return nn.Conv2d(cin, cout, kernel, stride, pad_mode="pad", has_bias=bias, **options)


def conv_bn(
    cin: int, cout: int, kernel: int = 3, stride: int = 1, *, act: nn.Cell | None = None, **options: Any
) -> nn.SequentialCell:
    """Convolution, BatchNorm and an optional activation, as the sequence that the CPU fast path fuses."""
    layers = [conv(cin, cout, kernel, stride, **options), nn.BatchNorm2d(cout)]
    return nn.SequentialCell(layers if act is None else [*layers, act])


def resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, C, H, W) at another height and width, by bilinear interpolation."""
    return x if x.shape[2:] == size else ops.interpolate(x, size, mode="bilinear")
