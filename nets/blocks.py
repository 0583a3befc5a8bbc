"""Convolution blocks, with PyTorch's padding, and what else networks of several tasks share."""

from typing import Any

from mindspore import Tensor, nn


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


class Channelwise(nn.Cell):
    """`x * scale + shift` for x (N, C, H, W). Each of the two is (N, C, 1, 1), (1, C, 1, 1) or None.

    It is a cell so that the CPU fast path can serve it: the stock broadcast takes ten times as long.
    """

    def construct(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        if scale is not None:
            x = x * scale
        return x if shift is None else x + shift
