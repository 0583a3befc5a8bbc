"""MIMO-UNet, a U-Net that takes and gives the image at three sizes (Cho, Ji, Hong, Jung and Ko, 2021)."""

from functools import partial

import attrs
from mindspore import Tensor, nn, ops

from stepcell.nets.architectures import Architecture, Published, Settings, Shapes, by_rules, count
from stepcell.nets.restoration.enlarge import Bicubic, cropped, to_multiple
from stepcell.nets.restoration.parts import (
    FINE_TUNING,
    ResidualBlock,
    doubling_conv,
    enlarging,
    he_conv,
    last_conv,
    see_edges,
)


def _activated(*convolutions: nn.Cell) -> nn.SequentialCell:
    return nn.SequentialCell([layer for conv in convolutions for layer in (conv, nn.ReLU())])


def _nearest(x: Tensor, height: int, width: int) -> Tensor:
    return ops.interpolate(x, (height, width), mode="nearest")


class SmallInput(nn.Cell):
    """Gates the encoder's features (N, width, H, W) by those of the image at the same size."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        quarter, half = max(width // 4, 1), width // 2
        self.shallow = _activated(
            he_conv(channels, quarter),
            he_conv(quarter, half, 1),
            he_conv(half, half),
            he_conv(half, width - channels, 1),
        )
        self.join, self.merge = he_conv(width, width, 1, gain=0.7), he_conv(width, width, gain=0.1)

    def construct(self, features: Tensor, image: Tensor) -> Tensor:
        return features + self.merge(features * self.join(ops.concat((image, self.shallow(image)), 1)))


class MIMOUNet(nn.Cell):
    """(N, in_channels, H, W) -> (N, out_channels, sH, sW), added to the input. The defaults are the paper's.

    Each of its six stages has `depth` residual blocks; MIMO-UNet+ has 20. Past scale 1, the correction is
    pixel-shuffled and added to the bicubic enlargement. MindEditing's and the model zoo's enlarge their features by
    `bilinear` interpolation, where the authors repeat pixels.
    """

    size_multiple = 4

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        scale: int = 1,
        width: int = 32,
        depth: int = 8,
        bilinear: bool = False,
    ) -> None:
        super().__init__()
        self.scale, self.receptive_field = scale, 28 * depth + 24
        self.resize = ops.ResizeBilinearV2(False, False) if bilinear else None
        widths = (width, 2 * width, 4 * width)

        def stages() -> nn.CellList:
            return nn.CellList([nn.SequentialCell([ResidualBlock(w) for _ in range(depth)]) for w in widths])

        # Every list goes from the full size to the quarter.
        shrinking = [_activated(he_conv(w, 2 * w, 3, 2)) for w in widths[:2]]
        self.downs = nn.CellList([_activated(he_conv(in_channels, width)), *shrinking])
        see_edges(self.downs[0][0], 3)
        self.inputs = nn.CellList([SmallInput(in_channels, w) for w in widths[1:]])
        self.encoders, self.decoders = stages(), stages()
        self.skips = nn.CellList(
            [nn.SequentialCell(he_conv(7 * width, w, 1), nn.ReLU(), he_conv(w, w)) for w in widths[:2]]
        )
        self.ups = nn.CellList([_activated(doubling_conv(2 * w, w)) for w in widths[:2]])
        self.joins = nn.CellList([_activated(he_conv(2 * w, w, 1)) for w in widths[:2]])
        self.heads = nn.CellList([last_conv(w, out_channels * scale**2) for w in widths])
        self.bicubic = Bicubic(out_channels, scale)

    def construct(self, x: Tensor) -> Tensor:
        images, features = self.decode(x)
        return self.picture(0, images[0], features[0], x.shape)

    def pyramid(self, x: Tensor) -> tuple[Tensor, ...]:
        """The output, and those of half and a quarter of its size. The loss takes all three."""
        images, features = self.decode(x)
        return tuple([self.picture(level, images[level], features[level], x.shape) for level in range(3)])

    def decode(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The image and the decoder's features at each size."""
        x = to_multiple(x, self.size_multiple)
        h, w = x.shape[2:]
        images = [x, _nearest(x, h // 2, w // 2), _nearest(x, h // 4, w // 4)]
        full = self.encoders[0](self.downs[0](x))
        half = self.encoders[1](self.inputs[0](self.downs[1](full), images[1]))
        quarter = self.encoders[2](self.inputs[1](self.downs[2](half), images[2]))
        coarse = ops.concat((half, self.enlarged(quarter, h // 2, w // 2)), 1)
        all_sizes = (
            ops.concat((full, self.enlarged(coarse, h, w)), 1),
            ops.concat((_nearest(full, h // 2, w // 2), coarse), 1),
        )
        features = [self.decoders[2](quarter)]
        for level in (1, 0):
            joined = ops.concat((self.ups[level](features[0]), self.skips[level](all_sizes[level])), 1)
            features = [self.decoders[level](self.joins[level](joined))] + features
        return images, features

    def enlarged(self, x: Tensor, height: int, width: int) -> Tensor:
        return _nearest(x, height, width) if self.resize is None else self.resize(x, (height, width))

    def picture(self, level: int, image: Tensor, features: Tensor, shape: tuple[int, ...]) -> Tensor:
        height, width = shape[2] // 2**level, shape[3] // 2**level
        image, correction = cropped(image, height, width), cropped(self.heads[level](features), height, width)
        return self.bicubic(image) + (
            ops.pixel_shuffle(correction, self.scale) if self.scale > 1 else correction
        )


def _settings(shapes: Shapes, bilinear: bool = False) -> Settings:
    width, channels, _, _ = shapes["feat_extract.0.main.0.weight"]
    if (channels, shapes["feat_extract.5.main.0.weight"][0]) != (3, 3):
        raise ValueError("the authors' network maps RGB to RGB of the same size")
    depth = count(shapes, r"Encoder\.0\.layers\.(\d+)")
    return {**enlarging(3, 1), "net.width": width, "net.depth": depth, "net.options": {"bilinear": bilinear}}


def _block(kind: str, level: int, block: int, layer: int) -> str:
    stage = f"Encoder.{level}" if kind == "en" else f"Decoder.{2 - level}"
    return f"{stage}.layers.{block}.main.{layer // 2}.main.0"


_AUTHORS = Published(
    title="MIMO-UNet",
    wrapper="model",
    landmarks=("feat_extract.0.main.0.weight", "AFFs.0.conv.0.main.0.weight", "SCM1.conv.main.0.weight"),
    detect=_settings,
    name=by_rules(
        {
            r"downs\.(\d)": r"feat_extract.\1.main",
            r"inputs\.(\d)\.shallow\.(\d)": lambda level, layer: f"SCM{2 - level}.main.{layer // 2}.main.0",
            r"inputs\.(\d)\.join": lambda level: f"SCM{2 - level}.conv.main.0",
            r"inputs\.(\d)\.merge": lambda level: f"FAM{2 - level}.merge.main.0",
            r"(en|de)coders\.(\d)\.(\d+)\.body\.(\d)": _block,
            r"skips\.(\d)\.(\d)": lambda level, layer: f"AFFs.{level}.conv.{layer // 2}.main.0",
            r"ups\.(\d)": lambda level: f"feat_extract.{4 - level}.main",
            r"joins\.(\d)": lambda level: f"Convs.{1 - level}.main",
            r"heads\.0": "feat_extract.5.main.0",
            r"heads\.(\d)": lambda level: f"ConvsOut.{2 - level}.main.0",
        }
    ),
)

ARCHITECTURE = Architecture(
    cell=MIMOUNet,
    preset="mimo",
    published=(_AUTHORS,),
    ports=(
        attrs.evolve(
            _AUTHORS, title="MIMO-UNet (MindEditing)", wrapper="", detect=partial(_settings, bilinear=True)
        ),
    ),
    fine_tuning={**FINE_TUNING, "loss.frequency": 0.1, "patch": 256, "batch_size": 1},
)
