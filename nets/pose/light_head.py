"""A few convolutions on a strong backbone's features, which learn a skeleton from tens of pictures."""

import math
from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture
from stepcell.nets.blocks import conv, conv_bn, resized
from stepcell.runtime.blocks import Channelwise, Paths, Shortcut
from stepcell.runtime.randomness import Uniform

_DETAIL = 16  # channels
_DROPPED = 0.3  # the share of the backbone's channels that a training sample lacks


class _Residual(Shortcut):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = conv_bn(width, width, 3, act=nn.ReLU())

    def paths(self) -> Paths:
        return (self.branch,), (), ()


class LightHead(nn.Cell):
    """(N, 3, H, W) -> (N, joints, H/4, W/4): the chance of each joint at each pixel, scaled so that sure is 1.

    Args:
        backbone: All its maps are used, at the size of the last.
        joints: The number of heat maps.
        target_sigma: The width of the Gaussians that it learns, in pixels of the heat maps.
        width: Channels on the backbone's grid. At twice that size, there are half as many.
        detail: Refine the maps from the picture itself, for parts that are smaller than a patch.
    """

    def __init__(
        self, backbone: nn.Cell, joints: int, target_sigma: float, width: int = 96, detail: bool = True
    ) -> None:
        super().__init__()
        self.backbone, self.gaussian_area = backbone, 2 * math.pi * target_sigma**2
        first, half = conv_bn(sum(backbone.channels), width, 1, act=nn.ReLU()), max(width // 2, 1)
        self.uniform, self.scaled = Uniform(), Channelwise()
        self.coarse = nn.SequentialCell(first, *(_Residual(width) for _ in range(3)))
        self.fine = conv_bn(width, half, 3, act=nn.ReLU())
        self.detail = _Detail(half) if detail else None
        # Near zero, as heat maps usually start, these weights would take a short run to grow.
        self.maps = conv(_DETAIL if detail else half, joints, 1, bias=False)

    def construct(self, images: Tensor) -> Tensor:
        logits = resized(self.logits(images), (images.shape[2] // 4, images.shape[3] // 4))
        chances = ops.Softmax(2)(logits.reshape(logits.shape[0], logits.shape[1], -1))
        return chances.reshape(logits.shape) * self.gaussian_area

    def features(self, images: Tensor) -> Tensor:
        maps = self.backbone(images)
        return ops.concat([resized(x, maps[-1].shape[2:]) for x in maps], 1)

    def logits(self, images: Tensor) -> Tensor:
        """(N, joints, h, w), on a grid that fills the picture."""
        x = self.features(images)
        if self.training:
            kept = self.uniform((x.shape[0], x.shape[1], 1, 1)) >= _DROPPED
            x = self.scaled(x, kept.astype(x.dtype) / (1 - _DROPPED))
        x = self.coarse(x)
        x = self.fine(resized(x, (2 * x.shape[2], 2 * x.shape[3])))
        return self.maps(x if self.detail is None else self.detail(x, images)).astype(ms.float32)


class _Detail(nn.Cell):
    """Features (N, C, h, w) and their pictures (N, 3, H, W) -> (N, 16, H/4, W/4)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        patches = nn.Conv2d(3, _DETAIL, 4, 4, "valid"), nn.BatchNorm2d(_DETAIL), nn.ReLU()
        self.picture = nn.SequentialCell(*patches, conv_bn(_DETAIL, _DETAIL, 3))
        self.narrow = conv_bn(channels, _DETAIL, 1)
        self.mix = nn.SequentialCell(nn.ReLU(), conv_bn(_DETAIL, _DETAIL, 3, act=nn.ReLU()))

    def construct(self, features: Tensor, images: Tensor) -> Tensor:
        x = self.picture(images)
        return self.mix(x + resized(self.narrow(features), x.shape[2:]))


def build(
    build_backbone: Callable[..., nn.Cell],
    joints: int,
    target_sigma: float,
    width: int = 96,
    detail: bool = True,
) -> LightHead:
    return LightHead(build_backbone(pyramid=False), joints, target_sigma, width, detail)


ARCHITECTURE = Architecture(cell=LightHead, build=build, preset="transfer")
